//! Changes a node or a rollout: it keeps the index true, queues the write, and wakes whatever may now move.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sluice_api::name::{ClusterName, NodeId, RolloutId};
use sluice_api::node::{DrainStage, LastRollout, NodeRecord, PastRun, Run, RunOutcome, RunState};
use sluice_api::rollout::{End, Rollout};

use crate::event::Write;
use crate::node::{Node, RunStatus};
use crate::state::Gate;

impl Gate {
    /// Every change to a node goes through here, which keeps the index true and writes the record if it changed.
    pub(super) fn edit(&mut self, id: &NodeId, change: impl FnOnce(&mut Node)) {
        let Some(node) = self.nodes.get_mut(id) else { return };
        let before = node.clone();
        change(node);
        align_runs(&mut node.record, &self.rollouts, self.keep_history);
        align_drain(&mut node.record);
        let runs = &node.record.runs;
        node.run_status.retain(|id, status| runs.contains_key(id) && *status != RunStatus::default());
        if node.run_status.is_empty() {
            // An emptied map keeps its room.
            node.run_status.clear();
        }
        if *node == before {
            return;
        }
        self.index.remove(&before);
        self.index.add(node);
        if node.record != before.record {
            self.index.note_arrivals(&before.record, &node.record, self.now);
            let has_new_facts = node.record.facts != before.record.facts;
            self.writes.push(Write::Node { record: node.record.clone().into(), has_new_facts });
        }
        let joined = node.record.runs.keys().filter(|id| !before.record.runs.contains_key(id));
        Vec::from_iter(joined.copied()).into_iter().for_each(|rollout| self.wake(rollout, &id.cluster));
        self.wake_for(&before.record);
    }

    pub(super) fn edit_rollout(&mut self, id: RolloutId, change: impl FnOnce(&mut Rollout)) {
        if let Some(rollout) = self.rollouts.get_mut(&id) {
            change(rollout);
            self.writes.push(Write::Rollout(rollout.clone().into()));
            self.wake_rollout(id);
        }
    }

    pub(super) fn edit_members(&mut self, id: RolloutId, change: impl Fn(&mut NodeRecord)) {
        let members: Vec<NodeId> = self.members(id).map(|(node, _)| node.record.id.clone()).collect();
        for member in members {
            self.edit(&member, |node| change(&mut node.record));
        }
    }

    pub(super) fn wake(&mut self, rollout: RolloutId, cluster: &ClusterName) {
        self.agenda.due.insert(rollout);
        self.agenda.changed_clusters.entry(rollout).or_default().insert(Some(cluster.clone()));
        self.index.tally_mut(rollout).into_iter().for_each(|tally| tally.queues.wake_cluster(cluster));
    }

    pub(super) fn wake_rollout(&mut self, rollout: RolloutId) {
        self.agenda.due.insert(rollout);
        self.agenda.changed_clusters.entry(rollout).or_default().insert(None);
        if let Some((tally, rollout)) = self.index.tally_mut(rollout).zip(self.rollouts.get(&rollout)) {
            tally.wake(rollout);
        }
    }

    pub(super) fn wake_all(&mut self) {
        let open: Vec<RolloutId> = self.index.open_rollouts().collect();
        open.into_iter().for_each(|rollout| self.wake_rollout(rollout));
    }

    pub(super) fn wake_cluster(&mut self, cluster: &ClusterName) {
        let rollouts: BTreeSet<RolloutId> =
            self.cluster(cluster).flat_map(|node| node.record.runs.keys().copied()).collect();
        // A rollout that has only tasks may have no nodes.
        let claimant = self.index.claimants.get(cluster).copied();
        rollouts.into_iter().chain(claimant).for_each(|rollout| self.wake(rollout, cluster));
    }

    /// Wakes everything that a node, as it was before a change, may have been holding up.
    pub(super) fn wake_for(&mut self, was: &NodeRecord) {
        was.runs.keys().for_each(|rollout| self.wake(*rollout, &was.id.cluster));
        if was.is_control_plane() {
            self.wake_cluster(&was.id.cluster);
        }
        if was.unconfirmed && self.index.unconfirmed.is_empty() {
            self.wake_all();
        }
    }
}

/// Brings a node's runs into line with their rollouts' records. A rollout turns in one write and its nodes follow,
/// here or after a takeover, which is why every prefix of a decision is valid.
pub(super) fn align_runs(
    record: &mut NodeRecord,
    rollouts: &BTreeMap<RolloutId, Rollout>,
    keep_history: usize,
) {
    let NodeRecord { runs, last_rollouts, facts, order, history, .. } = record;
    runs.retain(|id, run| {
        let Some(rollout) = rollouts.get(id) else { return false };
        if let Some(end) = &rollout.end {
            let kept = history.iter().skip((history.len() + 1).saturating_sub(keep_history));
            *history = kept.cloned().chain([past_run(rollout, run, end)]).collect();
            // A rollout that claims only nodes counts as the node's last however it went. One that claims clusters
            // counts only if it finished on the node.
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
                Arc::make_mut(last_rollouts).insert(
                    rollout.claim.resource.clone(),
                    LastRollout { rollout: *id, boot_id, catch_up }.into(),
                );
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
    if runs.is_empty() {
        runs.clear();
    }
    order.take_if(|order| !runs.contains_key(&order.rollout));
}

fn past_run(rollout: &Rollout, run: &Run, end: &End) -> PastRun {
    let outcome = match run.state {
        RunState::Failed(_) => RunOutcome::Failed,
        RunState::Skipped => RunOutcome::Skipped,
        RunState::Active if rollout.undo.is_none() => RunOutcome::Succeeded,
        RunState::Active if run.reached.is_some() && rollout.undo.as_ref().is_some_and(|it| it.is_stop) => {
            if run.position < rollout.steps().count() {
                RunOutcome::Skipped
            } else {
                RunOutcome::Succeeded
            }
        }
        RunState::Active if run.reached.is_some() => RunOutcome::Undone,
        RunState::Active => RunOutcome::Untouched,
    };
    let failure = run.attempts.iter().rev().find_map(|attempt| attempt.failure.clone());
    PastRun { rollout: rollout.id, change: rollout.change.to_string(), outcome, failure, ended_at: end.at }
}

/// A node stays drained only for the step that it was drained for, however that step is left.
fn align_drain(record: &mut NodeRecord) {
    let Some(drain) = &mut record.drain else { return };
    let is_in_flight =
        record.order.as_ref().is_some_and(|order| order.rollout == drain.rollout && order.disruptive);
    let is_needed = record.runs.get(&drain.rollout).is_some_and(|run| {
        let is_held = match run.state {
            RunState::Active => true,
            RunState::Failed(_) => run.holds_slot,
            RunState::Skipped => false,
        };
        is_held && (is_in_flight || (run.undoing, run.position) == (drain.undoing, drain.position))
    });
    if !is_needed {
        drain.stage = DrainStage::Uncordoning;
    }
}
