//! Defines what the coordinator needs from each kind of change.

use std::collections::BTreeMap;
use std::time::Duration;

use sluice_api::cluster::ClusterRecord;
use sluice_api::diagnosis::{Check, DiagnosedNode};
use sluice_api::kinds::Facts;
use sluice_api::name::{ClusterName, NodeId, NodeRef, PoolName};
use sluice_api::node::Run;
use sluice_api::owner::Item;
use sluice_api::pacing::Pacing;
use sluice_api::protocol::{Order, SyncReply};
use sluice_api::record::{Snapshot, Write};
use sluice_api::refusal::Refusal;
use sluice_api::request::ChangeRequest;
use sluice_api::rollout::Rollout;
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_gate::{Event, Gate, Node, Proposal};
use sluice_openshift::objects::Objects;

/// A planner is the coordinator's side of one kind of change. Its value holds the kind's settings, which are what
/// finished rollouts leave behind.
///
/// No method has a default, so a new kind has to decide each of them. Only `read_clusters`, `run_task` and `diagnose`
/// do I/O.
pub trait Planner: Clone + Send + 'static {
    type Request: ChangeRequest;
    /// This is the kind's variant of `kinds::Change`, which describes a rollout.
    type Change;
    /// This is the kind's variant of `kinds::Action`, which describes a node's step.
    type Action;
    /// This is the kind's variant of `kinds::Job`. A kind with no cluster tasks gives `Infallible`.
    type Job: Sync;
    /// Readings hold what a plan needs from clusters' APIs.
    type Readings: Default + Send + Sync;
    /// A settings edit is worked out by `plan`, and made by `accept`.
    type SettingsEdit;

    /// The OpenAPI document gives this id and this summary to the request's route.
    const OPERATION_ID: &str;
    const OPERATION_SUMMARY: &str;

    /// Takes the kind's own records out of the store's snapshot.
    fn load(store: &mut Snapshot, timing: Timing) -> anyhow::Result<Self>;

    // A request passes through the next methods in the order in which they are listed.

    fn summarize(request: &Self::Request) -> RequestSummary<'_>;

    /// Chooses the nodes that are asked for a fresh report before the request is planned.
    fn nodes_to_ask<'a>(
        &self,
        gate: &'a Gate,
        request: &Self::Request,
        named: &[NodeId],
    ) -> Result<Vec<&'a Node>, Refusal>;

    /// Names the settings that the request would edit, since an object of the hub cluster may own them.
    fn edited_settings(&self, gate: &Gate, request: &Self::Request) -> Vec<Item>;

    /// Notes in `readings` which of the `added` clusters have to be read. The requests of one file share their readings.
    fn choose_clusters(
        gate: &Gate,
        added: &AddedClusters,
        request: &Self::Request,
        readings: &mut Self::Readings,
    );

    /// Reads the chosen clusters. It runs outside the engine's thread.
    fn read_clusters(readings: &mut Self::Readings) -> impl Future<Output = ()> + Send;

    /// Checks the request and plans its phases. A dry run ends here.
    fn plan(
        &self,
        gate: &Gate,
        request: &Self::Request,
        named: &[NodeId],
        readings: &Self::Readings,
        by: &str,
    ) -> Result<Planned<Self>, Refusal>;

    /// Gives the plan's warnings, to which the coordinator adds those about pacing.
    fn warnings(plan: &mut PlanOf<Self>) -> &mut Vec<String>;

    /// Gives the deadline that a step gets when an admin has asked for `--step-deadline`.
    fn step_deadline(action: &Self::Action, asked: Duration, warnings: &mut Vec<String>) -> Duration;

    /// Edits the settings once the request's rollout has started, or has turned out not to be needed.
    fn accept(&mut self, gate: &Gate, edit: Self::SettingsEdit) -> Vec<Update>;

    // The next methods serve a rollout that is running.

    /// Adds the details that are known only when the order is sent. The `action` is a copy of the order's.
    fn fill_in_order(&self, gate: &Gate, node: &Node, order: &Order, action: &mut Self::Action);

    /// Does whatever is next in a cluster task. It is called again and again until the task ends.
    fn run_task(api: &Objects, order: &TaskOrder, job: &Self::Job)
    -> impl Future<Output = TaskStatus> + Send;

    /// Says how a node's new `facts` depart from what a finished step gave it, if they do.
    fn drift(&self, action: &Self::Action, node: &Node, run: &Run, facts: &Facts) -> Option<String>;

    /// Brings the settings into line with a rollout whose record is about to be written. The writes go first, since
    /// a rollout turns back or ends only once.
    fn leave_settings(&mut self, rollout: &Rollout, change: &Self::Change) -> Vec<Write>;

    /// Says which nodes may have been waiting for such a rollout to end before they could catch up.
    fn blocked_catch_ups(change: &Self::Change) -> CatchUpScope<'_>;

    // The next methods run for every report of every node, so they must be cheap for a node that is up to date.

    /// Says whether a node's new `facts` show a change that the store does not hold, although it had no order for it.
    fn has_diverged(&self, node: &Node, facts: &Facts) -> bool;

    /// Lets what a node has finished win over settings that are behind it, as they are after a restore.
    /// `is_news` says that the report has changed the node's record.
    fn reconcile(&mut self, gate: &Gate, node: &Node, is_news: bool) -> Vec<Update>;

    /// Plans the one-node rollout that brings a late node to the settings, if the node needs one.
    fn catch_up(&self, gate: &Gate, node: &Node) -> Option<Proposal>;

    /// Adds what the kind has to tell a node that gets no order. Any addition ends the node's long poll.
    fn fill_in_reply(&self, gate: &Gate, node: &Node, reply: &mut SyncReply);

    // The last methods answer administrators.

    /// Explains a node that is ahead of the store, if that holds up other nodes too.
    fn divergence_problem(&self, node: &Node) -> Option<String>;

    /// Gives what else `sluice node show` should list as wrong with the node.
    fn problem(&self, node: &Node) -> Option<String>;

    /// Checks what the kind assumes about an added cluster as a whole. Each node makes its own checks.
    fn diagnose(api: &Objects, nodes: &[DiagnosedNode]) -> impl Future<Output = Vec<Check>> + Send;

    /// Refuses to let pools go if a setting depends on them.
    fn check_pool_removal(&self, is_removed: &dyn Fn(&PoolName) -> bool) -> Result<(), Refusal>;

    fn gauges(&self, gate: &Gate) -> Vec<Gauge>;
}

pub type PlanOf<P> = <<P as Planner>::Request as ChangeRequest>::Plan;
pub type AddedClusters = BTreeMap<ClusterName, ClusterRecord>;

/// These times come from the coordinator's configuration.
#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub step_deadline: Duration,
    pub revert_after: Duration,
}

/// A summary holds the parts of a request that the coordinator handles alike for every kind.
pub struct RequestSummary<'a> {
    /// The audit trail calls the request by its command, such as "mtu set".
    pub action: String,
    pub target: String,
    /// The request names this cluster and these pools. A caller's scope is checked against them first.
    pub cluster: Option<&'a ClusterName>,
    pub pools: Vec<&'a PoolName>,
    /// The coordinator resolves these names, and passes them back as `named`.
    pub named: &'a [NodeRef],
    /// The coordinator does not wait for a fresh report from these nodes.
    pub skipped: &'a [NodeRef],
    /// Each node's part is planned from its own facts alone, and the node checks it again when its turn comes.
    pub is_node_by_node: bool,
    pub pacing: Pacing,
}

pub struct Planned<P: Planner> {
    /// There is no proposal when no node has to change.
    pub proposal: Option<Proposal>,
    pub plan: PlanOf<P>,
    pub edit: P::SettingsEdit,
    /// The request matches no node. An apply file then waits, so that a mistyped selector does not pass for success.
    pub lacks_nodes: bool,
}

/// The coordinator carries out a planner's updates in the order given.
pub enum Update {
    Store(Write),
    /// The write is committed in one transaction with the rollout that has just started.
    StoreWithRollout(Write),
    Decide(Box<Event>),
}

/// A scope names the nodes whose catch-ups a rollout blocks, besides those of the clusters that it claims.
pub enum CatchUpScope<'a> {
    NoOthers,
    Cluster(&'a ClusterName),
    Fleet,
}

/// A gauge is exported as `sluice_NAME`.
pub struct Gauge {
    pub name: &'static str,
    pub help: &'static str,
    pub value: usize,
}
