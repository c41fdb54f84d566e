//! Defines the files of `sluice apply`, and what applying them does.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::admin::RolloutState;
use crate::kinds::RolloutSpec;
use crate::kinds::pids::request::{ConfigVerb, KubeletConfigRequest, RolloutOptions};
use crate::kinds::pids::{KubeletConfig, PidLimit};
use crate::limit::Limit;
use crate::name::{ApplysetName, ClusterName, ConfigName, Labels, PoolName, RolloutId};
use crate::number;
use crate::owner::Item;
use crate::schema::DurationSchema;
use crate::window::Window;
use crate::wire::is_default;

pub const VERSION: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    /// The version of the file's format, which is 1
    #[serde(deserialize_with = "number::optional", skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    pub pools: Vec<PoolSpec>,
    pub kubeletconfigs: Vec<ConfigSpec>,
    pub rollouts: Vec<RolloutSpec>,
}

/// A key that is left out takes its default. A file cannot pause or resume a pool.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolSpec {
    /// The pool's name. A pool that is taken from a cluster is CLUSTER/POOL
    pub name: PoolName,
    /// The labels that its nodes all have
    pub selector: Option<Labels>,
    /// How many nodes may be in a disruptive step or offline at once, as a count or a percentage [default: 1]
    pub max_unavailable: Option<Limit>,
    /// How many nodes may fail before a rollout halts, as a count or a percentage [default: 0]
    pub max_failures: Option<Limit>,
    /// Cordon each node and evict its pods before a disruptive step
    #[serde(default)]
    pub drain: bool,
    /// Let a drain evict pods that no controller would make again
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
    /// Let a drain evict pods that have an emptyDir volume, whose data is then lost
    #[serde(default, skip_serializing_if = "is_default")]
    pub delete_emptydir_data: bool,
    /// How many nodes take a change before the rest
    #[serde(default, deserialize_with = "number::lenient")]
    pub canaries: usize,
    /// When disruptive steps may run, such as "Mon-Fri 22:00-04:00 Europe/Paris" [default: at any time]
    #[serde(default)]
    pub windows: Vec<Window>,
    /// How long the next pool waits after this one has taken a change, such as "30m"
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub soak: Duration,
    /// Wait for `sluice rollout approve` before each change
    #[serde(default)]
    pub require_approval: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfigSpec {
    /// The config's name within its cluster
    pub name: ConfigName,
    /// The cluster that it covers [default: every cluster that has a node in its pools]
    pub cluster: Option<ClusterName>,
    /// How many processes and threads one pod may have
    pub pod_pids_limit: PidLimit,
    /// The pools that it covers [default: all of the cluster's workers]
    #[serde(default)]
    pub pools: Vec<PoolName>,
    /// Allow a limit above 16384
    #[serde(default)]
    pub allow_high_limit: bool,
    /// Also drain and reboot each node when the limit changes, so that its kubelet loads it
    #[serde(default)]
    pub reboot: bool,
    /// Go on even if a running pod already uses more
    #[serde(default)]
    pub force: bool,
}

impl ConfigSpec {
    pub fn item(&self) -> Item {
        Item::Kubeletconfig(self.cluster.clone(), self.name.clone())
    }

    pub fn request(&self, verb: ConfigVerb) -> KubeletConfigRequest {
        KubeletConfigRequest {
            verb,
            cluster: self.cluster.clone(),
            name: Some(self.name.clone()),
            pod_pids_limit: Some(self.pod_pids_limit),
            allow_high_limit: self.allow_high_limit,
            pools: Some(self.pools.clone()),
            options: RolloutOptions { reboot: self.reboot, force: self.force, ..RolloutOptions::default() },
        }
    }
}

/// This record keeps the last time that a rollout of this name was started from a file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub spec: RolloutSpec,
    pub at: Timestamp,
    /// The rollout named in `after` was applied at this time. When that one runs again, so does this one.
    pub follows: Option<Timestamp>,
    /// No rollout starts when there is nothing to do.
    pub rollout: Option<RolloutId>,
}

/// This record keeps the config that was last asked for, if that change was undone.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UndoneConfig(pub KubeletConfig);

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyRequest {
    pub manifest: Manifest,
    #[serde(default)]
    pub dry_run: bool,
    /// The pools and kubelet configs that this request makes belong to this set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub applyset: ApplysetName,
    /// The set's pools and kubelet configs are deleted if the manifest does not list them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub prune: bool,
    /// If this is given, only these are pruned. Each is the `KIND/NAME` of an earlier outcome.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prune_only: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Pool,
    Kubeletconfig,
    Rollout,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Unchanged,
    Created,
    Changed,
    Deleted,
    /// Another rollout has to end first, or the item has no nodes yet. Nothing is queued: a later apply takes it up.
    Waiting,
    /// This same config was tried, and its rollout was undone. It is not tried again until it is edited.
    Undone,
}

/// An outcome says what applying did to one item of a file, or would do.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ItemOutcome {
    pub kind: Kind,
    pub name: String,
    pub effect: Effect,
    pub before: Option<Value>,
    /// This is null for an item that is pruned.
    pub after: Value,
    /// The item started this rollout, now or earlier, or is waiting for it.
    pub rollout: Option<RolloutBrief>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolloutBrief {
    pub id: RolloutId,
    pub change: String,
    pub state: RolloutState,
    pub nodes: usize,
}

impl ItemOutcome {
    pub fn is_change(&self) -> bool {
        matches!(self.effect, Effect::Created | Effect::Changed | Effect::Deleted)
    }

    pub fn is_pruned(&self) -> bool {
        self.after.is_null()
    }

    pub fn depends_on_reports(&self) -> bool {
        self.is_change() && self.kind != Kind::Pool
    }

    pub fn starts_a_rollout(&self) -> bool {
        self.depends_on_reports() && self.rollout.is_some()
    }
}

crate::wire::display_as_json!(Kind, Effect);

crate::record::stored!(Applied: "applied" by spec.name);

impl crate::record::Record for UndoneConfig {
    const KIND: &'static str = "undone";

    fn key(&self) -> String {
        self.0.key()
    }
}

#[test]
fn the_committed_schema_of_files_is_current() {
    // Draft 7 is the newest that the usual YAML and TOML language servers both read.
    let mut schema =
        schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<Manifest>();
    schema.insert("title".into(), "A file for `sluice apply`".into());
    sluice_formats::assert_is_committed("docs/apply.schema.json", &format!("{:#}\n", schema.as_value()));
}
