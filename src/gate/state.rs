//! Holds the gate's state, and the ways to read it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sluice_api::cluster::{Observation, ObservedNode};
use sluice_api::kinds::Change;
use sluice_api::name::{ClusterName, Labels, NodeId, PoolName, RolloutId};
use sluice_api::node::Run;
use sluice_api::pool::Pool;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;

use crate::agenda::Agenda;
use crate::event::Write;
use crate::index::Index;
use crate::node::Node;
use crate::selectors::Selectors;
use crate::tally::Tally;

#[derive(Debug, Clone)]
pub struct Gate {
    pub(super) nodes: BTreeMap<NodeId, Box<Node>>,
    pub(super) pools: BTreeMap<PoolName, Pool>,
    pub(super) selectors: Selectors,
    /// Each node's record keeps this many ended rollouts.
    pub(super) keep_history: usize,
    pub(super) rollouts: BTreeMap<RolloutId, Rollout>,
    pub(super) clusters: BTreeMap<ClusterName, ClusterStatus>,
    /// Each running task last said that it waits for this.
    pub(super) task_obstacles: BTreeMap<RolloutId, String>,
    pub(super) host: Option<NodeId>,
    pub(super) index: Index,
    pub(super) now: Timestamp,
    pub(super) agenda: Agenda,
    pub(super) writes: Vec<Write>,
    pub(super) report_requests: Vec<NodeId>,
}

/// This is the last that was seen of a cluster. It is never stored.
#[derive(Debug, Clone, Default)]
pub struct ClusterStatus {
    pub seen: Observation,
    /// A problem with the cluster's API means that what was seen may no longer be true.
    pub problem: Option<String>,
}

impl Gate {
    /// Returns the nodes from which the gate has come to need a fresh report.
    pub fn take_report_requests(&mut self) -> Vec<NodeId> {
        std::mem::take(&mut self.report_requests)
    }

    /// Returns the next time at which a `Tick` could change something.
    pub fn next_tick(&self) -> Option<Timestamp> {
        self.index.first_deadline().map(|(at, _)| *at).into_iter().chain(self.agenda.next_alarm()).min()
    }

    pub fn node(&self, id: &NodeId) -> Result<&Node, Refusal> {
        self.nodes.get(id).map(AsRef::as_ref).ok_or_else(|| Refusal::unknown("node", id))
    }

    pub fn host(&self) -> Option<&NodeId> {
        self.host.as_ref()
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(AsRef::as_ref)
    }

    /// Returns the nodes that have not reported since a restore. Nothing starts until there are none.
    pub fn unconfirmed(&self) -> impl ExactSizeIterator<Item = &NodeId> {
        self.index.unconfirmed.iter()
    }

    pub fn cluster(&self, cluster: &ClusterName) -> impl Iterator<Item = &Node> + use<'_> {
        self.nodes.range(NodeId::all_in(cluster)).map(|(_, node)| &**node)
    }

    pub fn pool(&self, name: &PoolName) -> Result<&Pool, Refusal> {
        self.pools.get(name).ok_or_else(|| Refusal::unknown("pool", name))
    }

    pub fn pools(&self) -> impl Iterator<Item = &Pool> {
        self.pools.values()
    }

    pub fn rollout(&self, id: RolloutId) -> Result<&Rollout, Refusal> {
        self.rollouts.get(&id).ok_or_else(|| Refusal::unknown("rollout", id))
    }

    pub fn rollouts(&self) -> impl DoubleEndedIterator<Item = &Rollout> {
        self.rollouts.values()
    }

    pub(super) fn open(&self, id: RolloutId) -> Option<(&Rollout, &Tally)> {
        self.rollouts.get(&id).zip(self.index.tally(id))
    }

    pub(super) fn require_open(&self, id: RolloutId) -> Result<(&Rollout, &Tally), Refusal> {
        if let Rollout { change: Change::Unknown(unknown), end: None, .. } = self.rollout(id)? {
            let error = format!("rollout {id} is {unknown}, which this coordinator cannot read");
            return Err(Refusal::conflict(error, "Run the newer coordinator that started it."));
        }
        self.open(id).ok_or_else(|| Refusal::ended(id))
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
            .filter_map(move |node| Some((&**node, &**node.record.runs.get(&id)?)))
    }

    pub fn cluster_status(&self, cluster: &ClusterName) -> Option<&ClusterStatus> {
        self.clusters.get(cluster)
    }

    pub fn observed_node(&self, id: &NodeId) -> Option<&ObservedNode> {
        self.clusters.get(&id.cluster)?.seen.nodes.get(&id.name)
    }

    pub fn nodes_without_agent(&self, cluster: &ClusterName) -> Vec<NodeId> {
        let names = self.clusters.get(cluster).into_iter().flat_map(|status| status.seen.nodes.keys());
        let ids = names.map(|name| NodeId { cluster: cluster.clone(), name: name.clone() });
        ids.filter(|id| !self.nodes.contains_key(id)).collect()
    }

    /// Pools taken from a cluster yield to those set by hand.
    pub(super) fn pools_of(&self, labels: &Labels, from_cluster: &[PoolName]) -> Vec<PoolName> {
        [self.selectors.selecting(labels), from_cluster.to_vec()]
            .into_iter()
            .find(|pools| !pools.is_empty())
            .unwrap_or(vec![PoolName::fallback()])
    }
}
