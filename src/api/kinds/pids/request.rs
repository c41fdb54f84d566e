//! Defines the request for a pod PID limit, and its plan.

use clap::Args;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kinds::pids::{KubeletConfig, PidLimit, PidsFacts, PidsMax};
use crate::name::{ClusterName, ConfigName, NodeName, PoolName};
use crate::owner::Owned;
use crate::pacing::Pacing;
use crate::request::ChangeRequest;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ConfigVerb {
    Create,
    Edit,
    Delete,
}

/// In an edit, a field that is left out stays as it is.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KubeletConfigRequest {
    pub verb: ConfigVerb,
    /// A config with no cluster covers its pools in every cluster.
    pub cluster: Option<ClusterName>,
    pub name: Option<ConfigName>,
    pub pod_pids_limit: Option<PidLimit>,
    #[serde(default)]
    pub allow_high_limit: bool,
    /// An empty list stands for all workers.
    pub pools: Option<Vec<PoolName>>,
    #[serde(default)]
    pub options: RolloutOptions,
}

impl KubeletConfigRequest {
    pub fn deletion(cluster: Option<ClusterName>, name: ConfigName, options: RolloutOptions) -> Self {
        let (verb, name) = (ConfigVerb::Delete, Some(name));
        Self { verb, cluster, name, pod_pids_limit: None, allow_high_limit: false, pools: None, options }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema, Args)]
#[serde(default, deny_unknown_fields)]
pub struct RolloutOptions {
    /// Also drain and reboot each node, so that its kubelet loads the limit
    #[arg(long)]
    pub reboot: bool,
    /// Go on even if a running pod already uses more
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    #[serde(skip_serializing_if = "Pacing::is_usual")]
    pub pacing: Pacing,
    #[arg(skip)]
    pub dry_run: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct KubeletConfigPlan {
    /// A deletion leaves no config.
    pub config: Option<KubeletConfig>,
    pub reboot: bool,
    pub nodes: Vec<LimitChange>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct LimitChange {
    pub pool: PoolName,
    /// The cluster is named only for a config that spans clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterName>,
    pub node: NodeName,
    pub pods: usize,
    pub old_limit: Option<PidsMax>,
    pub new_limit: Option<PidsMax>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct KubeletConfigView {
    #[serde(flatten)]
    pub config: Owned<KubeletConfig>,
    pub nodes: Vec<CoveredNode>,
    pub conflicts: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CoveredNode {
    /// The cluster is named only for a config that spans clusters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterName>,
    pub node: NodeName,
    pub pool: Option<PoolName>,
    #[serde(flatten)]
    pub pids: PidsFacts,
}

impl KubeletConfigPlan {
    pub fn headline(&self) -> String {
        self.config.as_ref().map_or("Config: deleted".into(), |config| {
            let KubeletConfig { name, pod_pids_limit: limit, .. } = config;
            format!("Config \"{name}\": {limit} PIDs a pod, for {} in {}", config.scope(), config.clusters())
        })
    }

    pub fn effect(&self) -> &'static str {
        match self.reboot {
            _ if self.nodes.is_empty() => "No node has to change now.",
            true => {
                "Each of these nodes will reboot, max_unavailable of a pool at a time. Every pod on it is evicted or \
                 restarted, and an application with one replica will be down meanwhile."
            }
            false => "Running pods get the limit at once. No pod, kubelet or node restarts.",
        }
    }
}

impl ChangeRequest for KubeletConfigRequest {
    const ROUTE: &str = "kubeletconfigs";
    type Plan = KubeletConfigPlan;

    fn is_dry_run(&self) -> bool {
        self.options.dry_run
    }
}

crate::wire::display_as_json!(ConfigVerb);
