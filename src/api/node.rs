//! The coordinator keeps one record of each node, which holds its progress through every open rollout.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::kinds::{Change, Facts};
use crate::name::{Labels, NodeId, PoolName, RolloutId};
use crate::protocol::Order;
use crate::schema::TimestampSchema;
use crate::summary::Attempt;
use crate::trust::Fingerprint;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub id: NodeId,
    pub key: Fingerprint,
    pub labels: Labels,
    /// The cluster's API gives the node these pools, and its role.
    pub cluster_pools: Vec<PoolName>,
    pub control_plane: bool,
    pub enrolled_at: Timestamp,
    /// This is the highest generation that was ever ordered or reported.
    pub generation: u64,
    /// A node has at most one step in flight.
    pub order: Option<Box<Order>>,
    /// A drain takes a slot from the cordon until the uncordon.
    pub drain: Option<Drain>,
    /// A map has room for eleven values at least, so large ones are boxed.
    pub runs: BTreeMap<RolloutId, Box<Run>>,
    /// A node has no facts until its first report. The store keeps them apart, in a [`FactsRecord`].
    pub facts: Option<Arc<Facts>>,
    /// An admin skipped the node and it has not reported since, so its absence takes no slot.
    #[serde(rename = "excused")]
    pub skipped_by_name: bool,
    /// The node has had a change that the store does not hold.
    pub diverged: bool,
    /// For these claimed resources, the store has caught up with the node since it diverged.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reconciled: BTreeSet<String>,
    /// The node is still running an order that the store does not hold, which may be disruptive.
    #[serde(default)]
    pub in_unknown_step: bool,
    /// The record comes from a backup, and the node has not reported since.
    #[serde(default)]
    pub unconfirmed: bool,
    /// This holds the last rollout that ran here for each claimed resource, which keeps catch-ups from looping.
    #[serde(rename = "served")]
    pub last_rollouts: Arc<BTreeMap<String, Box<LastRollout>>>,
    /// The oldest run comes first.
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub history: Arc<[PastRun]>,
}

/// Facts are most of what is known of a node, and a new rollout writes all its nodes' records but changes no facts.
#[derive(Serialize, Deserialize)]
pub struct FactsRecord {
    pub id: NodeId,
    pub facts: Arc<Facts>,
}

impl NodeRecord {
    pub fn new(id: NodeId, key: Fingerprint, labels: Labels, enrolled_at: Timestamp) -> Self {
        Self {
            id,
            key,
            labels,
            enrolled_at,
            cluster_pools: Vec::new(),
            control_plane: false,
            drain: None,
            generation: 0,
            order: None,
            runs: BTreeMap::new(),
            facts: None,
            skipped_by_name: false,
            diverged: false,
            reconciled: BTreeSet::new(),
            in_unknown_step: false,
            unconfirmed: false,
            last_rollouts: Arc::default(),
            history: Arc::default(),
        }
    }

    pub fn is_control_plane(&self) -> bool {
        self.control_plane || self.labels.has_control_plane_role()
    }

    /// Says whether the node may have finished a change to the resource that the store knows nothing of.
    pub fn is_ahead_in(&self, resource: &str) -> bool {
        self.diverged && !self.reconciled.contains(resource)
    }

    pub fn diverge(&mut self) {
        self.diverged = true;
        self.reconciled.clear();
    }

    pub fn reconcile(&mut self, resource: &str) {
        self.reconciled.extend(self.diverged.then(|| resource.to_owned()));
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LastRollout {
    pub rollout: RolloutId,
    pub boot_id: String,
    /// A catch-up's change is kept here, because the rollout itself may have left the history.
    #[serde(default)]
    pub catch_up: Option<Change>,
}

/// This entry says how a rollout that has ended went on one node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PastRun {
    pub rollout: RolloutId,
    pub change: String,
    pub outcome: RunOutcome,
    /// The last failure is kept, even if a retry then worked.
    pub failure: Option<String>,
    #[schemars(with = "TimestampSchema")]
    pub ended_at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunOutcome {
    Succeeded,
    Failed,
    Skipped,
    Undone,
    /// The rollout was undone before it reached the node.
    Untouched,
}

/// A run is one node's progress through one unfinished rollout.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The pool is fixed when the node enters the rollout.
    pub pool: PoolName,
    /// If this is set, `position` counts the steps of the undo.
    pub undoing: bool,
    /// The node has finished this many steps.
    pub position: usize,
    /// This is the furthest forward step that was ever ordered, so the node can have gone no further.
    pub reached: Option<usize>,
    pub holds_slot: bool,
    /// A node that held the slot before its last order keeps it if that order is withdrawn.
    pub held_slot_before: bool,
    /// The node enrolled after the start, so a change that does not work on it is no reason to undo the others.
    pub joined_late: bool,
    /// A later rollout has the node's claim, so this one gives it no more orders.
    #[serde(default)]
    pub taken_over: bool,
    /// The node is trying the change before the rest of its pool, and has yet to pass.
    #[serde(default)]
    pub is_canary: bool,
    /// The node has been a canary in this rollout, so no budget covers it if it turns unhealthy later.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_canary: bool,
    #[serde(default)]
    pub attempts: Vec<Attempt>,
    /// The change will take the node off the network for a while.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "is_fragile")]
    pub loses_network: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The node last finished a step in this boot.
    pub boot_id: String,
    pub state: RunState,
}

impl Run {
    pub fn new(pool: PoolName, state: RunState) -> Self {
        Self {
            pool,
            undoing: false,
            position: 0,
            reached: None,
            holds_slot: false,
            held_slot_before: false,
            joined_late: false,
            taken_over: false,
            is_canary: false,
            was_canary: false,
            attempts: Vec::new(),
            loses_network: false,
            notes: Vec::new(),
            boot_id: String::new(),
            state,
        }
    }

    /// Says whether the node has failed in a way that halts the rollout whatever the budget.
    pub fn has_failed_as_canary(&self) -> bool {
        match self.state {
            RunState::Failed(Failure::Unhealthy(_)) => self.was_canary,
            RunState::Failed(_) => self.is_canary,
            RunState::Active | RunState::Skipped => false,
        }
    }

    pub fn last_attempt(&mut self, undoing: bool) -> Option<&mut Attempt> {
        self.attempts.iter_mut().rfind(|attempt| attempt.undoing == undoing)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Active,
    Failed(Failure),
    Skipped,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    Reported(String),
    /// The step's deadline passed with no result. The order stays, so a late result still counts.
    Silent,
    /// The node has seen an order that the store has not.
    UnknownGeneration,
    /// The node took the change, and went offline, became NotReady or drifted before its pool's soak had ended.
    Unhealthy(String),
}

impl Failure {
    pub fn reason(&self) -> &str {
        match self {
            Self::Reported(reason) | Self::Unhealthy(reason) => reason,
            Self::Silent => "no result came before the step's deadline",
            Self::UnknownGeneration => {
                "the node has run an order that this coordinator's store does not hold"
            }
        }
    }
}

/// A node's presence is known from its connections alone, and is never stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    /// The coordinator has only just started, or the node only just enrolled.
    Unknown,
    Online,
    Offline,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Drain {
    /// The rollout, the direction and the position name the step that the drain is for.
    pub rollout: RolloutId,
    pub undoing: bool,
    pub position: usize,
    pub stage: DrainStage,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DrainStage {
    Evicting,
    Drained,
    Uncordoning,
}

impl Drain {
    pub fn is_ready_for(&self, rollout: RolloutId) -> bool {
        self.rollout == rollout && self.stage == DrainStage::Drained
    }
}

crate::wire::display_as_json!(RunOutcome);

crate::record::stored!(NodeRecord: "node" by id);
crate::record::stored!(FactsRecord: "facts" by id);
