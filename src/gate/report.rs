//! Works out what a node's report, or its silence, means for the step in flight.

use jiff::Timestamp;
use sluice_api::kinds::Facts;
use sluice_api::name::NodeId;
use sluice_api::node::{Failure, NodeRecord, Presence, RunState};
use sluice_api::protocol::{Order, Report, StepState};
use sluice_api::refusal::Refusal;

use crate::reason::truncated;
use crate::state::Gate;

impl Gate {
    pub(super) fn report(&mut self, id: &NodeId, mut report: Report) -> Result<(), Refusal> {
        let node = self.nodes.get_mut(id).ok_or_else(|| Refusal::unknown("node", id))?;
        // A node's first report may carry generations from before it was enrolled here.
        let diverged = node.record.facts.is_some() && report.generation > node.record.generation;
        // Keeping the older copy of equal facts keeps the heap from fragmenting. New ones are copied, since parsing
        // leaves spare room in their lists.
        let kept = node.record.facts.clone().filter(|facts| *facts == report.facts);
        report.facts = kept.unwrap_or_else(|| Facts::clone(&report.facts).into());
        if node.record.facts.as_ref().is_some_and(|facts| !facts.differs_materially(&report.facts)) {
            node.record.facts = Some(report.facts.clone());
        }
        let is_busy = matches!(report.step, Some(StepState::Running | StepState::Armed));
        self.edit(id, |node| {
            (node.presence, node.is_resting, node.is_busy) = (Presence::Online, false, is_busy);
            node.record.unconfirmed = false;
            node.record.in_unknown_step = is_busy && (diverged || node.record.in_unknown_step);
            node.record.skipped_by_name = false;
            node.record.facts = Some(report.facts);
            node.record.generation = node.record.generation.max(report.generation);
            if diverged {
                node.record.diverge();
                node.record.order = None;
                for run in node.record.runs.values_mut().filter(|run| run.state != RunState::Skipped) {
                    run.state = RunState::Failed(Failure::UnknownGeneration);
                }
            }
        });
        self.settle_order(id, report.generation, report.step, report.note)?;
        self.note_fresh_report(id);
        Ok(())
    }

    fn settle_order(
        &mut self,
        id: &NodeId,
        generation: u64,
        step: Option<StepState>,
        note: Option<String>,
    ) -> Result<(), Refusal> {
        let node = self.node(id)?;
        let Some(order) = node.record.order.clone() else { return Ok(()) };
        let now = self.now;
        match step.filter(|_| generation == order.generation) {
            None if self.order_to_send(node, self.now).is_none() => self.withdraw(id, &order),
            None | Some(StepState::Running | StepState::Armed) => (),
            Some(StepState::Done) => self.edit(id, |node| finish(&mut node.record, &order, note, now)),
            Some(StepState::Failed { reason }) => {
                self.fail(id, &order, Failure::Reported(truncated(&reason)))
            }
            Some(StepState::Rejected { reason }) => {
                let reason = truncated(&reason);
                // What does not work at one site is no reason to undo the others.
                let is_one_site =
                    self.rollouts.get(&order.rollout).is_some_and(|it| it.change.is_of_one_cluster());
                // The undo is written first: the failure alone would only halt.
                if is_one_site && node.record.runs.get(&order.rollout).is_some_and(|run| !run.joined_late) {
                    self.undo(order.rollout, format!("{id}: {reason}"), Some(id.clone()));
                }
                self.fail(id, &order, Failure::Reported(reason));
            }
        }
        Ok(())
    }

    /// The node has said that it did not start the order, and it will not be sent again.
    fn withdraw(&mut self, id: &NodeId, order: &Order) {
        self.edit(id, |node| {
            node.record.order = None;
            if let Some(run) = node.record.runs.get_mut(&order.rollout) {
                run.holds_slot = run.held_slot_before;
                if run.state == RunState::Failed(Failure::Silent) {
                    run.state = RunState::Active;
                }
            }
        });
    }

    pub(super) fn fail_overdue(&mut self) {
        while let Some((_, id)) = self.index.first_deadline().filter(|(due, _)| *due <= self.now).cloned() {
            let Some(order) = self.nodes.get(&id).and_then(|node| node.record.order.clone()) else { return };
            self.fail(&id, &order, Failure::Silent);
        }
    }

    fn fail(&mut self, id: &NodeId, order: &Order, failure: Failure) {
        let run = self.nodes.get(id).and_then(|node| node.record.runs.get(&order.rollout));
        let within_budget = run.zip(self.index.tally(order.rollout)).is_some_and(|(run, tally)| {
            let others =
                tally.failures.get(&run.pool) - usize::from(matches!(run.state, RunState::Failed(_)));
            !run.is_canary && others < self.budget(tally, &run.pool)
        });
        self.edit(id, |node| {
            let Some(run) = node.record.runs.get_mut(&order.rollout) else { return };
            // An undo has overtaken the order, and deals with whatever it left.
            let overtaken = run.undoing != order.undoing;
            if overtaken || failure != Failure::Silent {
                node.record.order = None;
            }
            if let Some(attempt) = run.last_attempt(order.undoing) {
                attempt.failure = Some(failure.reason().into());
            }
            if !overtaken {
                run.state = RunState::Failed(failure);
                run.holds_slot &= !within_budget;
            }
        });
    }
}

fn finish(record: &mut NodeRecord, order: &Order, note: Option<String>, now: Timestamp) {
    record.order = None;
    let Some(run) = record.runs.get_mut(&order.rollout) else { return };
    run.notes.extend(note.as_deref().map(truncated));
    // A harmless step does not mend the failed disruptive one that the slot was kept for.
    run.holds_slot &= !order.disruptive;
    if let Some(attempt) = run.last_attempt(order.undoing) {
        attempt.ended_at = Some(now);
    }
    if run.undoing == order.undoing {
        run.position += 1;
        run.boot_id = record.facts.as_ref().map(|facts| facts.boot_id.clone()).unwrap_or_default();
        // A late result shows that the step worked, and not that the node stayed healthy.
        if !matches!(run.state, RunState::Failed(Failure::Unhealthy(_))) {
            run.state = RunState::Active;
        }
    }
}
