//! Asking for an MTU change, and its plan.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::RolloutView;
use crate::mtu::{HostName, Layer, Mtu, Strategy, is_default};
use crate::name::{ClusterName, NodeName, NodeRef, PoolName};
use crate::rollout::Pacing;
use crate::schema::Span;
use crate::window::Window;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MtuRequest {
    /// With none, the change covers every cluster that has a node in `pools`.
    pub cluster: Option<ClusterName>,
    pub machine: Option<Mtu>,
    pub overlay: Option<Mtu>,
    #[serde(default)]
    pub pools: Vec<PoolName>,
    #[serde(default)]
    pub pause_before: Vec<PoolName>,
    #[serde(default)]
    pub skip: Vec<NodeRef>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub strategy: Strategy,
    /// Hosts outside the cluster that must carry the new size too.
    #[serde(default, skip_serializing_if = "is_default")]
    pub probe: Vec<HostName>,
    /// On a decrease, how long a node waits for connections to the outside that use the large size.
    #[serde(default, with = "humantime_serde", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Span>")]
    pub connection_wait: Option<Duration>,
    /// Go ahead where someone else owns a link's MTU.
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
    #[serde(default, skip_serializing_if = "Pacing::is_usual")]
    pub pacing: Pacing,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MtuReply {
    pub plan: MtuPlanView,
    /// Absent for a dry run, and when there is nothing to do.
    pub rollout: Option<RolloutView>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct MtuPlanView {
    pub cluster: Option<ClusterName>,
    /// Empty when there is nothing to do.
    pub phases: Vec<PhaseView>,
    pub pools: Vec<PoolName>,
    pub interfaces: Vec<InterfaceChange>,
    /// The most that one node takes.
    #[serde(default)]
    pub reboots: usize,
    /// What workloads will notice.
    #[serde(default)]
    pub outages: Vec<String>,
    #[serde(default)]
    pub windows: Vec<WindowNeed>,
    #[serde(default)]
    pub keeps_old_mtu: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct WindowNeed {
    pub pool: PoolName,
    /// How often the change comes to the pool. Every other pool has its turn in between.
    pub turns: usize,
    /// How many groups of `max_unavailable` nodes make a turn.
    pub rounds: usize,
    /// How much of a window must be left for a round to start.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Span")]
    pub at_least: Duration,
    pub windows: Vec<Window>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PhaseView {
    pub name: String,
    pub steps: Vec<String>,
    pub disruptive: bool,
    pub barrier: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct InterfaceChange {
    pub pool: PoolName,
    /// Only in a change that spans clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterName>,
    pub node: NodeName,
    pub interface: String,
    pub layer: Layer,
    pub old_mtu: u32,
    pub new_mtu: u32,
}
