//! Decides whether a node may start its next step.

use sluice_api::cluster::Unavailable;
use sluice_api::name::NodeId;
use sluice_api::node::{Presence, RunState};
use sluice_api::rollout::{Rollout, Step};

use crate::hold::Hold;
use crate::node::Node;
use crate::queues::Queue;
use crate::state::Gate;
use crate::tally::Tally;

#[derive(Clone, Copy, PartialEq)]
pub enum Admission {
    Drain,
    Order,
}

impl Gate {
    /// Checks the rules that hold a whole queue.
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

        let frees_slot = queue.frees_slot(step);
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
            return Err(Hold::ConcurrencyLimit);
        }
        self.check_window(rollout, step, &queue.pool, self.now)?;
        match step.disruptive && !queue.has_slot {
            true => self.check_slot(&queue.pool, queue.is_down),
            false => Ok(()),
        }
    }

    /// Checks every rule, in order of how many nodes each one holds: a queue, a cluster, this node.
    pub(super) fn admit(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        node: &Node,
        queue: &Queue,
    ) -> Result<Admission, Hold> {
        let step = rollout.steps().nth(queue.position).ok_or(Hold::Barrier)?;
        self.admit_queue(rollout, tally, queue, step)?;
        self.check_turn_in_stalled_cluster(rollout, tally, node, queue)?;
        self.admit_node(rollout, tally, node, queue, step)
    }

    /// Checks the rules that hold a cluster or one node.
    pub(super) fn admit_node(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        node: &Node,
        queue: &Queue,
        step: &Step,
    ) -> Result<Admission, Hold> {
        let id = &node.record.id;
        self.check_barrier(rollout, tally, &id.cluster, queue.position)?;
        if step.after_pool {
            self.check_rest_of_pool(rollout, tally, id, queue)?;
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
            Some(run) if !run.undoing => self.check_cluster_api(&id.cluster)?,
            _ => (),
        }
        Ok(if self.must_drain(node, rollout.id, step)? { Admission::Drain } else { Admission::Order })
    }

    /// Waits only for the pool's nodes in the same cluster, since each cluster has its own barriers.
    fn check_rest_of_pool(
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
        let is_behind = |other: &Node| {
            let run = other.record.runs.get(&rollout.id).filter(|run| run.state == RunState::Active);
            run.is_some_and(|run| run.pool == queue.pool && run.position < queue.position)
                && (waits_for_all || other.presence != Presence::Offline)
        };
        if self.cluster(&id.cluster).any(is_behind) { Err(Hold::RestOfPool) } else { Ok(()) }
    }

    fn check_fit_to_disrupt(&self, node: &Node) -> Result<(), Hold> {
        let id = &node.record.id;
        self.check_cluster_api(&id.cluster)?;
        if node.unavailable == Some(Unavailable::Updating) {
            return Err(Hold::Updating);
        }
        let mut peers = self.index.control_plane_down.range(NodeId::all_in(&id.cluster));
        if let Some(peer) = peers.find(|peer| *peer != id).filter(|_| node.record.is_control_plane()) {
            return Err(Hold::ControlPlanePeer(peer.clone()));
        }
        Ok(())
    }
}

/// The coordinator's own node goes last, unless it is a canary or already unavailable: then the others may be waiting
/// for it.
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
