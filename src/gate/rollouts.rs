//! A rollout's life: start, undo, retry, skip and end.

use std::collections::BTreeMap;

use super::index::Tally;
use super::{Gate, Node, Proposal, Write};
use crate::model::name::NodeId;
use crate::model::node::{Failure, NodeRecord, Run, RunState, Served};
use crate::model::refusal::Refusal;
use crate::model::rollout::{Claim, End, Rollout, RolloutId, Undo};

/// Brings a node's runs into line with their rollouts' records. A rollout turns in one write and its nodes follow,
/// here or after a takeover, which is why every prefix of a decision is valid.
pub(super) fn align(record: &mut NodeRecord, rollouts: &BTreeMap<RolloutId, Rollout>) {
    let NodeRecord { runs, served, facts, order, .. } = record;
    runs.retain(|id, run| {
        let Some(rollout) = rollouts.get(id) else { return false };
        if rollout.end.is_some() {
            // A rollout for this node alone was its turn however it went. Any other counts only if it finished there.
            let boot_id = match (
                run.state == RunState::Active && rollout.undo.is_none(),
                rollout.claim.clusters.is_empty(),
            ) {
                (true, _) => Some(run.boot_id.clone()),
                (false, true) => facts.as_ref().map(|facts| facts.boot_id.clone()),
                (false, false) => None,
            };
            served.extend(
                boot_id.map(|boot_id| (rollout.claim.resource.clone(), Served { rollout: *id, boot_id })),
            );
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
        true
    });
    order.take_if(|order| !runs.contains_key(&order.rollout));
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

impl Gate {
    pub(super) fn open(&self, id: RolloutId) -> Option<(&Rollout, &Tally)> {
        self.rollouts.get(&id).zip(self.index.tally(id))
    }

    fn require_open(&self, id: RolloutId) -> Result<(), Refusal> {
        match self.rollout(id)?.end {
            None => Ok(()),
            Some(_) => Err(Refusal::conflict(
                format!("rollout {id} has already ended"),
                "To change the nodes again, start a new rollout.",
            )),
        }
    }

    pub(super) fn members(&self, id: RolloutId) -> impl Iterator<Item = (&Node, &Run)> {
        let ids = self.index.tally(id).into_iter().flat_map(|tally| &tally.members);
        ids.filter_map(|node| self.nodes.get(node))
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
        for node in nodes {
            let mut rollouts = node.record.runs.keys().filter_map(|id| self.rollouts.get(id));
            if let Some(Rollout { id, change, .. }) =
                rollouts.find(|other| other.claim.resource == claim.resource)
            {
                return Err(Refusal::conflict(
                    format!(
                        "rollout {id} ({change}) is still at work on cluster \"{}\"",
                        node.record.id.cluster
                    ),
                    format!(
                        "Follow it with `sluice rollout watch {id}`, or undo it with `sluice rollout abort {id}`."
                    ),
                ));
            }
        }
        Ok(())
    }

    /// The id that the next rollout to start will get.
    pub fn next_rollout_id(&self) -> RolloutId {
        self.rollouts.last_key_value().map_or(1, |(id, _)| id + 1)
    }

    pub(super) fn start(&mut self, proposal: Proposal) -> Result<(), Refusal> {
        let Proposal { change, claim, phases, mut pools, pause_before, nodes, skipped, takes_over, by } =
            proposal;
        let nodes = nodes.iter().map(|id| self.node(id)).collect::<Result<Vec<_>, _>>()?;
        if !takes_over {
            self.check_claim(&claim, nodes.iter().copied())?;
        }
        // Each with the length of its plan.
        let rivals = self.index.open_rollouts().filter_map(|id| self.rollouts.get(&id));
        let rivals = rivals.filter(|other| takes_over && other.claim.resource == claim.resource);
        let rivals: Vec<(RolloutId, usize)> = rivals.map(|other| (other.id, other.steps().count())).collect();
        let runs: Vec<(NodeId, Run)> = nodes
            .into_iter()
            .filter_map(|node| {
                let state =
                    if skipped.contains(&node.record.id) { RunState::Skipped } else { RunState::Active };
                Some((node.record.id.clone(), Run::new(node.pools.first()?.clone(), state)))
            })
            .collect();
        for (_, run) in runs.iter().filter(|(_, run)| run.state == RunState::Active) {
            if !pools.contains(&run.pool) {
                pools.push(run.pool.clone());
            }
        }

        let id = self.next_rollout_id();
        let started_at = self.now;
        let rollout = Rollout {
            id,
            change,
            claim,
            pools,
            pause_before,
            last: self.host.clone(),
            phases,
            started_by: by,
            started_at,
            undo: None,
            end: None,
        };
        self.rollouts.insert(id, rollout.clone());
        self.index.open(id);
        for (node, mut run) in runs {
            self.edit(&node, |node| {
                for (rival, steps) in &rivals {
                    run.holds_slot |= take_over(&mut node.record, *rival, *steps);
                }
                node.record.excused |= run.state == RunState::Skipped;
                node.record.diverged &= run.state == RunState::Skipped;
                node.record.runs.insert(id, run);
            });
        }
        // Last, because a rollout that lacked some of its nodes would open its barriers too early.
        self.writes.push(Write::Rollout(rollout));
        Ok(())
    }

    pub(super) fn abort(&mut self, id: RolloutId, by: &str) -> Result<(), Refusal> {
        self.require_open(id)?;
        if self.rollout(id)?.undo.is_some() {
            self.clear_failures(id);
        }
        self.undo(id, format!("aborted by {by}"), None);
        Ok(())
    }

    /// Turns to the way back from the furthest phase that any node was sent into. A second call does nothing.
    pub(super) fn undo(&mut self, id: RolloutId, reason: String, node: Option<NodeId>) {
        let Some((rollout, _)) = self.open(id).filter(|(rollout, _)| rollout.undo.is_none()) else { return };
        let furthest = self.members(id).filter_map(|(_, run)| run.reached).max();
        let from_phase = furthest.and_then(|step| rollout.phase_ends().position(|(_, end)| step < end));
        self.edit_rollout(id, |rollout| rollout.undo = Some(Undo { from_phase, reason, node }));
        self.edit_members(id, |_| ());
    }

    pub(super) fn retry(&mut self, id: RolloutId) -> Result<(), Refusal> {
        self.require_open(id)?;
        if !self.members(id).any(|(_, run)| matches!(run.state, RunState::Failed(_))) {
            return Err(Refusal::conflict(
                format!("rollout {id} has no failed node to retry"),
                format!("`sluice rollout show {id}` says what it is waiting for."),
            ));
        }
        self.clear_failures(id);
        Ok(())
    }

    fn clear_failures(&mut self, id: RolloutId) {
        self.edit_members(id, |record| {
            if let Some(run) = record.runs.get_mut(&id).filter(|run| matches!(run.state, RunState::Failed(_)))
            {
                run.state = if run.taken_over { RunState::Skipped } else { RunState::Active };
                record.diverged = false;
                record.order.take_if(|order| order.rollout == id);
            }
        });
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
            node.record.excused = true;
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
        let unfinished = tally.present.iter().chain(tally.offline.iter()).any(|((_, at), _)| *at < steps)
            || tally.failed.iter().any(|((_, at), _)| last_barrier.is_some_and(|(_, end)| *at < end));
        if unfinished
            || self.is_halted(tally)
                && self
                    .members(id)
                    .any(|(_, run)| matches!(run.state, RunState::Failed(_)) && !run.taken_over)
            || self
                .members(id)
                .any(|(node, _)| node.record.drain.as_ref().is_some_and(|drain| drain.rollout == id))
        {
            return;
        }
        let end = End { at: self.now, progress: self.progress(rollout) };
        self.edit_rollout(id, |rollout| rollout.end = Some(end));
        self.edit_members(id, |_| ());
        self.index.close(id);
    }
}
