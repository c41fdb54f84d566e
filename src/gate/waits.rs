//! Says what a rollout is waiting for, and which command would move it.

use std::collections::BTreeMap;

use humantime::format_duration;
use sluice_api::admin::Wait;
use sluice_api::kinds::Change;
use sluice_api::name::{NodeId, PoolName, RolloutId};
use sluice_api::node::{DrainStage, Failure, Presence, Run, RunState};
use sluice_api::refusal::{SHOWN, first_of, some_of};
use sluice_api::rollout::Rollout;

use crate::hold::Hold;
use crate::node::Node;
use crate::state::Gate;
use crate::tally::Tally;

/// An activity is what one unfinished node is doing. Those that most need a person sort first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    Failed { silent: bool, canary: bool },
    Unhealthy { reason: String, canary: bool },
    Draining { stage: DrainStage, obstacle: Option<String> },
    Offline,
    Held(Hold),
    Resting,
    Working(String),
    InOtherRollout(RolloutId),
}

/// A group counts the nodes that share an activity, and names the first few.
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

fn paused_by(object: &str) -> (String, Option<String>) {
    let resume = format!("oc patch {object} --type merge -p '{{\"spec\":{{\"paused\":false}}}}'");
    (format!("{object} is paused"), Some(resume))
}

impl Gate {
    pub(super) fn waiting_for(&self, rollout: &Rollout, tally: &Tally) -> Vec<Wait> {
        if let Change::Unknown(unknown) = &rollout.change {
            let reason = format!("this coordinator cannot read {unknown}");
            return vec![Wait { reason, command: Some("run the newer coordinator that started it".into()) }];
        }
        let mut groups: BTreeMap<Activity, Group> = BTreeMap::new();
        for (node, run) in self.unqueued(rollout.id) {
            if let Some(activity) = Self::activity(rollout, node, run) {
                groups.entry(activity).or_default().add([&node.record.id].into_iter());
            }
        }
        for (queue, members) in tally.queues.iter() {
            let Some(step) = rollout.steps().nth(queue.position) else { continue };
            let held = self.admit_queue(rollout, tally, queue, step).err().map(Activity::Held);
            if let Some(activity) = held.or(queue.is_resting.then_some(Activity::Resting)) {
                groups.entry(activity).or_default().add(members.iter());
                continue;
            }
            for node in members.iter().filter_map(|id| self.nodes.get(id)) {
                if let Err(hold) = self.admit(rollout, tally, node, queue) {
                    groups.entry(Activity::Held(hold)).or_default().add([&node.record.id].into_iter());
                }
            }
        }
        let waits = groups.iter().filter_map(|(activity, nodes)| self.explain(rollout.id, activity, nodes));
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

    /// Returns the activity of a node that is in no queue.
    fn activity(rollout: &Rollout, node: &Node, run: &Run) -> Option<Activity> {
        let drain = node.record.drain.as_ref().filter(|drain| !drain.is_ready_for(rollout.id));
        if let Some(drain) =
            drain.filter(|drain| drain.rollout == rollout.id && !matches!(run.state, RunState::Failed(_)))
        {
            return Some(Activity::Draining { stage: drain.stage, obstacle: node.drain_obstacle.clone() });
        }
        match (&run.state, &node.record.order) {
            (RunState::Skipped, _) => None,
            (RunState::Failed(Failure::Unhealthy(reason)), _) => {
                Some(Activity::Unhealthy { reason: reason.clone(), canary: run.was_canary })
            }
            (RunState::Failed(failure), _) => {
                Some(Activity::Failed { silent: *failure == Failure::Silent, canary: run.is_canary })
            }
            _ if run.position >= rollout.steps().count() => None,
            _ if node.presence != Presence::Online => Some(Activity::Offline),
            (_, Some(order)) if order.rollout == rollout.id => Some(Activity::Working(order.step.clone())),
            (_, Some(order)) => Some(Activity::InOtherRollout(order.rollout)),
            (_, None) => drain.map(|drain| Activity::InOtherRollout(drain.rollout)),
        }
    }

    /// The last pool's soak holds no node, but only the rollout's end.
    fn soak_waits(&self, rollout: &Rollout, tally: &Tally) -> impl Iterator<Item = Wait> {
        let holds = rollout
            .pools
            .iter()
            .filter(|pool| tally.may_soak.contains(pool) || tally.unverified.contains_key(pool));
        let holds = holds.filter_map(|pool| match self.soak_until(rollout, tally, pool) {
            Some(until) => Some(Hold::Soaking(pool.clone(), until)),
            None => (!tally.unverified.get(pool)?.is_disjoint(&tally.awaiting_report))
                .then(|| Hold::HealthUnverified(pool.clone())),
        });
        let explained = holds.filter_map(|hold| self.explain_hold(rollout.id, &hold, "", None));
        explained.map(|(reason, command)| Wait { reason, command })
    }

    fn restore_wait(&self) -> Option<Wait> {
        let silent = &self.index.unconfirmed;
        (!silent.is_empty()).then(|| Wait {
            reason: format!("not heard from since the restore: {}", first_of(silent, silent.len())),
            command: Some("sluice node confirm --all  (once you know that none of them is in a step)".into()),
        })
    }

    fn explain(&self, id: RolloutId, activity: &Activity, nodes: &Group) -> Option<Wait> {
        let (names, first) = (first_of(&nodes.first, nodes.count), nodes.first.first()?);
        let (reason, command) = match activity {
            Activity::Failed { silent, canary } => (
                match silent {
                    true => format!("no result in time from {names}; a late one still counts"),
                    false => format!("a step failed on {names}"),
                } + if *canary { "; no budget covers a canary" } else { "" },
                Some(format!("sluice rollout retry {id}  (or: skip {id} {first}, or: abort {id})")),
            ),
            Activity::Unhealthy { reason, canary } => (
                format!("{names}: {reason}") + if *canary { "; no budget covers a canary" } else { "" },
                Some(format!(
                    "sluice rollout retry {id}  (once it is well; or: skip {id} {first}, or: abort {id})"
                )),
            ),
            Activity::Draining { stage, obstacle } => {
                let evicting = *stage == DrainStage::Evicting;
                let why = obstacle.as_ref().map(|obstacle| format!(": {obstacle}")).unwrap_or_default();
                let skip = format!("sluice rollout skip {id} {first}  (if that cannot be put right)");
                (
                    format!("{} {names}{why}", if evicting { "draining" } else { "uncordoning" }),
                    obstacle.as_ref().filter(|_| evicting).map(|_| skip),
                )
            }
            Activity::Offline => (
                format!("not connected: {names}"),
                Some(format!("sluice rollout skip {id} {first}  (if its agent will not come back soon)")),
            ),
            Activity::Resting => (format!("resting between connections: {names}"), None),
            Activity::Working(step) => (format!("step \"{step}\" is running on {names}"), None),
            Activity::InOtherRollout(other) => {
                (format!("rollout {other} has a step in flight on {names}"), None)
            }
            Activity::Held(hold) => self.explain_hold(id, hold, &names, Some(first))?,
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
            | Hold::RestOfPool
            | Hold::ConcurrencyLimit
            | Hold::Barrier
            | Hold::PauseDue
            | Hold::Restored
            | Hold::GoesLast => {
                return None;
            }
            Hold::Moved(hold) => return self.explain_hold(id, hold, names, first),
            Hold::RolloutPaused => paused_by(self.rollouts.get(&id)?.paused_by_object.as_ref()?),
            Hold::Paused(pool) => {
                if let Some(object) = &self.pools.get(pool)?.paused_by_object {
                    return Some(paused_by(object));
                }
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
            Hold::HealthUnverified(pool) => {
                let unverified = self.index.tally(id)?.unverified.get(pool)?;
                let describe = |node| Some(format!("{node} ({})", self.nodes.get(node)?.health_concern(id)?));
                let names = first_of(unverified.iter().filter_map(describe), unverified.len());
                (
                    format!("changed nodes of pool \"{pool}\" are not known to be healthy: {names}"),
                    Some(format!(
                        "sluice rollout skip {id} {}  (if the change is not the cause)",
                        unverified.first()?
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
            Hold::ApiUnreachable(cluster) => (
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
