//! The gate decides which node may take which step. It is a pure function of state, event and time,
//! and knows nothing of what a step does. `docs/gate.md` states its rules.

mod admit;
mod agenda;
mod clusters;
mod drains;
mod index;
mod members;
mod orders;
mod pacing;
mod report;
mod rollouts;
mod soak;
mod stalls;
mod status;
mod summary;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use sluice_api::cluster::{Observation, Unavailable};
use sluice_api::kinds::Change;
use sluice_api::name::{ClusterName, Labels, NodeId, PoolName, RolloutId, RolloutName};
use sluice_api::node::{DrainStage, NodeRecord, Presence};
use sluice_api::pacing::Pacing;
use sluice_api::pool::Pool;
use sluice_api::protocol::Report;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::{Claim, Phase, Rollout};
use sluice_api::task::{TaskOrder, TaskStatus};

use self::agenda::Agenda;
use self::clusters::ClusterStatus;
use self::index::Index;
pub use self::pacing::time_needed;
pub use self::tasks::task_order;

/// An order that has not started by then is withdrawn.
pub const ORDER_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Debug, Clone)]
pub enum Event {
    Join(NodeRecord),
    Relabel(NodeId, Labels),
    Remove(NodeId),
    Report(NodeId, Report),
    Offline(NodeId),
    /// The node has missed a roll call. It gets no order, but so short a silence is no failure.
    Unanswered(NodeId),
    /// How the node has left what a rollout's finished steps gave it, or that it has not.
    Drift(NodeId, RolloutId, Option<String>),
    /// The node has been told to close its connection and come back later. Until then it gets no order.
    Rest(NodeId),
    /// An admin vouches for nodes that have not reported since a restore.
    Confirm(Vec<NodeId>),
    /// The node shows a change that the store does not hold, although it has had no order for it.
    Diverge(NodeId),
    /// The settings for this resource are no longer behind the node, and it may have a catch-up to them.
    Reconcile(NodeId, &'static str),
    Observe(ClusterName, Observation),
    /// The cluster's API cannot be read, for the reason given.
    ClusterUnreachable(ClusterName, String),
    ForgetCluster(ClusterName),
    /// A stage of a node's drain is finished, or is held up by the obstacle given.
    Drain(NodeId, DrainStage, Option<String>),
    Task(Box<TaskOrder>, TaskStatus),
    /// The node that the coordinator itself runs on.
    Host(Option<NodeId>),
    SetPool(Pool),
    DeletePool(PoolName),
    Start(Proposal),
    Abort {
        rollout: RolloutId,
        by: String,
        /// Even outside maintenance windows.
        now: bool,
    },
    /// With no pool named, those that are waiting.
    Approve(RolloutId, Vec<PoolName>),
    Retry(RolloutId),
    Skip(RolloutId, NodeId),
    SkipTask(RolloutId),
    /// Drops an ended rollout from the history.
    Forget(RolloutId),
    /// Only time has passed.
    Tick,
}

/// A rollout that has yet to start.
#[derive(Debug, Clone)]
pub struct Proposal {
    pub name: Option<RolloutName>,
    pub pacing: Pacing,
    pub change: Change,
    pub claim: Claim,
    pub phases: Vec<Phase>,
    pub pools: Vec<PoolName>,
    pub pause_before: Vec<PoolName>,
    pub nodes: Vec<NodeId>,
    pub skipped: Vec<NodeId>,
    /// Those that steps with `drain_if_network_lost` drain.
    pub losing_network: BTreeSet<NodeId>,
    /// It takes its nodes from the rollouts that claim them, instead of being refused.
    pub takes_over: bool,
    pub by: String,
}

impl Proposal {
    /// With no nodes yet.
    pub fn new(change: Change, claim: Claim, phases: Vec<Phase>, by: &str) -> Self {
        Self {
            name: None,
            pacing: Pacing::default(),
            change,
            claim,
            phases,
            pools: Vec::new(),
            pause_before: Vec::new(),
            nodes: Vec::new(),
            skipped: Vec::new(),
            losing_network: BTreeSet::new(),
            takes_over: false,
            by: by.into(),
        }
    }
}

/// A change to the stored state. Writes are listed in an order in which every prefix is a valid state.
#[derive(Debug, Clone)]
pub enum Write {
    Node(Box<NodeRecord>),
    NodeRemoved(NodeId),
    Pool(Pool),
    PoolRemoved(PoolName),
    Rollout(Box<Rollout>),
    RolloutRemoved(RolloutId),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    pub record: NodeRecord,
    pub presence: Presence,
    pub is_resting: bool,
    /// Its last report said that a step is running.
    is_busy: bool,
    /// The pools that select it. With more than one, it gets no orders.
    pub pools: Vec<PoolName>,
    /// As its cluster's API last showed it.
    pub unavailable: Option<Unavailable>,
    /// The boot in which its cluster's API has shown it Ready, if it has not been NotReady since.
    ready_in: Option<String>,
    /// Its cluster has been added, and that API cannot be read.
    is_unobserved: bool,
    /// Its cluster's API has no Node of its name.
    is_deleted: bool,
    pub drain_obstacle: Option<String>,
    run_status: BTreeMap<RolloutId, RunStatus>,
}

/// What is known of a node's run, and never stored.
#[derive(Debug, Clone, Default, PartialEq)]
struct RunStatus {
    drift: Option<String>,
    /// Its pool's soak has run its time, and the node has yet to show that it is still there.
    owes_report: bool,
    is_stalled: bool,
}

impl Node {
    pub fn pool(&self) -> Option<&PoolName> {
        match self.pools.as_slice() {
            [only] => Some(only),
            _ => None,
        }
    }

    pub fn drift(&self, rollout: RolloutId) -> Option<&String> {
        self.run_status.get(&rollout)?.drift.as_ref()
    }

    fn owes_report(&self, rollout: RolloutId) -> bool {
        self.run_status.get(&rollout).is_some_and(|status| status.owes_report)
    }

    fn is_stalled(&self, rollout: RolloutId) -> bool {
        self.run_status.get(&rollout).is_some_and(|status| status.is_stalled)
    }

    fn is_in_disruptive_step(&self) -> bool {
        self.record.order.as_ref().is_some_and(|order| order.disruptive)
    }

    /// Whether it is a worker that has left its cluster. A lost member of the control plane still weakens etcd.
    pub fn is_gone(&self) -> bool {
        self.is_deleted && self.presence == Presence::Offline && !self.record.is_control_plane()
    }

    /// Whether it counts against `max_unavailable`. A node that is not heard from may be down.
    fn is_down(&self) -> bool {
        let holds_slot = self.record.runs.values().any(|run| run.holds_slot);
        if self.is_gone() {
            return holds_slot;
        }
        let skipped_by_name = self.record.skipped_by_name && !self.record.is_control_plane();
        ((self.presence != Presence::Online || self.unavailable.is_some()) && !skipped_by_name)
            || self.record.in_unknown_step
            // Even past its deadline, when a failure within the budget has given the slot back.
            || (self.is_busy && self.is_in_disruptive_step())
            || self.record.drain.is_some()
            || holds_slot
    }
}

#[derive(Debug, Clone)]
pub struct Gate {
    nodes: BTreeMap<NodeId, Node>,
    pools: BTreeMap<PoolName, Pool>,
    rollouts: BTreeMap<RolloutId, Rollout>,
    sights: BTreeMap<ClusterName, ClusterStatus>,
    /// What each running task last said that it waits for.
    task_obstacles: BTreeMap<RolloutId, String>,
    host: Option<NodeId>,
    index: Index,
    now: Timestamp,
    agenda: Agenda,
    writes: Vec<Write>,
    roll_call: Vec<NodeId>,
}

impl Gate {
    /// Takes over stored state, which may stop in the middle of a decision. The writes finish or drop that decision.
    pub fn take_over(
        nodes: Vec<NodeRecord>,
        pools: Vec<Pool>,
        rollouts: Vec<Rollout>,
        now: Timestamp,
    ) -> (Self, Vec<Write>) {
        let fallback = Pool::new(PoolName::fallback());
        let mut gate = Self {
            nodes: BTreeMap::new(),
            pools: [fallback].into_iter().chain(pools).map(|pool| (pool.name.clone(), pool)).collect(),
            rollouts: rollouts.into_iter().map(|rollout| (rollout.id, rollout)).collect(),
            sights: BTreeMap::new(),
            task_obstacles: BTreeMap::new(),
            host: None,
            index: Index::new(now),
            now,
            agenda: Agenda::default(),
            writes: Vec::new(),
            roll_call: Vec::new(),
        };
        for rollout in gate.rollouts.values().filter(|rollout| rollout.end.is_none()) {
            gate.index.open(rollout);
        }
        for record in nodes {
            let id = record.id.clone();
            gate.insert(record);
            gate.edit(&id, |_| ());
        }
        gate.wake_all();
        gate.advance();
        let writes = std::mem::take(&mut gate.writes);
        (gate, writes)
    }

    /// A refused event changes nothing.
    pub fn decide(&mut self, event: Event, now: Timestamp) -> Result<Vec<Write>, Refusal> {
        self.now = now;
        match event {
            Event::Join(record) => self.join(record)?,
            Event::Relabel(id, labels) => self.relabel(&id, labels)?,
            Event::Remove(id) => self.remove(&id)?,
            Event::Report(id, report) => self.report(&id, report)?,
            Event::Offline(id) => {
                self.edit(&id, |node| node.presence = Presence::Offline);
                self.fail_if_unhealthy(&id, false);
                self.skip_if_gone(&id);
            }
            Event::Unanswered(id) => self.edit(&id, |node| node.presence = Presence::Offline),
            Event::Drift(id, rollout, drift) => self.note_drift(&id, rollout, drift),
            Event::Diverge(id) => self.edit(&id, |node| node.record.diverge()),
            Event::Reconcile(id, resource) => self.edit(&id, |node| {
                node.record.reconcile(resource);
                node.record.last_rollouts.remove(resource);
            }),
            Event::Rest(id) => self.edit(&id, |node| node.is_resting = true),
            Event::Confirm(ids) => {
                ids.iter().for_each(|id| self.edit(id, |it| it.record.unconfirmed = false))
            }
            Event::Observe(cluster, seen) => self.observe(&cluster, seen),
            Event::ClusterUnreachable(cluster, problem) => self.lose_sight(cluster, problem),
            Event::ForgetCluster(cluster) => self.forget_cluster(&cluster),
            Event::Drain(id, stage, obstacle) => self.note_drain(&id, stage, obstacle),
            Event::Task(task_order, news) => self.note_task(&task_order, news),
            Event::Host(id) => self.host = id,
            Event::SetPool(pool) => self.set_pool(pool),
            Event::DeletePool(name) => self.delete_pool(&name)?,
            Event::Start(proposal) => self.start(proposal)?,
            Event::Abort { rollout, by, now } => self.abort(rollout, &by, now)?,
            Event::Approve(rollout, pools) => self.approve(rollout, pools)?,
            Event::Retry(rollout) => self.retry(rollout)?,
            Event::Skip(rollout, id) => self.skip(rollout, &id)?,
            Event::SkipTask(rollout) => self.skip_task(rollout),
            Event::Forget(rollout) => self.forget(rollout),
            Event::Tick => (),
        }
        self.advance();
        Ok(std::mem::take(&mut self.writes))
    }

    /// The nodes from which the gate has come to need a fresh report.
    pub fn take_report_requests(&mut self) -> Vec<NodeId> {
        std::mem::take(&mut self.roll_call)
    }

    /// When a `Tick` could next change something.
    pub fn next_tick(&self) -> Option<Timestamp> {
        self.index.first_deadline().map(|(at, _)| *at).into_iter().chain(self.agenda.next_alarm()).min()
    }

    pub fn node(&self, id: &NodeId) -> Result<&Node, Refusal> {
        self.nodes.get(id).ok_or_else(|| Refusal::unknown("node", id))
    }

    pub fn host(&self) -> Option<&NodeId> {
        self.host.as_ref()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values()
    }

    /// Until there are none, nothing is granted.
    pub fn unconfirmed(&self) -> impl ExactSizeIterator<Item = &NodeId> {
        self.index.unconfirmed.iter()
    }

    pub fn cluster(&self, cluster: &ClusterName) -> impl Iterator<Item = &Node> + use<'_> {
        self.nodes.range(NodeId::all_in(cluster)).map(|(_, node)| node)
    }

    pub fn pool(&self, name: &PoolName) -> Result<&Pool, Refusal> {
        self.pools.get(name).ok_or_else(|| Refusal::unknown("pool", name))
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.pools.values()
    }

    pub fn rollout(&self, id: RolloutId) -> Result<&Rollout, Refusal> {
        self.rollouts.get(&id).ok_or_else(|| Refusal::unknown("rollout", id))
    }

    pub fn rollouts(&self) -> impl DoubleEndedIterator<Item = &Rollout> {
        self.rollouts.values()
    }

    /// The one way to change a node: it keeps the index true, and writes the record if it changed.
    fn edit(&mut self, id: &NodeId, change: impl FnOnce(&mut Node)) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        let before = node.clone();
        change(node);
        rollouts::align(&mut node.record, &self.rollouts);
        drains::align(&mut node.record);
        let runs = &node.record.runs;
        node.run_status.retain(|id, status| runs.contains_key(id) && *status != RunStatus::default());
        if *node == before {
            return;
        }
        self.index.remove(&before);
        self.index.add(node);
        if node.record != before.record {
            self.index.note_arrivals(&before.record, &node.record, self.now);
            self.writes.push(Write::Node(node.record.clone().into()));
        }
        let runs: Vec<RolloutId> = node.record.runs.keys().copied().collect();
        runs.into_iter().for_each(|rollout| self.wake(rollout, &id.cluster));
        self.wake_for(&before.record);
    }

    fn edit_rollout(&mut self, id: RolloutId, change: impl FnOnce(&mut Rollout)) {
        if let Some(rollout) = self.rollouts.get_mut(&id) {
            change(rollout);
            self.writes.push(Write::Rollout(rollout.clone().into()));
            self.wake_rollout(id);
        }
    }
}

/// Saturates, so that an absurd span is merely never over.
pub fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}
