//! Defines the request for an MTU change, and its plan.

use std::time::Duration;

use clap::Args;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kinds::mtu::{HostName, Layer, Mtu, Strategy};
use crate::name::{ClusterName, NodeName, NodeRef, PoolName};
use crate::pacing::Pacing;
use crate::request::ChangeRequest;
use crate::schema::DurationSchema;
use crate::window::Window;
use crate::wire::is_default;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema, Args)]
#[serde(deny_unknown_fields)]
pub struct MtuRequest {
    #[serde(flatten)]
    #[command(flatten)]
    pub spec: MtuSpec,
    /// All of the cluster's pools, in the order to change them [default: by name, control plane last]
    #[serde(default)]
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pub pools: Vec<PoolName>,
    #[serde(default, skip_serializing_if = "Pacing::is_usual")]
    #[command(flatten)]
    pub pacing: Pacing,
    #[serde(default)]
    #[arg(skip)]
    pub dry_run: bool,
}

impl ChangeRequest for MtuRequest {
    const ROUTE: &str = "mtu";
    type Plan = MtuPlanView;

    fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}

// Each field is at once a flag of `sluice mtu set`, a key of an apply file and a field of the request.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema, Args)]
#[serde(deny_unknown_fields)]
pub struct MtuSpec {
    /// The cluster to change [default: every cluster that has a node in --pools]
    #[arg(long, required_unless_present = "pools")]
    pub cluster: Option<ClusterName>,
    /// The MTU of the nodes' own network
    #[arg(long, value_name = "N", required_unless_present = "overlay")]
    pub machine: Option<Mtu>,
    /// The MTU of the pod network
    #[arg(long, value_name = "N")]
    pub overlay: Option<Mtu>,
    /// Pause each of these pools when its turn to resize comes, until `sluice pool resume`
    #[serde(default, skip_serializing_if = "is_default")]
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pub pause_before: Vec<PoolName>,
    /// Leave a node out, and accept that its packets may be lost; may be repeated
    #[serde(default)]
    #[arg(long, value_delimiter = ',', value_name = "NODE")]
    pub skip: Vec<NodeRef>,
    /// How to make the change
    #[serde(default, skip_serializing_if = "is_default")]
    #[arg(long, value_enum, default_value_t)]
    pub strategy: Strategy,
    /// A host outside the cluster that must carry the new size too, such as a gateway; may be repeated
    #[serde(default, skip_serializing_if = "is_default")]
    #[arg(long, value_delimiter = ',', value_name = "HOST")]
    pub probe: Vec<HostName>,
    /// On a decrease, how long each node waits for connections whose outside host cannot be told the new size [default: 30s]
    #[serde(default, with = "humantime_serde", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<DurationSchema>")]
    #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
    pub connection_wait: Option<Duration>,
    /// Go ahead even where a MachineConfig, a policy or a kernel argument gives a link another MTU, where a
    /// connection from an outside host would stall, or where a localnet network would grow
    #[serde(default, skip_serializing_if = "is_default")]
    #[arg(long)]
    pub force: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct MtuPlanView {
    pub cluster: Option<ClusterName>,
    /// A plan has no phases when there is nothing to do.
    pub phases: Vec<PhaseView>,
    pub pools: Vec<PoolName>,
    pub interfaces: Vec<InterfaceChange>,
    /// No node reboots more often than this.
    #[serde(default)]
    pub reboots: usize,
    /// Workloads will notice these outages.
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
    /// The change comes to the pool this many times. Every other pool has its turn in between.
    pub turns: usize,
    /// A turn takes this many groups of `max_unavailable` nodes.
    pub rounds: usize,
    /// This much of a window must be left for a round to start.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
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
    /// The cluster is named only in a change that spans clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterName>,
    pub node: NodeName,
    pub interface: String,
    pub layer: Layer,
    pub old_mtu: u32,
    pub new_mtu: u32,
}
