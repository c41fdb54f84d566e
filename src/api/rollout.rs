//! A rollout is a change, planned as phases, that moves through pools.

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

/// A catch-up rollout, which brings one node to its settings, is started under this name. No context may have it.
pub const CATCH_UP: &str = "sluice";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub action: Action,
    pub disruptive: bool,
    /// The node is drained first, even if its pool does not ask for that.
    pub drain: bool,
    /// Nodes that the change takes off the network are drained first, even if their pool does not ask for that.
    #[serde(default)]
    #[serde(rename = "drain_fragile")]
    pub drain_if_network_lost: bool,
    /// The step takes a slot but touches no pod, so the node is not drained even if its pool asks for that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_pods: bool,
    /// The step starts only when the node's whole pool has finished the steps before it.
    pub after_pool: bool,
    /// The step gives up the way back, so it starts only when the node's pool has soaked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub after_soak: bool,
    /// At most this many of the rollout's nodes, over all pools, may be in the step together.
    #[serde(default)]
    pub at_once: Option<usize>,
    #[serde(with = "humantime_serde")]
    pub deadline: Duration,
    /// This much of a maintenance window must be left for the step to start. The default is its deadline.
    #[serde(default, with = "humantime_serde")]
    pub needs: Option<Duration>,
    /// A step that can cut the node off is undone after this long, unless the coordinator acknowledges it.
    #[serde(with = "humantime_serde")]
    pub revert_after: Option<Duration>,
    /// A step of an undo reverses the forward step at this position. Nodes that never got so far pass it by.
    pub undoes: Option<usize>,
}

impl Step {
    /// Makes a step that is not disruptive.
    pub fn new(name: impl Into<String>, action: Action, deadline: Duration) -> Self {
        Self {
            name: name.into(),
            action,
            disruptive: false,
            drain: false,
            drain_if_network_lost: false,
            keeps_pods: false,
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
    /// The barrier stays shut for this long after the last node arrives.
    #[serde(with = "humantime_serde")]
    pub settle: Duration,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    /// The tasks run before the steps, once every node has finished the earlier phases.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<Task>,
    pub steps: Vec<Step>,
    pub barrier: Option<Barrier>,
    /// Workloads can feel this phase, so approvals, canaries and soaks apply to it.
    #[serde(default)]
    pub paced: bool,
    /// These phases undo the whole rollout, if this is the furthest phase that any node was sent into.
    pub undo: Vec<Phase>,
    /// Once this phase has begun there is no way back, and an abort is refused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_final: bool,
}

impl Phase {
    /// Makes a phase with no barrier, which is named after its first step.
    pub fn new(steps: Vec<Step>, undo: Vec<Self>) -> Self {
        let name = steps.first().map(|step| step.name.clone()).unwrap_or_default();
        Self { name, tasks: Vec::new(), steps, barrier: None, paced: false, undo, is_final: false }
    }
}

/// Two rollouts conflict when they claim the same resource of the same node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub resource: String,
    /// These clusters are claimed whole, so a node that joins one also joins the rollout.
    pub clusters: BTreeSet<ClusterName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    pub id: RolloutId,
    /// A rollout that was applied from a file has the name that it has there.
    #[serde(default)]
    pub name: Option<RolloutName>,
    pub change: Change,
    pub claim: Claim,
    pub pools: Vec<PoolName>,
    /// Each of these pools is paused when its first disruptive step is due, and then leaves the list.
    pub pause_before: Vec<PoolName>,
    /// This object of the hub cluster has `spec.paused` set, which holds the rollout but not its undo.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused_by_object: Option<String>,
    #[serde(default)]
    pub approved: Vec<PoolName>,
    /// This holds, for each pool, the end of the last soak that its nodes have come through.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub soaked: BTreeMap<PoolName, Timestamp>,
    #[serde(default)]
    pub pacing: Pacing,
    /// The coordinator runs on this node, so the node takes each disruptive step last in its pool.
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
    /// Returns the phases that are now being followed, forward or back.
    pub fn plan(&self) -> &[Phase] {
        match &self.undo {
            None | Some(Undo { is_stop: true, .. }) => &self.phases,
            Some(undo) => undo.from_phase.and_then(|at| self.phases.get(at)).map_or(&[], |phase| &phase.undo),
        }
    }

    /// Returns the steps of all phases of the plan. A node's position is an index into them.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.plan().iter().flat_map(|phase| &phase.steps)
    }

    /// Returns each phase of the plan, with the position just past its last step.
    pub fn phase_ends(&self) -> impl Iterator<Item = (&Phase, usize)> {
        self.plan().iter().scan(0, |end, phase| {
            *end += phase.steps.len();
            Some((phase, *end))
        })
    }

    /// Returns the tasks of the plan, each with its phase and the position of the step that it precedes.
    pub fn all_tasks(&self) -> impl Iterator<Item = (&Task, &Phase, usize)> {
        self.phase_ends().flat_map(|(phase, end)| {
            phase.tasks.iter().map(move |task| (task, phase, end - phase.steps.len()))
        })
    }

    pub fn next_task(&self) -> Option<(&Task, &Phase, usize)> {
        self.all_tasks().nth(self.tasks.done)
    }

    pub fn is_paused(&self) -> bool {
        self.paused_by_object.is_some() && self.undo.is_none()
    }

    pub fn is_catch_up(&self) -> bool {
        self.started_by == CATCH_UP
    }

    /// Returns the positions of the paced phase. An undo and a catch-up have none.
    pub fn paced_steps(&self) -> Option<Range<usize>> {
        let (phase, end) = self.phase_ends().find(|(phase, _)| phase.paced && !self.is_catch_up())?;
        Some(end - phase.steps.len()..end)
    }

    /// Returns the positions that a canary has to pass: those of the paced phase, as far as a node can go without its
    /// pool.
    pub fn canary_steps(&self) -> Option<Range<usize>> {
        let Range { start, end } = self.paced_steps()?;
        let alone = self.steps().take(end).skip(start).take_while(|step| !step.after_pool).count();
        Some(start..start + alone)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Undo {
    /// This is the furthest phase that had begun. There is none if no order had been given.
    pub from_phase: Option<usize>,
    pub reason: String,
    /// This node's report caused the undo. An abort has no such node.
    pub node: Option<NodeId>,
    /// The rollout was stopped where it stood, and nothing was undone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stop: bool,
}

/// This record keeps the nodes' progress once a rollout is over.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub at: Timestamp,
    pub progress: Progress,
    /// A store of format 2 can hold ended rollouts that have no summary.
    #[serde(default)]
    pub summary: Option<Summary>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    pub pools: Vec<PoolProgress>,
    pub failures: Vec<NodeFailure>,
    pub skipped: Vec<NodeId>,
    /// Steps that worked left these remarks. Each names its node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PoolProgress {
    pub name: PoolName,
    /// The count leaves out skipped nodes.
    pub nodes: usize,
    /// Each entry counts the nodes that have finished one phase of the plan.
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
