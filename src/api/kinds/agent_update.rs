//! An agent update replaces the node's program with the one in an image.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::upgrade::ImageRef;
use crate::name::{NodeId, NodeRef, PoolName};
use crate::pacing::Pacing;
use crate::request::ChangeRequest;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AgentUpdateChange {
    pub image: ImageRef,
}

impl fmt::Display for AgentUpdateChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "agent update to {}", self.image)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AgentUpdateAction {
    /// With no image, the node goes back to the one that it had before the rollout.
    pub image: Option<ImageRef>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AgentUpdateFacts {
    /// The installer took the node's program from this image. A node that names none cannot be updated.
    pub image: Option<ImageRef>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AgentUpdateRequest {
    /// The image must be pinned by digest.
    pub image: ImageRef,
    #[serde(default)]
    pub pools: Vec<PoolName>,
    #[serde(default)]
    pub nodes: Vec<NodeRef>,
    #[serde(default)]
    pub pacing: Pacing,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AgentUpdatePlan {
    /// The pools are taken in this order.
    pub pools: Vec<PoolName>,
    /// These nodes get the new agent.
    pub nodes: Vec<NodeId>,
    pub warnings: Vec<String>,
}

impl ChangeRequest for AgentUpdateRequest {
    const ROUTE: &str = "agent-update";

    type Plan = AgentUpdatePlan;

    fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}
