//! Finds connections to hosts outside the cluster that were opened at the large size. No clamp reaches those hosts, so
//! they go on sending large segments until the connection ends.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use netlink_packet_route::route::RouteMessage;
use sluice_api::kinds::mtu::{Mtu, MtuAction, Network};
use sluice_api::refusal::some_of;
use sluice_host::netlink::{self, Netlink};
use sluice_host::netns;
use sluice_host::netns_finder::NamespaceFinder;
use sluice_host::sockets::{self, TcpConnection};
use tokio::time::{Instant, sleep};

use super::clamp;
use super::survey::Survey;
use crate::environment::NetworkConfig;

const POLL: Duration = Duration::from_secs(1);

/// Waits for the oversized connections to close, and names any that are still open when `patience` runs out.
pub async fn wait_for_close(
    config: &NetworkConfig,
    action: &MtuAction,
    patience: Duration,
) -> Result<Option<String>> {
    let give_up_at = Instant::now() + patience;
    loop {
        let large = oversized(config, action).await?;
        if large.is_empty() {
            return Ok(None);
        }
        if Instant::now() >= give_up_at {
            let names = some_of(large.iter().map(|(peer, holder)| format!("{peer} (from {holder})")));
            return Ok(Some(format!(
                "connections that still use the large size may stall until reopened: {names}"
            )));
        }
        sleep(POLL).await;
    }
}

/// Maps each peer of an oversized connection to the host, or to one pod, that holds the connection.
async fn oversized(config: &NetworkConfig, action: &MtuAction) -> Result<BTreeMap<SocketAddr, String>> {
    let host = Netlink::open()?;
    let survey = Survey::take(&host, config).await?;
    let stack = survey.stack(config)?;
    let machine =
        stack.iter().rfind(|(layer, _)| layer.network() == Network::Machine).map(|(_, it)| it.index);
    let mut large = BTreeMap::new();
    let mut note = |connections: Vec<TcpConnection>, limit: u32, holder: &str| {
        let is_outside = |ip| !action.inside.contains(&ip) && egress_link(&survey, ip) == machine;
        let found =
            connections.into_iter().filter(|it| it.advertised_mtu > limit && is_outside(it.peer.ip()));
        large.extend(found.map(|it| (it.peer, holder.to_owned())));
    };
    let limit = |network| action.to.get(&network).copied().map(Mtu::get);

    if let Some(limit) = limit(Network::Overlay).or(limit(Network::Machine)) {
        let mut finder = NamespaceFinder::new(config.pod_namespace_dirs.clone());
        for pod in survey.pods(&stack)? {
            let Some(namespace) = finder.open(&host, pod.namespace).await else { continue };
            let read = tokio::task::spawn_blocking(move || netns::within(namespace, sockets::established));
            note(read.await??, limit, &format!("the pod on {}", pod.port.name));
        }
    }
    if let Some(limit) = limit(Network::Machine) {
        note(tokio::task::spawn_blocking(sockets::established).await??, limit, "the host");
    }
    Ok(large)
}

/// An address of this host gives `None`, and so does a route with its own MTU, such as OVN's route to services.
fn egress_link(survey: &Survey, to: IpAddr) -> Option<u32> {
    let leads_there = |route: &&RouteMessage| match netlink::destination_of(route) {
        Some(start) => {
            IpNet::new(start, route.header.destination_prefix_length).is_ok_and(|net| net.contains(&to))
        }
        None => (route.header.address_family == netlink::FAMILIES[0]) == to.is_ipv4(),
    };
    let routes = survey.main_routes().filter(|route| !clamp::is_cached(route)).filter(leads_there);
    let best = routes.min_by_key(|it| {
        (std::cmp::Reverse(it.header.destination_prefix_length), netlink::priority_of(it))
    })?;
    let is_local = to.is_loopback() || survey.addresses.iter().any(|address| address.ip == to);
    netlink::links_of(best).next().filter(|_| !is_local && netlink::mtu_of(best).is_none())
}
