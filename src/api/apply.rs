//! Defines the files of `sluice apply`, and what applying them does.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::admin::RolloutState;
use crate::kinds::RolloutSpec;
use crate::kinds::pids::{KubeletConfig, PidLimit};
use crate::limit::Limit;
use crate::name::{ClusterName, ConfigName, Labels, PoolName, RolloutId};
use crate::number;
use crate::schema::DurationSchema;
use crate::window::Window;
use crate::wire::is_default;

pub const VERSION: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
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
    pub name: PoolName,
    pub selector: Option<Labels>,
    pub max_unavailable: Option<Limit>,
    pub max_failures: Option<Limit>,
    #[serde(default)]
    pub drain: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub delete_emptydir_data: bool,
    #[serde(default, deserialize_with = "number::lenient")]
    pub canaries: usize,
    #[serde(default)]
    pub windows: Vec<Window>,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub soak: Duration,
    #[serde(default)]
    pub require_approval: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfigSpec {
    pub name: ConfigName,
    pub cluster: Option<ClusterName>,
    pub pod_pids_limit: PidLimit,
    #[serde(default)]
    pub pools: Vec<PoolName>,
    #[serde(default)]
    pub allow_high_limit: bool,
    #[serde(default)]
    pub reboot: bool,
    #[serde(default)]
    pub force: bool,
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

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyRequest {
    pub manifest: Manifest,
    #[serde(default)]
    pub dry_run: bool,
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
    pub fn depends_on_reports(&self) -> bool {
        matches!(self.effect, Effect::Created | Effect::Changed) && self.kind != Kind::Pool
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
