//! The data of an MTU change: what is wanted, and what nodes are told.

pub mod check;
mod facts;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::facts::*;
use crate::name::{ClusterName, NodeName};
use crate::number::read_leniently;
use crate::operator::OvnkubeConfig;
use crate::rollout::RolloutId;
use crate::schema::Span;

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
    /// The last one that this store knows to have changed it, or 0.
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
