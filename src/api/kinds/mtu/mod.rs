//! The data of an MTU change: what is wanted, and what nodes are told.

pub mod check;
mod facts;
mod host_name;
pub mod operator;
pub mod request;
mod size;

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::facts::*;
pub use self::host_name::HostName;
pub use self::size::*;
use crate::kinds::mtu::operator::OvnkubeConfig;
use crate::name::{ClusterName, NodeName, RolloutId};
use crate::schema::DurationSchema;
use crate::wire::is_default;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    /// On running nodes, with no reboot
    #[default]
    Live,
    /// By the vendor's procedure, with its reboots, one MachineConfigPool at a time. It needs no agents
    Mco,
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
    #[schemars(with = "Option<DurationSchema>")]
    #[serde(rename = "linger")]
    pub connection_wait: Option<Duration>,
    /// The machine addresses of the cluster's nodes, sent with `connection_wait`.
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

crate::record::stored!(MtuSetting: "mtu" by cluster);
