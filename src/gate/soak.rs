//! Watches the nodes that have taken a change. One that turns unhealthy before its pool's soak has ended has failed.
//! After that it only keeps further pools from beginning, for as long as it stays unhealthy.

use jiff::Timestamp;
use sluice_api::cluster::Unavailable;
use sluice_api::name::{NodeId, PoolName, RolloutId};
use sluice_api::node::{Failure, Run, RunState};
use sluice_api::rollout::Rollout;

use crate::hold::Hold;
use crate::node::{HealthConcern, Node};
use crate::reason::truncated;
use crate::state::Gate;
use crate::tally::Tally;
use crate::time::after;

impl Gate {
    /// Holds later pools while the pool's failures and its unverified nodes together exceed its budget.
    pub(super) fn check_healthy(&self, tally: &Tally, pool: &PoolName) -> Result<(), Hold> {
        let Some(unverified) = tally.unverified.get(pool) else { return Ok(()) };
        let is_held = unverified.len() + tally.failures.get(pool) > self.budget(tally, pool)
            || self.runs_of(tally.rollout, unverified.iter()).any(|(_, run)| run.was_canary);
        if is_held { Err(Hold::HealthUnverified(pool.clone())) } else { Ok(()) }
    }

    pub(super) fn check_soaked(&self, rollout: &Rollout, tally: &Tally, pool: &PoolName) -> Result<(), Hold> {
        let has_soak = self.pools.get(pool).is_some_and(|pool| !pool.soak.is_zero());
        let Some(paced) = rollout.paced_steps().filter(|_| has_soak) else { return Ok(()) };
        match self.soak_until(rollout, tally, pool) {
            Some(until) => Err(Hold::Soaking(pool.clone(), until)),
            None if tally.present.least(pool) < paced.end => Err(Hold::EarlierPool),
            None => self.check_healthy(tally, pool),
        }
    }

    /// Returns the end of the pool's soak while that soak runs. It begins when the pool's last node finishes the paced
    /// phase.
    pub(super) fn soak_until(&self, rollout: &Rollout, tally: &Tally, pool: &PoolName) -> Option<Timestamp> {
        let soak = self.pools.get(pool).map(|it| it.soak).filter(|soak| !soak.is_zero())?;
        let paced = rollout.paced_steps().filter(|paced| tally.present.least(pool) >= paced.end)?;
        let until = after(*tally.ended.get(&(pool.clone(), paced.last()?))?, soak);
        let is_over = self.now >= until
            && (tally.reports_requested_at.get(pool).max(rollout.soaked.get(pool)) >= Some(&until)
                || later_pools(rollout, pool).any(|it| has_begun(rollout, tally, it)));
        (!is_over).then_some(until)
    }

    pub(super) fn is_soaking(&self, rollout: &Rollout, tally: &Tally) -> bool {
        !tally.awaiting_report.is_empty()
            || tally.may_soak.iter().any(|it| self.soak_until(rollout, tally, it).is_some())
    }

    /// A node that died a moment ago still looks online, so a soak ends with a fresh report from each changed node.
    pub(super) fn end_soaks(&mut self, id: RolloutId) {
        self.store_ended_soaks(id);
        let Some((rollout, tally)) = self.open(id) else { return };
        let soaks =
            tally.may_soak.iter().filter_map(|it| Some((it.clone(), self.soak_until(rollout, tally, it)?)));
        let soaks: Vec<(PoolName, Timestamp)> = soaks.collect();
        let Some(tally) = self.index.tally_mut(id) else { return };
        tally.may_soak = soaks.iter().map(|(pool, _)| pool.clone()).collect();
        for (pool, until) in soaks {
            if self.now < until {
                self.agenda.set_alarm(until, id);
                continue;
            }
            let Some(tally) = self.index.tally(id) else { return };
            let changed = self.members(id).filter(|(_, run)| run.pool == pool && tally.is_changed(run));
            let changed = changed.filter(|(_, run)| run.state == RunState::Active);
            let changed: Vec<NodeId> = changed.map(|(node, _)| node.record.id.clone()).collect();
            changed.iter().for_each(|node| self.ask_for_report(node, id));
            if let Some(tally) = self.index.tally_mut(id) {
                tally.reports_requested_at.insert(pool, until);
            }
        }
    }

    /// Once every changed node has reported, a soak stays over for the next coordinator too.
    fn store_ended_soaks(&mut self, id: RolloutId) {
        let Some(tally) = self.index.tally(id) else { return };
        let is_answered =
            |pool| tally.unverified.get(pool).is_none_or(|nodes| nodes.is_disjoint(&tally.awaiting_report));
        let ended = tally.reports_requested_at.iter().filter(|(pool, _)| is_answered(*pool));
        let ended: Vec<(PoolName, Timestamp)> = ended.map(|(pool, at)| (pool.clone(), *at)).collect();
        if let Some(tally) = self.index.tally_mut(id).filter(|_| !ended.is_empty()) {
            tally.reports_requested_at.retain(|pool, _| ended.iter().all(|(it, _)| it != pool));
            self.edit_rollout(id, |rollout| rollout.soaked.extend(ended));
        }
    }

    pub(super) fn ask_for_report(&mut self, id: &NodeId, rollout: RolloutId) {
        self.edit(id, |node| node.run_status.entry(rollout).or_default().owes_report = true);
        self.report_requests.push(id.clone());
    }

    /// A node that has rebooted may take a while to be Ready, but no longer than the soak.
    pub(super) fn note_fresh_report(&mut self, id: &NodeId) {
        let Some(node) = self.nodes.get(id).filter(|node| !node.run_status.is_empty()) else { return };
        self.fail_if_unhealthy(id, node.run_status.values().any(|status| status.owes_report));
        self.edit(id, |node| node.run_status.values_mut().for_each(|status| status.owes_report = false));
    }

    /// The report that shows the drift follows, and fails the node.
    pub(super) fn note_drift(&mut self, id: &NodeId, rollout: RolloutId, drift: Option<String>) {
        self.edit(id, |node| {
            node.run_status.entry(rollout).or_default().drift = drift.as_deref().map(truncated)
        });
    }

    fn is_watched(&self, id: RolloutId, node: &Node, run: &Run) -> bool {
        let Some((rollout, tally)) = self.open(id) else { return false };
        let is_pool_at_work = rollout.paced_steps().is_some_and(|it| tally.present.least(&run.pool) < it.end);
        run.state == RunState::Active
            && tally.is_changed(run)
            && (is_pool_at_work
                || node.owes_report(id)
                || self.soak_until(rollout, tally, &run.pool).is_some())
    }

    /// A disruptive step and the Machine Config Operator take a node down on purpose, so neither counts.
    pub(super) fn fail_if_unhealthy(&mut self, id: &NodeId, counts_not_ready: bool) {
        let is_down_on_purpose =
            |node: &Node| node.is_in_disruptive_step() || node.unavailable == Some(Unavailable::Updating);
        let Some(node) = self.nodes.get(id).filter(|node| !is_down_on_purpose(node)) else { return };
        let watched = node.record.runs.iter().filter(|(rollout, run)| self.is_watched(**rollout, node, run));
        let failures = watched.filter_map(|(rollout, _)| match node.health_concern(*rollout)? {
            HealthConcern::AwaitingReport | HealthConcern::Unobserved => None,
            HealthConcern::NotReady if !counts_not_ready => None,
            concern => Some((*rollout, concern.to_string())),
        });
        for (rollout, reason) in failures.collect::<Vec<_>>() {
            self.fail_as_unhealthy(id, rollout, reason);
        }
    }

    /// A health check deletes the Nodes that a change has killed, and that must not clear the way for further pools.
    pub(super) fn fail_as_deleted(&mut self, id: &NodeId) {
        let is_evidence = |(rollout, run): &(&RolloutId, &Run)| {
            self.open(**rollout).is_some_and(|(rollout, tally)| {
                let mut later = later_pools(rollout, &run.pool).filter(|pool| tally.sizes.get(pool) > 0);
                run.state == RunState::Active
                    && tally.is_changed(run)
                    && later.any(|it| !has_begun(rollout, tally, it))
            })
        };
        let runs =
            self.nodes.get(id).into_iter().flat_map(|node| &node.record.runs).map(|(id, run)| (id, &**run));
        for rollout in runs.filter(is_evidence).map(|(rollout, _)| *rollout).collect::<Vec<_>>() {
            self.fail_as_unhealthy(id, rollout, "its Node was deleted after the change".into());
        }
    }

    fn fail_as_unhealthy(&mut self, id: &NodeId, rollout: RolloutId, reason: String) {
        self.edit(id, |node| {
            let Some(run) = node.record.runs.get_mut(&rollout) else { return };
            if let Some(attempt) = run.last_attempt(false) {
                attempt.failure = Some(reason.clone());
            }
            run.state = RunState::Failed(Failure::Unhealthy(reason));
        });
    }
}

fn later_pools<'a>(rollout: &'a Rollout, pool: &'a PoolName) -> impl Iterator<Item = &'a PoolName> {
    rollout.pools.iter().skip_while(move |it| *it != pool).skip(1)
}

fn has_begun(rollout: &Rollout, tally: &Tally, pool: &PoolName) -> bool {
    rollout.paced_steps().is_some_and(|paced| tally.began.contains_key(&(pool.clone(), paced.start)))
}
