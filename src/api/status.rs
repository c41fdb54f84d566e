//! Defines what an agent's socket answers.

use serde::{Deserialize, Serialize};

use crate::kinds::Facts;
use crate::name::{ClusterName, NodeName, RolloutId};
use crate::protocol::StepState;
use crate::trust::Fingerprint;

/// An agent's socket answers a `GET` of this path once it has been over every pod that exists.
pub const RECONCILED: &str = "/v1/reconciled";

/// An agent's socket gives this answer to `GET /v1/status`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentStatus {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub fingerprint: Fingerprint,
    pub enrolled: bool,
    pub connected: bool,
    /// This says why the coordinator cannot be reached, or does not accept this node.
    pub connection_problem: Option<String>,
    pub generation: u64,
    pub last_step: Option<StepView>,
    #[serde(flatten)]
    pub facts: Facts,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StepView {
    pub rollout: RolloutId,
    pub name: String,
    #[serde(flatten)]
    pub state: StepState,
}
