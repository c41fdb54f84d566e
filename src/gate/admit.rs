//! Whether a node may start its next step.

use std::time::Duration;

use jiff::Timestamp;
use sluice_api::cluster::Unavailable;
use sluice_api::kinds::Change;
use sluice_api::name::{ClusterName, NodeId, PoolName};
use sluice_api::node::{Presence, RunState};
use sluice_api::pool::Pool;
use sluice_api::rollout::{Rollout, Step};

use crate::index::{Queue, Tally};
use crate::{Gate, Node, after};

/// Why a step may not start. Each variant is one of the gate's rules.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// The store has been restored, and some nodes have not said what they are doing.
    Restored,
    Halted,
    /// A task of the coordinator's comes first.
    Task,
    Paused(PoolName),
    Approval(PoolName),
    EarlierPool,
    /// Each with the earlier pool, and the time at which it stops holding this one.
    Staggered(PoolName, Timestamp),
    Soaking(PoolName, Timestamp),
    /// More of this pool's changed nodes are not known to be healthy than its budget covers.
    InDoubt(PoolName),
    /// Other clusters have gone on past an earlier pool that this stalled one has yet to finish.
    Stalled,
    Canaries(PoolName),
    /// With the next time at which the step fits.
    Window(PoolName, Timestamp),
    /// No window is as long as the step needs.
    ShortWindows(PoolName, Duration),
    PoolMates,
    NoSlot(PoolName),
    /// As many nodes are in the step as it allows.
    Crowded,
    Barrier,
    Settling(Timestamp),
    /// The rollout asked for a pause here.
    PauseDue,
    /// Its cluster's API cannot be read, so who is unavailable is not known.
    Blind(ClusterName),
    CannotDrain(ClusterName),
    Updating,
    GoesLast,
    TwoPools,
    /// Its labels have moved it since the rollout fixed its pool, and the new pool holds it.
    Moved(Box<Hold>),
    ControlPlanePeer(NodeId),
}

/// Who else a hold applies to.
#[derive(PartialEq)]
pub enum Reach {
    Queue,
    /// Those in the queue that share the node's cluster.
    Cluster,
    Node,
}

impl Hold {
    pub fn reach(&self) -> Reach {
        use Hold::*;
        match self {
            Restored | Halted | Task | Paused(_) | Approval(_) | EarlierPool | Staggered(..)
            | Soaking(..) | InDoubt(_) | Canaries(_) | Window(..) | ShortWindows(..) | NoSlot(_)
            | Crowded => Reach::Queue,
            Barrier | Settling(_) | PoolMates | PauseDue | Stalled | Blind(_) | CannotDrain(_) => {
                Reach::Cluster
            }
            Updating | GoesLast | TwoPools | Moved(_) | ControlPlanePeer(_) => Reach::Node,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    Drain,
    Order,
}

impl Gate {
    pub(super) fn is_halted(&self, tally: &Tally) -> bool {
        let is_stopped = |it: &Rollout| it.tasks.failure.is_some() || matches!(it.change, Change::Unknown(_));
        self.rollouts.get(&tally.rollout).is_some_and(is_stopped)
            || !tally.fatal.is_empty()
            || tally.failures.iter().any(|(pool, count)| count > self.budget(tally, pool))
    }

    pub(super) fn budget(&self, tally: &Tally, pool: &PoolName) -> usize {
        self.pools.get(pool).map_or(0, |found| found.max_failures.of(tally.sizes.get(pool)))
    }

    pub(super) fn check_pause(&self, pool: &PoolName) -> Result<(), Hold> {
        match self.pools.get(pool).is_some_and(Pool::is_paused) {
            true => Err(Hold::Paused(pool.clone())),
            false => Ok(()),
        }
    }

    /// The node itself counts once, whether or not it is unavailable already.
    pub(super) fn check_slot(&self, pool: &PoolName, is_down: bool) -> Result<(), Hold> {
        let down = self.index.down.get(pool).map_or(0, |down| down.len());
        match down < self.slots(pool) + usize::from(is_down) {
            true => Ok(()),
            false => Err(Hold::NoSlot(pool.clone())),
        }
    }

    pub fn slots(&self, pool: &PoolName) -> usize {
        self.pools.get(pool).map_or(1, |found| found.max_unavailable.of(self.index.sizes.get(pool)).max(1))
    }

    pub(super) fn check_not_stopped(&self, tally: &Tally) -> Result<(), Hold> {
        if !self.index.unconfirmed.is_empty() {
            return Err(Hold::Restored);
        }
        if self.is_halted(tally) { Err(Hold::Halted) } else { Ok(()) }
    }

    /// The rules that hold a whole queue.
    pub(super) fn admit_queue(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        queue: &Queue,
        step: &Step,
    ) -> Result<(), Hold> {
        self.check_not_stopped(tally)?;
        if rollout.next_task().is_some_and(|(.., position)| position <= queue.position) {
            return Err(Hold::Task);
        }
        self.check_pause(&queue.pool)?;
        // Earlier pools and canaries may be waiting for the very slot that such a node has to give back.
        let frees_slot = queue.has_slot && step.disruptive;
        if !frees_slot {
            self.check_turn(rollout, tally, queue)?;
        }
        self.check_approval(rollout, queue)?;
        if !frees_slot {
            self.check_canaries(rollout, tally, queue)?;
        }
        if step.after_soak {
            self.check_soaked(rollout, tally, &queue.pool)?;
        }
        if step.at_once.is_some_and(|most| tally.in_flight.get(&queue.position) >= most) {
            return Err(Hold::Crowded);
        }
        self.check_window(rollout, step, &queue.pool, self.now)?;
        match step.disruptive && !queue.has_slot {
            true => self.check_slot(&queue.pool, queue.is_down),
            false => Ok(()),
        }
    }

    /// The rules, in order of how many nodes each one holds: a queue, a cluster, this node.
    pub(super) fn admit(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        node: &Node,
        queue: &Queue,
    ) -> Result<Next, Hold> {
        let step = rollout.steps().nth(queue.position).ok_or(Hold::Barrier)?;
        self.admit_queue(rollout, tally, queue, step)?;
        self.check_turn_in_stalled_cluster(rollout, node, queue)?;
        self.admit_node(rollout, tally, node, queue, step)
    }

    /// The rules that hold a cluster or one node.
    pub(super) fn admit_node(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        node: &Node,
        queue: &Queue,
        step: &Step,
    ) -> Result<Next, Hold> {
        let id = &node.record.id;
        self.check_barrier(rollout, tally, &id.cluster, queue.position)?;
        if step.after_pool {
            self.check_pool_mates(rollout, tally, id, queue)?;
        }
        let needs_slot = step.disruptive && !queue.has_slot;
        if needs_slot && rollout.undo.is_none() && rollout.pause_before.contains(&queue.pool) {
            return Err(Hold::PauseDue);
        }

        let pool = node.pool().ok_or(Hold::TwoPools)?;
        let moved = |hold| Hold::Moved(Box::new(hold));
        self.check_pause(pool).map_err(moved)?;
        if *pool != queue.pool {
            self.check_window(rollout, step, pool, self.now).map_err(moved)?;
        }
        if needs_slot {
            let mut counted_in = node.record.runs.values().map(|run| &run.pool).chain([pool]);
            counted_in.try_for_each(|pool| self.check_slot(pool, queue.is_down)).map_err(moved)?;
        }
        if needs_slot || self.canaries_to_pass(rollout, tally, queue) > 0 {
            check_goes_last(rollout, tally, id, queue)?;
        }
        // A drain can take hours, so this is asked again when it is over.
        match node.record.runs.get(&rollout.id).filter(|_| step.disruptive) {
            Some(run) if !run.holds_slot => self.check_fit_to_disrupt(node)?,
            Some(run) if !run.undoing => self.check_sight(&id.cluster)?,
            _ => (),
        }
        Ok(if self.must_drain(node, rollout.id, step)? { Next::Drain } else { Next::Order })
    }

    /// Only those of its own cluster, since each cluster has its own barriers.
    fn check_pool_mates(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        id: &NodeId,
        queue: &Queue,
    ) -> Result<(), Hold> {
        if tally.by_cluster.least(&id.cluster) >= queue.position {
            return Ok(());
        }
        let phase = rollout.phase_ends().find(|(_, end)| queue.position < *end);
        let waits_for_all = phase.is_some_and(|(phase, _)| phase.barrier.is_some());
        let is_behind = |mate: &Node| {
            let run = mate.record.runs.get(&rollout.id).filter(|run| run.state == RunState::Active);
            run.is_some_and(|run| run.pool == queue.pool && run.position < queue.position)
                && (waits_for_all || mate.presence != Presence::Offline)
        };
        if self.cluster(&id.cluster).any(is_behind) { Err(Hold::PoolMates) } else { Ok(()) }
    }

    pub(super) fn check_sight(&self, cluster: &ClusterName) -> Result<(), Hold> {
        match self.sights.get(cluster).is_some_and(|status| status.problem.is_some()) {
            true => Err(Hold::Blind(cluster.clone())),
            false => Ok(()),
        }
    }

    fn check_fit_to_disrupt(&self, node: &Node) -> Result<(), Hold> {
        let id = &node.record.id;
        self.check_sight(&id.cluster)?;
        if node.unavailable == Some(Unavailable::Updating) {
            return Err(Hold::Updating);
        }
        let mut peers = self.index.control_plane_down.range(NodeId::all_in(&id.cluster));
        if let Some(peer) = peers.find(|peer| *peer != id).filter(|_| node.record.is_control_plane()) {
            return Err(Hold::ControlPlanePeer(peer.clone()));
        }
        Ok(())
    }

    pub(super) fn check_barrier(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        cluster: &ClusterName,
        position: usize,
    ) -> Result<(), Hold> {
        let behind = rollout.phase_ends().filter(|(_, end)| *end <= position);
        for (barrier, end) in behind.filter_map(|(phase, end)| Some((phase.barrier.as_ref()?, end))) {
            if tally.by_cluster.least(cluster) < end {
                return Err(Hold::Barrier);
            }
            let opens_at = after(self.index.last_arrival(tally, cluster, end), barrier.settle);
            if self.now < opens_at {
                return Err(Hold::Settling(opens_at));
            }
        }
        Ok(())
    }
}

/// If the coordinator's node is unavailable already or a canary, the others may be waiting for it.
fn check_goes_last(rollout: &Rollout, tally: &Tally, id: &NodeId, queue: &Queue) -> Result<(), Hold> {
    let behind = tally.present.iter().filter(|((pool, at), _)| *pool == queue.pool && *at <= queue.position);
    if rollout.last.as_ref() == Some(id)
        && !(queue.is_down || queue.is_canary)
        && behind.map(|(_, count)| count).sum::<usize>() > 1
    {
        return Err(Hold::GoesLast);
    }
    Ok(())
}
