//! A tally counts one open rollout's nodes by pool, cluster and position, and queues those that wait for a step.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use jiff::Timestamp;
use sluice_api::name::{ClusterName, NodeId, PoolName, RolloutId};
use sluice_api::node::{DrainStage, Failure, Presence, Run, RunState};

use crate::counts::{Counts, mark, mark_in};
use crate::node::Node;

/// A queue holds the nodes that wait for the same step, and that the pool's rules treat alike.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Queue {
    pub position: usize,
    pub pool: PoolName,
    /// The nodes have a slot for this step already, from an earlier try or from a drain.
    pub has_slot: bool,
    pub is_down: bool,
    pub is_canary: bool,
    pub is_resting: bool,
}

#[derive(Debug, Clone, Default)]
pub struct QueueMembers {
    pub nodes: BTreeSet<NodeId>,
    /// These are the nodes' clusters, less any that was found held and has not changed since.
    pub awake: BTreeSet<ClusterName>,
}

impl Queue {
    pub fn of(node: &Node, run: &Run) -> Self {
        let has_slot = run.holds_slot || node.record.drain.is_some();
        Self {
            position: run.position,
            pool: run.pool.clone(),
            has_slot,
            is_down: node.is_down(),
            is_canary: run.is_canary,
            is_resting: node.is_resting,
        }
    }
}

/// Skipped nodes are in none of a tally's counts.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub rollout: RolloutId,
    pub members: BTreeSet<NodeId>,
    pub skipped: BTreeSet<NodeId>,
    pub with_notes: BTreeSet<NodeId>,
    pub sizes: Counts<PoolName>,
    /// These positions include failed nodes, because a barrier waits for them too.
    pub by_cluster: Counts<(ClusterName, usize)>,
    /// A node that has not failed is present, or else deferred because it is offline or its cluster has stalled.
    pub present: Counts<(PoolName, usize)>,
    pub deferred: Counts<(PoolName, usize)>,
    pub failed: Counts<(PoolName, usize)>,
    pub failures: Counts<PoolName>,
    /// No budget covers these failures. Each is a canary's, or comes from an order that the store does not hold.
    pub fatal: BTreeSet<NodeId>,
    pub canaries: Counts<PoolName>,
    /// This counts the steps in flight by position.
    pub in_flight: Counts<usize>,
    /// The queues hold the online nodes that have no step in flight.
    pub queues: BTreeMap<Queue, QueueMembers>,
    /// These members are in no queue. A skipped node is among them only while it is drained.
    pub unqueued: BTreeSet<NodeId>,
    /// These nodes are cordoned for a step that has yet to be ordered.
    pub draining: BTreeMap<(PoolName, usize), BTreeSet<NodeId>>,
    /// These record when a pool's first node began each forward step, and when its last one so far finished it.
    pub began: BTreeMap<(PoolName, usize), Timestamp>,
    pub ended: BTreeMap<(PoolName, usize), Timestamp>,
    /// These are the positions of the forward plan's paced phase.
    pub paced: Option<Range<usize>>,
    /// These changed nodes have not failed, and are not known to be healthy.
    pub unverified: BTreeMap<PoolName, BTreeSet<NodeId>>,
    /// These unverified nodes owe a report, and may still make it.
    pub awaiting_report: BTreeSet<NodeId>,
    /// Each pool's nodes were last asked to report at the end of this soak.
    pub reports_requested_at: BTreeMap<PoolName, Timestamp>,
    /// These clusters have been unable to go on by themselves since the time given.
    pub stuck_since: BTreeMap<ClusterName, Timestamp>,
    /// This records when a node of each cluster last reached each position.
    pub arrivals: BTreeMap<(ClusterName, usize), Timestamp>,
}

impl Tally {
    /// Counts the pool's nodes that have reached the position.
    pub fn past(&self, pool: &PoolName, position: usize) -> usize {
        [&self.present, &self.deferred, &self.failed].iter().map(|it| it.at_or_past(pool, position)).sum()
    }

    /// Says whether the node has finished a step of the paced phase, so that its workloads can feel the change.
    pub fn is_changed(&self, run: &Run) -> bool {
        !run.undoing
            && self.paced.as_ref().is_some_and(|paced| !paced.is_empty() && run.position > paced.start)
    }

    pub fn spans_clusters(&self) -> bool {
        self.members
            .first()
            .zip(self.members.last())
            .is_some_and(|(first, last)| first.cluster != last.cluster)
    }

    pub fn mark(&mut self, rollout: RolloutId, node: &Node, run: &Run, present: bool) {
        let id = &node.record.id;
        mark(&mut self.members, id.clone(), present);
        mark(&mut self.with_notes, id.clone(), present && !run.notes.is_empty());
        let place = (run.pool.clone(), run.position);
        let order = node.record.order.as_ref().filter(|order| order.rollout == rollout);
        let drain = node.record.drain.as_ref();
        let is_queued = run.state == RunState::Active
            && node.presence == Presence::Online
            && node.record.order.is_none()
            && drain.is_none_or(|drain| drain.is_ready_for(rollout));
        if is_queued {
            self.mark_queued(Queue::of(node, run), id, present);
        } else if run.state != RunState::Skipped || drain.is_some() {
            mark(&mut self.unqueued, id.clone(), present);
        }
        match &run.state {
            RunState::Skipped => return mark(&mut self.skipped, id.clone(), present),
            RunState::Failed(failure) => {
                self.failed.mark(place, present);
                self.failures.mark(run.pool.clone(), present);
                if *failure == Failure::UnknownGeneration || run.has_failed_as_canary() {
                    mark(&mut self.fatal, id.clone(), present);
                }
            }
            RunState::Active => {
                if order.is_some() {
                    self.in_flight.mark(run.position, present);
                } else if !run.holds_slot
                    && drain.is_some_and(|it| it.rollout == rollout && it.stage != DrainStage::Uncordoning)
                {
                    mark_in(&mut self.draining, &place, id, present);
                }
                // Only a node whose silence cannot come from this rollout is deferred.
                let is_paced =
                    !run.undoing && self.paced.as_ref().is_some_and(|it| it.contains(&run.position));
                let is_awaited = order.is_some_and(|order| order.disruptive || is_paced)
                    || (is_paced && self.is_changed(run));
                let is_away = node.presence == Presence::Offline && !is_awaited;
                match (is_away || node.is_stalled(rollout)) && !run.is_canary {
                    true => self.deferred.mark(place, present),
                    false => self.present.mark(place, present),
                }
                if self.is_changed(run) && node.health_concern(rollout).is_some() {
                    mark_in(&mut self.unverified, &run.pool, id, present);
                    let may_report = node.owes_report(rollout) && node.presence != Presence::Offline;
                    mark(&mut self.awaiting_report, id.clone(), present && may_report);
                }
            }
        }
        if run.is_canary {
            self.canaries.mark(run.pool.clone(), present);
        }
        self.sizes.mark(run.pool.clone(), present);
        self.by_cluster.mark((id.cluster.clone(), run.position), present);
        for attempt in run.attempts.iter().filter(|attempt| present && !attempt.undoing) {
            let place = (run.pool.clone(), attempt.position);
            let began = self.began.entry(place.clone()).or_insert(attempt.started_at);
            *began = attempt.started_at.min(*began);
            if let Some(at) = attempt.ended_at {
                let ended = self.ended.entry(place).or_insert(at);
                *ended = at.max(*ended);
            }
        }
    }

    fn mark_queued(&mut self, queue: Queue, id: &NodeId, present: bool) {
        let members = self.queues.entry(queue.clone()).or_default();
        mark(&mut members.nodes, id.clone(), present);
        members.awake.insert(id.cluster.clone());
        if members.nodes.is_empty() {
            self.queues.remove(&queue);
        }
    }
}
