//! A grant gives a role over the whole fleet, or over some clusters and pools.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::{ClusterPattern, PoolName};

/// A context that a login made has this before its user's name. No other context's name has a colon.
pub const USER_PREFIX: &str = "user:";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Admin,
    Operator,
    Approver,
    #[serde(rename = "read_only", alias = "viewer", alias = "read-only")]
    Viewer,
    Revoked,
}

impl Role {
    /// An operator and an approver can each view, and neither can do the other's work.
    pub fn includes(self, other: Self) -> bool {
        self != Self::Revoked && (self == Self::Admin || self == other || other == Self::Viewer)
    }

    pub fn in_words(self) -> String {
        if self == Self::Viewer { "viewer".into() } else { self.to_string() }
    }
}

/// A grant with neither `clusters` nor `pools` covers the whole fleet. An empty list covers nothing.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub role: Role,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clusters: Option<Vec<ClusterPattern>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pools: Option<Vec<PoolName>>,
}

impl Grant {
    pub fn over_fleet(role: Role) -> Self {
        Self { role, clusters: None, pools: None }
    }

    pub fn is_scoped(&self) -> bool {
        self.clusters.is_some() || self.pools.is_some()
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let clusters = self.clusters.iter().flatten().map(|it| format!("cluster {it}"));
        let scope =
            Vec::from_iter(clusters.chain(self.pools.iter().flatten().map(|it| format!("pool {it}"))));
        let role = self.role.in_words();
        match (self.is_scoped(), scope.is_empty()) {
            (false, _) => f.write_str(&role),
            (true, true) => write!(f, "{role} of nothing"),
            (true, false) => write!(f, "{role} of {}", scope.join(", ")),
        }
    }
}

crate::wire::display_as_json!(Role);
