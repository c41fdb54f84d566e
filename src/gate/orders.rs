//! Giving orders to the nodes that the rules admit.

use std::ops::Bound;

use jiff::Timestamp;
use sluice_api::name::{ClusterName, NodeId, PoolName, RolloutId};
use sluice_api::node::RunState;
use sluice_api::pool::{Pause, Pool};
use sluice_api::protocol::Order;
use sluice_api::summary::Attempt;

use crate::admit::{Hold, Next, Reach};
use crate::index::Queue;
use crate::{Gate, Node, ORDER_LIFETIME, after};

impl Gate {
    pub(super) fn issue_orders(&mut self, id: RolloutId) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let steps = rollout.steps().count();
        let queues = tally.queues.keys().filter(|queue| queue.position < steps && !queue.is_resting);
        for queue in queues.cloned().collect::<Vec<_>>() {
            let mut from = Bound::Unbounded;
            while let Some(cluster) = self.index.next_awake(id, &queue, from.as_ref()) {
                match self.serve(id, &queue, &cluster) {
                    Reach::Queue => break,
                    Reach::Cluster => self.index.put_to_sleep(id, &queue, &cluster),
                    Reach::Node => (),
                }
                from = Bound::Excluded(cluster);
            }
        }
    }

    /// Goes through one cluster's nodes in the queue. Says how much is left held: with `Node`, some of its nodes
    /// are, for a reason that lies outside the cluster.
    fn serve(&mut self, id: RolloutId, queue: &Queue, cluster: &ClusterName) -> Reach {
        let (first, last) = NodeId::all_in(cluster).into_inner();
        let (mut from, mut left) = (Bound::Included(first), Reach::Cluster);
        while let Some((node, verdict)) = self.next_in(id, queue, (from, Bound::Included(last.clone()))) {
            match verdict {
                Ok(next) => self.begin(id, &node, queue, next),
                Err(hold) => {
                    self.agenda.wait_out(&hold, id, cluster, queue.is_down);
                    match (hold.reach(), hold) {
                        (_, Hold::PauseDue) => self.pause_for(id, &queue.pool),
                        (Reach::Queue, _) => return Reach::Queue,
                        (Reach::Cluster, _) => break,
                        (_, Hold::Moved(_) | Hold::GoesLast) => left = Reach::Node,
                        (Reach::Node, _) => (),
                    }
                }
            }
            from = Bound::Excluded(node);
        }
        left
    }

    fn next_in(
        &self,
        id: RolloutId,
        queue: &Queue,
        range: (Bound<NodeId>, Bound<NodeId>),
    ) -> Option<(NodeId, Result<Next, Hold>)> {
        let (rollout, tally) = self.open(id)?;
        let next = tally.queues.get(queue)?.nodes.range(range).next()?;
        Some((next.clone(), self.admit(rollout, tally, self.nodes.get(next)?, queue)))
    }

    /// The pause is written first, so a crash in between can only repeat it.
    pub(super) fn pause_for(&mut self, id: RolloutId, name: &PoolName) {
        let Some((rollout, pool)) = self.rollouts.get(&id).zip(self.pools.get(name)) else { return };
        let reason = Some(format!("its turn has come in rollout {id}"));
        let pause = Some(Pause { by: rollout.started_by.clone(), reason, at: self.now });
        self.set_pool(Pool { pause, ..pool.clone() });
        self.edit_rollout(id, |rollout| rollout.pause_before.retain(|pool| pool != name));
    }

    fn begin(&mut self, id: RolloutId, node: &NodeId, queue: &Queue, next: Next) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let Some(step) = rollout.steps().nth(queue.position).cloned() else { return };
        let (is_canary, now) = (self.canaries_to_pass(rollout, tally, queue) > 0, self.now);
        self.edit(node, |node| {
            let record = &mut node.record;
            let Some(run) = record.runs.get_mut(&id) else { return };
            run.is_canary |= is_canary;
            run.was_canary |= is_canary;
            let (undoing, position) = (run.undoing, run.position);
            if next == Next::Drain {
                return crate::drains::begin(record, id, undoing, position);
            }
            run.held_slot_before = run.holds_slot;
            run.holds_slot |= step.disruptive;
            if !undoing {
                run.reached = run.reached.max(Some(position));
            }
            match run.last_attempt(undoing).filter(|attempt| attempt.position == position) {
                Some(earlier) => earlier.started_at = now,
                None => run.attempts.push(Attempt {
                    undoing,
                    position,
                    started_at: now,
                    ended_at: None,
                    failure: None,
                }),
            }
            record.generation = record.generation.saturating_add(1);
            record.order = Some(Order {
                generation: record.generation,
                rollout: id,
                undoing,
                step: step.name,
                action: step.action,
                disruptive: step.disruptive,
                issued_at: now,
                deadline: step.deadline,
                revert_after: step.revert_after,
            });
        });
    }

    /// The node's order, unless a pause, a window, a halt, an abort or time has overtaken it since it was stored.
    pub fn order_to_send<'a>(&self, node: &'a Node, now: Timestamp) -> Option<&'a Order> {
        let order = node.record.order.as_ref()?;
        let ((rollout, tally), run) = self.open(order.rollout).zip(node.record.runs.get(&order.rollout))?;
        let step = rollout.steps().nth(run.position)?;
        let is_open = |pool: &PoolName| {
            self.check_pause(pool).is_ok() && self.check_window(rollout, step, pool, order.issued_at).is_ok()
        };
        let stands = now < after(order.issued_at, ORDER_LIFETIME)
            && order.undoing == run.undoing
            && self.index.unconfirmed.is_empty()
            && !self.is_halted(tally)
            && [&run.pool, node.pool()?].into_iter().all(is_open);
        stands.then_some(order)
    }

    /// Whether the node has an order, or waits only for other nodes to give it one.
    pub fn expects_order(&self, node: &Node) -> bool {
        let mut runs = node.record.runs.iter().filter(|(_, run)| run.state == RunState::Active);
        node.record.order.is_some()
            || runs.any(|(id, run)| {
                let Some((rollout, tally)) = self.open(*id) else { return false };
                let Some(step) = rollout.steps().nth(run.position) else { return false };
                match self.admit_queue(rollout, tally, &Queue::of(node, run), step) {
                    Ok(()) | Err(Hold::NoSlot(_) | Hold::Crowded | Hold::Canaries(_)) => true,
                    // Its whole cluster would wait for it in every phase.
                    Err(Hold::EarlierPool) => rollout.plan().iter().any(|phase| phase.barrier.is_some()),
                    Err(_) => false,
                }
            })
    }
}
