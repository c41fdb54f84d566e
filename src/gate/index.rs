//! The index keeps counts that are derived from the node records current, so that a report costs the same in any size
//! of fleet.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use sluice_api::cluster::ObservedNode;
use sluice_api::name::{ClusterName, NodeId, PoolName, RolloutId};
use sluice_api::node::{NodeRecord, RunState};
use sluice_api::rollout::Rollout;

use crate::counts::{Counts, mark, mark_in};
use crate::node::Node;
use crate::tally::Tally;
use crate::time::after;

#[derive(Debug, Clone)]
pub struct Index {
    pub took_over_at: Timestamp,
    /// This maps each cluster to the open rollout that has tasks in it.
    pub claimants: BTreeMap<ClusterName, RolloutId>,
    tallies: BTreeMap<RolloutId, Tally>,
    pub sizes: Counts<PoolName>,
    /// Busy and unavailable nodes are listed under their present pool, and under any that a rollout has fixed for them.
    pub down: BTreeMap<PoolName, BTreeSet<NodeId>>,
    pub control_plane_down: BTreeSet<NodeId>,
    /// The size or the unavailable nodes of these pools may have changed since the agenda last looked.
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
        self.tallies.insert(rollout.id, Tally::new(rollout));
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

    pub fn count_agentless(&mut self, id: &NodeId, seen: &ObservedNode, present: bool) {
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
