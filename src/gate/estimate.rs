//! Estimates when a rollout will end, from the time that its steps have taken so far.

use std::time::Duration;

use sluice_api::name::PoolName;
use sluice_api::rollout::{Rollout, Step};
use sluice_api::summary::Estimate;

use crate::state::Gate;
use crate::tally::Tally;
use crate::time::after;

impl Gate {
    /// Gives the mean time of each step of the plan that some node has finished.
    fn mean_times(&self, rollout: &Rollout) -> Vec<Option<Duration>> {
        let mut sums = vec![(Duration::ZERO, 0); rollout.steps().count()];
        let attempts = self.members(rollout.id).flat_map(|(_, run)| &run.attempts);
        for attempt in attempts.filter(|it| it.undoing == rollout.undo.is_some()) {
            if let Some(((sum, count), ended_at)) = sums.get_mut(attempt.position).zip(attempt.ended_at) {
                *sum += attempt.started_at.duration_until(ended_at).try_into().unwrap_or_default();
                *count += 1;
            }
        }
        sums.into_iter().map(|(sum, count)| sum.checked_div(count)).collect()
    }

    /// Says how many times in a row the step has yet to run in the pool. Offline nodes are not waited for.
    fn rounds_left(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        pool: &PoolName,
        position: usize,
        step: &Step,
    ) -> f64 {
        let left = tally.present.at_or_past(pool, 0) - tally.present.at_or_past(pool, position + 1);
        let canaries = self.canaries_left(rollout, tally, pool, position).min(left);
        let at_once = step.disruptive.then(|| self.slots(pool)).or(step.at_once).unwrap_or(usize::MAX);
        let rounds = |nodes: usize| if nodes == 0 { 0.0 } else { (nodes as f64 / at_once as f64).max(1.0) };
        rounds(canaries) + rounds(left - canaries)
    }

    /// `now` is needed because the gate's own time stands still between events.
    pub fn estimate(&self, rollout: &Rollout, now: jiff::Timestamp) -> Option<Estimate> {
        let tally = self.index.tally(rollout.id).filter(|tally| self.check_not_stopped(tally).is_ok())?;
        let means = Some(self.mean_times(rollout)).filter(|means| means.iter().any(Option::is_some))?;
        // Each pool is free for its next phase at this time from now.
        let mut free_at = vec![Duration::ZERO; rollout.pools.len()];
        for (phase, end) in rollout.phase_ends() {
            let mut turn = Duration::ZERO;
            for (pool, free_at) in rollout.pools.iter().zip(&mut free_at) {
                let times = (end - phase.steps.len()..).zip(&phase.steps).map(|(position, step)| {
                    means[position]
                        .unwrap_or_default()
                        .mul_f64(self.rounds_left(rollout, tally, pool, position, step))
                });
                let work: Duration = times.sum();
                let soak = match self.soak_until(rollout, tally, pool) {
                    _ if !phase.paced || rollout.undo.is_some() => Duration::ZERO,
                    Some(until) => now.duration_until(until).try_into().unwrap_or_default(),
                    None if tally.present.least(pool) >= end => Duration::ZERO,
                    None => self.pools.get(pool).map(|it| it.soak).unwrap_or_default(),
                };
                let begins = turn.max(*free_at);
                *free_at = begins + work + soak;
                let overlap = rollout.pacing.stagger.filter(|_| soak.is_zero());
                turn = overlap.map_or(*free_at, |stagger| (begins + stagger).min(*free_at));
            }
            if let Some((_, all_done)) = phase.barrier.as_ref().zip(free_at.iter().max().copied()) {
                free_at.fill(all_done);
            }
        }
        let steps =
            rollout.steps().zip(&means).filter(|(_, mean)| mean.is_none()).map(|(step, _)| &step.name);
        let tasks = rollout.all_tasks().skip(rollout.tasks.done).map(|(task, ..)| &task.name);
        Some(Estimate {
            ends_at: after(now, free_at.into_iter().max()?),
            untimed: steps.chain(tasks).cloned().collect(),
        })
    }
}
