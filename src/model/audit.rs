//! Who did what.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rollout::RolloutId;
use super::schema::Moment;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    /// Counts up, so a gap shows that entries are missing.
    pub id: u64,
    #[schemars(with = "Moment")]
    pub at: Timestamp,
    /// The name of a context.
    pub by: String,
    /// As the command is called, such as "pool pause".
    pub action: String,
    pub target: String,
    /// What was asked for, cut short if it is long. It never holds a credential.
    pub detail: String,
    /// The first rollout that it started.
    pub rollout: Option<RolloutId>,
}
