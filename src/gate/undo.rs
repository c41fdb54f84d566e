//! Turns a rollout round, so that it follows the way back from wherever it has got to.

use sluice_api::name::{NodeId, RolloutId};
use sluice_api::rollout::{Rollout, Undo};

use crate::state::Gate;

impl Gate {
    fn furthest_phase(&self, rollout: &Rollout) -> Option<usize> {
        let furthest = self.members(rollout.id).filter_map(|(_, run)| run.reached).max();
        let from_phase = furthest.and_then(|step| rollout.phase_ends().position(|(_, end)| step < end));
        from_phase.max(phase_reached(rollout))
    }

    /// Says whether no node has been disrupted, and an abort now would disrupt none and do nothing through a
    /// cluster's API.
    pub fn is_abort_harmless(&self, rollout: &Rollout) -> bool {
        let Some(reached) = self.furthest_phase(rollout).and_then(|at| rollout.phases.get(at)) else {
            return true;
        };
        let begun =
            self.members(rollout.id).filter_map(|(_, run)| run.reached).max().map_or(0, |step| step + 1);
        !reached.is_final
            && rollout.steps().take(begun).all(|step| !step.disruptive)
            && reached.undo.iter().all(|phase| {
                phase.steps.iter().all(|step| !step.disruptive)
                    && phase.tasks.iter().all(|task| task.undoes > rollout.tasks.reached)
            })
    }

    /// Turns to the way back from the furthest phase that any node was sent into. A second call does nothing.
    pub(super) fn undo(&mut self, id: RolloutId, reason: String, node: Option<NodeId>) {
        let Some((rollout, _)) = self.open(id).filter(|(rollout, _)| rollout.undo.is_none()) else { return };
        let from_phase = self.furthest_phase(rollout);
        self.task_obstacles.remove(&id);
        self.edit_rollout(id, |rollout| {
            rollout.undo = Some(Undo { from_phase, reason, node, is_stop: false });
            (rollout.tasks.done, rollout.tasks.running_since, rollout.tasks.failure) = (0, None, None);
            skip_unreached_tasks(rollout);
        });
        self.edit_members(id, |_| ());
    }
}

/// Moves past the tasks of an undo whose forward task never began.
pub(super) fn skip_unreached_tasks(rollout: &mut Rollout) {
    let ahead = rollout.all_tasks().skip(rollout.tasks.done);
    rollout.tasks.done += ahead.take_while(|(task, ..)| task.undoes > rollout.tasks.reached).count();
}

/// Returns the phase of the furthest forward task that ever began.
pub(super) fn phase_reached(rollout: &Rollout) -> Option<usize> {
    let phases =
        rollout.phases.iter().enumerate().flat_map(|(at, phase)| phase.tasks.iter().map(move |_| at));
    phases.take(rollout.tasks.reached? + 1).last()
}
