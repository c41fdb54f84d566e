//! Lists open TCP connections through the host's own `ss`.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use sluice_os::file;

use crate::program;

#[derive(Debug, PartialEq)]
pub struct TcpConnection {
    pub local: IpAddr,
    pub peer: SocketAddr,
    /// The peer was told that it may send packets of this size.
    pub advertised_mtu: u32,
    /// The peer's recent full packets had this size.
    pub received_mtu: u32,
}

/// Lists the connections in the calling thread's namespace, except this process's own.
pub fn established() -> Result<Vec<TcpConnection>> {
    let printed = program::run(Command::new("ss").args(["-tineHO", "state", "established"]))?;
    let own: Vec<PathBuf> =
        file::list(Path::new("/proc/self/fd"))?.iter().flat_map(|fd| fd.read_link()).collect();
    let is_own = |line: &&str| {
        let inode = line.split_whitespace().find_map(|word| word.strip_prefix("ino:"));
        inode.is_some_and(|inode| own.contains(&format!("socket:[{inode}]").into()))
    };
    Ok(printed.lines().filter(|line| !is_own(line)).filter_map(parse).collect())
}

fn parse(line: &str) -> Option<TcpConnection> {
    let address = |column: usize| {
        let (host, port) = line.split_whitespace().nth(column)?.rsplit_once(':')?;
        // A socket that is bound to a link has the link's name after its address.
        let ip: IpAddr = host.split('%').next()?.trim_matches(['[', ']']).parse().ok()?;
        Some(SocketAddr::new(ip.to_canonical(), port.parse().ok()?))
    };
    let (local, peer) = (address(2)?.ip(), address(3)?);
    let headers = if peer.is_ipv4() { 40 } else { 60 } + if line.contains(" ts ") { 12 } else { 0 };
    let packet = |key: &str| {
        let segment: u32 = line.split_whitespace().find_map(|word| word.strip_prefix(key))?.parse().ok()?;
        Some(segment + headers)
    };
    Some(TcpConnection {
        local,
        peer,
        advertised_mtu: packet("advmss:")?,
        received_mtu: packet("rcvmss:").unwrap_or(0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_size_becomes_a_packet_size_in_each_family() {
        for (peer, details, expected) in [
            ("192.0.2.9:2049", " ts sack cubic mss:1448 rcvmss:1448 advmss:8948", "192.0.2.9:2049"),
            ("[::ffff:192.0.2.9]:2049", " sack rcvmss:1460 advmss:8960", "192.0.2.9:2049"),
            ("[2001:db8::9]:3260", " ts sack rcvmss:1428 advmss:8928 cwnd:10", "[2001:db8::9]:3260"),
        ] {
            let found = parse(&format!("0  0  192.0.2.1%br-ex:40000  {peer}\t{details}"));
            let (local, peer) = ([192, 0, 2, 1].into(), expected.parse().unwrap());
            assert_eq!(found, Some(TcpConnection { local, peer, advertised_mtu: 9000, received_mtu: 1500 }));
        }
    }
}
