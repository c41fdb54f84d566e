//! A rollout's life: start, undo, retry, skip and end.

use std::collections::{BTreeMap, BTreeSet};

use sluice_api::kinds::Change;
use sluice_api::name::{NodeId, RolloutId};
use sluice_api::node::{Failure, LastRollout, NodeRecord, PastRun, Run, RunOutcome, RunState};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::{Claim, End, Rollout, Undo};

use crate::index::Tally;
use crate::{Gate, Node, Proposal, Write, tasks};

/// How many ended rollouts a node's record keeps.
const HISTORY: usize = 10;

/// Brings a node's runs into line with their rollouts' records. A rollout turns in one write and its nodes follow,
/// here or after a takeover, which is why every prefix of a decision is valid.
pub(super) fn align(record: &mut NodeRecord, rollouts: &BTreeMap<RolloutId, Rollout>) {
    let NodeRecord { runs, last_rollouts, facts, order, history, .. } = record;
    runs.retain(|id, run| {
        let Some(rollout) = rollouts.get(id) else { return false };
        if let Some(end) = &rollout.end {
            history.push(past_run(rollout, run, end));
            history.drain(..history.len().saturating_sub(HISTORY));
            // A rollout for this node alone was its turn however it went. Any other counts only if it finished there.
            let boot_id = match (
                run.state == RunState::Active && rollout.undo.is_none(),
                rollout.claim.clusters.is_empty(),
            ) {
                (true, _) => Some(run.boot_id.clone()),
                (false, true) => facts.as_ref().map(|facts| facts.boot_id.clone()),
                (false, false) => None,
            };
            if let Some(boot_id) = boot_id {
                let catch_up = rollout.is_catch_up().then(|| rollout.change.clone());
                last_rollouts
                    .insert(rollout.claim.resource.clone(), LastRollout { rollout: *id, boot_id, catch_up });
            }
            return false;
        }
        if rollout.undo.is_some() && !run.undoing {
            run.undoing = true;
            run.position = 0;
            if run.state != RunState::Skipped {
                run.state = if run.taken_over { RunState::Skipped } else { RunState::Active };
            }
        }
        let needless =
            rollout.steps().skip(run.position).take_while(|step| step.undoes > run.reached).count();
        run.position += needless;
        run.is_canary &= rollout.canary_steps().is_some_and(|steps| run.position < steps.end);
        true
    });
    order.take_if(|order| !runs.contains_key(&order.rollout));
}

fn past_run(rollout: &Rollout, run: &Run, end: &End) -> PastRun {
    let outcome = match run.state {
        RunState::Failed(_) => RunOutcome::Failed,
        RunState::Skipped => RunOutcome::Skipped,
        RunState::Active if rollout.undo.is_none() => RunOutcome::Succeeded,
        RunState::Active if run.reached.is_some() => RunOutcome::Undone,
        RunState::Active => RunOutcome::Untouched,
    };
    let failure = run.attempts.iter().rev().find_map(|attempt| attempt.failure.clone());
    PastRun { rollout: rollout.id, change: rollout.change.to_string(), outcome, failure, ended_at: end.at }
}

/// Says whether the node held a slot, which goes with it. A failure stays one, so that its rollout stays halted.
fn take_over(record: &mut NodeRecord, rollout: RolloutId, steps: usize) -> bool {
    record.order.take_if(|order| order.rollout == rollout);
    let Some(run) = record.runs.get_mut(&rollout) else { return false };
    run.taken_over = true;
    if run.state == RunState::Active && run.position < steps {
        run.state = RunState::Skipped;
    }
    std::mem::take(&mut run.holds_slot)
}

/// How many failed and how many skipped nodes an ended rollout names. Its counts cover them all.
const LISTED: usize = 200;

impl Gate {
    pub(super) fn open(&self, id: RolloutId) -> Option<(&Rollout, &Tally)> {
        self.rollouts.get(&id).zip(self.index.tally(id))
    }

    pub(super) fn require_open(&self, id: RolloutId) -> Result<(&Rollout, &Tally), Refusal> {
        if let Rollout { change: Change::Unknown(unknown), end: None, .. } = self.rollout(id)? {
            let error = format!("rollout {id} is {unknown}, which this coordinator cannot read");
            return Err(Refusal::conflict(error, "Run the newer coordinator that started it."));
        }
        self.open(id).ok_or_else(|| {
            let hint = "To change the nodes again, start a new rollout.";
            Refusal::conflict(format!("rollout {id} has already ended"), hint)
        })
    }

    pub fn members(&self, id: RolloutId) -> impl Iterator<Item = (&Node, &Run)> {
        self.runs_of(id, self.index.tally(id).into_iter().flat_map(|tally| &tally.members))
    }

    pub(super) fn unqueued(&self, id: RolloutId) -> impl Iterator<Item = (&Node, &Run)> {
        self.runs_of(id, self.index.tally(id).into_iter().flat_map(|tally| &tally.unqueued))
    }

    pub(super) fn runs_of<'a>(
        &'a self,
        id: RolloutId,
        nodes: impl Iterator<Item = &'a NodeId>,
    ) -> impl Iterator<Item = (&'a Node, &'a Run)> {
        nodes
            .filter_map(|node| self.nodes.get(node))
            .filter_map(move |node| Some((node, node.record.runs.get(&id)?)))
    }

    fn edit_members(&mut self, id: RolloutId, change: impl Fn(&mut NodeRecord)) {
        let members: Vec<NodeId> = self.members(id).map(|(node, _)| node.record.id.clone()).collect();
        for member in members {
            self.edit(&member, |node| change(&mut node.record));
        }
    }

    /// Refuses a claim on `nodes` that another rollout holds.
    pub fn check_claim<'a>(
        &self,
        claim: &Claim,
        nodes: impl IntoIterator<Item = &'a Node>,
    ) -> Result<(), Refusal> {
        let records = nodes.into_iter().map(|node| &node.record);
        let of_nodes = records.flat_map(|record| record.runs.keys().map(|id| (&record.id.cluster, id)));
        let of_clusters = claim.clusters.iter().filter_map(|it| self.index.claimants.get_key_value(it));
        for (cluster, id) in of_nodes.chain(of_clusters) {
            if let Some(Rollout { change, .. }) =
                self.rollouts.get(id).filter(|other| other.claim.resource == claim.resource)
            {
                return Err(Refusal::conflict(
                    format!("rollout {id} ({change}) is still at work on cluster \"{cluster}\""),
                    format!(
                        "Follow it with `sluice rollout watch {id}`, or undo it with `sluice rollout abort {id}`."
                    ),
                ));
            }
        }
        Ok(())
    }

    /// Open rollouts that are halted or soaking, or that wait for more than offline nodes.
    pub fn undecided(&self) -> impl Iterator<Item = &Rollout> {
        let open = self.index.open_rollouts().filter_map(|id| self.open(id));
        let is_undecided = |(rollout, tally): &(&Rollout, &Tally)| {
            rollout.next_task().is_some()
                || self.is_soaking(rollout, tally)
                || tally.present.iter().any(|((_, at), _)| *at < rollout.steps().count())
                || self.is_halted(tally)
        };
        open.filter(|(rollout, _)| !rollout.is_catch_up()).filter(is_undecided).map(|(rollout, _)| rollout)
    }

    /// The id that the next rollout to start will get.
    pub fn next_rollout_id(&self) -> RolloutId {
        self.rollouts.last_key_value().map_or(1, |(id, _)| id + 1)
    }

    pub(super) fn start(&mut self, proposal: Proposal) -> Result<(), Refusal> {
        let Proposal {
            name,
            pacing,
            change,
            claim,
            phases,
            mut pools,
            pause_before,
            nodes,
            skipped,
            losing_network,
            takes_over,
            by,
        } = proposal;
        let skipped = BTreeSet::from_iter(skipped);
        let nodes = nodes.iter().map(|id| self.node(id)).collect::<Result<Vec<_>, _>>()?;
        if !takes_over {
            self.check_claim(&claim, nodes.iter().copied())?;
        }
        // Each with the length of its plan.
        let rivals =
            self.index.open_rollouts().take_while(|_| takes_over).filter_map(|id| self.rollouts.get(&id));
        let rivals = rivals.filter(|other| other.claim.resource == claim.resource);
        let rivals: Vec<(RolloutId, usize)> = rivals.map(|other| (other.id, other.steps().count())).collect();
        let runs: Vec<(NodeId, Run)> = nodes
            .into_iter()
            .filter_map(|node| {
                let state =
                    if skipped.contains(&node.record.id) { RunState::Skipped } else { RunState::Active };
                let loses_network = losing_network.contains(&node.record.id);
                Some((
                    node.record.id.clone(),
                    Run { loses_network, ..Run::new(node.pools.first()?.clone(), state) },
                ))
            })
            .collect();
        let has_steps = phases.iter().any(|phase| !phase.steps.is_empty());
        for (_, run) in runs.iter().filter(|(_, run)| has_steps && run.state == RunState::Active) {
            if !pools.contains(&run.pool) {
                pools.push(run.pool.clone());
            }
        }

        let id = self.next_rollout_id();
        let started_at = self.now;
        let rollout = Rollout {
            id,
            name,
            pacing,
            approved: Vec::new(),
            soaked: BTreeMap::new(),
            change,
            claim,
            pools,
            pause_before,
            last: self.host.clone(),
            phases,
            tasks: Default::default(),
            started_by: by,
            started_at,
            undo: None,
            end: None,
        };
        self.rollouts.insert(id, rollout.clone());
        self.index.open(&rollout);
        for (node, mut run) in runs {
            self.edit(&node, |node| {
                for (rival, steps) in &rivals {
                    run.holds_slot |= take_over(&mut node.record, *rival, *steps);
                }
                node.record.skipped_by_name |= run.state == RunState::Skipped;
                if run.state == RunState::Active {
                    node.record.reconcile(&rollout.claim.resource);
                }
                node.record.runs.insert(id, run);
            });
            self.skip_if_gone(&node);
        }
        // Last, because a rollout that lacked some of its nodes would open its barriers too early.
        self.writes.push(Write::Rollout(rollout.into()));
        self.wake_rollout(id);
        Ok(())
    }

    pub(super) fn abort(&mut self, id: RolloutId, by: &str, now: bool) -> Result<(), Refusal> {
        let (rollout, _) = self.require_open(id)?;
        let reached = tasks::phase_reached(rollout).and_then(|at| rollout.phases.get(at));
        if let Some(phase) = reached.filter(|phase| phase.is_final) {
            return Err(Refusal::conflict(
                format!(
                    "rollout {id} has begun phase \"{}\", from which there is no safe way back",
                    phase.name
                ),
                "`sluice pool pause` holds it. To go back, let it end, and then start another change.",
            ));
        }
        if rollout.undo.is_some() {
            self.clear_failures(id);
        }
        self.undo(id, format!("aborted by {by}"), None);
        // After the turn, so that no prefix lets the change itself out of its windows.
        if now {
            self.edit_rollout(id, |rollout| rollout.pacing.now = true);
        }
        Ok(())
    }

    /// Turns to the way back from the furthest phase that any node was sent into. A second call does nothing.
    pub(super) fn undo(&mut self, id: RolloutId, reason: String, node: Option<NodeId>) {
        let Some((rollout, _)) = self.open(id).filter(|(rollout, _)| rollout.undo.is_none()) else { return };
        let furthest = self.members(id).filter_map(|(_, run)| run.reached).max();
        let from_phase = furthest.and_then(|step| rollout.phase_ends().position(|(_, end)| step < end));
        let from_phase = from_phase.max(tasks::phase_reached(rollout));
        self.task_obstacles.remove(&id);
        self.edit_rollout(id, |rollout| {
            rollout.undo = Some(Undo { from_phase, reason, node });
            (rollout.tasks.done, rollout.tasks.running_since, rollout.tasks.failure) = (0, None, None);
            tasks::pass_needless(rollout);
        });
        self.edit_members(id, |_| ());
    }

    pub(super) fn retry(&mut self, id: RolloutId) -> Result<(), Refusal> {
        let has_failed_task = self.require_open(id)?.0.tasks.failure.is_some();
        if !has_failed_task && !self.members(id).any(|(_, run)| matches!(run.state, RunState::Failed(_))) {
            return Err(Refusal::conflict(
                format!("rollout {id} has no failed node to retry"),
                format!("`sluice rollout show {id}` says what it is waiting for."),
            ));
        }
        self.clear_failures(id);
        Ok(())
    }

    fn clear_failures(&mut self, id: RolloutId) {
        if self.rollouts.get(&id).is_some_and(|rollout| rollout.tasks.failure.is_some()) {
            self.edit_rollout(id, |rollout| rollout.tasks.failure = None);
        }
        let Some(resource) = self.rollouts.get(&id).map(|it| it.claim.resource.clone()) else { return };
        let failed = self.members(id).filter_map(|(node, run)| match &run.state {
            RunState::Failed(failure) => {
                Some((node.record.id.clone(), matches!(failure, Failure::Unhealthy(_))))
            }
            RunState::Active | RunState::Skipped => None,
        });
        for (node, was_unhealthy) in failed.collect::<Vec<_>>() {
            self.edit(&node, |Node { record, .. }| {
                if let Some(run) = record.runs.get_mut(&id) {
                    run.state = if run.taken_over { RunState::Skipped } else { RunState::Active };
                }
                record.reconcile(&resource);
                // A step that was running when its node turned unhealthy has not failed itself.
                record.order.take_if(|order| order.rollout == id && !was_unhealthy);
            });
            if was_unhealthy {
                self.ask_for_report(&node, id);
                self.fail_if_unhealthy(&node, true);
            }
            self.skip_if_gone(&node);
        }
    }

    pub(super) fn skip(&mut self, id: RolloutId, node: &NodeId) -> Result<(), Refusal> {
        self.require_open(id)?;
        let record = &self.node(node)?.record;
        let Some(run) = record.runs.get(&id) else {
            let hint = format!("`sluice node show {node}` lists its rollouts.");
            return Err(Refusal::invalid(format!("node {node} is not part of rollout {id}"), hint));
        };
        // Its undo timer may still fire, and that must never happen after the others have moved on.
        if let Some(order) =
            record.order.as_ref().filter(|order| order.rollout == id && order.revert_after.is_some())
            && run.state != RunState::Failed(Failure::Silent)
        {
            return Err(Refusal::conflict(
                format!(
                    "node {node} is in the middle of step \"{}\", which it may still undo by itself",
                    order.step
                ),
                format!(
                    "Skip it after the step's deadline of {}, or run `sluice node remove {node}` if it is gone for good.",
                    humantime::format_duration(order.deadline)
                ),
            ));
        }
        self.edit(node, |node| {
            let control_plane = node.record.is_control_plane();
            node.record.skipped_by_name = true;
            node.record.order.take_if(|order| order.rollout == id);
            if let Some(run) = node.record.runs.get_mut(&id) {
                run.state = RunState::Skipped;
                run.holds_slot &= control_plane;
            }
        });
        Ok(())
    }

    /// A failure within budget lets the rollout end, unless it left its node short of a barrier.
    /// So does one that another rollout has taken over, once there is no node left to halt.
    pub(super) fn end_if_finished(&mut self, id: RolloutId) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let steps = rollout.steps().count();
        let last_barrier = rollout.phase_ends().filter(|(phase, _)| phase.barrier.is_some()).last();
        let unfinished = rollout.next_task().is_some()
            || matches!(rollout.change, Change::Unknown(_))
            || self.is_soaking(rollout, tally)
            || tally.present.iter().chain(tally.deferred.iter()).any(|((_, at), _)| *at < steps)
            || tally.failed.iter().any(|((_, at), _)| last_barrier.is_some_and(|(_, end)| *at < end));
        let holds_open = |(node, run): (&Node, &Run)| {
            node.record.drain.as_ref().is_some_and(|drain| drain.rollout == id)
                || matches!(run.state, RunState::Failed(_)) && !run.taken_over && self.is_halted(tally)
        };
        if unfinished || !self.index.unconfirmed.is_empty() || self.unqueued(id).any(holds_open) {
            return;
        }
        let mut progress = self.progress(rollout, tally);
        progress.failures.truncate(LISTED);
        progress.skipped.truncate(LISTED);
        let end = End { at: self.now, progress, summary: Some(self.summarise(rollout)) };
        self.edit_rollout(id, |rollout| rollout.end = Some(end));
        self.edit_members(id, |_| ());
        self.index.close(id);
    }

    /// The newest is kept, since the next id follows from it.
    pub(super) fn forget(&mut self, id: RolloutId) {
        if id + 1 < self.next_rollout_id() && self.open(id).is_none() && self.rollouts.remove(&id).is_some() {
            self.writes.push(Write::RolloutRemoved(id));
        }
    }
}
