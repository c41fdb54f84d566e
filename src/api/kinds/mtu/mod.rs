//! Defines the data of an MTU change: what is wanted, and what nodes are told.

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
    /// A change to the clusters of some pools has no one cluster, and lists them in `groups`.
    pub cluster: Option<ClusterName>,
    pub to: PerNetwork<Mtu>,
    /// The nodes had these MTUs at the start. A network on which they disagreed is left out.
    pub from: PerNetwork<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<MtuGroup>,
    #[serde(default)]
    pub strategy: Strategy,
    /// A forced change goes ahead where someone else owns a link's MTU, or where a connection would stall.
    #[serde(default)]
    pub force: bool,
    /// These secondary and user-defined networks state no MTU, so they have the overlay's.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub overlay_networks: BTreeSet<String>,
}

/// A group holds the clusters that start from the same sizes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuGroup {
    pub clusters: BTreeSet<ClusterName>,
    pub from: PerNetwork<u32>,
    pub clamp: PerNetwork<u32>,
}

impl MtuChange {
    pub fn moves_overlay(&self) -> bool {
        self.to.get(&Network::Overlay).is_some_and(|to| self.from.get(&Network::Overlay) != Some(&to.get()))
    }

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

/// A node that joins the cluster or returns later is brought to these MTUs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuSetting {
    pub cluster: ClusterName,
    pub mtu: PerNetwork<Mtu>,
    /// This is the last rollout that the store knows to have changed the setting, or 0.
    pub rollout: RolloutId,
    #[serde(default)]
    pub force: bool,
    /// These secondary and user-defined networks had the overlay's MTU when that last changed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub overlay_networks: BTreeSet<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MtuStep {
    #[default]
    Check,
    Clamp,
    Resize,
    /// The node restarts ovnkube, unless that has already started with the wanted MTUs.
    Reload,
    Probe,
    Restore,
    Release,
    /// A newer coordinator has sent a step that this release does not know.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MtuAction {
    pub step: MtuStep,
    pub to: PerNetwork<Mtu>,
    /// The clamp is the smallest MTU, old or new, of any node, so every link carries it throughout.
    pub clamp: PerNetwork<u32>,
    /// The peers are filled in when the order is sent, since nodes come and go during a rollout.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Peer>,
    /// The step is for this network alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<Network>,
    /// At this step, ovnkube may have any of these configurations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ovnkube: Vec<OvnkubeConfig>,
    /// These hosts outside the cluster are probed too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub outside: Vec<HostName>,
    /// After clamping for a decrease, the node waits this long for connections whose outside host keeps the large size.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<DurationSchema>")]
    #[serde(rename = "linger")]
    pub connection_wait: Option<Duration>,
    /// These are the machine addresses of the cluster's nodes. They are sent only when the node has to wait for
    /// connections.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub inside: BTreeSet<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
    /// Nobody watches a catch-up, so a connection that would stall does not stop it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_catch_up: bool,
    /// Pods' ports on these secondary and user-defined networks change with the overlay.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub overlay_networks: BTreeSet<String>,
}

impl MtuAction {
    pub fn covers(&self, network: Network) -> bool {
        self.only.is_none_or(|only| only == network)
    }

    /// Returns the sizes that this step is about.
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
