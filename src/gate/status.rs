//! Builds the views that show how far a rollout has got, and how a pool stands.

use std::collections::BTreeMap;

use sluice_api::admin::{PoolView, RolloutState, RolloutView};
use sluice_api::name::PoolName;
use sluice_api::node::{Failure, RunState};
use sluice_api::pool::Pool;
use sluice_api::rollout::{NodeFailure, PoolProgress, Progress, Rollout};

use crate::node::Node;
use crate::state::Gate;
use crate::tally::Tally;

/// A rollout keeps the notes of this many nodes.
const MAX_NOTES: usize = 50;

impl Gate {
    pub fn pool_view(&self, pool: &Pool) -> PoolView {
        PoolView {
            paused: pool.is_paused(),
            nodes: self.index.sizes.get(&pool.name),
            unavailable: self.index.down.get(&pool.name).map_or(0, |down| down.len()),
            pool: pool.clone(),
            owner: None,
        }
    }

    pub fn state_of(&self, rollout: &Rollout) -> RolloutState {
        match (&rollout.end, &rollout.undo) {
            (None, _) if self.index.tally(rollout.id).is_some_and(|it| self.is_halted(it)) => {
                RolloutState::Halted
            }
            (None, None) => RolloutState::Running,
            (None, Some(_)) => RolloutState::Undoing,
            (Some(end), _) if !end.progress.failures.is_empty() => RolloutState::Failed,
            (Some(_), None) => RolloutState::Succeeded,
            (Some(_), Some(undo)) if undo.node.is_some() => RolloutState::RolledBack,
            (Some(_), Some(_)) => RolloutState::Aborted,
        }
    }

    pub fn rollout_view(&self, rollout: &Rollout) -> RolloutView {
        let tally = self.index.tally(rollout.id);
        let ended = rollout.end.as_ref().map(|end| end.progress.clone());
        let progress = ended.or_else(|| Some(self.progress(rollout, tally?))).unwrap_or_default();
        let phases: Vec<String> = rollout.plan().iter().map(|phase| phase.name.clone()).collect();
        let is_open =
            |at: &usize| progress.pools.iter().any(|pool| pool.finished.get(*at) < Some(&pool.nodes));
        RolloutView {
            id: rollout.id,
            name: rollout.name.clone(),
            change: rollout.change.clone(),
            state: self.state_of(rollout),
            phase: tally.and_then(|_| phases.get((0..phases.len()).find(is_open)?).cloned()),
            phases,
            progress,
            waiting_for: tally.map(|tally| self.waiting_for(rollout, tally)).unwrap_or_default(),
            undo: rollout.undo.clone(),
            started_by: rollout.started_by.clone(),
            started_at: rollout.started_at,
            ended_at: rollout.end.as_ref().map(|end| end.at),
        }
    }

    /// Reads only the counts and the few nodes that are in no queue, since every watcher asks for the progress all the
    /// time.
    pub(super) fn progress(&self, rollout: &Rollout, tally: &Tally) -> Progress {
        let (mut failures, mut in_flight) = (Vec::new(), BTreeMap::<&PoolName, usize>::new());
        for (Node { record, .. }, run) in self.unqueued(rollout.id) {
            if let RunState::Failed(failure) = &run.state {
                let step = match failure {
                    Failure::Unhealthy(_) => "soak".into(),
                    _ => rollout.steps().nth(run.position).map(|step| step.name.clone()).unwrap_or_default(),
                };
                failures.push(NodeFailure { node: record.id.clone(), step, reason: failure.reason().into() });
            } else if record.order.as_ref().is_some_and(|order| order.rollout == rollout.id) {
                *in_flight.entry(&run.pool).or_default() += 1;
            }
        }
        let pools =
            rollout.pools.iter().map(|name| match rollout.phases.iter().all(|it| it.steps.is_empty()) {
                true => self.task_progress(rollout, name),
                false => PoolProgress {
                    name: name.clone(),
                    nodes: tally.sizes.get(name),
                    finished: rollout.phase_ends().map(|(_, end)| tally.past(name, end)).collect(),
                    in_flight: in_flight.get(name).copied().unwrap_or_default(),
                    failed: tally.failures.get(name),
                },
            });
        let notes = self.runs_of(rollout.id, tally.with_notes.iter().take(MAX_NOTES));
        let notes =
            notes.flat_map(|(node, run)| run.notes.iter().map(|it| format!("{}: {it}", node.record.id)));
        let more = tally.with_notes.len().checked_sub(MAX_NOTES).filter(|more| *more > 0);
        Progress {
            pools: pools.collect(),
            failures,
            skipped: tally.skipped.iter().cloned().collect(),
            notes: notes
                .chain(more.map(|more| format!("{more} more nodes have notes in their own logs")))
                .collect(),
        }
    }

    /// Where only tasks do the work, a pool's Nodes finish a phase together.
    fn task_progress(&self, rollout: &Rollout, pool: &PoolName) -> PoolProgress {
        let clusters = rollout.claim.clusters.iter().filter_map(|cluster| self.clusters.get(cluster));
        let nodes =
            clusters.flat_map(|it| it.seen.nodes.values()).filter(|it| it.pools.contains(pool)).count();
        let left = || rollout.all_tasks().skip(rollout.tasks.done);
        let finished = rollout.plan().iter().map(|phase| {
            let mut tasks = left().filter(|(_, within, _)| std::ptr::eq(*within, phase));
            if tasks.any(|(task, ..)| task.pool.as_ref().is_none_or(|own| own == pool)) { 0 } else { nodes }
        });
        let is_running = rollout.tasks.running_since.is_some()
            && left().next().is_some_and(|(task, ..)| task.pool.as_ref() == Some(pool));
        let in_flight = if is_running { self.slots(pool).min(nodes) } else { 0 };
        PoolProgress { name: pool.clone(), nodes, finished: finished.collect(), in_flight, failed: 0 }
    }
}
