//! Which rollouts, and which of their clusters, are worth another look. What is held sleeps until the thing that
//! holds it changes, so a report costs the same however many others are waiting.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use sluice_api::name::{ClusterName, PoolName, RolloutId};
use sluice_api::node::NodeRecord;

use crate::Gate;
use crate::admit::Hold;

#[derive(Debug, Clone, Default)]
pub struct Agenda {
    due: BTreeSet<RolloutId>,
    /// By pool, and by whether the node that waits is counted as unavailable already.
    slot_waiters: BTreeMap<(PoolName, bool), BTreeSet<RolloutId>>,
    alarms: BTreeSet<(Timestamp, RolloutId, Option<ClusterName>)>,
    /// The clusters that may have stalled or recovered. `None` stands for all of the rollout's.
    changed_clusters: BTreeMap<RolloutId, BTreeSet<Option<ClusterName>>>,
}

impl Agenda {
    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(at, ..)| *at)
    }

    pub fn set_alarm(&mut self, at: Timestamp, rollout: RolloutId) {
        self.alarms.insert((at, rollout, None));
    }

    pub fn set_cluster_alarm(&mut self, at: Timestamp, rollout: RolloutId, cluster: &ClusterName) {
        self.alarms.insert((at, rollout, Some(cluster.clone())));
    }

    /// Notes what will end the hold, where no change to the rollout's own nodes or to a pool would.
    pub fn wait_out(&mut self, hold: &Hold, rollout: RolloutId, cluster: &ClusterName, is_down: bool) {
        match hold {
            Hold::Moved(hold) => self.wait_out(hold, rollout, cluster, is_down),
            Hold::NoSlot(pool) => {
                self.slot_waiters.entry((pool.clone(), is_down)).or_default().insert(rollout);
            }
            Hold::Settling(at) => self.set_cluster_alarm(*at, rollout, cluster),
            Hold::Window(_, at) | Hold::Soaking(_, at) | Hold::Staggered(_, at) => {
                self.set_alarm(*at, rollout)
            }
            _ => (),
        }
    }
}

impl Gate {
    pub(super) fn wake(&mut self, rollout: RolloutId, cluster: &ClusterName) {
        self.agenda.due.insert(rollout);
        self.agenda.changed_clusters.entry(rollout).or_default().insert(Some(cluster.clone()));
        self.index.wake(rollout, Some(cluster));
    }

    pub(super) fn wake_rollout(&mut self, rollout: RolloutId) {
        self.agenda.due.insert(rollout);
        self.agenda.changed_clusters.entry(rollout).or_default().insert(None);
        self.index.wake(rollout, None);
    }

    pub(super) fn wake_all(&mut self) {
        let open: Vec<RolloutId> = self.index.open_rollouts().collect();
        open.into_iter().for_each(|rollout| self.wake_rollout(rollout));
    }

    pub(super) fn wake_cluster(&mut self, cluster: &ClusterName) {
        let rollouts: BTreeSet<RolloutId> =
            self.cluster(cluster).flat_map(|node| node.record.runs.keys().copied()).collect();
        // One that has only tasks may have no nodes.
        let claimant = self.index.claimants.get(cluster).copied();
        rollouts.into_iter().chain(claimant).for_each(|rollout| self.wake(rollout, cluster));
    }

    /// For all that a node, as it was before a change, may have been holding up.
    pub(super) fn wake_for(&mut self, was: &NodeRecord) {
        was.runs.keys().for_each(|rollout| self.wake(*rollout, &was.id.cluster));
        if was.is_control_plane() {
            self.wake_cluster(&was.id.cluster);
        }
        if was.unconfirmed && self.index.unconfirmed.is_empty() {
            self.wake_all();
        }
    }

    /// Goes on until nothing more can happen.
    pub(super) fn advance(&mut self) {
        self.fail_overdue();
        while self.agenda.next_alarm().is_some_and(|at| at <= self.now) {
            match self.agenda.alarms.pop_first() {
                Some((_, rollout, Some(cluster))) => self.wake(rollout, &cluster),
                Some((_, rollout, None)) => self.wake_rollout(rollout),
                None => (),
            }
        }
        // Those that have waited for a slot come before the one that has just given it back.
        while let Some(rollout) = self.next_slot_waiter().or_else(|| self.agenda.due.pop_first()) {
            let changed = self.agenda.changed_clusters.remove(&rollout).unwrap_or_default();
            self.find_stalls(rollout, changed);
            self.end_soaks(rollout);
            self.tend_task(rollout);
            self.end_if_finished(rollout);
            self.lift_late_drains(rollout);
            self.issue_orders(rollout);
        }
    }

    fn next_slot_waiter(&mut self) -> Option<RolloutId> {
        while let Some(pool) = self.index.recounted.first().cloned() {
            for is_down in [true, false] {
                let has_room = self.check_slot(&pool, is_down).is_ok();
                let waiters = self.agenda.slot_waiters.get_mut(&(pool.clone(), is_down));
                if let Some(rollout) = waiters.filter(|_| has_room).and_then(BTreeSet::pop_first) {
                    return Some(rollout);
                }
            }
            self.index.recounted.pop_first();
        }
        None
    }
}
