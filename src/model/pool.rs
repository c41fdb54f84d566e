//! A pool: nodes that pass the gate together.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::limit::Limit;
use super::name::{ClusterName, Labels, PoolName};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pool {
    pub name: PoolName,
    pub selector: Labels,
    pub max_unavailable: Limit,
    pub max_failures: Limit,
    pub drain: bool,
    pub pause: Option<Pause>,
    /// The cluster that it is taken from, if it was not set by hand.
    pub cluster: Option<ClusterName>,
    pub paused_in_cluster: bool,
}

impl Pool {
    pub fn new(name: PoolName) -> Self {
        Self {
            name,
            selector: Labels::default(),
            max_unavailable: Limit::Count(1),
            max_failures: Limit::Count(0),
            drain: false,
            pause: None,
            cluster: None,
            paused_in_cluster: false,
        }
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_some() || self.paused_in_cluster
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub by: String,
    pub reason: Option<String>,
    pub at: Timestamp,
}
