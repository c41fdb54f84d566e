//! Starts and ends rollouts, and checks their claims.

use std::collections::{BTreeMap, BTreeSet};

use sluice_api::kinds::Change;
use sluice_api::name::{NodeId, RolloutId};
use sluice_api::node::{NodeRecord, Run, RunState};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::{Claim, End, Rollout, Undo};

use crate::event::{Proposal, Write};
use crate::node::Node;
use crate::state::Gate;
use crate::tally::Tally;

/// Takes a node from a rollout, and says whether it held a slot, which goes with it. A failure stays one, so that its
/// rollout stays halted.
fn take_over(record: &mut NodeRecord, rollout: RolloutId, steps: usize) -> bool {
    record.order.take_if(|order| order.rollout == rollout);
    let Some(run) = record.runs.get_mut(&rollout) else { return false };
    run.taken_over = true;
    if run.state == RunState::Active && run.position < steps {
        run.state = RunState::Skipped;
    }
    std::mem::take(&mut run.holds_slot)
}

/// An ended rollout names at most this many failed nodes, and as many skipped ones. Its counts cover them all.
const MAX_LISTED: usize = 200;

impl Gate {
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

    /// Returns the open rollouts that are halted or soaking, or that wait for more than offline nodes.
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
        // Each rival comes with the length of its plan.
        let rivals =
            self.index.open_rollouts().take_while(|_| takes_over).filter_map(|id| self.rollouts.get(&id));
        let rivals = rivals.filter(|other| other.claim.resource == claim.resource);
        let rivals: Vec<(RolloutId, usize)> = rivals.map(|other| (other.id, other.steps().count())).collect();
        let runs: Vec<(NodeId, Box<Run>)> = nodes
            .into_iter()
            .filter_map(|node| {
                let state =
                    if skipped.contains(&node.record.id) { RunState::Skipped } else { RunState::Active };
                let loses_network = losing_network.contains(&node.record.id);
                Some((
                    node.record.id.clone(),
                    Run { loses_network, ..Run::new(node.pools.first()?.clone(), state) }.into(),
                ))
            })
            .collect();
        let has_steps = phases.iter().any(|phase| !phase.steps.is_empty());
        let mut listed = BTreeSet::from_iter(pools.clone());
        for (_, run) in runs.iter().filter(|(_, run)| has_steps && run.state == RunState::Active) {
            if listed.insert(run.pool.clone()) {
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
            paused_by_object: None,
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
        // The rollout is written last, because one that lacked some of its nodes would open its barriers too early.
        self.writes.push(Write::Rollout(rollout.into()));
        self.wake_rollout(id);
        Ok(())
    }

    /// A failure within budget lets the rollout end, unless it left its node short of a barrier. So does a failed node
    /// that another rollout has taken over, once there is no node left to halt.
    pub(super) fn end_if_finished(&mut self, id: RolloutId) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let steps = rollout.steps().count();
        let last_barrier = rollout.phase_ends().filter(|(phase, _)| phase.barrier.is_some()).last();
        let unfinished = tally.active.iter().next().is_some_and(|(at, _)| *at < steps)
            || rollout.next_task().is_some()
            || matches!(rollout.change, Change::Unknown(_))
            || self.is_soaking(rollout, tally)
            || tally.failed.iter().any(|((_, at), _)| last_barrier.is_some_and(|(_, end)| *at < end));
        let holds_open = |(node, run): (&Node, &Run)| {
            node.record.drain.as_ref().is_some_and(|drain| drain.rollout == id)
                || matches!(run.state, RunState::Failed(_)) && !run.taken_over && self.is_halted(tally)
        };
        if unfinished || !self.index.unconfirmed.is_empty() || self.unqueued(id).any(holds_open) {
            return;
        }
        self.end(id, None);
    }

    /// `cut_short` marks a rollout that ends before its plan does.
    pub(super) fn end(&mut self, id: RolloutId, cut_short: Option<Undo>) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let mut progress = self.progress(rollout, tally);
        progress.failures.truncate(MAX_LISTED);
        progress.skipped.truncate(MAX_LISTED);
        let end = End { at: self.now, progress, summary: Some(self.summarise(rollout)) };
        self.edit_rollout(id, |rollout| {
            (rollout.end, rollout.undo) = (Some(end), cut_short.or(rollout.undo.take()))
        });
        self.edit_members(id, |_| ());
        self.index.close(id);
    }

    /// Hands over a rollout that has ended. The newest one stays, since the next id follows from it.
    pub fn take_ended(&mut self, id: RolloutId) -> Option<Rollout> {
        let may_go = id + 1 < self.next_rollout_id() && self.open(id).is_none();
        may_go.then(|| self.rollouts.remove(&id))?
    }
}
