//! A cluster made of network namespaces, with the real coordinator and agents as processes.
//! The demo runs on it, and so do the tests and benchmarks.

mod network;
mod offload;
mod processes;
mod sandbox;
#[cfg(feature = "rig")]
pub mod simulated;
mod traffic;

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Child;

use anyhow::Result;

pub use self::sandbox::{Scratch, enter_sandbox};
pub use self::traffic::{Flow, Traffic};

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
    /// The arguments that start a change to these.
    pub fn command(self) -> String {
        format!("mtu set --cluster {CLUSTER} --machine {} --overlay {} --yes", self.machine, self.overlay)
    }
}

pub struct Spec {
    pub nodes: u8,
    /// On each node.
    pub pods: u8,
    pub mtus: Mtus,
}

pub struct Lab {
    /// Holds the switch and the coordinator.
    pub hub: File,
    pub nodes: Vec<Node>,
    pub dir: PathBuf,
    pub coordinator: Option<Process>,
    /// Agents are started from this file. It is the full program unless the caller replaces it.
    pub agent_program: PathBuf,
    program: PathBuf,
    pins: Scratch,
    runtime: tokio::runtime::Runtime,
}

pub struct Node {
    pub cluster: String,
    pub name: String,
    pub pool: &'static str,
    pub host: Host,
    pub pods: Vec<Pod>,
    pub agent: Option<Process>,
    number: u8,
}

pub struct Pod {
    pub host: Host,
    /// The name of its veth on the node.
    pub port: String,
}

/// A namespace and its two addresses.
pub struct Host {
    pub namespace: File,
    pub addresses: [IpAddr; 2],
}

/// Killed when dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        // It may have exited already, which is just as good.
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

impl Lab {
    /// Builds the network and starts nothing. `program` is the sluice binary. The caller is in the sandbox.
    pub fn build(spec: &Spec, dir: &Path, program: &Path) -> Result<Self> {
        let mut lab = Self {
            hub: sandbox::new_namespace()?,
            nodes: Vec::new(),
            dir: dir.into(),
            coordinator: None,
            agent_program: program.into(),
            program: program.into(),
            pins: Scratch::mount(dir.join("netns"))?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        };
        lab.add_switch()?;
        for at in 0..spec.nodes {
            let pool = POOLS[usize::from(at) * POOLS.len() / usize::from(spec.nodes)];
            lab.add_node(pool, spec.pods, spec.mtus)?;
        }
        Ok(lab)
    }

    /// Round a ring of nodes in both directions: pod to pod, host to host, between host and pod, and within a node.
    pub fn flows(&self) -> Vec<Flow<'_>> {
        let mut pairs = Vec::new();
        for (node, next) in self.nodes.iter().zip(self.nodes.iter().cycle().skip(1)) {
            pairs.push((&node.host, &next.host));
            if let Some((pod, far)) = node.pods.first().zip(next.pods.first()) {
                pairs.extend([(&pod.host, &far.host), (&node.host, &far.host)]);
                pairs.extend(node.pods.get(1).map(|near| (&pod.host, &near.host)));
            }
        }
        pairs.into_iter().flat_map(|(a, b)| Flow::between(a, b)).collect()
    }
}
