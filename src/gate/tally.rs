//! A tally counts one open rollout's nodes by pool, cluster and position, and queues those that wait for a step.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use jiff::Timestamp;
use sluice_api::name::{ClusterName, NodeId, PoolName, RolloutId};
use sluice_api::node::{DrainStage, Failure, Presence, Run, RunState};
use sluice_api::rollout::Rollout;

use crate::counts::{Counts, mark, mark_in};
use crate::node::Node;
use crate::queues::{Queue, Queues};
use crate::turns::Cleared;

/// Skipped nodes are in none of a tally's counts.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub rollout: RolloutId,
    pub members: BTreeSet<NodeId>,
    pub skipped: BTreeSet<NodeId>,
    pub with_notes: BTreeSet<NodeId>,
    pub sizes: Counts<PoolName>,
    ranks: BTreeMap<PoolName, usize>,
    /// Each phase is known here by its end.
    pub cleared: BTreeMap<usize, Cleared>,
    /// No other pool is soaking.
    pub may_soak: BTreeSet<PoolName>,
    /// This counts the present and the deferred nodes by position.
    pub active: Counts<usize>,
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
    pub queues: Queues,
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
    pub fn new(rollout: &Rollout) -> Self {
        let mut tally = Self { rollout: rollout.id, paced: rollout.paced_steps(), ..Self::default() };
        tally.wake(rollout);
        tally
    }

    /// Forgets what was found held or clear, since the rollout or a pool has changed.
    pub fn wake(&mut self, rollout: &Rollout) {
        for (rank, pool) in rollout.pools.iter().enumerate() {
            self.ranks.entry(pool.clone()).or_insert(rank);
        }
        self.may_soak = rollout.pools.iter().cloned().collect();
        self.cleared.clear();
        self.queues.wake_all();
    }

    /// Gives the pool's place in the rollout's order.
    pub fn rank(&self, pool: &PoolName) -> usize {
        self.ranks.get(pool).copied().unwrap_or(usize::MAX)
    }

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
        let rank = self.rank(&run.pool);
        self.cleared.values_mut().for_each(|cleared| cleared.note_change(rank));
        self.may_soak.extend((rank != usize::MAX).then(|| run.pool.clone()));
        self.queues.wake_pool(&run.pool);
        if is_queued && present {
            self.queues.add(Queue::of(node, run), rank, id);
        } else if is_queued {
            self.queues.remove(&Queue::of(node, run), id);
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
                self.active.mark(run.position, present);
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
}
