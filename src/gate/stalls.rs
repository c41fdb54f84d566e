//! A cluster that cannot go on by itself is deferred, as an offline node is, so that it holds no other cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use sluice_api::name::{ClusterName, NodeId, RolloutId};
use sluice_api::node::{Presence, Run, RunState};
use sluice_api::rollout::Rollout;

use crate::hold::Hold;
use crate::node::Node;
use crate::queues::Queue;
use crate::state::Gate;
use crate::tally::Tally;
use crate::time::after;

/// This outlasts a short outage of an API, and the first listing after a takeover.
const HOLD_PATIENCE: Duration = Duration::from_secs(30);
/// Every drain waits a while for its pods to stop.
const DRAIN_PATIENCE: Duration = Duration::from_mins(10);

/// An obstacle keeps a node from its next step.
enum Obstacle {
    /// Nothing but a rule of the node's pool holds it, which is no fault of its cluster.
    PoolRule,
    OtherNodes,
    /// The cluster itself is at fault, and is deferred if that lasts this long.
    Cluster(Duration),
}

impl Gate {
    /// Looks again at the clusters given. `None` stands for all.
    pub(super) fn find_stalls(&mut self, id: RolloutId, changed: BTreeSet<Option<ClusterName>>) {
        let Some(tally) = self.index.tally(id) else { return };
        let clusters: BTreeSet<ClusterName> = match changed.contains(&None) {
            _ if !tally.spans_clusters() => tally.stuck_since.keys().cloned().collect(),
            true => tally.members.iter().map(|node| node.cluster.clone()).collect(),
            false => changed.into_iter().flatten().collect(),
        };
        for cluster in &clusters {
            let (now, patience) = (self.now, self.stuck(id, cluster));
            let Some(tally) = self.index.tally_mut(id) else { return };
            let stalls_at = match patience {
                Some(patience) => {
                    Some(after(*tally.stuck_since.entry(cluster.clone()).or_insert(now), patience))
                }
                None if tally.stuck_since.remove(cluster).is_some() => None,
                None => continue,
            };
            let members: Vec<NodeId> = tally.members.range(NodeId::all_in(cluster)).cloned().collect();
            if let Some(at) = stalls_at.filter(|at| now < *at) {
                self.agenda.set_cluster_alarm(at, id, cluster);
            }
            let is_stalled = stalls_at.is_some_and(|at| at <= now);
            for member in &members {
                self.edit(member, |node| node.run_status.entry(id).or_default().is_stalled = is_stalled);
            }
        }
    }

    /// If nothing moves in the cluster for a reason of its own, returns how long that may last before the cluster is
    /// deferred.
    fn stuck(&self, id: RolloutId, cluster: &ClusterName) -> Option<Duration> {
        let (rollout, tally) = self.open(id).filter(|(_, tally)| tally.spans_clusters())?;
        let members = || self.runs_of(id, tally.members.range(NodeId::all_in(cluster)));
        let is_at_work = |(node, run): (&Node, &Run)| {
            let order = node.record.order.as_ref().filter(|_| run.state == RunState::Active);
            let is_paced = rollout.paced_steps().is_some_and(|paced| paced.contains(&run.position));
            order.is_some_and(|order| order.disruptive || is_paced || node.presence != Presence::Offline)
                || (node.record.drain.as_ref().is_some_and(|it| !it.is_ready_for(id))
                    && node.drain_obstacle.is_none())
        };
        if members().any(is_at_work) {
            return None;
        }
        // Only the nodes whose turn it is in the cluster can say what it waits for.
        let place = |run: &Run| {
            let phase = rollout.phase_ends().position(|(_, end)| run.position < end)?;
            Some((phase, tally.rank(&run.pool)))
        };
        let is_lost =
            |(node, run): &(&Node, &Run)| run.state != RunState::Active || node.presence == Presence::Offline;
        let (lost, able): (Vec<_>, Vec<_>) = members()
            .filter(|(_, run)| run.state != RunState::Skipped && place(run).is_some())
            .partition(is_lost);
        let first = able.iter().filter_map(|(_, run)| place(run)).min();
        let mut patience = Vec::new();
        for (node, run) in able.into_iter().filter(|(_, run)| place(run) == first) {
            match self.obstacle(rollout, tally, node, run) {
                Obstacle::PoolRule => return None,
                Obstacle::OtherNodes => (),
                Obstacle::Cluster(wait) => patience.push(wait),
            }
        }
        let holds_a_barrier = |(_, run): &(&Node, &Run)| {
            rollout.phase_ends().any(|(phase, end)| run.position < end && phase.barrier.is_some())
        };
        patience.into_iter().chain(lost.iter().any(holds_a_barrier).then_some(Duration::ZERO)).min()
    }

    fn obstacle(&self, rollout: &Rollout, tally: &Tally, node: &Node, run: &Run) -> Obstacle {
        let (queue, Some(step)) = (Queue::of(node, run), rollout.steps().nth(run.position)) else {
            return Obstacle::OtherNodes;
        };
        let patience = match self.admit_node(rollout, tally, node, &queue, step) {
            _ if node.drain_obstacle.is_some() => DRAIN_PATIENCE,
            Err(Hold::Barrier | Hold::RestOfPool) => return Obstacle::OtherNodes,
            Err(
                Hold::ApiUnreachable(_)
                | Hold::CannotDrain(_)
                | Hold::Updating
                | Hold::ControlPlanePeer(_)
                | Hold::TwoPools,
            ) => HOLD_PATIENCE,
            Err(Hold::Moved(hold)) if self.is_a_clusters_own_slot(&hold) => HOLD_PATIENCE,
            _ => return Obstacle::PoolRule,
        };
        // What an administrator has told a pool to wait for holds later pools, whatever else is wrong.
        let is_open = !rollout.is_paused()
            && self.check_pause(&run.pool).is_ok()
            && self.check_approval(rollout, &queue).is_ok()
            && self.check_window(rollout, step, &run.pool, self.now).is_ok();
        if is_open { Obstacle::Cluster(patience) } else { Obstacle::PoolRule }
    }

    fn is_a_clusters_own_slot(&self, hold: &Hold) -> bool {
        matches!(hold, Hold::NoSlot(pool) if self.pools.get(pool).is_some_and(|it| it.cluster.is_some()))
    }

    pub(super) fn stalled_clusters<'a>(&self, tally: &'a Tally) -> impl Iterator<Item = &'a ClusterName> {
        tally
            .stuck_since
            .keys()
            .filter(|cluster| self.cluster(cluster).any(|node| node.is_stalled(tally.rollout)))
    }
}
