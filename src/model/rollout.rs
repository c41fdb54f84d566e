//! A rollout: a change, planned as phases, moving through pools.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::mtu::{MtuAction, MtuChange, describe};
use super::name::{ClusterName, NodeId, PoolName};
use super::pids::{PidsAction, PidsChange};
use super::upgrade::UpgradeAction;

pub type RolloutId = u64;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Change {
    Mtu(MtuChange),
    Pids(PidsChange),
    Upgrade(Box<UpgradeAction>),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mtu(change) => write!(f, "MTU of {}: {}", change.cluster, describe(&change.to)),
            Self::Pids(PidsChange { cluster, limit: Some(limit), .. }) => {
                write!(f, "pod PID limit of {cluster}: {limit}")
            }
            Self::Pids(PidsChange { cluster, limit: None, .. }) => {
                write!(f, "pod PID limit of {cluster}: unset")
            }
            Self::Upgrade(action) => action.fmt(f),
        }
    }
}

/// What a step does. The gate carries it and never looks inside.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Action {
    Mtu(MtuAction),
    Pids(PidsAction),
    Upgrade(Box<UpgradeAction>),
    /// From a newer coordinator. The agent fails the step and says so.
    #[serde(other)]
    Unknown,
}

impl Action {
    /// Whether a node drops a running step of the same kind for this one.
    pub fn interrupts(&self) -> bool {
        matches!(self, Self::Upgrade(action) if action.verb.interrupts())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub name: String,
    pub action: Action,
    pub disruptive: bool,
    /// The node is drained first, even if its pool does not ask for that.
    pub drain: bool,
    /// Starts only when the node's whole pool has finished the steps before it.
    pub after_pool: bool,
    /// How many of the rollout's nodes may be in this step together, over all pools.
    #[serde(default)]
    pub at_once: Option<usize>,
    #[serde(with = "humantime_serde")]
    pub deadline: Duration,
    /// For a step that can cut the node off: when the node undoes it, unless acknowledged.
    #[serde(with = "humantime_serde")]
    pub revert_after: Option<Duration>,
    /// In an undo: the forward step that this one answers. Nodes that never got so far pass it by.
    pub undoes: Option<usize>,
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
    pub steps: Vec<Step>,
    pub barrier: Option<Barrier>,
    /// The whole way back, when this is the furthest phase that any node was sent into.
    pub undo: Vec<Phase>,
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
    pub change: Change,
    pub claim: Claim,
    pub pools: Vec<PoolName>,
    /// Pools that have yet to be paused, each when its first disruptive step is due.
    pub pause_before: Vec<PoolName>,
    /// The node that the coordinator runs on. It takes each disruptive step last in its pool.
    pub last: Option<NodeId>,
    pub phases: Vec<Phase>,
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
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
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
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub pools: Vec<PoolProgress>,
    pub failures: Vec<NodeFailure>,
    pub skipped: Vec<NodeId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct PoolProgress {
    pub name: PoolName,
    /// Skipped nodes are left out.
    pub nodes: usize,
    /// For each phase of the plan, how many nodes have finished it.
    pub finished: Vec<usize>,
    pub in_flight: usize,
    pub failed: usize,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeFailure {
    pub node: NodeId,
    pub step: String,
    pub reason: String,
}
