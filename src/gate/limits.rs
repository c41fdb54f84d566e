//! Checks the rules that both nodes' steps and the coordinator's tasks obey: halts, pauses, slots and barriers.

use sluice_api::kinds::Change;
use sluice_api::name::{ClusterName, PoolName};
use sluice_api::pool::Pool;
use sluice_api::rollout::Rollout;

use crate::hold::Hold;
use crate::state::Gate;
use crate::tally::Tally;
use crate::time::after;

impl Gate {
    pub(super) fn is_halted(&self, tally: &Tally) -> bool {
        let is_stopped = |it: &Rollout| it.tasks.failure.is_some() || matches!(it.change, Change::Unknown(_));
        self.rollouts.get(&tally.rollout).is_some_and(is_stopped)
            || !tally.fatal.is_empty()
            || tally.failures.iter().any(|(pool, count)| count > self.budget(tally, pool))
    }

    pub(super) fn budget(&self, tally: &Tally, pool: &PoolName) -> usize {
        self.pools.get(pool).map_or(0, |found| found.max_failures.of(tally.sizes.get(pool)))
    }

    pub(super) fn check_not_stopped(&self, tally: &Tally) -> Result<(), Hold> {
        if !self.index.unconfirmed.is_empty() {
            return Err(Hold::Restored);
        }
        if self.is_halted(tally) {
            return Err(Hold::Halted);
        }
        match self.rollouts.get(&tally.rollout).is_some_and(Rollout::is_paused) {
            true => Err(Hold::RolloutPaused),
            false => Ok(()),
        }
    }

    pub(super) fn check_pause(&self, pool: &PoolName) -> Result<(), Hold> {
        match self.pools.get(pool).is_some_and(Pool::is_paused) {
            true => Err(Hold::Paused(pool.clone())),
            false => Ok(()),
        }
    }

    /// A node that is unavailable already needs no further slot, since each node counts once.
    pub(super) fn check_slot(&self, pool: &PoolName, is_down: bool) -> Result<(), Hold> {
        let down = self.index.down.get(pool).map_or(0, |down| down.len());
        match down < self.slots(pool) + usize::from(is_down) {
            true => Ok(()),
            false => Err(Hold::NoSlot(pool.clone())),
        }
    }

    pub fn slots(&self, pool: &PoolName) -> usize {
        self.pools.get(pool).map_or(1, |found| found.max_unavailable.of(self.index.sizes.get(pool)).max(1))
    }

    pub(super) fn check_cluster_api(&self, cluster: &ClusterName) -> Result<(), Hold> {
        match self.clusters.get(cluster).is_some_and(|status| status.problem.is_some()) {
            true => Err(Hold::ApiUnreachable(cluster.clone())),
            false => Ok(()),
        }
    }

    pub(super) fn check_barrier(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        cluster: &ClusterName,
        position: usize,
    ) -> Result<(), Hold> {
        let behind = rollout.phase_ends().filter(|(_, end)| *end <= position);
        for (barrier, end) in behind.filter_map(|(phase, end)| Some((phase.barrier.as_ref()?, end))) {
            if tally.by_cluster.least(cluster) < end {
                return Err(Hold::Barrier);
            }
            let opens_at = after(self.index.last_arrival(tally, cluster, end), barrier.settle);
            if self.now < opens_at {
                return Err(Hold::Settling(opens_at));
            }
        }
        Ok(())
    }
}
