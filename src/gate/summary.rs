//! Makes a rollout's report, which has counts and times by stage and pool, and failures by cause.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sluice_api::name::{NodeId, PoolName};
use sluice_api::node::{Failure, Run, RunState};
use sluice_api::refusal::SHOWN;
use sluice_api::rollout::Rollout;
use sluice_api::summary::{Attempt, Cause, Spread, StageRow, Summary};

use crate::state::Gate;

/// A summary is stored in its rollout's record, which must stay small. The totals always cover everything.
const MAX_ROWS: usize = 500;
const MAX_CAUSES: usize = 50;

struct ReportedStep {
    name: String,
    undoing: bool,
    position: usize,
}

impl ReportedStep {
    fn attempt<'a>(&self, run: &'a Run) -> Option<&'a Attempt> {
        run.attempts.iter().find(|it| (it.undoing, it.position) == (self.undoing, self.position))
    }

    fn row(&self, pool: Option<&PoolName>, runs: &[&Run]) -> StageRow {
        // An undo's step is only for the nodes that got far enough to need it.
        let nodes = runs.iter().filter(|run| !self.undoing || self.attempt(run).is_some());
        let (mut seconds, mut count, mut failed, mut skipped, mut recovered) = (Vec::new(), 0, 0, 0, 0);
        for run in nodes {
            count += 1;
            match self.attempt(run) {
                Some(attempt) if is_still_failed(run, attempt) => failed += 1,
                Some(Attempt { started_at, ended_at: Some(ended_at), failure, .. }) => {
                    seconds.push(started_at.duration_until(*ended_at).as_secs_f64().max(0.0));
                    recovered += usize::from(failure.is_some());
                }
                _ => skipped += usize::from(run.state == RunState::Skipped),
            }
        }
        let attempts = || runs.iter().filter_map(|run| self.attempt(run));
        StageRow {
            started_at: attempts().map(|it| it.started_at).min(),
            ended_at: attempts().filter_map(|it| it.ended_at).max(),
            stage: self.name.clone(),
            pool: pool.cloned(),
            nodes: count,
            succeeded: seconds.len(),
            failed,
            skipped,
            recovered,
            seconds: Spread::of(seconds),
        }
    }
}

/// A step that succeeded counts as failed after all while its node is unhealthy from it.
fn is_still_failed(run: &Run, attempt: &Attempt) -> bool {
    let is_unhealthy = matches!(run.state, RunState::Failed(Failure::Unhealthy(_)));
    attempt.failure.is_some()
        && (attempt.ended_at.is_none() || (is_unhealthy && run.attempts.last() == Some(attempt)))
}

/// Returns the words of a reason, without those that differ from node to node.
fn common_words(node: &NodeId, reason: &str) -> Vec<String> {
    let is_own = |word: &str| word == node.name.to_string() || word == node.cluster.to_string();
    let words = reason.split(|c: char| !c.is_alphanumeric() && !"-._".contains(c));
    let words = words.map(|word| word.trim_end_matches('.')).filter(|word| !word.is_empty());
    words
        .filter(|word| !is_own(word) && !word.contains(|c: char| c.is_ascii_digit()))
        .map(String::from)
        .collect()
}

impl Gate {
    /// A rollout that ended before times were kept has no summary.
    pub fn summary(&self, rollout: &Rollout) -> Option<Summary> {
        rollout.end.as_ref().map_or_else(|| Some(self.summarise(rollout)), |end| end.summary.clone())
    }

    pub(super) fn summarise(&self, rollout: &Rollout) -> Summary {
        let forward = rollout.phases.iter().flat_map(|phase| &phase.steps).enumerate();
        let forward = forward.map(|(position, step)| ReportedStep {
            name: step.name.clone(),
            undoing: false,
            position,
        });
        let back = rollout.steps().filter(|_| rollout.undo.is_some()).enumerate();
        let back = back.map(|(position, step)| ReportedStep {
            name: format!("undo: {}", step.name),
            undoing: true,
            position,
        });
        let stages: Vec<ReportedStep> = forward.chain(back).collect();

        let all: Vec<&Run> = self.members(rollout.id).map(|(_, run)| run).collect();
        let mut by_pool: BTreeMap<&PoolName, Vec<&Run>> = BTreeMap::new();
        all.iter().for_each(|run| by_pool.entry(&run.pool).or_default().push(run));
        let mut summary = Summary::default();
        for stage in &stages {
            let pools = rollout.pools.iter().take(MAX_ROWS / stages.len());
            summary.stages.push(stage.row(None, &all));
            summary.stages.extend(pools.filter_map(|pool| Some(stage.row(Some(pool), by_pool.get(pool)?))));
            summary.causes.extend(self.causes(rollout, stage));
        }
        summary.causes.sort_by_key(|cause| Reverse((cause.failed, cause.recovered)));
        summary.causes.truncate(MAX_CAUSES);
        summary
    }

    fn causes(&self, rollout: &Rollout, stage: &ReportedStep) -> impl Iterator<Item = Cause> {
        let mut causes: BTreeMap<Vec<String>, Cause> = BTreeMap::new();
        for (node, run) in self.members(rollout.id) {
            let Some(attempt @ Attempt { failure: Some(reason), .. }) = stage.attempt(run) else { continue };
            let cause = causes.entry(common_words(&node.record.id, reason)).or_insert_with(|| Cause {
                stage: stage.name.clone(),
                reason: reason.clone(),
                failed: 0,
                recovered: 0,
                nodes: Vec::new(),
            });
            *if is_still_failed(run, attempt) { &mut cause.failed } else { &mut cause.recovered } += 1;
            cause.nodes.extend((cause.nodes.len() < SHOWN).then(|| node.record.id.clone()));
        }
        causes.into_values()
    }
}
