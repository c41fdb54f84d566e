//! Defines what goes into the gate, which is an event, and what comes out, which is a list of writes.

use std::collections::BTreeSet;

use sluice_api::cluster::Observation;
use sluice_api::kinds::Change;
use sluice_api::name::{ClusterName, Labels, NodeId, PoolName, RolloutId, RolloutName};
use sluice_api::node::{DrainStage, NodeRecord};
use sluice_api::pacing::Pacing;
use sluice_api::pool::Pool;
use sluice_api::protocol::Report;
use sluice_api::rollout::{Claim, Phase, Rollout};
use sluice_api::task::{TaskOrder, TaskStatus};

#[derive(Debug, Clone)]
pub enum Event {
    Join(NodeRecord),
    Relabel(NodeId, Labels),
    Remove(NodeId),
    Report(NodeId, Report),
    Offline(NodeId),
    /// The node has not answered a request for a report. It gets no order, but so short a silence is no failure.
    Unanswered(NodeId),
    /// The text says how the node has drifted from what the rollout's finished steps gave it. `None` means that it has
    /// not.
    Drift(NodeId, RolloutId, Option<String>),
    /// The node has been told to close its connection and come back later. Until then it gets no order.
    Rest(NodeId),
    /// An admin vouches for nodes that have not reported since a restore.
    Confirm(Vec<NodeId>),
    /// The node shows a change that the store does not hold, although it has had no order for it.
    Diverge(NodeId),
    /// The settings for this resource have caught up with the node, so it may be brought to them again.
    Reconcile(NodeId, &'static str),
    Observe(ClusterName, Observation),
    /// The cluster's API cannot be read, for the reason given.
    ClusterUnreachable(ClusterName, String),
    ForgetCluster(ClusterName),
    /// A stage of a node's drain is finished, or is held up by the obstacle given.
    Drain(NodeId, DrainStage, Option<String>),
    Task(Box<TaskOrder>, TaskStatus),
    /// The coordinator itself runs on this node.
    Host(Option<NodeId>),
    SetPool(Pool),
    DeletePool(PoolName),
    Start(Proposal),
    Abort {
        rollout: RolloutId,
        by: String,
        /// The undo goes ahead even outside maintenance windows.
        now: bool,
    },
    /// The object that owns the rollout has paused it. `None` lets it go on.
    PauseRollout(RolloutId, Option<String>),
    /// The rollout ends where it is, with nothing undone. The text says why.
    Stop(RolloutId, String),
    /// An empty list approves the pools that are waiting.
    Approve(RolloutId, Vec<PoolName>),
    Retry(RolloutId),
    Skip(RolloutId, NodeId),
    SkipTask(RolloutId),

    /// Only time has passed.
    Tick,
}

/// A proposal is a rollout that has yet to start.
#[derive(Debug, Clone)]
pub struct Proposal {
    pub name: Option<RolloutName>,
    pub pacing: Pacing,
    pub change: Change,
    pub claim: Claim,
    pub phases: Vec<Phase>,
    pub pools: Vec<PoolName>,
    pub pause_before: Vec<PoolName>,
    pub nodes: Vec<NodeId>,
    pub skipped: Vec<NodeId>,
    /// The change takes these nodes off the network for a while, so some steps drain them first.
    pub losing_network: BTreeSet<NodeId>,
    /// The rollout takes its nodes from the rollouts that claim them, instead of being refused.
    pub takes_over: bool,
    pub by: String,
}

impl Proposal {
    /// Makes a proposal that has no nodes yet.
    pub fn new(change: Change, claim: Claim, phases: Vec<Phase>, by: &str) -> Self {
        Self {
            name: None,
            pacing: Pacing::default(),
            change,
            claim,
            phases,
            pools: Vec::new(),
            pause_before: Vec::new(),
            nodes: Vec::new(),
            skipped: Vec::new(),
            losing_network: BTreeSet::new(),
            takes_over: false,
            by: by.into(),
        }
    }
}

/// A write changes the stored state. Writes are listed in an order in which every prefix is a valid state.
#[derive(Debug, Clone)]
pub enum Write {
    Node { record: Box<NodeRecord>, has_new_facts: bool },
    NodeRemoved(NodeId),
    Pool(Pool),
    PoolRemoved(PoolName),
    Rollout(Box<Rollout>),
}
