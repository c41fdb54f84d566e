//! Carries out what an administrator can do to an open rollout: approve, pause, abort, stop, retry and skip.

use sluice_api::name::{NodeId, PoolName, RolloutId};
use sluice_api::node::{Failure, RunState};
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::rollout::Undo;

use crate::hold::Hold;
use crate::node::Node;
use crate::queues::Queue;
use crate::state::Gate;
use crate::undo::phase_reached;

impl Gate {
    pub(super) fn approve(&mut self, id: RolloutId, mut pools: Vec<PoolName>) -> Result<(), Refusal> {
        let (rollout, tally) = self.require_open(id)?;
        if let Some(stray) = pools.iter().find(|pool| !rollout.pools.contains(pool)) {
            let error = format!("pool \"{stray}\" is not part of rollout {id}");
            return Err(Refusal::invalid(error, format!("Its pools are: {}.", some_of(&rollout.pools))));
        }
        if pools.is_empty() {
            let is_waiting = |queue: &&Queue| {
                self.check_approval(rollout, queue).is_err() && self.check_turn(rollout, tally, queue).is_ok()
            };
            pools.extend(
                tally
                    .queues
                    .iter()
                    .map(|(queue, _)| queue)
                    .filter(is_waiting)
                    .map(|queue| queue.pool.clone()),
            );
            if let Err(Hold::Approval(pool)) = self.admit_task(rollout, tally) {
                pools.push(pool);
            }
        }
        if pools.is_empty() {
            return Err(Refusal::conflict(
                format!("no pool of rollout {id} is waiting for approval now"),
                format!("To approve one before its turn, name it: `sluice rollout approve {id} POOL`."),
            ));
        }
        self.edit_rollout(id, |rollout| {
            rollout.approved.append(&mut pools);
            rollout.approved.sort();
            rollout.approved.dedup();
        });
        Ok(())
    }

    pub(super) fn abort(&mut self, id: RolloutId, by: &str, now: bool) -> Result<(), Refusal> {
        let (rollout, _) = self.require_open(id)?;
        let reached = phase_reached(rollout).and_then(|at| rollout.phases.get(at));
        if let Some(phase) = reached.filter(|phase| phase.is_final) {
            return Err(Refusal::conflict(
                format!(
                    "rollout {id} has begun phase \"{}\", from which there is no safe way back",
                    phase.name
                ),
                "`sluice pool pause` holds it. To go back, let it end, and then start another change.",
            ));
        }
        if rollout.undo.is_some() {
            self.clear_failures(id);
        }
        self.undo(id, format!("aborted by {by}"), None);
        // This is written after the undo, so that no prefix of the writes lets the change itself out of its windows.
        if now {
            self.edit_rollout(id, |rollout| rollout.pacing.now = true);
        }
        Ok(())
    }

    pub(super) fn pause_rollout(&mut self, id: RolloutId, object: Option<String>) -> Result<(), Refusal> {
        if self.require_open(id)?.0.paused_by_object != object {
            self.edit_rollout(id, |rollout| rollout.paused_by_object = object);
        }
        Ok(())
    }

    /// A plan with no barrier and no task leaves each node whole between any two steps, so it can end there.
    pub(super) fn stop(&mut self, id: RolloutId, reason: String) -> Result<(), Refusal> {
        let (rollout, _) = self.require_open(id)?;
        if rollout.undo.is_some()
            || rollout.phases.iter().any(|it| it.barrier.is_some() || !it.tasks.is_empty())
        {
            let hint = format!("Let it end, or undo it with `sluice rollout abort {id}`.");
            return Err(Refusal::conflict(format!("rollout {id} cannot stop half way"), hint));
        }
        let busy = self.members(id).filter(|(Node { record, .. }, run)| {
            let has_order = record.order.as_ref().is_some_and(|order| order.rollout == id);
            record.unconfirmed
                || (has_order && run.state == RunState::Active)
                || record.drain.as_ref().is_some_and(|drain| drain.rollout == id)
        });
        let busy = some_of(busy.map(|(node, _)| &node.record.id));
        if !busy.is_empty() {
            let error = format!("rollout {id} has steps in flight on {busy}");
            return Err(Refusal::conflict(error, "It stops when those have ended."));
        }
        self.end(id, Some(Undo { from_phase: None, reason, node: None, is_stop: true }));
        Ok(())
    }

    pub(super) fn retry(&mut self, id: RolloutId) -> Result<(), Refusal> {
        let has_failed_task = self.require_open(id)?.0.tasks.failure.is_some();
        if !has_failed_task && !self.members(id).any(|(_, run)| matches!(run.state, RunState::Failed(_))) {
            return Err(Refusal::conflict(
                format!("rollout {id} has no failed node to retry"),
                format!("`sluice rollout show {id}` says what it is waiting for."),
            ));
        }
        self.clear_failures(id);
        Ok(())
    }

    fn clear_failures(&mut self, id: RolloutId) {
        if self.rollouts.get(&id).is_some_and(|rollout| rollout.tasks.failure.is_some()) {
            self.edit_rollout(id, |rollout| rollout.tasks.failure = None);
        }
        let Some(resource) = self.rollouts.get(&id).map(|it| it.claim.resource.clone()) else { return };
        let failed = self.members(id).filter_map(|(node, run)| match &run.state {
            RunState::Failed(failure) => {
                Some((node.record.id.clone(), matches!(failure, Failure::Unhealthy(_))))
            }
            RunState::Active | RunState::Skipped => None,
        });
        for (node, was_unhealthy) in failed.collect::<Vec<_>>() {
            self.edit(&node, |Node { record, .. }| {
                if let Some(run) = record.runs.get_mut(&id) {
                    run.state = if run.taken_over { RunState::Skipped } else { RunState::Active };
                }
                record.reconcile(&resource);
                // A step that was running when its node turned unhealthy has not failed itself.
                record.order.take_if(|order| order.rollout == id && !was_unhealthy);
            });
            if was_unhealthy {
                self.ask_for_report(&node, id);
                self.fail_if_unhealthy(&node, true);
            }
            self.skip_if_gone(&node);
        }
    }

    pub(super) fn skip(&mut self, id: RolloutId, node: &NodeId) -> Result<(), Refusal> {
        self.require_open(id)?;
        let record = &self.node(node)?.record;
        let Some(run) = record.runs.get(&id) else {
            let hint = format!("`sluice node show {node}` lists its rollouts.");
            return Err(Refusal::invalid(format!("node {node} is not part of rollout {id}"), hint));
        };
        // The node's undo timer may still fire, and that must never happen after the others have moved on.
        if let Some(order) =
            record.order.as_ref().filter(|order| order.rollout == id && order.revert_after.is_some())
            && run.state != RunState::Failed(Failure::Silent)
        {
            return Err(Refusal::conflict(
                format!(
                    "node {node} is in the middle of step \"{}\", which it may still undo by itself",
                    order.step
                ),
                format!(
                    "Skip it after the step's deadline of {}, or run `sluice node remove {node}` if it is gone for good.",
                    humantime::format_duration(order.deadline)
                ),
            ));
        }
        self.edit(node, |node| {
            let control_plane = node.record.is_control_plane();
            node.record.skipped_by_name = true;
            node.record.order.take_if(|order| order.rollout == id);
            if let Some(run) = node.record.runs.get_mut(&id) {
                run.state = RunState::Skipped;
                run.holds_slot &= control_plane;
            }
        });
        Ok(())
    }
}
