//! A pool is a set of nodes that pass the gate together.

use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::limit::Limit;
use crate::name::{ClusterName, Labels, PoolName};
use crate::schema::{DurationSchema, TimestampSchema};
use crate::window::Window;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pool {
    pub name: PoolName,
    pub selector: Labels,
    pub max_unavailable: Limit,
    pub max_failures: Limit,
    pub drain: bool,
    #[serde(flatten)]
    pub eviction: Eviction,
    /// This many nodes take a change first, before the rest of the pool.
    #[serde(default)]
    pub canaries: usize,
    /// A pool with no windows may start disruptive steps at any time.
    #[serde(default)]
    pub windows: Vec<Window>,
    /// The next pool waits this long after this one has taken a change.
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub soak: Duration,
    #[serde(default)]
    pub require_approval: bool,
    pub pause: Option<Pause>,
    /// The pool is taken from this cluster. A pool that was set by hand has none.
    pub cluster: Option<ClusterName>,
    pub paused_in_cluster: bool,
    /// This object of the hub cluster has `spec.paused` set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused_by_object: Option<String>,
}

/// These options let a drain evict pods although something is lost with them. The names are those of `oc adm drain`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Eviction {
    /// A drain may evict pods that no controller would make again.
    pub force: bool,
    /// A drain may evict pods that have an emptyDir volume.
    pub delete_emptydir_data: bool,
}

impl Pool {
    pub fn new(name: PoolName) -> Self {
        Self {
            name,
            selector: Labels::default(),
            max_unavailable: Limit::Count(1),
            max_failures: Limit::Count(0),
            drain: false,
            eviction: Eviction::default(),
            canaries: 0,
            windows: Vec::new(),
            soak: Duration::ZERO,
            require_approval: false,
            pause: None,
            cluster: None,
            paused_in_cluster: false,
            paused_by_object: None,
        }
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused_in_sluice() || self.paused_in_cluster
    }

    pub fn is_paused_in_sluice(&self) -> bool {
        self.pause.is_some() || self.paused_by_object.is_some()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pause {
    pub by: String,
    pub reason: Option<String>,
    #[schemars(with = "TimestampSchema")]
    pub at: Timestamp,
}

impl Pause {
    /// A restore pauses pools under this name, which no context can have.
    pub const BY_RESTORE: &str = "(restore)";
}

crate::record::stored!(Pool: "pool" by name);
