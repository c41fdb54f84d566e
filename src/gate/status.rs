//! What a rollout has done, what it is waiting for, and which command would move it.

use std::collections::BTreeMap;

use super::admit::Hold;
use super::index::{Queue, Tally};
use super::{Gate, Node};
use crate::model::api::{PoolView, RolloutState, RolloutView, Wait};
use crate::model::name::NodeId;
use crate::model::node::{DrainStage, Failure, Presence, Run, RunState};
use crate::model::pool::Pool;
use crate::model::refusal::some_of;
use crate::model::rollout::{NodeFailure, PoolProgress, Progress, Rollout, RolloutId};

/// What one unfinished node is doing. Sorted with what most needs a person first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Failed { silent: bool },
    Draining { stage: DrainStage, obstacle: Option<String> },
    Offline,
    Held(Hold),
    Working(String),
    InOtherRollout(RolloutId),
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

    pub fn rollout_view(&self, rollout: &Rollout) -> RolloutView {
        let progress =
            rollout.end.as_ref().map_or_else(|| self.progress(rollout), |end| end.progress.clone());
        let tally = self.index.tally(rollout.id);
        let state = match (tally, &rollout.undo) {
            (Some(tally), _) if self.is_halted(tally) => RolloutState::Halted,
            (Some(_), None) => RolloutState::Running,
            (Some(_), Some(_)) => RolloutState::Undoing,
            (None, _) if !progress.failures.is_empty() => RolloutState::Failed,
            (None, None) => RolloutState::Succeeded,
            (None, Some(undo)) if undo.node.is_some() => RolloutState::RolledBack,
            (None, Some(_)) => RolloutState::Aborted,
        };
        let phases: Vec<String> = rollout.plan().iter().map(|phase| phase.name.clone()).collect();
        let is_open =
            |at: &usize| progress.pools.iter().any(|pool| pool.finished.get(*at) < Some(&pool.nodes));
        RolloutView {
            id: rollout.id,
            change: rollout.change.clone(),
            state,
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

    pub(super) fn progress(&self, rollout: &Rollout) -> Progress {
        let ends: Vec<usize> = rollout.phase_ends().map(|(_, end)| end).collect();
        let mut progress = Progress::default();
        progress.pools.extend(rollout.pools.iter().map(|name| PoolProgress {
            name: name.clone(),
            nodes: 0,
            finished: vec![0; ends.len()],
            in_flight: 0,
            failed: 0,
        }));
        for (Node { record, .. }, run) in self.members(rollout.id) {
            if run.state == RunState::Skipped {
                progress.skipped.push(record.id.clone());
                continue;
            }
            let Some(pool) = progress.pools.iter_mut().find(|pool| pool.name == run.pool) else { continue };
            pool.nodes += 1;
            for (finished, end) in pool.finished.iter_mut().zip(&ends) {
                *finished += usize::from(run.position >= *end);
            }
            if let RunState::Failed(failure) = &run.state {
                pool.failed += 1;
                let step =
                    rollout.steps().nth(run.position).map(|step| step.name.clone()).unwrap_or_default();
                progress.failures.push(NodeFailure {
                    node: record.id.clone(),
                    step,
                    reason: failure.reason().into(),
                });
            } else if record.order.as_ref().is_some_and(|order| order.rollout == rollout.id) {
                pool.in_flight += 1;
            }
        }
        progress
    }

    fn standing(&self, rollout: &Rollout, tally: &Tally, node: &Node, run: &Run) -> Option<Standing> {
        let drain = node.record.drain.as_ref().filter(|drain| !drain.is_ready_for(rollout.id));
        if let Some(drain) =
            drain.filter(|drain| drain.rollout == rollout.id && !matches!(run.state, RunState::Failed(_)))
        {
            return Some(Standing::Draining { stage: drain.stage, obstacle: node.drain_obstacle.clone() });
        }
        match (&run.state, &node.record.order) {
            (RunState::Skipped, _) => None,
            (RunState::Failed(failure), _) => Some(Standing::Failed { silent: *failure == Failure::Silent }),
            _ if run.position >= rollout.steps().count() => None,
            _ if node.presence != Presence::Online => Some(Standing::Offline),
            (_, Some(order)) if order.rollout == rollout.id => Some(Standing::Working(order.step.clone())),
            (_, Some(order)) => Some(Standing::InOtherRollout(order.rollout)),
            (_, None) => match drain {
                Some(drain) => Some(Standing::InOtherRollout(drain.rollout)),
                None => self.admit(rollout, tally, node, &Queue::of(node, run)).err().map(Standing::Held),
            },
        }
    }

    fn waiting_for(&self, rollout: &Rollout, tally: &Tally) -> Vec<Wait> {
        let mut groups: BTreeMap<Standing, Vec<&NodeId>> = BTreeMap::new();
        for (node, run) in self.members(rollout.id) {
            if let Some(standing) = self.standing(rollout, tally, node, run) {
                groups.entry(standing).or_default().push(&node.record.id);
            }
        }
        groups.iter().filter_map(|(standing, nodes)| self.explain(rollout.id, standing, nodes)).collect()
    }

    fn explain(&self, id: RolloutId, standing: &Standing, nodes: &[&NodeId]) -> Option<Wait> {
        let (names, first) = (some_of(nodes), nodes.first()?);
        let (reason, command) = match standing {
            Standing::Failed { silent } => (
                match silent {
                    true => format!("no result in time from {names}; a late one still counts"),
                    false => format!("a step failed on {names}"),
                },
                Some(format!("sluice rollout retry {id}  (or: skip {id} {first}, or: abort {id})")),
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
            Standing::Working(step) => (format!("step \"{step}\" is running on {names}"), None),
            Standing::InOtherRollout(other) => {
                (format!("rollout {other} has a step in flight on {names}"), None)
            }
            Standing::Held(hold) => self.explain_hold(hold, &names, first)?,
        };
        Some(Wait { reason, command })
    }

    /// Waiting for other nodes is left unsaid, since those nodes are listed with their own reasons.
    fn explain_hold(&self, hold: &Hold, names: &str, first: &NodeId) -> Option<(String, Option<String>)> {
        Some(match hold {
            Hold::Halted
            | Hold::EarlierPool
            | Hold::PoolMates
            | Hold::Crowded
            | Hold::Barrier
            | Hold::PauseDue
            | Hold::GoesLast => {
                return None;
            }
            Hold::Moved(hold) => return self.explain_hold(hold, names, first),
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
            Hold::NoSlot(pool) => {
                let down = self.index.down.get(pool)?;
                let describe = |id| match self.seen(id).and_then(|seen| seen.unavailable) {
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
                        some_of(down.iter().map(describe))
                    ),
                    Some(command),
                )
            }
            Hold::Blind(cluster) => (
                format!(
                    "the API of cluster \"{cluster}\" cannot be read: {}",
                    self.sight(cluster)?.problem.as_ref()?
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
                Some(format!("sluice node label {first} KEY-")),
            ),
            Hold::ControlPlanePeer(peer) => (
                format!("control-plane node {peer} is busy or unavailable, which holds {names}"),
                Some(format!("sluice node remove {peer}  (only if it is gone for good)")),
            ),
        })
    }
}
