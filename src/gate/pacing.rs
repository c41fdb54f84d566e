//! Holds a pool for its approval, its canaries and its maintenance windows.

use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use sluice_api::name::PoolName;
use sluice_api::node::{Run, RunState};
use sluice_api::rollout::{Rollout, Step};
use sluice_api::window;

use crate::hold::Hold;
use crate::node::Node;
use crate::queues::Queue;
use crate::state::Gate;
use crate::tally::Tally;
use crate::time::ORDER_LIFETIME;

/// Returns how much of a window must be left for the step. An order may be started at any time in its life.
pub fn time_needed(step: &Step) -> Duration {
    step.needs.unwrap_or(step.deadline).min(step.deadline) + ORDER_LIFETIME
}

impl Gate {
    pub(super) fn awaits_approval(&self, rollout: &Rollout, pool: &PoolName) -> bool {
        self.pools.get(pool).is_some_and(|pool| pool.require_approval)
            && rollout.canary_steps().is_some()
            && !rollout.approved.contains(pool)
    }

    pub(super) fn check_approval(&self, rollout: &Rollout, queue: &Queue) -> Result<(), Hold> {
        let is_first = rollout.canary_steps().is_some_and(|steps| steps.start == queue.position);
        match is_first && self.awaits_approval(rollout, &queue.pool) {
            true => Err(Hold::Approval(queue.pool.clone())),
            false => Ok(()),
        }
    }

    /// Counts how many more of the pool's nodes must pass before the rest may take the step at `position`.
    pub(super) fn canaries_left(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        pool: &PoolName,
        position: usize,
    ) -> usize {
        let Some(steps) = rollout.canary_steps().filter(|steps| steps.start == position) else { return 0 };
        self.pools.get(pool).map_or(0, |it| it.canaries).saturating_sub(tally.past(pool, steps.end))
    }

    pub(super) fn canaries_to_pass(&self, rollout: &Rollout, tally: &Tally, queue: &Queue) -> usize {
        self.canaries_left(rollout, tally, &queue.pool, queue.position)
    }

    /// The first nodes that every other rule admits become the canaries.
    pub(super) fn check_canaries(&self, rollout: &Rollout, tally: &Tally, queue: &Queue) -> Result<(), Hold> {
        let left = self.canaries_to_pass(rollout, tally, queue);
        match queue.is_canary || left == 0 || tally.canaries.get(&queue.pool) < left {
            true => Ok(()),
            false => Err(Hold::Canaries(queue.pool.clone())),
        }
    }

    /// Gives the time from which the step may no longer start, if the pool has one.
    pub(super) fn check_window(
        &self,
        rollout: &Rollout,
        step: &Step,
        pool: &PoolName,
        now: Timestamp,
    ) -> Result<Option<Timestamp>, Hold> {
        if step.disruptive { self.check_window_for(rollout, time_needed(step), pool, now) } else { Ok(None) }
    }

    pub(super) fn check_window_for(
        &self,
        rollout: &Rollout,
        needs: Duration,
        pool: &PoolName,
        now: Timestamp,
    ) -> Result<Option<Timestamp>, Hold> {
        let windows = self.pools.get(pool).map(|pool| &pool.windows).filter(|it| !it.is_empty());
        let Some(windows) = windows.filter(|_| !rollout.pacing.now) else {
            return Ok(None);
        };
        match window::next_starts(windows, now, needs) {
            Some(Range { start, end }) if start <= now => Ok(Some(end)),
            Some(starts) => Err(Hold::Window(pool.clone(), starts.start)),
            None => Err(Hold::ShortWindows(pool.clone(), needs)),
        }
    }

    /// A stalled cluster's pools keep their order among themselves.
    pub(super) fn check_turn_in_stalled_cluster(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        node: &Node,
        queue: &Queue,
    ) -> Result<(), Hold> {
        if !node.is_stalled(rollout.id) || queue.has_slot {
            return Ok(());
        }
        let end =
            rollout.phase_ends().map(|(_, end)| end).find(|end| queue.position < *end).unwrap_or_default();
        let is_earlier = |run: &Run| tally.rank(&run.pool) < tally.rank(&queue.pool);
        let mut runs = self.cluster(&node.record.id.cluster).filter_map(|it| it.record.runs.get(&rollout.id));
        match runs.any(|run| run.state == RunState::Active && run.position < end && is_earlier(run)) {
            true => Err(Hold::Stalled),
            false => Ok(()),
        }
    }
}
