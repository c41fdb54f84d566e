//! A rollout: a change, planned as phases, moving through pools.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kinds::{Action, Change};
use crate::name::{ClusterName, NodeId, PoolName, RolloutId, RolloutName};
use crate::pacing::Pacing;
use crate::summary::Summary;
use crate::task::{Task, TaskProgress};

/// Who starts the rollouts that bring one node to its settings. No context may have this name.
pub const CATCH_UP: &str = "sluice";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub action: Action,
    pub disruptive: bool,
    /// The node is drained first, even if its pool does not ask for that.
    pub drain: bool,
    /// The same, but only for the nodes that the rollout calls losing_network.
    #[serde(default)]
    #[serde(rename = "drain_fragile")]
    pub drain_if_network_lost: bool,
    /// Starts only when the node's whole pool has finished the steps before it.
    pub after_pool: bool,
    /// It gives up the way back, so it starts only when the node's pool has soaked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub after_soak: bool,
    /// How many of the rollout's nodes may be in this step together, over all pools.
    #[serde(default)]
    pub at_once: Option<usize>,
    #[serde(with = "humantime_serde")]
    pub deadline: Duration,
    /// How much of a window must be left for it to start, where that is less than its deadline.
    #[serde(default, with = "humantime_serde")]
    pub needs: Option<Duration>,
    /// For a step that can cut the node off: when the node undoes it, unless acknowledged.
    #[serde(with = "humantime_serde")]
    pub revert_after: Option<Duration>,
    /// In an undo: the forward step that this one answers. Nodes that never got so far pass it by.
    pub undoes: Option<usize>,
}

impl Step {
    /// A harmless one.
    pub fn new(name: impl Into<String>, action: Action, deadline: Duration) -> Self {
        Self {
            name: name.into(),
            action,
            disruptive: false,
            drain: false,
            drain_if_network_lost: false,
            after_pool: false,
            after_soak: false,
            at_once: None,
            deadline,
            needs: None,
            revert_after: None,
            undoes: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Barrier {
    /// How long it stays shut after the last node arrives.
    #[serde(with = "humantime_serde")]
    pub settle: Duration,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    /// They come first, once every node has finished the phases before.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<Task>,
    pub steps: Vec<Step>,
    pub barrier: Option<Barrier>,
    /// The one phase that workloads can feel. Approvals, canaries and soaks apply to it.
    #[serde(default)]
    pub paced: bool,
    /// The whole way back, when this is the furthest phase that any node was sent into.
    pub undo: Vec<Phase>,
    /// Once it has begun there is no way back, and an abort is refused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_final: bool,
}

impl Phase {
    /// Named after its first step, with no barrier.
    pub fn new(steps: Vec<Step>, undo: Vec<Self>) -> Self {
        let name = steps.first().map(|step| step.name.clone()).unwrap_or_default();
        Self { name, tasks: Vec::new(), steps, barrier: None, paced: false, undo, is_final: false }
    }
}

/// Two rollouts conflict when they claim the same resource of the same node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub resource: String,
    /// Clusters claimed whole. Nodes that join them join the rollout.
    pub clusters: BTreeSet<ClusterName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    pub id: RolloutId,
    /// Its name in the file that it was applied from.
    #[serde(default)]
    pub name: Option<RolloutName>,
    pub change: Change,
    pub claim: Claim,
    pub pools: Vec<PoolName>,
    /// Pools that have yet to be paused, each when its first disruptive step is due.
    pub pause_before: Vec<PoolName>,
    #[serde(default)]
    pub approved: Vec<PoolName>,
    /// For each pool, the end of the last soak that its nodes have come through.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub soaked: BTreeMap<PoolName, Timestamp>,
    #[serde(default)]
    pub pacing: Pacing,
    /// The node that the coordinator runs on. It takes each disruptive step last in its pool.
    pub last: Option<NodeId>,
    pub phases: Vec<Phase>,
    #[serde(default, skip_serializing_if = "crate::wire::is_default")]
    pub tasks: TaskProgress,
    pub started_by: String,
    pub started_at: Timestamp,
    pub undo: Option<Undo>,
    pub end: Option<End>,
}

impl Rollout {
    /// The phases now being followed, forward or back.
    pub fn plan(&self) -> &[Phase] {
        match &self.undo {
            None => &self.phases,
            Some(undo) => undo.from_phase.and_then(|at| self.phases.get(at)).map_or(&[], |phase| &phase.undo),
        }
    }

    /// The steps of the plan in one row. A node's position is an index into it.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.plan().iter().flat_map(|phase| &phase.steps)
    }

    /// Each phase of the plan, with the position just past its last step.
    pub fn phase_ends(&self) -> impl Iterator<Item = (&Phase, usize)> {
        self.plan().iter().scan(0, |end, phase| {
            *end += phase.steps.len();
            Some((phase, *end))
        })
    }

    /// The tasks of the plan in one row, each with its phase and the position of the step that it precedes.
    pub fn all_tasks(&self) -> impl Iterator<Item = (&Task, &Phase, usize)> {
        self.phase_ends().flat_map(|(phase, end)| {
            phase.tasks.iter().map(move |task| (task, phase, end - phase.steps.len()))
        })
    }

    pub fn next_task(&self) -> Option<(&Task, &Phase, usize)> {
        self.all_tasks().nth(self.tasks.done)
    }

    pub fn is_catch_up(&self) -> bool {
        self.started_by == CATCH_UP
    }

    /// The positions of the paced phase. An undo and a catch-up have none.
    pub fn paced_steps(&self) -> Option<Range<usize>> {
        let (phase, end) = self.phase_ends().find(|(phase, _)| phase.paced && !self.is_catch_up())?;
        Some(end - phase.steps.len()..end)
    }

    /// The positions that a canary has to pass: those of the paced phase, as far as a node can go without its pool.
    pub fn canary_steps(&self) -> Option<Range<usize>> {
        let Range { start, end } = self.paced_steps()?;
        let alone = self.steps().take(end).skip(start).take_while(|step| !step.after_pool).count();
        Some(start..start + alone)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Undo {
    /// Absent when no order had been given.
    pub from_phase: Option<usize>,
    pub reason: String,
    /// The node whose report caused it. Absent for an abort.
    pub node: Option<NodeId>,
}

/// What remains of the nodes' progress once a rollout is over.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub at: Timestamp,
    pub progress: Progress,
    /// Absent for a rollout that ended under store format 1.
    #[serde(default)]
    pub summary: Option<Summary>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    pub pools: Vec<PoolProgress>,
    pub failures: Vec<NodeFailure>,
    pub skipped: Vec<NodeId>,
    /// What steps that worked had to say, each with its node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PoolProgress {
    pub name: PoolName,
    /// Skipped nodes are left out.
    pub nodes: usize,
    /// For each phase of the plan, how many nodes have finished it.
    pub finished: Vec<usize>,
    pub in_flight: usize,
    pub failed: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeFailure {
    pub node: NodeId,
    pub step: String,
    pub reason: String,
}

crate::record::stored!(Rollout: "rollout" by id);
