//! The audit log records who did what.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::RolloutId;
use crate::schema::TimestampSchema;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    /// Ids count up, so a gap shows that entries are missing.
    pub id: u64,
    #[schemars(with = "TimestampSchema")]
    pub at: Timestamp,
    /// This is the name of a context or a node. A caller with no known key appears as its address, in brackets.
    pub by: String,
    /// The action has the name of its command, such as "pool pause".
    pub action: String,
    pub target: String,
    /// The detail shows the request, cut short if it is long. It never holds a credential.
    pub detail: String,
    /// This is the first rollout that the action started.
    pub rollout: Option<RolloutId>,
    /// An action that was refused has the reason here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
    /// This many refusals since the last stored one were dropped, as repeats or because they came too fast.
    #[serde(default, skip_serializing_if = "crate::wire::is_default")]
    pub omitted: u64,
}

crate::record::stored!(AuditEntry: "audit" by id);
