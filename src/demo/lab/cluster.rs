//! These types describe the lab's nodes, pods and processes.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Child;

use super::sandbox::Scratch;

pub const CLUSTER: &str = "lab";
pub const POOLS: [&str; 3] = ["a", "b", "c"];
pub const COORDINATOR: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 254)), 7443);
pub const SWITCH_MTU: u32 = 9216;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Mtus {
    pub machine: u32,
    pub overlay: u32,
}

impl Mtus {
    /// Returns the CLI's arguments that start a change to these MTUs.
    pub fn command(self) -> String {
        format!("mtu set --cluster {CLUSTER} --machine {} --overlay {} --yes", self.machine, self.overlay)
    }
}

pub struct LabSpec {
    pub nodes: u8,
    /// Each node has this many pods.
    pub pods: u8,
    pub mtus: Mtus,
}

pub struct Lab {
    /// This namespace holds the switch and the coordinator.
    pub hub: File,
    pub nodes: Vec<Node>,
    pub dir: PathBuf,
    pub coordinator: Option<Process>,
    /// Agents are started from this file. It is the full program unless the caller replaces it.
    pub agent_program: PathBuf,
    pub(super) program: PathBuf,
    /// Each pod's namespace has a name in this folder, by which agents find it.
    pub(super) pins: Scratch,
    pub(super) runtime: tokio::runtime::Runtime,
}

pub struct Node {
    pub cluster: String,
    pub name: String,
    pub pool: &'static str,
    pub host: Host,
    pub pods: Vec<Pod>,
    pub agent: Option<Process>,
    pub(super) number: u8,
}

pub struct Pod {
    pub host: Host,
    /// The node's end of the pod's veth has this name.
    pub port: String,
}

/// A host is a namespace with one IPv4 and one IPv6 address.
pub struct Host {
    pub namespace: File,
    pub addresses: [IpAddr; 2],
}

/// The process is killed when this is dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        // The process may have exited already, which is just as good.
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}
