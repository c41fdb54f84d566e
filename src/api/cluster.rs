//! A cluster whose Kubernetes API the coordinator watches, and what it sees there.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limit::Limit;
use crate::name::{ClusterName, Labels, NodeName, PoolName};
use crate::trust::Fingerprint;

/// Has no `Debug`, since it holds credentials.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Access {
    /// One context, with every file that it names embedded.
    Kubeconfig { text: String },
    /// The service account of the coordinator's own pod.
    InCluster,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterRecord {
    pub name: ClusterName,
    pub access: Access,
    /// Set when pools come from Cluster API, and not from MachineConfigPools.
    pub node_pools: Option<NodePoolSource>,
    pub added_at: Timestamp,
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodePoolSource {
    /// To the management cluster.
    pub access: Access,
    pub namespace: String,
    pub cluster: String,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Observation {
    pub nodes: BTreeMap<NodeName, ObservedNode>,
    pub pools: Vec<ObservedPool>,
    /// The KubeletConfigs that set podPidsLimit, with the pools that they apply to.
    pub pid_configs: Vec<(String, Vec<PoolName>)>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ObservedNode {
    /// More than one is a conflict that the Machine Config Operator refuses too.
    pub pools: Vec<PoolName>,
    pub control_plane: bool,
    pub unavailable: Option<Unavailable>,
    pub cordoned_by_sluice: bool,
    pub schedulable: bool,
    /// The boot in which the kubelet last posted its status.
    pub boot_id: String,
    /// The key that the node's agent has put there.
    pub key: Option<Fingerprint>,
    pub labels: Labels,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ObservedPool {
    pub name: PoolName,
    /// Absent when the source has no such notion, and the pool's own value holds.
    pub max_unavailable: Option<Limit>,
    /// By someone other than Sluice.
    pub paused: bool,
    /// Sluice holds it paused for a rollout, and will give it back as it was.
    pub is_held: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unavailable {
    Updating,
    NotReady,
    Cordoned,
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Updating => "being updated by the Machine Config Operator",
            Self::NotReady => "NotReady",
            Self::Cordoned => "cordoned",
        })
    }
}

crate::record::stored!(ClusterRecord: "cluster" by name);
