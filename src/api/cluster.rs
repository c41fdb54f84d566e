//! Describes a cluster whose Kubernetes API the coordinator watches, and what the coordinator sees there.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limit::Limit;
use crate::name::{ClusterName, Labels, NodeName, PoolName};
use crate::trust::Fingerprint;

/// These are the credentials for a cluster's API. The type has no `Debug`, so that no log shows them.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Access {
    /// The kubeconfig has one context, and every file that it names is embedded.
    Kubeconfig { text: String },
    /// The coordinator uses the service account of its own pod.
    InCluster,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ClusterRecord {
    pub name: ClusterName,
    pub access: Access,
    /// If this is set, pools come from Cluster API and not from MachineConfigPools.
    pub node_pools: Option<NodePoolSource>,
    /// If this is set, pools come from the Nodes' NodePool labels.
    #[serde(default, skip_serializing_if = "crate::wire::is_default")]
    pub hypershift: bool,
    pub added_at: Timestamp,
}

impl ClusterRecord {
    pub fn has_machine_config_pools(&self) -> bool {
        self.node_pools.is_none() && !self.hypershift
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodePoolSource {
    /// These credentials are for the management cluster.
    pub access: Access,
    pub namespace: String,
    pub cluster: String,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Observation {
    pub nodes: BTreeMap<NodeName, ObservedNode>,
    pub pools: Vec<ObservedPool>,
    /// These KubeletConfigs set podPidsLimit. Each comes with the pools that it applies to.
    pub pid_configs: Vec<(String, Vec<PoolName>)>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct ObservedNode {
    /// A node in more than one pool is a conflict, which the Machine Config Operator refuses too.
    pub pools: Vec<PoolName>,
    pub control_plane: bool,
    pub unavailable: Option<Unavailable>,
    pub cordoned_by_sluice: bool,
    pub schedulable: bool,
    /// The kubelet last posted its status in this boot.
    pub boot_id: String,
    /// The node's agent has put this key's fingerprint on its Node.
    pub key: Option<Fingerprint>,
    pub labels: Labels,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ObservedPool {
    pub name: PoolName,
    /// Where the cluster states no limit, the pool's own value holds.
    pub max_unavailable: Option<Limit>,
    /// Someone other than Sluice has paused the pool.
    pub paused: bool,
    /// Sluice holds the pool paused for a rollout, and will give it back as it was.
    pub is_held: bool,
}

impl ObservedPool {
    /// Makes a pool of which the cluster knows only the name.
    pub fn named(name: PoolName) -> Self {
        Self { name, max_unavailable: None, paused: false, is_held: false }
    }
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
