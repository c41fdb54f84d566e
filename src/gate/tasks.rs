//! The coordinator carries out tasks on a cluster or a pool, under the same rules as nodes' steps.

use jiff::Timestamp;
use sluice_api::cluster::Unavailable;
use sluice_api::name::{ClusterName, NodeId, NodeRef, PoolName, RolloutId};
use sluice_api::rollout::Rollout;
use sluice_api::task::{Task, TaskOrder, TaskStatus};

use crate::hold::Hold;
use crate::reason::truncated;
use crate::state::Gate;
use crate::tally::Tally;
use crate::time::after;
use crate::undo::skip_unreached_tasks;

pub fn task_order(rollout: &Rollout) -> Option<TaskOrder> {
    Some(TaskOrder {
        job: rollout.next_task()?.0.job.clone(),
        cluster: rollout.claim.clusters.first()?.clone(),
        rollout: rollout.id,
        undoing: rollout.undo.is_some(),
        position: rollout.tasks.done,
        inspection: rollout.tasks.inspection.clone(),
        running_since: rollout.tasks.running_since,
    })
}

impl Gate {
    /// Checks whether the next task may start or go on, and returns the time at which a window will stop it.
    pub(super) fn admit_task(&self, rollout: &Rollout, tally: &Tally) -> Result<Option<Timestamp>, Hold> {
        let (task, phase, position) = rollout.next_task().ok_or(Hold::Barrier)?;
        let cluster = rollout.claim.clusters.first().ok_or(Hold::Barrier)?;
        self.check_not_stopped(tally)?;
        if rollout.tasks.running_since.is_none() {
            if tally.by_cluster.least(cluster) < position {
                return Err(Hold::Barrier);
            }
            self.check_barrier(rollout, tally, cluster, position)?;
            self.check_cluster_api(cluster)?;
        }
        self.check_task_soak(rollout)?;
        let Some(pool) = &task.pool else {
            // A phase begins with its first pool. What the cluster has paused by itself is for the task to deal with.
            let first = rollout.pools.first().and_then(|name| self.pools.get(name));
            let paused = first.filter(|pool| pool.is_paused_in_sluice() && rollout.undo.is_none());
            return paused.map_or(Ok(None), |pool| Err(Hold::Paused(pool.name.clone())));
        };

        // The pool's nodes may also be in pools that were set by hand.
        let members = self.cluster(cluster).filter(|node| node.record.cluster_pools.contains(pool));
        let pools: Vec<&PoolName> = [pool].into_iter().chain(members.flat_map(|node| &node.pools)).collect();
        pools.iter().try_for_each(|pool| self.check_pause(pool))?;
        if phase.paced && self.awaits_approval(rollout, pool) {
            return Err(Hold::Approval(pool.clone()));
        }
        let ends = pools.iter().map(|pool| self.check_window_for(rollout, task.needs, pool, self.now));
        let ends = ends.collect::<Result<Vec<_>, _>>()?;
        match rollout.undo.is_none() && rollout.pause_before.contains(pool) {
            true => Err(Hold::PauseDue),
            false => Ok(ends.into_iter().flatten().min()),
        }
    }

    fn check_task_soak(&self, rollout: &Rollout) -> Result<(), Hold> {
        let last = rollout.all_tasks().take(rollout.tasks.done).last().filter(|(_, phase, _)| phase.paced);
        let pool = last.and_then(|(task, ..)| self.pools.get(task.pool.as_ref()?));
        match pool.zip(rollout.tasks.last_ended_at).map(|(pool, ended)| (pool, after(ended, pool.soak))) {
            Some((pool, until)) if self.now < until => Err(Hold::Soaking(pool.name.clone(), until)),
            _ => Ok(()),
        }
    }

    /// Where tasks make the change, nodes need no agent, so only the cluster's API can show how a soak goes.
    fn not_ready_in(&self, rollout: &Rollout, pool: &PoolName) -> Option<NodeId> {
        let cluster = rollout.claim.clusters.first()?;
        let mut nodes =
            self.cluster_status(cluster)?.seen.nodes.iter().filter(|(_, node)| node.pools.contains(pool));
        let (name, _) = nodes.find(|(_, node)| node.unavailable == Some(Unavailable::NotReady))?;
        Some(NodeId { cluster: cluster.clone(), name: name.clone() })
    }

    /// Starts the next task, or suspends it when a rule has come to hold it.
    pub(super) fn advance_task(&mut self, id: RolloutId) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let Some((Task { pool, deadline, .. }, ..)) = rollout.next_task() else { return };
        let (now, since, pool) = (self.now, rollout.tasks.running_since, pool.clone());
        let due = after(since.unwrap_or(now).max(self.index.took_over_at), *deadline);
        match (self.admit_task(rollout, tally), since) {
            (Ok(_), Some(_)) if due <= now => {
                let last = self.task_obstacles.get(&id).map(|it| format!(": {it}")).unwrap_or_default();
                self.fail_task(id, &format!("no result came before its deadline{last}"));
            }
            (Ok(window_ends), Some(_)) => self.agenda.set_alarm(due.min(window_ends.unwrap_or(due)), id),
            (Ok(_), None) => self.edit_rollout(id, |Rollout { tasks, undo, .. }| {
                tasks.running_since = Some(now);
                tasks.reached = tasks.reached.max(undo.is_none().then_some(tasks.done));
            }),
            (Err(_), Some(_)) => self.edit_rollout(id, |rollout| rollout.tasks.running_since = None),
            (Err(Hold::PauseDue), None) => pool.iter().for_each(|pool| self.pause_for(id, pool)),
            (Err(Hold::Settling(at) | Hold::Window(_, at)), None) => self.agenda.set_alarm(at, id),
            (Err(Hold::Soaking(pool, at)), None) => match self.not_ready_in(rollout, &pool) {
                Some(node) => {
                    self.fail_task(id, &format!("{node} is NotReady in the soak of pool \"{pool}\""))
                }
                None => self.agenda.set_alarm(at, id),
            },
            (Err(_), None) => (),
        }
    }

    /// News of a task that has been overtaken is dropped.
    pub(super) fn note_task(&mut self, of: &TaskOrder, news: TaskStatus) {
        let id = of.rollout;
        if of.running_since.is_none() || self.rollouts.get(&id).and_then(task_order).as_ref() != Some(of) {
            return;
        }
        match news {
            TaskStatus::Waiting(obstacle) => drop(self.task_obstacles.insert(id, truncated(&obstacle))),
            TaskStatus::Failed(reason) => self.fail_task(id, &reason),
            TaskStatus::Rejected(name, reason) => {
                let node = NodeId { cluster: of.cluster.clone(), name };
                self.undo(id, format!("{node}: {}", truncated(&reason)), Some(node));
            }
            TaskStatus::Done(findings) => self
                .finish_task(id, |rollout| findings.into_iter().for_each(|it| rollout.tasks.inspection = it)),
        }
    }

    fn fail_task(&mut self, id: RolloutId, reason: &str) {
        self.edit_rollout(id, |Rollout { tasks, .. }| {
            (tasks.failure, tasks.running_since) = (Some(truncated(reason)), None)
        });
    }

    fn finish_task(&mut self, id: RolloutId, change: impl FnOnce(&mut Rollout)) {
        let now = self.now;
        self.task_obstacles.remove(&id);
        self.edit_rollout(id, |rollout| {
            change(rollout);
            let tasks = &mut rollout.tasks;
            (tasks.running_since, tasks.failure, tasks.last_ended_at) = (None, None, Some(now));
            tasks.done += 1;
            skip_unreached_tasks(rollout);
        });
    }

    /// Returns the name by which `rollout skip` knows the next task: that of its pool, or else of its cluster.
    pub fn task_target(rollout: &Rollout) -> Option<NodeRef> {
        let pool = rollout.next_task()?.0.pool.as_ref().map(ToString::to_string);
        pool.unwrap_or(rollout.claim.clusters.first()?.to_string()).parse().ok()
    }

    /// Only a stuck task may be skipped. A task for a cluster that is gone counts too, since it can never even fail.
    pub fn is_task_stuck(&self, id: RolloutId) -> bool {
        self.open(id).is_some_and(|(rollout, tally)| {
            rollout.tasks.failure.is_some()
                || matches!(self.admit_task(rollout, tally), Err(Hold::ApiUnreachable(_)))
        })
    }

    pub(super) fn skip_task(&mut self, id: RolloutId) {
        if self.is_task_stuck(id) {
            self.finish_task(id, |_| ());
        }
    }

    /// Returns the open rollout that has tasks in the cluster.
    pub fn claimant(&self, cluster: &ClusterName) -> Option<RolloutId> {
        self.index.claimants.get(cluster).copied()
    }
}
