//! What a rollout has done, what it is waiting for, and which command would move it.

use std::collections::BTreeMap;

use humantime::format_duration;
use sluice_api::admin::{PoolView, RolloutState, RolloutView, Wait};
use sluice_api::kinds::Change;
use sluice_api::name::{NodeId, PoolName, RolloutId};
use sluice_api::node::{DrainStage, Failure, Presence, Run, RunState};
use sluice_api::pool::Pool;
use sluice_api::refusal::{SHOWN, first_of, some_of};
use sluice_api::rollout::{NodeFailure, PoolProgress, Progress, Rollout};

use crate::admit::Hold;
use crate::index::Tally;
use crate::{Gate, Node};

/// How many nodes' notes a rollout keeps.
const NOTED: usize = 50;

/// What one unfinished node is doing. Sorted with what most needs a person first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Failed { silent: bool, canary: bool },
    Unhealthy { reason: String, canary: bool },
    Draining { stage: DrainStage, obstacle: Option<String> },
    Offline,
    Held(Hold),
    Resting,
    Working(String),
    InOtherRollout(RolloutId),
}

/// The first few nodes that stand alike, and how many there are.
#[derive(Default)]
struct Group<'a> {
    first: Vec<&'a NodeId>,
    count: usize,
}

impl<'a> Group<'a> {
    fn add(&mut self, nodes: impl ExactSizeIterator<Item = &'a NodeId>) {
        self.count += nodes.len();
        self.first.extend(nodes.take(SHOWN - self.first.len()));
    }
}

impl Gate {
    pub fn pool_view(&self, pool: &Pool) -> PoolView {
        PoolView {
            paused: pool.is_paused(),
            nodes: self.index.sizes.get(&pool.name),
            unavailable: self.index.down.get(&pool.name).map_or(0, |down| down.len()),
            pool: pool.clone(),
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

    /// From the counts, and the few nodes that are in no queue, since every watcher asks for it all the time.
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
        let notes = self.runs_of(rollout.id, tally.with_notes.iter().take(NOTED));
        let notes =
            notes.flat_map(|(node, run)| run.notes.iter().map(|it| format!("{}: {it}", node.record.id)));
        let more = tally.with_notes.len().checked_sub(NOTED).filter(|more| *more > 0);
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
        let sights = rollout.claim.clusters.iter().filter_map(|cluster| self.sights.get(cluster));
        let nodes = sights.flat_map(|it| it.seen.nodes.values()).filter(|it| it.pools.contains(pool)).count();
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

    fn task_wait(&self, rollout: &Rollout, tally: &Tally) -> Option<Wait> {
        let (id, name, target) = (rollout.id, &rollout.next_task()?.0.name, Self::task_target(rollout)?);
        let (reason, command) = match (&rollout.tasks.failure, self.admit_task(rollout, tally)) {
            (Some(reason), _) => (
                format!("task \"{name}\" failed on {target}: {reason}"),
                Some(format!(
                    "sluice rollout retry {id}  (or: abort {id}, or once it is done by hand: skip {id} {target})"
                )),
            ),
            (None, Ok(_)) => {
                let obstacle = self.task_obstacles.get(&id).map(|it| format!(": {it}")).unwrap_or_default();
                (format!("task \"{name}\" is running on {target}{obstacle}"), None)
            }
            (None, Err(hold)) => self.explain_hold(id, &hold, "", None)?,
        };
        Some(Wait { reason, command })
    }

    /// Of a node that is in no queue.
    fn standing(rollout: &Rollout, node: &Node, run: &Run) -> Option<Standing> {
        let drain = node.record.drain.as_ref().filter(|drain| !drain.is_ready_for(rollout.id));
        if let Some(drain) =
            drain.filter(|drain| drain.rollout == rollout.id && !matches!(run.state, RunState::Failed(_)))
        {
            return Some(Standing::Draining { stage: drain.stage, obstacle: node.drain_obstacle.clone() });
        }
        match (&run.state, &node.record.order) {
            (RunState::Skipped, _) => None,
            (RunState::Failed(Failure::Unhealthy(reason)), _) => {
                Some(Standing::Unhealthy { reason: reason.clone(), canary: run.was_canary })
            }
            (RunState::Failed(failure), _) => {
                Some(Standing::Failed { silent: *failure == Failure::Silent, canary: run.is_canary })
            }
            _ if run.position >= rollout.steps().count() => None,
            _ if node.presence != Presence::Online => Some(Standing::Offline),
            (_, Some(order)) if order.rollout == rollout.id => Some(Standing::Working(order.step.clone())),
            (_, Some(order)) => Some(Standing::InOtherRollout(order.rollout)),
            (_, None) => drain.map(|drain| Standing::InOtherRollout(drain.rollout)),
        }
    }

    fn waiting_for(&self, rollout: &Rollout, tally: &Tally) -> Vec<Wait> {
        if let Change::Unknown(unknown) = &rollout.change {
            let reason = format!("this coordinator cannot read {unknown}");
            return vec![Wait { reason, command: Some("run the newer coordinator that started it".into()) }];
        }
        let mut groups: BTreeMap<Standing, Group> = BTreeMap::new();
        for (node, run) in self.unqueued(rollout.id) {
            if let Some(standing) = Self::standing(rollout, node, run) {
                groups.entry(standing).or_default().add([&node.record.id].into_iter());
            }
        }
        for (queue, line) in &tally.queues {
            let Some(step) = rollout.steps().nth(queue.position) else { continue };
            let held = self.admit_queue(rollout, tally, queue, step).err().map(Standing::Held);
            if let Some(standing) = held.or(queue.is_resting.then_some(Standing::Resting)) {
                groups.entry(standing).or_default().add(line.nodes.iter());
                continue;
            }
            for node in line.nodes.iter().filter_map(|id| self.nodes.get(id)) {
                if let Err(hold) = self.admit(rollout, tally, node, queue) {
                    groups.entry(Standing::Held(hold)).or_default().add([&node.record.id].into_iter());
                }
            }
        }
        let waits = groups.iter().filter_map(|(standing, nodes)| self.explain(rollout.id, standing, nodes));
        let mut waits: Vec<Wait> =
            self.restore_wait().into_iter().chain(self.task_wait(rollout, tally)).chain(waits).collect();
        for wait in self.soak_waits(rollout, tally) {
            if !waits.contains(&wait) {
                waits.push(wait);
            }
        }
        let stalled = some_of(self.stalled_clusters(tally));
        let reason = format!("other clusters go on without these, in which nothing can move: {stalled}");
        waits.extend((!stalled.is_empty()).then_some(Wait { reason, command: None }));
        waits
    }

    /// The last pool's soak holds no node, but only the rollout's end.
    fn soak_waits(&self, rollout: &Rollout, tally: &Tally) -> impl Iterator<Item = Wait> {
        let holds = rollout.pools.iter().filter_map(|pool| match self.soak_until(rollout, tally, pool) {
            Some(until) => Some(Hold::Soaking(pool.clone(), until)),
            None => {
                (!tally.in_doubt.get(pool)?.is_disjoint(&tally.unheard)).then(|| Hold::InDoubt(pool.clone()))
            }
        });
        let explained = holds.filter_map(|hold| self.explain_hold(rollout.id, &hold, "", None));
        explained.map(|(reason, command)| Wait { reason, command })
    }

    fn restore_wait(&self) -> Option<Wait> {
        let unheard = &self.index.unconfirmed;
        (!unheard.is_empty()).then(|| Wait {
            reason: format!("not heard from since the restore: {}", first_of(unheard, unheard.len())),
            command: Some("sluice node confirm --all  (once you know that none of them is in a step)".into()),
        })
    }

    fn explain(&self, id: RolloutId, standing: &Standing, nodes: &Group) -> Option<Wait> {
        let (names, first) = (first_of(&nodes.first, nodes.count), nodes.first.first()?);
        let (reason, command) = match standing {
            Standing::Failed { silent, canary } => (
                match silent {
                    true => format!("no result in time from {names}; a late one still counts"),
                    false => format!("a step failed on {names}"),
                } + if *canary { "; no budget covers a canary" } else { "" },
                Some(format!("sluice rollout retry {id}  (or: skip {id} {first}, or: abort {id})")),
            ),
            Standing::Unhealthy { reason, canary } => (
                format!("{names}: {reason}") + if *canary { "; no budget covers a canary" } else { "" },
                Some(format!(
                    "sluice rollout retry {id}  (once it is well; or: skip {id} {first}, or: abort {id})"
                )),
            ),
            Standing::Draining { stage, obstacle } => {
                let evicting = *stage == DrainStage::Evicting;
                let why = obstacle.as_ref().map(|obstacle| format!(": {obstacle}")).unwrap_or_default();
                let skip = format!("sluice rollout skip {id} {first}  (if that cannot be put right)");
                (
                    format!("{} {names}{why}", if evicting { "draining" } else { "uncordoning" }),
                    obstacle.as_ref().filter(|_| evicting).map(|_| skip),
                )
            }
            Standing::Offline => (
                format!("not connected: {names}"),
                Some(format!("sluice rollout skip {id} {first}  (if its agent will not come back soon)")),
            ),
            Standing::Resting => (format!("resting between connections: {names}"), None),
            Standing::Working(step) => (format!("step \"{step}\" is running on {names}"), None),
            Standing::InOtherRollout(other) => {
                (format!("rollout {other} has a step in flight on {names}"), None)
            }
            Standing::Held(hold) => self.explain_hold(id, hold, &names, Some(first))?,
        };
        Some(Wait { reason, command })
    }

    fn way_past_windows(&self, id: RolloutId, pool: &PoolName) -> String {
        match self.rollouts.get(&id).is_some_and(|rollout| rollout.undo.is_some()) {
            true => format!("sluice rollout abort {id} --now"),
            false => format!("sluice pool set {pool} --window WINDOW  (or: --no-windows)"),
        }
    }

    /// Waiting for other nodes is left unsaid, since those nodes are listed with their own reasons.
    fn explain_hold(
        &self,
        id: RolloutId,
        hold: &Hold,
        names: &str,
        first: Option<&NodeId>,
    ) -> Option<(String, Option<String>)> {
        Some(match hold {
            Hold::Halted
            | Hold::Task
            | Hold::EarlierPool
            | Hold::Stalled
            | Hold::PoolMates
            | Hold::Crowded
            | Hold::Barrier
            | Hold::PauseDue
            | Hold::Restored
            | Hold::GoesLast => {
                return None;
            }
            Hold::Moved(hold) => return self.explain_hold(id, hold, names, first),
            Hold::Paused(pool) => {
                let Some(pause) = &self.pools.get(pool)?.pause else {
                    let own_name = pool.to_string().split_once('/')?.1.to_owned();
                    let resume = format!(
                        "oc patch mcp {own_name} --type merge -p '{{\"spec\":{{\"paused\":false}}}}'"
                    );
                    return Some((format!("the MachineConfigPool of \"{pool}\" is paused"), Some(resume)));
                };
                let why = pause.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
                (
                    format!("pool \"{pool}\" is paused by {}{why}", pause.by),
                    Some(format!("sluice pool resume {pool}")),
                )
            }
            Hold::Approval(pool) => {
                (format!("pool \"{pool}\" needs approval"), Some(Wait::approval(id, pool)))
            }
            Hold::Staggered(pool, at) => {
                (format!("the next pool starts when \"{pool}\" has finished, or at {at:.0}"), None)
            }
            Hold::Soaking(pool, until) => (
                format!("pool \"{pool}\" is soaking until {until:.0}"),
                Some(format!("sluice pool set {pool} --soak 0s")),
            ),
            Hold::InDoubt(pool) => {
                let in_doubt = self.index.tally(id)?.in_doubt.get(pool)?;
                let describe = |node| Some(format!("{node} ({})", self.nodes.get(node)?.doubt(id)?));
                let names = first_of(in_doubt.iter().filter_map(describe), in_doubt.len());
                (
                    format!("changed nodes of pool \"{pool}\" are not known to be healthy: {names}"),
                    Some(format!(
                        "sluice rollout skip {id} {}  (if the change is not the cause)",
                        in_doubt.first()?
                    )),
                )
            }
            Hold::Canaries(pool) => (format!("the rest of pool \"{pool}\" waits for its canaries"), None),
            Hold::Window(pool, at) => (
                format!("the step next fits a maintenance window of pool \"{pool}\" at {at:.0}"),
                Some(self.way_past_windows(id, pool)),
            ),
            Hold::ShortWindows(pool, needs) => (
                format!(
                    "no window of pool \"{pool}\" is as long as the {} that the step needs",
                    format_duration(*needs)
                ),
                Some(self.way_past_windows(id, pool)),
            ),
            Hold::NoSlot(pool) => {
                let down = self.index.down.get(pool)?;
                let describe = |id| match self.observed_node(id).and_then(|seen| seen.unavailable) {
                    Some(why) => format!("{id} ({why})"),
                    None => id.to_string(),
                };
                let command = match self.pools.get(pool).and_then(|pool| pool.cluster.as_ref()) {
                    Some(_) => "raise the pool's maxUnavailable in its cluster".into(),
                    None => format!("sluice pool set {pool} --max-unavailable {}", down.len() + 1),
                };
                (
                    format!(
                        "pool \"{pool}\" has no free slot; busy or unavailable: {}",
                        first_of(down.iter().map(describe), down.len())
                    ),
                    Some(command),
                )
            }
            Hold::Blind(cluster) => (
                format!(
                    "the API of cluster \"{cluster}\" cannot be read: {}",
                    self.cluster_status(cluster)?.problem.as_ref()?
                ),
                Some(format!(
                    "sluice cluster add {cluster} --kubeconfig FILE  (if its credentials have changed)"
                )),
            ),
            Hold::CannotDrain(cluster) => (
                format!("draining {names} needs the API of cluster \"{cluster}\""),
                Some(format!("sluice cluster add {cluster} --kubeconfig FILE")),
            ),
            Hold::Updating => (format!("the Machine Config Operator is updating {names}"), None),
            Hold::Settling(_) => ("packets sent before the barrier are draining".into(), None),
            Hold::TwoPools => (
                format!("more than one pool selects {names}"),
                Some(format!("sluice node label {} KEY-", first?)),
            ),
            Hold::ControlPlanePeer(peer) => (
                format!("control-plane node {peer} is busy or unavailable, which holds {names}"),
                Some(format!("sluice node remove {peer}  (only if it is gone for good)")),
            ),
        })
    }
}
