//! Hands each event to the code that handles it, and then moves every rollout as far as the rules allow.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use sluice_api::name::{PoolName, RolloutId};
use sluice_api::node::{NodeRecord, Presence};
use sluice_api::pool::Pool;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;

use crate::agenda::Agenda;
use crate::event::{Event, Write};
use crate::index::Index;
use crate::selectors::Selectors;
use crate::state::Gate;

impl Gate {
    /// Takes over stored state, which may stop in the middle of a decision. The writes finish or drop that decision.
    pub fn take_over(
        nodes: Vec<NodeRecord>,
        pools: Vec<Pool>,
        rollouts: Vec<Rollout>,
        keep_history: usize,
        now: Timestamp,
    ) -> (Self, Vec<Write>) {
        let fallback = Pool::new(PoolName::fallback());
        let mut gate = Self {
            nodes: BTreeMap::new(),
            pools: [fallback].into_iter().chain(pools).map(|pool| (pool.name.clone(), pool)).collect(),
            rollouts: rollouts.into_iter().map(|rollout| (rollout.id, rollout)).collect(),
            clusters: BTreeMap::new(),
            task_obstacles: BTreeMap::new(),
            host: None,
            selectors: Selectors::default(),
            keep_history,
            index: Index::new(now),
            now,
            agenda: Agenda::default(),
            writes: Vec::new(),
            report_requests: Vec::new(),
        };
        gate.pools.values().for_each(|pool| gate.selectors.mark(pool, true));
        for rollout in gate.rollouts.values().filter(|rollout| rollout.end.is_none()) {
            gate.index.open(rollout);
        }
        for record in nodes {
            let id = record.id.clone();
            gate.insert(record);
            gate.edit(&id, |_| ());
        }
        gate.wake_all();
        gate.advance();
        let writes = std::mem::take(&mut gate.writes);
        (gate, writes)
    }

    /// A refused event changes nothing.
    pub fn decide(&mut self, event: Event, now: Timestamp) -> Result<Vec<Write>, Refusal> {
        self.now = now;
        match event {
            Event::Join(record) => self.join(record)?,
            Event::Relabel(id, labels) => self.relabel(&id, labels)?,
            Event::Remove(id) => self.remove(&id)?,
            Event::Report(id, report) => self.report(&id, report)?,
            Event::Offline(id) => {
                self.edit(&id, |node| node.presence = Presence::Offline);
                self.fail_if_unhealthy(&id, false);
                self.skip_if_gone(&id);
            }
            Event::Unanswered(id) => self.edit(&id, |node| node.presence = Presence::Offline),
            Event::Drift(id, rollout, drift) => self.note_drift(&id, rollout, drift),
            Event::Diverge(id) => self.edit(&id, |node| node.record.diverge()),
            Event::Reconcile(id, resource) => self.edit(&id, |node| {
                node.record.reconcile(resource);
                Arc::make_mut(&mut node.record.last_rollouts).remove(resource);
            }),
            Event::Rest(id) => self.edit(&id, |node| node.is_resting = true),
            Event::Confirm(ids) => {
                ids.iter().for_each(|id| self.edit(id, |it| it.record.unconfirmed = false))
            }
            Event::Observe(cluster, seen) => self.observe(&cluster, seen),
            Event::ClusterUnreachable(cluster, problem) => self.note_api_unreachable(cluster, problem),
            Event::ForgetCluster(cluster) => self.forget_cluster(&cluster),
            Event::Drain(id, stage, obstacle) => self.note_drain(&id, stage, obstacle),
            Event::Task(task_order, news) => self.note_task(&task_order, news),
            Event::Host(id) => self.host = id,
            Event::SetPool(pool) => self.set_pool(pool),
            Event::DeletePool(name) => self.delete_pool(&name)?,
            Event::Start(proposal) => self.start(proposal)?,
            Event::Abort { rollout, by, now } => self.abort(rollout, &by, now)?,
            Event::PauseRollout(rollout, object) => self.pause_rollout(rollout, object)?,
            Event::Stop(rollout, reason) => self.stop(rollout, reason)?,
            Event::Approve(rollout, pools) => self.approve(rollout, pools)?,
            Event::Retry(rollout) => self.retry(rollout)?,
            Event::Skip(rollout, id) => self.skip(rollout, &id)?,
            Event::SkipTask(rollout) => self.skip_task(rollout),

            Event::Tick => (),
        }
        self.advance();
        Ok(std::mem::take(&mut self.writes))
    }

    /// Moves rollouts on until nothing more can happen.
    fn advance(&mut self) {
        self.fail_overdue();
        while self.agenda.next_alarm().is_some_and(|at| at <= self.now) {
            match self.agenda.alarms.pop_first() {
                Some((_, rollout, Some(cluster))) => self.wake(rollout, &cluster),
                Some((_, rollout, None)) => self.wake_rollout(rollout),
                None => (),
            }
        }
        // Rollouts that have waited for a slot come before the one that has just given it back.
        while let Some(rollout) = self.next_slot_waiter().or_else(|| self.agenda.due.pop_first()) {
            let changed = self.agenda.changed_clusters.remove(&rollout).unwrap_or_default();
            self.find_stalls(rollout, changed);
            self.clear_pools(rollout);
            self.end_soaks(rollout);
            self.advance_task(rollout);
            self.end_if_finished(rollout);
            self.lift_late_drains(rollout);
            self.issue_orders(rollout);
        }
    }

    fn next_slot_waiter(&mut self) -> Option<RolloutId> {
        while let Some(pool) = self.index.recounted.first().cloned() {
            for is_down in [true, false] {
                let has_room = self.check_slot(&pool, is_down).is_ok();
                let waiters = self.agenda.slot_waiters.get_mut(&(pool.clone(), is_down));
                if let Some(rollout) = waiters.filter(|_| has_room).and_then(BTreeSet::pop_first) {
                    self.index.tally_mut(rollout).into_iter().for_each(|tally| tally.queues.wake_pool(&pool));
                    return Some(rollout);
                }
            }
            self.index.recounted.pop_first();
        }
        None
    }
}
