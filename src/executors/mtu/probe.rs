//! Proves that paths to other nodes carry a size, and finds what they do carry when they do not.

use std::collections::BTreeSet;
use std::fmt;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sluice_api::kinds::mtu::{MtuAction, Network, NetworkFacts, PerNetwork};
use sluice_api::name::NodeName;
use sluice_host::icmp::{Pinger, SMALLEST};
use tokio::net::lookup_host;

/// One wait is long enough for a far site, and all the tries together outlast a link that renegotiates.
const PATIENCE: Duration = Duration::from_millis(500);
const TRIES_TO_REACH: usize = 20;
const TRIES_AT_SIZE: usize = 3;

/// This error means that small packets pass and large ones do not. Silence at every size says nothing about the MTU.
#[derive(Debug)]
pub struct TooLarge(String);

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for TooLarge {}

#[derive(Debug, Clone)]
struct ProbePath {
    peer: String,
    network: Network,
    from: IpAddr,
    to: IpAddr,
    size: u32,
}

/// Probes every path at once. The error names a path that failed and the largest size that passed.
pub async fn probe(
    own: &NodeName,
    facts: &NetworkFacts,
    action: &MtuAction,
    sizes: &PerNetwork<u32>,
) -> Result<()> {
    let mut peers: Vec<_> =
        action.peers.iter().map(|it| (it.name.to_string(), it.addresses.clone())).collect();
    for host in action.outside.iter().map(ToString::to_string) {
        let found =
            lookup_host((host.as_str(), 0)).await.with_context(|| format!("cannot look up {host}"))?;
        let addresses = BTreeSet::from_iter(found.map(|address| address.ip()));
        peers.push((host, [(Network::Machine, Vec::from_iter(addresses))].into()));
    }
    let mut paths = Vec::new();
    for (network, size) in sizes {
        for from in facts.addresses.get(network).into_iter().flatten() {
            for (peer, addresses) in &peers {
                let targets = addresses.get(network).into_iter().flatten();
                paths.extend(targets.filter(|to| to.is_ipv4() == from.is_ipv4() && *to != from).map(|to| {
                    ProbePath { peer: peer.clone(), network: *network, from: *from, to: *to, size: *size }
                }));
            }
        }
    }
    if let Some((peer, _)) = peers.iter().find(|(peer, _)| paths.iter().all(|path| path.peer != *peer)) {
        bail!("{own} and {peer} have no addresses of one family, so the path between them cannot be probed");
    }
    let running: Vec<_> =
        paths.iter().cloned().map(|path| tokio::task::spawn_blocking(move || largest(&path))).collect();
    let mut failed = Vec::new();
    for (path, result) in paths.iter().zip(running) {
        let largest =
            result.await?.with_context(|| format!("cannot probe {} from {}", path.to, path.from))?;
        failed.extend((largest != Some(path.size)).then_some((path, largest)));
    }

    failed.sort_by_key(|(_, largest)| largest.is_none());
    let Some((ProbePath { peer, network, from, to, size }, largest)) = failed.first() else { return Ok(()) };
    let path = format!("the {network} network path from {own} ({from}) to {peer} ({to})");
    let is_bad = |(peer, _): &(String, _)| failed.iter().any(|(path, _)| path.peer == *peer);
    let suspect = match (peers.len(), peers.iter().all(is_bad)) {
        (1, _) => format!("the ports of {own} and {peer}"),
        (_, true) => format!("the port of {own}, since all its paths fail"),
        (_, false) => format!("the port of {peer} and the way there, since other paths from {own} work"),
    };
    match largest {
        Some(largest) => bail!(TooLarge(format!(
            "{path} does not carry {size} bytes; the largest size that passed is {largest}. Check {suspect}"
        ))),
        None => bail!("{path} answers no ICMP echo of any size. Check that echo is allowed, and {suspect}"),
    }
}

/// Returns the largest size that passes, or `None` if no size does.
fn largest(path: &ProbePath) -> io::Result<Option<u32>> {
    let pinger = Pinger::open(path.from, path.to)?;
    let first_of =
        |tries, size, patience| (0..tries).find_map(|_| pinger.echo(size, patience).transpose()).transpose();
    let Some(round_trip) = first_of(TRIES_TO_REACH, SMALLEST, PATIENCE)? else { return Ok(None) };
    if first_of(TRIES_AT_SIZE, path.size, PATIENCE)?.is_some() {
        return Ok(Some(path.size));
    }
    // The search may still end at the full size, if those tries were lost by chance.
    let patience = (round_trip * 4).clamp(Duration::from_millis(50), PATIENCE);
    let (mut passes, mut fails) = (SMALLEST, path.size + 1);
    while fails - passes > 1 {
        let size = passes.midpoint(fails);
        match first_of(TRIES_AT_SIZE, size, patience)? {
            Some(_) => passes = size,
            None => fails = size,
        }
    }
    Ok(Some(passes))
}
