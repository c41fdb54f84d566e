//! Gives orders to the nodes that the rules admit.

use std::ops::Bound;

use jiff::Timestamp;
use sluice_api::name::{ClusterName, NodeId, PoolName, RolloutId};
use sluice_api::node::{Drain, DrainStage, RunState};
use sluice_api::protocol::Order;
use sluice_api::summary::Attempt;

use crate::admit::Admission;
use crate::hold::{Hold, HoldScope};
use crate::node::Node;
use crate::queues::{Priority, Queue, Queues};
use crate::state::Gate;
use crate::time::{ORDER_LIFETIME, after};

impl Gate {
    pub(super) fn issue_orders(&mut self, id: RolloutId) {
        let Some((rollout, _)) = self.open(id) else { return };
        let (steps, mut from) = (rollout.steps().count(), Bound::Unbounded);
        while let Some((priority, queues)) = self.index.tally(id).and_then(|it| it.queues.next_awake(from))
            && priority.position < steps
        {
            from = Bound::Excluded(priority);
            for queue in &queues {
                if queue.is_resting {
                    self.queues_of(id, |it| it.hold_for_pool(queue));
                    continue;
                }
                match self.serve_queue(id, queue) {
                    Some(Hold::Restored | Hold::Halted | Hold::RolloutPaused | Hold::Task) => return,
                    Some(hold) if self.holds_later_pools(id, queue, &hold) => {
                        from = Bound::Excluded(Priority { rank: usize::MAX, ..priority })
                    }
                    Some(hold) if hold.is_lifted_by_own_pool() => {
                        self.queues_of(id, |it| it.hold_for_pool(queue))
                    }
                    _ => (),
                }
            }
        }
    }

    fn queues_of(&mut self, id: RolloutId, change: impl FnOnce(&mut Queues)) {
        if let Some(tally) = self.index.tally_mut(id) {
            change(&mut tally.queues);
        }
    }

    /// Says whether later pools' queues for the same step need not be looked at.
    fn holds_later_pools(&self, id: RolloutId, queue: &Queue, hold: &Hold) -> bool {
        let Some((rollout, tally)) = self.open(id) else { return false };
        match hold {
            Hold::ConcurrencyLimit | Hold::Staggered(..) => true,
            // A step that follows the soak has this hold from its own pool too.
            Hold::EarlierPool => {
                rollout.steps().nth(queue.position).is_some_and(|step| !queue.frees_slot(step))
                    && self.check_turn(rollout, tally, queue) == Err(Hold::EarlierPool)
            }
            _ => false,
        }
    }

    /// Goes through the queue's clusters, and returns what holds the whole queue, if anything does.
    fn serve_queue(&mut self, id: RolloutId, queue: &Queue) -> Option<Hold> {
        let mut from = Bound::Unbounded;
        self.clear_pools(id);
        while let Some(cluster) = self.index.tally(id)?.queues.next_awake_cluster(queue, from.as_ref()) {
            match self.serve_cluster(id, queue, &cluster) {
                Err(hold) => return Some(hold),
                Ok(HoldScope::Cluster) => self.queues_of(id, |it| it.hold_for_cluster(queue, &cluster)),
                Ok(_) => (),
            }
            from = Bound::Excluded(cluster);
        }
        None
    }

    /// Goes through one cluster's nodes in the queue, and returns the scope of what is still held. `Node` means that
    /// some are held for a reason outside the cluster, so the cluster must stay awake. An error holds the whole queue.
    fn serve_cluster(
        &mut self,
        id: RolloutId,
        queue: &Queue,
        cluster: &ClusterName,
    ) -> Result<HoldScope, Hold> {
        let (first, last) = NodeId::all_in(cluster).into_inner();
        let (mut from, mut left) = (Bound::Included(first), HoldScope::Cluster);
        while let Some((node, verdict)) = self.next_in(id, queue, (from, Bound::Included(last.clone()))) {
            match verdict {
                Ok(next) => self.begin(id, &node, queue, next),
                Err(hold) => {
                    self.agenda.wake_when_lifted(&hold, id, cluster, queue.is_down);
                    match (hold.scope(), hold) {
                        (_, Hold::PauseDue) => self.pause_for(id, &queue.pool),
                        (HoldScope::Queue, hold) => return Err(hold),
                        (HoldScope::Cluster, _) => break,
                        (_, Hold::Moved(_) | Hold::GoesLast) => left = HoldScope::Node,
                        (HoldScope::Node, _) => (),
                    }
                }
            }
            from = Bound::Excluded(node);
        }
        Ok(left)
    }

    fn next_in(
        &self,
        id: RolloutId,
        queue: &Queue,
        range: (Bound<NodeId>, Bound<NodeId>),
    ) -> Option<(NodeId, Result<Admission, Hold>)> {
        let (rollout, tally) = self.open(id)?;
        let next = tally.queues.nodes(queue)?.range(range).next()?;
        Some((next.clone(), self.admit(rollout, tally, self.nodes.get(next)?, queue)))
    }

    fn begin(&mut self, id: RolloutId, node: &NodeId, queue: &Queue, next: Admission) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let Some(step) = rollout.steps().nth(queue.position).cloned() else { return };
        let (is_canary, now) = (self.canaries_to_pass(rollout, tally, queue) > 0, self.now);
        self.edit(node, |node| {
            let record = &mut node.record;
            let Some(run) = record.runs.get_mut(&id) else { return };
            run.is_canary |= is_canary;
            run.was_canary |= is_canary;
            let (undoing, position) = (run.undoing, run.position);
            if next == Admission::Drain {
                record.drain = Some(Drain { rollout: id, undoing, position, stage: DrainStage::Evicting });
                return;
            }
            run.held_slot_before = run.holds_slot;
            run.holds_slot |= step.disruptive;
            if !undoing {
                run.reached = run.reached.max(Some(position));
            }
            match run.last_attempt(undoing).filter(|attempt| attempt.position == position) {
                Some(earlier) => earlier.started_at = now,
                None => {
                    run.attempts.reserve_exact(1);
                    run.attempts.push(Attempt {
                        undoing,
                        position,
                        started_at: now,
                        ended_at: None,
                        failure: None,
                    })
                }
            }
            record.generation = record.generation.saturating_add(1);
            record.order = Some(Box::new(Order {
                generation: record.generation,
                rollout: id,
                undoing,
                step: step.name,
                action: step.action,
                disruptive: step.disruptive,
                issued_at: now,
                deadline: step.deadline,
                revert_after: step.revert_after,
            }));
        });
    }

    /// Returns the node's order, unless a pause, a window, a halt, an abort or time has overtaken it since it was
    /// stored.
    pub fn order_to_send<'a>(&self, node: &'a Node, now: Timestamp) -> Option<&'a Order> {
        let order = node.record.order.as_deref()?;
        let ((rollout, tally), run) = self.open(order.rollout).zip(node.record.runs.get(&order.rollout))?;
        let step = rollout.steps().nth(run.position)?;
        let is_open = |pool: &PoolName| {
            self.check_pause(pool).is_ok() && self.check_window(rollout, step, pool, order.issued_at).is_ok()
        };
        let stands = now < after(order.issued_at, ORDER_LIFETIME)
            && order.undoing == run.undoing
            && self.check_not_stopped(tally).is_ok()
            && [&run.pool, node.pool()?].into_iter().all(is_open);
        stands.then_some(order)
    }

    /// Says whether the node has an order, or will get one as soon as other nodes finish.
    pub fn expects_order(&self, node: &Node) -> bool {
        let mut runs = node.record.runs.iter().filter(|(_, run)| run.state == RunState::Active);
        node.record.order.is_some()
            || runs.any(|(id, run)| {
                let Some((rollout, tally)) = self.open(*id) else { return false };
                let Some(step) = rollout.steps().nth(run.position) else { return false };
                match self.admit_queue(rollout, tally, &Queue::of(node, run), step) {
                    Ok(()) | Err(Hold::NoSlot(_) | Hold::ConcurrencyLimit | Hold::Canaries(_)) => true,
                    // If the node rested, its whole cluster would wait for it at every barrier.
                    Err(Hold::EarlierPool) => rollout.plan().iter().any(|phase| phase.barrier.is_some()),
                    Err(_) => false,
                }
            })
    }
}
