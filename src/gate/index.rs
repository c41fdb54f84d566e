//! Counts derived from the node records, kept current so that a report costs the same in any size of fleet.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};

use jiff::Timestamp;
use sluice_api::cluster::ObservedNode;
use sluice_api::name::{ClusterName, NodeId, PoolName, RolloutId};
use sluice_api::node::{DrainStage, Failure, NodeRecord, Presence, Run, RunState};
use sluice_api::rollout::Rollout;

use crate::{Node, after};

/// How many times each key has been added.
#[derive(Debug, Clone, PartialEq)]
pub struct Counts<K>(BTreeMap<K, usize>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Counts<K> {
    pub fn get(&self, key: &K) -> usize {
        self.0.get(key).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, usize)> {
        self.0.iter().map(|(key, count)| (key, *count))
    }

    fn mark(&mut self, key: K, present: bool) {
        match (self.get(&key), present) {
            (count, true) => self.0.insert(key, count + 1),
            (0 | 1, false) => self.0.remove(&key),
            (count, false) => self.0.insert(key, count - 1),
        };
    }
}

impl<G: Ord + Clone> Counts<(G, usize)> {
    /// The lowest position in a group of nodes. An empty group holds nothing up.
    pub fn least(&self, group: &G) -> usize {
        let positions = (group.clone(), 0)..=(group.clone(), usize::MAX);
        self.0.range(positions).next().map_or(usize::MAX, |((_, position), _)| *position)
    }

    fn at_or_past(&self, group: &G, position: usize) -> usize {
        self.0.range((group.clone(), position)..=(group.clone(), usize::MAX)).map(|(_, count)| count).sum()
    }
}

fn mark<T: Ord>(set: &mut BTreeSet<T>, item: T, present: bool) {
    if present {
        set.insert(item);
    } else {
        set.remove(&item);
    }
}

fn mark_in<K: Ord + Clone>(sets: &mut BTreeMap<K, BTreeSet<NodeId>>, key: &K, id: &NodeId, present: bool) {
    let set = sets.entry(key.clone()).or_default();
    mark(set, id.clone(), present);
    if set.is_empty() {
        sets.remove(key);
    }
}

/// Nodes that wait for the same step, and that the pool's rules treat alike.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Queue {
    pub position: usize,
    pub pool: PoolName,
    /// It has a slot for this step already, from an earlier try or from its drain.
    pub has_slot: bool,
    pub is_down: bool,
    pub is_canary: bool,
    pub is_resting: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Line {
    pub nodes: BTreeSet<NodeId>,
    /// The clusters of those nodes, less any that was found held and has not changed since.
    awake: BTreeSet<ClusterName>,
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

/// One open rollout. Skipped nodes are in none of its counts.
#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub rollout: RolloutId,
    pub members: BTreeSet<NodeId>,
    pub skipped: BTreeSet<NodeId>,
    pub with_notes: BTreeSet<NodeId>,
    pub sizes: Counts<PoolName>,
    /// Positions, failed nodes included: a barrier waits for them too.
    pub by_cluster: Counts<(ClusterName, usize)>,
    /// Positions of nodes that have not failed, apart for those that are deferred, as offline or in a stalled cluster.
    pub present: Counts<(PoolName, usize)>,
    pub deferred: Counts<(PoolName, usize)>,
    pub failed: Counts<(PoolName, usize)>,
    pub failures: Counts<PoolName>,
    /// Failures that no budget covers: a canary's, or an order that the store does not hold.
    pub fatal: BTreeSet<NodeId>,
    pub canaries: Counts<PoolName>,
    /// Positions of the steps in flight.
    pub in_flight: Counts<usize>,
    /// Online nodes with no step in flight.
    pub queues: BTreeMap<Queue, Line>,
    /// The other members, less skipped ones that are not drained.
    pub unqueued: BTreeSet<NodeId>,
    /// Nodes that are cordoned for a step that has yet to be ordered.
    pub draining: BTreeMap<(PoolName, usize), BTreeSet<NodeId>>,
    /// When a pool's first node began each forward step, and when its last one so far finished it.
    pub began: BTreeMap<(PoolName, usize), Timestamp>,
    pub ended: BTreeMap<(PoolName, usize), Timestamp>,
    /// The positions of the forward plan's paced phase.
    paced: Option<Range<usize>>,
    /// Changed nodes that have not failed, and are not known to be healthy.
    pub in_doubt: BTreeMap<PoolName, BTreeSet<NodeId>>,
    /// Those of them that owe a report, and may still make it.
    pub unheard: BTreeSet<NodeId>,
    /// For each pool, the end of the soak at which its nodes were last asked to report.
    pub roll_calls: BTreeMap<PoolName, Timestamp>,
    /// Clusters that cannot go on by themselves, and since when.
    pub stuck_since: BTreeMap<ClusterName, Timestamp>,
    /// When a node last reached each position.
    arrivals: BTreeMap<(ClusterName, usize), Timestamp>,
}

impl Tally {
    /// How many of the pool's nodes have reached the position.
    pub fn past(&self, pool: &PoolName, position: usize) -> usize {
        [&self.present, &self.deferred, &self.failed].iter().map(|it| it.at_or_past(pool, position)).sum()
    }

    /// Whether the node has finished a step of the paced phase, so that its workloads can feel the change.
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

    fn mark(&mut self, rollout: RolloutId, node: &Node, run: &Run, present: bool) {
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
                if self.is_changed(run) && node.doubt(rollout).is_some() {
                    mark_in(&mut self.in_doubt, &run.pool, id, present);
                    let may_report = node.owes_report(rollout) && node.presence != Presence::Offline;
                    mark(&mut self.unheard, id.clone(), present && may_report);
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
        let line = self.queues.entry(queue.clone()).or_default();
        mark(&mut line.nodes, id.clone(), present);
        line.awake.insert(id.cluster.clone());
        if line.nodes.is_empty() {
            self.queues.remove(&queue);
        }
    }
}

#[derive(Debug, Clone)]
pub struct Index {
    pub took_over_at: Timestamp,
    /// The open rollout that has tasks in each cluster.
    pub claimants: BTreeMap<ClusterName, RolloutId>,
    tallies: BTreeMap<RolloutId, Tally>,
    pub sizes: Counts<PoolName>,
    /// Busy and unavailable nodes, under their present pool and under any that a rollout has fixed for them.
    pub down: BTreeMap<PoolName, BTreeSet<NodeId>>,
    pub control_plane_down: BTreeSet<NodeId>,
    /// Pools whose size or unavailable nodes may have changed since the agenda last looked.
    pub recounted: BTreeSet<PoolName>,
    pub unconfirmed: BTreeSet<NodeId>,
    deadlines: BTreeSet<(Timestamp, NodeId)>,
}

impl Index {
    pub fn new(took_over_at: Timestamp) -> Self {
        Self {
            took_over_at,
            claimants: BTreeMap::new(),
            tallies: BTreeMap::new(),
            sizes: Counts::default(),
            down: BTreeMap::new(),
            control_plane_down: BTreeSet::new(),
            recounted: BTreeSet::new(),
            unconfirmed: BTreeSet::new(),
            deadlines: BTreeSet::new(),
        }
    }

    pub fn open(&mut self, rollout: &Rollout) {
        let tally = Tally { rollout: rollout.id, paced: rollout.paced_steps(), ..Tally::default() };
        self.tallies.insert(rollout.id, tally);
        if rollout.phases.iter().any(|phase| !phase.tasks.is_empty()) {
            self.claimants.extend(rollout.claim.clusters.iter().map(|cluster| (cluster.clone(), rollout.id)));
        }
    }

    pub fn close(&mut self, rollout: RolloutId) {
        self.tallies.remove(&rollout);
        self.claimants.retain(|_, id| *id != rollout);
    }

    pub fn open_rollouts(&self) -> impl Iterator<Item = RolloutId> {
        self.tallies.keys().copied()
    }

    pub fn tally(&self, rollout: RolloutId) -> Option<&Tally> {
        self.tallies.get(&rollout)
    }

    pub fn tally_mut(&mut self, rollout: RolloutId) -> Option<&mut Tally> {
        self.tallies.get_mut(&rollout)
    }

    /// With no cluster, all of them.
    pub fn wake(&mut self, rollout: RolloutId, cluster: Option<&ClusterName>) {
        let Some(tally) = self.tallies.get_mut(&rollout) else { return };
        let range = cluster.map(NodeId::all_in);
        for Line { nodes, awake } in tally.queues.values_mut() {
            match range.clone() {
                Some(range) => awake.extend(nodes.range(range).next().map(|id| id.cluster.clone())),
                None => *awake = nodes.iter().map(|id| id.cluster.clone()).collect(),
            }
        }
    }

    pub fn next_awake(
        &self,
        rollout: RolloutId,
        queue: &Queue,
        from: Bound<&ClusterName>,
    ) -> Option<ClusterName> {
        self.tallies.get(&rollout)?.queues.get(queue)?.awake.range((from, Bound::Unbounded)).next().cloned()
    }

    pub fn put_to_sleep(&mut self, rollout: RolloutId, queue: &Queue, cluster: &ClusterName) {
        if let Some(line) = self.tallies.get_mut(&rollout).and_then(|tally| tally.queues.get_mut(queue)) {
            line.awake.remove(cluster);
        }
    }

    pub fn first_deadline(&self) -> Option<&(Timestamp, NodeId)> {
        self.deadlines.first()
    }

    /// Arrivals are not stored, so after a takeover a barrier settles again.
    pub fn last_arrival(&self, tally: &Tally, cluster: &ClusterName, position: usize) -> Timestamp {
        tally.arrivals.get(&(cluster.clone(), position)).copied().unwrap_or(self.took_over_at)
    }

    pub fn note_arrivals(&mut self, before: &NodeRecord, record: &NodeRecord, now: Timestamp) {
        for (id, run) in &record.runs {
            let was =
                before.runs.get(id).filter(|was| was.undoing == run.undoing).map_or(0, |was| was.position);
            let Some(tally) = self.tallies.get_mut(id) else { continue };
            for position in was + 1..=run.position {
                tally.arrivals.insert((record.id.cluster.clone(), position), now);
            }
        }
    }

    pub fn mark_stranger(&mut self, id: &NodeId, seen: &ObservedNode, present: bool) {
        for pool in &seen.pools {
            self.recounted.insert(pool.clone());
            self.sizes.mark(pool.clone(), present);
            mark_in(&mut self.down, pool, id, present && seen.unavailable.is_some());
        }
        mark(
            &mut self.control_plane_down,
            id.clone(),
            present && seen.control_plane && seen.unavailable.is_some(),
        );
    }

    pub fn add(&mut self, node: &Node) {
        self.mark(node, true);
    }

    pub fn remove(&mut self, node: &Node) {
        self.mark(node, false);
    }

    fn mark(&mut self, node: &Node, present: bool) {
        let record = &node.record;
        for pool in &node.pools {
            self.sizes.mark(pool.clone(), present);
        }
        self.recounted.extend(node.pools.iter().chain(record.runs.values().map(|run| &run.pool)).cloned());
        mark(&mut self.unconfirmed, record.id.clone(), present && record.unconfirmed);
        if node.is_down() {
            for pool in node.pools.iter().chain(record.runs.values().map(|run| &run.pool)) {
                mark_in(&mut self.down, pool, &record.id, present);
            }
            if record.is_control_plane() {
                mark(&mut self.control_plane_down, record.id.clone(), present);
            }
        }
        for (id, run) in &record.runs {
            if let Some(tally) = self.tallies.get_mut(id) {
                tally.mark(*id, node, run, present);
            }
        }
        if let Some(order) = &record.order
            && record.runs.get(&order.rollout).is_some_and(|run| run.state == RunState::Active)
        {
            let due = after(order.issued_at.max(self.took_over_at), order.deadline);
            mark(&mut self.deadlines, (due, record.id.clone()), present);
        }
    }
}
