//! Who did what.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::RolloutId;
use crate::schema::TimestampSchema;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    /// Counts up, so a gap shows that entries are missing.
    pub id: u64,
    #[schemars(with = "TimestampSchema")]
    pub at: Timestamp,
    /// The name of a context or a node. A caller with no known key is its address, in brackets.
    pub by: String,
    /// As the command is called, such as "pool pause".
    pub action: String,
    pub target: String,
    /// What was asked for, cut short if it is long. It never holds a credential.
    pub detail: String,
    /// The first rollout that it started.
    pub rollout: Option<RolloutId>,
    /// Why it was refused, if it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
    /// How many refusals since the last such entry were not stored, as repeats or because they came too fast.
    #[serde(default, skip_serializing_if = "crate::wire::is_default")]
    pub omitted: u64,
}

crate::record::stored!(AuditEntry: "audit" by id);
