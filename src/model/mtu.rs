//! The data of an MTU change: what is wanted, what nodes have, and what they are told.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::name::{ClusterName, NodeName};
use super::number::read_leniently;
use super::operator::OvnkubeConfig;
use super::rollout::RolloutId;
use super::schema::Span;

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

/// A name or an address.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct HostName(String);

impl TryFrom<String> for HostName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_name = text.len() <= 253
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match is_name || text.parse::<IpAddr>().is_ok() {
            true => Ok(Self(text)),
            false => Err("a host to probe is a name or an address, with no port or prefix".into()),
        }
    }
}

impl FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.trim().to_owned().try_into()
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    #[default]
    Live,
    Mco,
}

/// For leaving a field out of a request, so that an older coordinator still takes it.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuChange {
    /// Absent for a change to the clusters of some pools, which `groups` lists.
    pub cluster: Option<ClusterName>,
    pub to: PerNetwork<Mtu>,
    /// What the nodes had at the start, for each network on which they all agreed.
    pub from: PerNetwork<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<MtuGroup>,
    #[serde(default)]
    pub strategy: Strategy,
    /// It goes ahead where someone else owns a link's MTU.
    #[serde(default)]
    pub force: bool,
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
        let how = if self.strategy == Strategy::Mco { ", with reboots" } else { "" };
        write!(f, "MTU of {scope}: {}{how}", describe(&self.to))
    }
}

/// The MTUs that a cluster's late nodes are brought to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuSetting {
    pub cluster: ClusterName,
    pub mtu: PerNetwork<Mtu>,
    pub rollout: RolloutId,
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MtuStep {
    #[default]
    Check,
    Clamp,
    Resize,
    /// Restarts ovnkube, unless it has already started with the wanted MTUs.
    Reload,
    Probe,
    Restore,
    Release,
    /// From a newer coordinator.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuAction {
    pub step: MtuStep,
    pub to: PerNetwork<Mtu>,
    /// The smallest MTU, old or new, of any node: the size that every link carries throughout.
    pub clamp: PerNetwork<u32>,
    /// Filled in when the order is sent, since nodes come and go during a rollout.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Peer>,
    /// The step is for this network alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<Network>,
    /// What ovnkube may be configured with at this step.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ovnkube: Vec<OvnkubeConfig>,
    /// Hosts outside the cluster, to be probed too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outside: Vec<HostName>,
    /// After clamping for a decrease, how long to wait for connections to the outside that use the large size.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Span>")]
    pub linger: Option<Duration>,
    /// The machine addresses of the cluster's nodes, sent with `linger`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub inside: BTreeSet<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
}

impl MtuAction {
    pub fn covers(&self, network: Network) -> bool {
        self.only.is_none_or(|only| only == network)
    }

    /// The sizes that this step is about.
    pub fn own_sizes(&self) -> PerNetwork<Mtu> {
        self.to.iter().filter(|(network, _)| self.covers(**network)).map(|(on, mtu)| (*on, *mtu)).collect()
    }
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
    Bond,
    Vlan,
    /// The host's port on the Open vSwitch bridge that holds its uplink, such as br-ex.
    Gateway,
    Tunnel,
    /// The pods' bridge, or the host's port on it.
    Bridge,
    Pod,
    /// From a newer agent.
    #[serde(other)]
    Unknown,
}

impl Layer {
    pub fn network(self) -> Network {
        match self {
            Self::Nic | Self::Bond | Self::Vlan | Self::Gateway | Self::Unknown => Network::Machine,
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
    /// It may not go below this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floor: Option<Floor>,
    /// Set for a NIC whose driver resets it on an MTU change, or is not known not to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset: Option<Reset>,
}

impl Interface {
    pub fn target(&self, mtu: Mtu) -> u32 {
        self.floor.as_ref().map_or(0, |floor| floor.mtu).max(mtu.get())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Floor {
    pub mtu: u32,
    /// Another link that sits on it. With none, it already had room to spare beneath its VLAN.
    pub needed_by: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reset {
    pub driver: String,
    /// False for a driver that Sluice knows nothing about.
    pub is_certain: bool,
    /// Another member of its bond has a carrier.
    pub has_spare: bool,
}

/// Something other than Sluice that gives a link its MTU at boot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Owner {
    pub what: String,
    pub link: String,
    /// Absent when it states none that Sluice can read.
    pub mtu: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OvnFacts {
    /// What ovnkube's file says. Absent while ovnkube is not running.
    pub config: Option<OvnkubeConfig>,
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
    /// Set where the overlay is OVN-Kubernetes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ovn: Option<OvnFacts>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub owners: Vec<Owner>,
    /// How many there are of each kind of thing that keeps its own MTU.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub untouched: BTreeMap<String, usize>,
    /// What the last change left, for as long as the node is to keep it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub left_at: PerNetwork<Mtu>,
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

    /// The link that gives the network its size: the one with the node's address, or the overlay's lowest.
    pub fn main_link(&self, network: Network) -> Option<&Interface> {
        match network {
            Network::Machine => self.links_of(network).last(),
            Network::Overlay => self.links_of(network).next(),
        }
    }

    pub fn mtu(&self, network: Network) -> Option<u32> {
        self.main_link(network).map(|interface| interface.mtu)
    }

    /// Every MTU found on the network, pods included.
    pub fn sizes(&self, network: Network) -> impl Iterator<Item = u32> {
        let pods = self.pods.iter().filter(move |_| network == Network::Overlay).map(|pods| pods.mtu);
        self.links_of(network).map(|interface| interface.mtu).chain(pods)
    }

    /// Whether the node's own links are at `to`, whatever a newborn pod may have.
    pub fn links_at(&self, to: &PerNetwork<Mtu>) -> bool {
        to.iter().all(|(network, mtu)| self.links_of(*network).all(|link| link.mtu == link.target(*mtu)))
    }

    /// Whether a change to `to` would have nothing to do here.
    pub fn settled_at(&self, to: &PerNetwork<Mtu>) -> bool {
        self.clamp.is_empty() && self.departures_from(to).next().is_none()
    }

    /// Each link, or group of pods, that is not at `to`.
    fn departures_from(&self, to: &PerNetwork<Mtu>) -> impl Iterator<Item = String> {
        let links = self.interfaces.iter().filter_map(|link| {
            Some((&link.name as &dyn fmt::Display, link.mtu, link.target(*to.get(&link.layer.network())?)))
        });
        let overlay = to.get(&Network::Overlay);
        let pods =
            self.pods.iter().filter_map(move |it| Some((it as &dyn fmt::Display, it.mtu, overlay?.get())));
        let differing = links.chain(pods).filter(|(_, found, wanted)| found != wanted);
        differing.map(|(what, found, wanted)| format!("{what} at {found}, not {wanted}"))
    }

    /// How the node has moved from what the last change left.
    pub fn drift(&self) -> Vec<String> {
        self.departures_from(&self.left_at).collect()
    }
}
