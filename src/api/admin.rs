//! Defines what administrators ask of the coordinator, and what they get back.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::cluster::{Access, NodePoolSource};
use crate::grant::{Grant, Role};
use crate::kinds::{Change, Facts};
use crate::limit::Limit;
use crate::name::{
    ClusterName, ClusterPattern, ContextName, Labels, NodeId, NodeName, NodeRef, PoolName, RolloutId,
    RolloutName,
};
use crate::node::PastRun;
use crate::pool::Pool;
use crate::request::ChangeRequest;
use crate::rollout::{Progress, Undo};
use crate::schema::{DurationSchema, TimestampSchema};
use crate::summary::{Estimate, Summary};
use crate::trust::Fingerprint;
use crate::window::Window;

/// This header holds a list's cursor while more pages follow.
pub const NEXT_PAGE: &str = "sluice-next";
/// The rollouts that ended last are recent, up to this many of admins' and as many catch-ups.
pub const RECENT_ROLLOUTS: usize = 50;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TokenRequest {
    #[serde(with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub ttl: Duration,
    pub uses: Option<u32>,
    /// A token with no cluster enrols only the first node of a cluster that is not known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterPattern>,
    /// Each node that the token enrols gets these labels, and may ask for no others.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewToken {
    pub token: String,
    #[schemars(with = "TimestampSchema")]
    pub expires_at: Timestamp,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApproveRequest {
    pub fingerprint: Option<Fingerprint>,
    #[serde(default)]
    pub labels: Labels,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LabelRequest {
    pub set: Labels,
    pub remove: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct InventoryReply {
    /// This many nodes were waiting, and are now enrolled.
    pub enrolled: usize,
    /// This many nodes will be enrolled when they ask.
    pub approved: usize,
    pub already_enrolled: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClusterRequest {
    pub access: Access,
    pub node_pools: Option<NodePoolSource>,
    /// Pools come from the label that HyperShift gives the nodes of each NodePool.
    #[serde(default, skip_serializing_if = "crate::wire::is_default")]
    pub hypershift: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClusterView {
    pub name: ClusterName,
    pub connected: bool,
    pub problem: Option<String>,
    pub nodes: usize,
    pub without_agent: Vec<NodeName>,
    pub pools: Vec<PoolName>,
    #[schemars(with = "TimestampSchema")]
    pub added_at: Timestamp,
    pub warnings: Vec<String>,
}

/// A field that is left out stays as it is.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolRequest {
    pub selector: Option<Labels>,
    pub max_unavailable: Option<Limit>,
    pub max_failures: Option<Limit>,
    pub drain: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delete_emptydir_data: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canaries: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub windows: Option<Vec<Window>>,
    #[serde(default, with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<DurationSchema>")]
    pub soak: Option<Duration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require_approval: Option<bool>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ContextRequest {
    pub name: ContextName,
    pub role: Role,
    /// With neither `clusters` nor `pools`, the role covers the whole fleet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clusters: Option<Vec<ClusterPattern>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pools: Option<Vec<PoolName>>,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub ttl: Duration,
    /// The signing request proves that the caller holds the key. Nothing else in it is used.
    pub csr: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LoginRequest {
    /// This is the user's bearer token for the hub cluster. The coordinator does not keep it.
    pub token: String,
    pub csr: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct NewContext {
    #[serde(flatten)]
    pub context: ContextView,
    pub certificate: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DashboardLink {
    /// The link lets one browser in, with the roles of the context that asked for it.
    pub url: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RevokedContext {
    #[serde(flatten)]
    pub context: ContextView,
    /// The revoked context had issued these, directly or through others.
    #[serde(default)]
    pub also_revoked: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ContextView {
    pub name: String,
    /// This is the highest role among the grants.
    pub role: Role,
    #[serde(default)]
    pub grants: Vec<Grant>,
    pub fingerprint: Fingerprint,
    /// A coordinator's own admin.toml has no issuer and no expiry.
    pub issued_by: Option<String>,
    #[schemars(with = "Option<TimestampSchema>")]
    pub expires_at: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfirmRequest {
    /// An empty list stands for all nodes that have not reported since the restore.
    pub nodes: Vec<NodeRef>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeFilter {
    pub cluster: Option<ClusterName>,
    pub pool: Option<PoolName>,
    /// A brief list leaves out each node's facts.
    pub brief: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RolloutFilter {
    /// The list has only the open rollouts, and the 50 that ended last. Catch-ups are counted apart.
    pub recent: bool,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AbortOptions {
    /// The undo goes ahead even outside maintenance windows.
    pub now: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolApproval {
    /// An empty list stands for the pools that are waiting now.
    #[serde(default)]
    pub pools: Vec<PoolName>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolloutReport {
    pub id: RolloutId,
    pub change: String,
    pub state: RolloutState,
    #[schemars(with = "TimestampSchema")]
    pub started_at: Timestamp,
    #[schemars(with = "Option<TimestampSchema>")]
    pub ended_at: Option<Timestamp>,
    /// Only a rollout that is moving has an estimate, once a node has finished a step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Estimate>,
    #[serde(flatten)]
    pub summary: Summary,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PauseRequest {
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SkipRequest {
    pub node: NodeRef,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeState {
    /// The node has asked to enrol, and waits for `node approve`.
    Pending,
    /// The node's key is approved, and the node has not enrolled yet.
    Approved,
    Unknown,
    Online,
    Offline,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeView {
    pub cluster: ClusterName,
    pub name: NodeName,
    pub state: NodeState,
    pub fingerprint: Fingerprint,
    pub labels: Labels,
    pub pool: Option<PoolName>,
    /// This step is in flight on the node.
    pub step: Option<String>,
    pub rollouts: Vec<RolloutId>,
    /// One of the node's rollouts has steps left for it.
    #[serde(default)]
    pub has_steps_left: bool,
    pub facts: Option<Arc<Facts>>,
    pub problems: Vec<String>,
    /// These rollouts were the last to end on the node, oldest first. A list of nodes leaves them out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<PastRun>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct PoolView {
    #[serde(flatten)]
    pub pool: Pool,
    pub paused: bool,
    pub nodes: usize,
    /// This counts the nodes that are in a disruptive step or offline.
    pub unavailable: usize,
    /// This object of the hub cluster owns the pool.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutState {
    Running,
    Halted,
    Undoing,
    Succeeded,
    /// The rollout ran to its end, with failures that the pools' budgets allowed.
    Failed,
    RolledBack,
    Aborted,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutView {
    pub id: RolloutId,
    #[serde(default)]
    pub name: Option<RolloutName>,
    pub change: Change,
    pub state: RolloutState,
    /// This is the earliest phase that a node has yet to finish.
    pub phase: Option<String>,
    /// Once a rollout is being undone, these are the phases of the undo.
    pub phases: Vec<String>,
    #[serde(flatten)]
    pub progress: Progress,
    pub waiting_for: Vec<Wait>,
    pub undo: Option<Undo>,
    pub started_by: String,
    #[schemars(with = "TimestampSchema")]
    pub started_at: Timestamp,
    #[schemars(with = "Option<TimestampSchema>")]
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Wait {
    pub reason: String,
    /// This command would move the rollout on. A rollout that will move by itself has none.
    pub command: Option<String>,
}

impl Wait {
    pub fn approval(id: RolloutId, pool: &PoolName) -> String {
        format!("sluice rollout approve {id} {pool}")
    }
}

impl RolloutState {
    pub fn in_words(self) -> String {
        self.to_string().replace('_', " ")
    }
}

impl NodeView {
    pub fn id(&self) -> NodeId {
        NodeId { cluster: self.cluster.clone(), name: self.name.clone() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct ChangeReply<R: ChangeRequest> {
    pub plan: R::Plan,
    /// No rollout starts for a dry run, or when no node has to change.
    pub rollout: Option<RolloutView>,
}

/// The reply to an `MtuRequest` is called `MtuReply` in the OpenAPI document, and so on for each kind.
impl<R: ChangeRequest> JsonSchema for ChangeReply<R> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        R::schema_name().replace("Request", "Reply").into()
    }

    fn json_schema(schemas: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let (plan, rollout) =
            (schemas.subschema_for::<R::Plan>(), schemas.subschema_for::<Option<RolloutView>>());
        schemars::json_schema!({"type": "object", "properties": {"plan": plan, "rollout": rollout}, "required": ["plan"]})
    }
}

crate::wire::display_as_json!(NodeState, RolloutState);
