//! What an agent's socket answers.

use serde::{Deserialize, Serialize};

use crate::kinds::Facts;
use crate::name::{ClusterName, NodeName, RolloutId};
use crate::protocol::StepState;
use crate::trust::Fingerprint;

/// `GET /v1/status` on an agent's socket.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentStatus {
    pub cluster: ClusterName,
    pub node: NodeName,
    pub fingerprint: Fingerprint,
    pub enrolled: bool,
    pub connected: bool,
    /// Why the coordinator cannot be reached, or does not take this node.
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
