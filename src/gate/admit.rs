//! Whether a node may start its next step, and the orders that follow.

use std::ops::Bound;

use jiff::Timestamp;

use super::index::{Queue, Tally};
use super::{Gate, Node, ORDER_LIFETIME, after};
use crate::model::cluster::Unavailable;
use crate::model::name::{ClusterName, NodeId, PoolName};
use crate::model::pool::{Pause, Pool};
use crate::model::protocol::Order;
use crate::model::rollout::{Rollout, RolloutId, Step};

/// Why a step may not start. Each variant is one of the gate's rules.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    Halted,
    Paused(PoolName),
    EarlierPool,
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

pub enum Next {
    Drain,
    Order,
}

impl Gate {
    pub(super) fn is_halted(&self, tally: &Tally) -> bool {
        !tally.diverged.is_empty()
            || tally.failures.iter().any(|(pool, count)| count > self.budget(tally, pool))
    }

    pub(super) fn budget(&self, tally: &Tally, pool: &PoolName) -> usize {
        self.pools.get(pool).map_or(0, |found| found.max_failures.of(tally.sizes.get(pool)))
    }

    fn check_pause(&self, pool: &PoolName) -> Result<(), Hold> {
        match self.pools.get(pool).is_some_and(Pool::is_paused) {
            true => Err(Hold::Paused(pool.clone())),
            false => Ok(()),
        }
    }

    /// The node itself counts once, whether or not it is unavailable already.
    fn check_slot(&self, pool: &PoolName, node: &NodeId) -> Result<(), Hold> {
        let size = self.index.sizes.get(pool);
        let slots = self.pools.get(pool).map_or(1, |pool| pool.max_unavailable.of(size).max(1));
        if self.index.down.get(pool).map_or(0, |down| down.len() - usize::from(down.contains(node))) < slots {
            return Ok(());
        }
        Err(Hold::NoSlot(pool.clone()))
    }

    /// The rules, in order of how many nodes each one holds: the rollout, a queue, a cluster, this node.
    pub(super) fn admit(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        node: &Node,
        queue: &Queue,
    ) -> Result<Next, Hold> {
        if self.is_halted(tally) {
            return Err(Hold::Halted);
        }
        self.check_pause(&queue.pool)?;
        let step = rollout.steps().nth(queue.position);
        check_turn(rollout, tally, queue, step)?;
        if step.and_then(|step| step.at_once).is_some_and(|most| tally.in_flight.get(&queue.position) >= most)
        {
            return Err(Hold::Crowded);
        }
        let is_disruptive = step.is_some_and(|step| step.disruptive);
        let needs_slot = is_disruptive && !queue.has_slot;
        // Checked before the barrier, since it holds the whole queue whatever the cluster.
        if needs_slot {
            self.check_slot(&queue.pool, &node.record.id)?;
        }
        self.check_barrier(rollout, tally, &node.record.id, queue.position)?;
        if needs_slot && rollout.undo.is_none() && rollout.pause_before.contains(&queue.pool) {
            return Err(Hold::PauseDue);
        }

        let pool = node.pool().ok_or(Hold::TwoPools)?;
        let moved = |hold| Hold::Moved(Box::new(hold));
        self.check_pause(pool).map_err(moved)?;
        if needs_slot {
            let counted_in = node.record.runs.values().map(|run| &run.pool).chain([pool]);
            counted_in
                .into_iter()
                .try_for_each(|pool| self.check_slot(pool, &node.record.id))
                .map_err(moved)?;
            check_goes_last(rollout, tally, &node.record.id, queue)?;
        }
        // A drain can take hours, so this is asked again when it is over.
        match node.record.runs.get(&rollout.id).filter(|_| is_disruptive) {
            Some(run) if !run.holds_slot => self.check_fit_to_disrupt(node)?,
            Some(run) if !run.undoing => self.check_sight(&node.record.id.cluster)?,
            _ => (),
        }
        let must_drain = step.map_or(Ok(false), |step| self.must_drain(node, &queue.pool, step))?;
        Ok(if must_drain { Next::Drain } else { Next::Order })
    }

    fn check_sight(&self, cluster: &ClusterName) -> Result<(), Hold> {
        match self.sights.get(cluster).is_some_and(|sight| sight.problem.is_some()) {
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

    fn check_barrier(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        id: &NodeId,
        position: usize,
    ) -> Result<(), Hold> {
        let behind = rollout.phase_ends().filter(|(_, end)| *end <= position);
        for (barrier, end) in behind.filter_map(|(phase, end)| Some((phase.barrier.as_ref()?, end))) {
            if tally.by_cluster.least(&id.cluster) < end {
                return Err(Hold::Barrier);
            }
            let opens_at = after(self.index.last_arrival(tally, &id.cluster, end), barrier.settle);
            if self.now < opens_at {
                return Err(Hold::Settling(opens_at));
            }
        }
        Ok(())
    }

    pub(super) fn issue_orders(&mut self, id: RolloutId) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let steps = rollout.steps().count();
        let queues: Vec<Queue> =
            tally.queues.keys().filter(|queue| queue.position < steps).cloned().collect();
        for queue in queues {
            let mut from = Bound::Unbounded;
            while let Some((node, verdict)) = self.next_in(id, &queue, from) {
                from = match verdict {
                    Ok(Next::Drain) => {
                        self.begin_drain(id, &node);
                        Bound::Excluded(node)
                    }
                    Ok(Next::Order) => {
                        self.issue(id, &node, queue.position);
                        Bound::Excluded(node)
                    }
                    Err(
                        Hold::TwoPools
                        | Hold::Moved(_)
                        | Hold::Updating
                        | Hold::GoesLast
                        | Hold::ControlPlanePeer(_),
                    ) => Bound::Excluded(node),
                    Err(
                        hold @ (Hold::Barrier | Hold::Settling(_) | Hold::Blind(_) | Hold::CannotDrain(_)),
                    ) => {
                        if let Hold::Settling(until) = hold {
                            self.settles_at = Some(self.settles_at.map_or(until, |at| at.min(until)));
                        }
                        Bound::Excluded(NodeId::all_in(&node.cluster).into_inner().1)
                    }
                    Err(Hold::PauseDue) => {
                        self.pause_for(id, &queue.pool);
                        break;
                    }
                    Err(_) => break,
                };
            }
        }
    }

    /// The pause is written first, so a crash in between can only repeat it.
    fn pause_for(&mut self, id: RolloutId, name: &PoolName) {
        let Some((rollout, pool)) = self.rollouts.get(&id).zip(self.pools.get(name)) else { return };
        let reason = Some(format!("its turn has come in rollout {id}"));
        let pause = Some(Pause { by: rollout.started_by.clone(), reason, at: self.now });
        self.set_pool(Pool { pause, ..pool.clone() });
        self.edit_rollout(id, |rollout| rollout.pause_before.retain(|pool| pool != name));
    }

    fn next_in(
        &self,
        id: RolloutId,
        queue: &Queue,
        from: Bound<NodeId>,
    ) -> Option<(NodeId, Result<Next, Hold>)> {
        let (rollout, tally) = self.open(id)?;
        let next = tally.queues.get(queue)?.range((from, Bound::Unbounded)).next()?;
        Some((next.clone(), self.admit(rollout, tally, self.nodes.get(next)?, queue)))
    }

    fn issue(&mut self, rollout: RolloutId, id: &NodeId, position: usize) {
        let step = self.rollouts.get(&rollout).and_then(|rollout| rollout.steps().nth(position));
        let Some(step) = step.cloned() else { return };
        let now = self.now;
        self.edit(id, |node| {
            let record = &mut node.record;
            let Some(run) = record.runs.get_mut(&rollout) else { return };
            run.held_slot_before = run.holds_slot;
            run.holds_slot |= step.disruptive;
            if !run.undoing {
                run.reached = run.reached.max(Some(position));
            }
            record.generation = record.generation.saturating_add(1);
            record.order = Some(Order {
                generation: record.generation,
                rollout,
                undoing: run.undoing,
                step: step.name,
                action: step.action,
                disruptive: step.disruptive,
                issued_at: now,
                deadline: step.deadline,
                revert_after: step.revert_after,
            });
        });
    }

    /// The node's order, unless a pause, a halt, an abort or time has overtaken it since it was stored.
    pub fn order_to_send<'a>(&self, node: &'a Node, now: Timestamp) -> Option<&'a Order> {
        let order = node.record.order.as_ref()?;
        let run = node.record.runs.get(&order.rollout)?;
        let stands = now < after(order.issued_at, ORDER_LIFETIME)
            && order.undoing == run.undoing
            && !self.is_halted(self.index.tally(order.rollout)?)
            && [&run.pool, node.pool()?].into_iter().all(|pool| self.check_pause(pool).is_ok());
        stands.then_some(order)
    }
}

/// A phase goes through the pools in order. Where it ends in no barrier, offline nodes are deferred.
fn check_turn(rollout: &Rollout, tally: &Tally, queue: &Queue, step: Option<&Step>) -> Result<(), Hold> {
    let Some((phase, end)) = rollout.phase_ends().find(|(_, end)| queue.position < *end) else {
        return Ok(());
    };
    let slowest = |pool: &PoolName| match phase.barrier {
        Some(_) => tally.present.least(pool).min(tally.offline.least(pool)),
        None => tally.present.least(pool),
    };
    // Earlier pools may be waiting for the very slot that this node has to give back.
    let frees_slot = queue.has_slot && step.is_some_and(|step| step.disruptive);
    if !frees_slot
        && rollout.pools.iter().take_while(|pool| **pool != queue.pool).any(|pool| slowest(pool) < end)
    {
        return Err(Hold::EarlierPool);
    }
    if step.is_some_and(|step| step.after_pool) && slowest(&queue.pool) < queue.position {
        return Err(Hold::PoolMates);
    }
    Ok(())
}

/// If the coordinator's node is unavailable already, the others may be waiting for its slot.
fn check_goes_last(rollout: &Rollout, tally: &Tally, id: &NodeId, queue: &Queue) -> Result<(), Hold> {
    let behind = tally.present.iter().filter(|((pool, at), _)| *pool == queue.pool && *at <= queue.position);
    if rollout.last.as_ref() == Some(id)
        && !queue.is_down
        && behind.map(|(_, count)| count).sum::<usize>() > 1
    {
        return Err(Hold::GoesLast);
    }
    Ok(())
}
