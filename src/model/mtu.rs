//! The data of an MTU change: what is wanted, what nodes have, and what they are told.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::name::{ClusterName, NodeName};
use super::number::read_leniently;
use super::rollout::RolloutId;

/// An MTU that may be asked for. What a link happens to have is a plain number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct Mtu(u32);

read_leniently!(Mtu);

impl Mtu {
    pub const MIN: u32 = 576;
    pub const MIN_IPV6: u32 = 1280;
    const MAX: u32 = 65535;

    pub fn get(self) -> u32 {
        self.0
    }
}

impl TryFrom<u32> for Mtu {
    type Error = String;

    fn try_from(bytes: u32) -> Result<Self, String> {
        match bytes {
            ..Self::MIN => Err(format!(
                "MTU {bytes} is below {}, the least that IPv4 hosts must accept. Use {0} or more, or {} with IPv6",
                Self::MIN,
                Self::MIN_IPV6
            )),
            Self::MIN..=Self::MAX => Ok(Self(bytes)),
            _ => Err(format!(
                "MTU {bytes} is above the maximum size of an IP packet. Use {} or less",
                Self::MAX
            )),
        }
    }
}

impl FromStr for Mtu {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<u32>().map_err(|_| "an MTU is a whole number of bytes, such as 9000")?.try_into()
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    Machine,
    Overlay,
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Machine => "machine",
            Self::Overlay => "overlay",
        })
    }
}

/// A network that is left out is left alone.
pub type PerNetwork<T> = BTreeMap<Network, T>;

/// Such as "machine 9100, overlay 8900".
pub fn describe<T: fmt::Display>(sizes: &PerNetwork<T>) -> String {
    sizes.iter().map(|(network, size)| format!("{network} {size}")).collect::<Vec<_>>().join(", ")
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuChange {
    /// Absent for a change to the clusters of some pools, which `groups` lists.
    pub cluster: Option<ClusterName>,
    pub to: PerNetwork<Mtu>,
    /// What the nodes had at the start, for each network on which they all agreed.
    pub from: PerNetwork<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<MtuGroup>,
}

/// Clusters that start from the same sizes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuGroup {
    pub clusters: BTreeSet<ClusterName>,
    pub from: PerNetwork<u32>,
    pub clamp: PerNetwork<u32>,
}

impl MtuChange {
    pub fn group_of(&self, cluster: &ClusterName) -> Option<&MtuGroup> {
        self.groups.iter().find(|group| group.clusters.contains(cluster))
    }
}

impl fmt::Display for MtuChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count: usize = self.groups.iter().map(|group| group.clusters.len()).sum();
        let scope = self.cluster.as_ref().map_or_else(|| format!("{count} clusters"), ToString::to_string);
        write!(f, "MTU of {scope}: {}", describe(&self.to))
    }
}

/// The MTUs that a cluster's late nodes are brought to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuSetting {
    pub cluster: ClusterName,
    pub mtu: PerNetwork<Mtu>,
    pub rollout: RolloutId,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MtuStep {
    Check,
    Clamp,
    Resize,
    Probe,
    Restore,
    Release,
    /// From a newer coordinator.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuAction {
    pub step: MtuStep,
    pub to: PerNetwork<Mtu>,
    /// The smallest MTU, old or new, of any node: the size that every link carries throughout.
    pub clamp: PerNetwork<u32>,
    /// Filled in when the order is sent, since nodes come and go during a rollout.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Peer>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Peer {
    pub name: NodeName,
    pub addresses: PerNetwork<Vec<IpAddr>>,
}

/// In order from the wire up to the pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    Nic,
    Tunnel,
    Bridge,
    Pod,
    /// From a newer agent.
    #[serde(other)]
    Unknown,
}

impl Layer {
    pub fn network(self) -> Network {
        match self {
            Self::Nic | Self::Unknown => Network::Machine,
            Self::Tunnel | Self::Bridge | Self::Pod => Network::Overlay,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interface {
    pub name: String,
    pub layer: Layer,
    pub mtu: u32,
    /// Absent when the driver states no limit.
    pub max_mtu: Option<u32>,
}

/// A node's network as the kernel shows it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NetworkFacts {
    pub interfaces: Vec<Interface>,
    /// How many pods there are at each MTU. A pod whose two veth ends differ counts under both.
    pub pods: Vec<PodCount>,
    /// At most one address a family.
    pub addresses: PerNetwork<Vec<IpAddr>>,
    /// The bytes that the tunnel adds to a packet.
    pub overhead: u32,
    /// The clamp that is on, if any.
    pub clamp: PerNetwork<u32>,
    /// Routing tables that bypass the clamp, and lead through these interfaces.
    pub other_tables: BTreeSet<u32>,
    /// Why this node's MTU cannot be changed.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodCount {
    pub mtu: u32,
    pub count: usize,
}

impl fmt::Display for PodCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod veths ({})", self.count)
    }
}

impl NetworkFacts {
    pub fn links_of(&self, network: Network) -> impl Iterator<Item = &Interface> {
        self.interfaces.iter().filter(move |interface| interface.layer.network() == network)
    }

    /// The MTU of the network's lowest link.
    pub fn mtu(&self, network: Network) -> Option<u32> {
        self.links_of(network).next().map(|interface| interface.mtu)
    }

    /// Every MTU found on the network, pods included.
    pub fn sizes(&self, network: Network) -> impl Iterator<Item = u32> {
        let pods = self.pods.iter().filter(move |_| network == Network::Overlay).map(|pods| pods.mtu);
        self.links_of(network).map(|interface| interface.mtu).chain(pods)
    }

    /// Whether the node's own links are at `to`, whatever a newborn pod may have.
    pub fn links_at(&self, to: &PerNetwork<Mtu>) -> bool {
        to.iter().all(|(network, mtu)| self.links_of(*network).all(|link| link.mtu == mtu.get()))
    }

    /// Whether a change to `to` would have nothing to do here.
    pub fn settled_at(&self, to: &PerNetwork<Mtu>) -> bool {
        self.clamp.is_empty()
            && to.iter().all(|(network, mtu)| self.sizes(*network).all(|size| size == mtu.get()))
    }
}
