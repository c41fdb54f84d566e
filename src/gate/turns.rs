//! A phase goes through the pools in order. This module says which earlier pool holds a queue, and remembers the pools
//! that hold none, so that they are not looked at again.

use std::collections::BTreeSet;

use jiff::Timestamp;
use sluice_api::name::{PoolName, RolloutId};
use sluice_api::rollout::{Phase, Rollout};

use crate::hold::Hold;
use crate::queues::Queue;
use crate::state::Gate;
use crate::tally::Tally;
use crate::time::after;

/// In one phase, the pools that rank below `frontier` hold no later pool, unless they have `changed` since.
#[derive(Debug, Clone, Default)]
pub struct Cleared {
    frontier: usize,
    changed: BTreeSet<usize>,
}

impl Cleared {
    pub fn note_change(&mut self, rank: usize) {
        self.changed.extend((rank < self.frontier).then_some(rank));
    }
}

/// These ranks, in order, are of the pools that may hold later ones in the phase that ends at `end`.
fn uncleared(tally: &Tally, end: usize) -> impl Iterator<Item = usize> {
    let cleared = tally.cleared.get(&end);
    let changed = cleared.into_iter().flat_map(|it| it.changed.iter().copied());
    changed.chain(cleared.map_or(0, |it| it.frontier)..)
}

fn began(rollout: &Rollout, tally: &Tally, pool: &PoolName, start: usize) -> Option<Timestamp> {
    tally.began.get(&(pool.clone(), start)).filter(|_| rollout.undo.is_none()).copied()
}

impl Gate {
    pub(super) fn check_turn(&self, rollout: &Rollout, tally: &Tally, queue: &Queue) -> Result<(), Hold> {
        let Some((phase, end)) = rollout.phase_ends().find(|(_, end)| queue.position < *end) else {
            return Ok(());
        };
        let (rank, has_begun) =
            (tally.rank(&queue.pool), began(rollout, tally, &queue.pool, end - phase.steps.len()).is_some());
        let earlier = || uncleared(tally, end).map_while(|at| rollout.pools.get(at).filter(|_| at < rank));
        let mut wait = None;
        for pool in earlier() {
            // A straggler that returns later starts no second soak.
            let held = self.held_until(rollout, tally, (phase, end), pool)?;
            wait = wait.max(held.filter(|(_, hold)| !(has_begun && matches!(hold, Hold::Soaking(..)))));
        }
        wait.map_or(Ok(()), |(_, hold)| Err(hold))?;
        match phase.paced && !has_begun {
            true => earlier().try_for_each(|pool| self.check_healthy(tally, pool)),
            false => Ok(()),
        }
    }

    /// Gives the time until which the pool holds later ones. The error is a hold that time alone does not end. Where
    /// the phase ends in no barrier, offline nodes are deferred.
    fn held_until(
        &self,
        rollout: &Rollout,
        tally: &Tally,
        (phase, end): (&Phase, usize),
        pool: &PoolName,
    ) -> Result<Option<(Timestamp, Hold)>, Hold> {
        let start = end - phase.steps.len();
        // Among many clusters, a barrier holds only its own.
        let waits_for_all = phase.barrier.is_some() && rollout.change.is_of_one_cluster();
        let offline = if waits_for_all { tally.deferred.least(pool) } else { usize::MAX };
        let soak = self.pools.get(pool).map(|it| it.soak).filter(|soak| phase.paced && !soak.is_zero());
        let held = if tally.present.least(pool).min(offline) < end {
            // A soak and canaries are there to show a fault before it spreads, so neither is overlapped.
            let is_proven = soak.is_none() && self.canaries_left(rollout, tally, pool, start) == 0;
            let overlap =
                began(rollout, tally, pool, start).zip(rollout.pacing.stagger).filter(|_| is_proven);
            let at = overlap.map(|(began, stagger)| after(began, stagger)).ok_or(Hold::EarlierPool)?;
            Some((at, Hold::Staggered(pool.clone(), at)))
        } else {
            let at =
                tally.ended.get(&(pool.clone(), end - 1)).zip(soak).map(|(ended, soak)| after(*ended, soak));
            at.map(|at| (at, Hold::Soaking(pool.clone(), at)))
        };
        Ok(held.filter(|(at, _)| self.now < *at))
    }

    /// In each phase, clears the pools up to the first that holds later ones.
    pub(super) fn clear_pools(&mut self, id: RolloutId) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let phases = rollout.phase_ends().filter(|(phase, _)| !phase.steps.is_empty());
        let first_to_hold = |(phase, end): (&Phase, usize)| {
            let is_clear = |pool: &PoolName| {
                self.held_until(rollout, tally, (phase, end), pool) == Ok(None)
                    && (!phase.paced || self.check_healthy(tally, pool).is_ok())
            };
            Some((end, uncleared(tally, end).find(|at| !rollout.pools.get(*at).is_some_and(is_clear))?))
        };
        let found: Vec<(usize, usize)> = phases.filter_map(first_to_hold).collect();
        let Some(tally) = self.index.tally_mut(id) else { return };
        for (end, rank) in found {
            let cleared = tally.cleared.entry(end).or_default();
            (cleared.frontier, cleared.changed) =
                (cleared.frontier.max(rank), cleared.changed.split_off(&rank));
        }
    }
}
