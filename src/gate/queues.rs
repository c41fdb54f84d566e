//! Queues hold a rollout's nodes that wait for a step. What is held sleeps until the thing that holds it changes, so a
//! report costs the same however many other nodes and pools are waiting.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use sluice_api::name::{ClusterName, NodeId, PoolName};
use sluice_api::node::Run;
use sluice_api::rollout::Step;

use crate::counts::mark_in;
use crate::node::Node;

/// A queue holds the nodes that wait for the same step, and that the pool's rules treat alike.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Queue {
    pub position: usize,
    pub pool: PoolName,
    /// The nodes have a slot for this step already, from an earlier try or from a drain.
    pub has_slot: bool,
    pub is_down: bool,
    pub is_canary: bool,
    pub is_resting: bool,
}

impl Queue {
    pub fn of(node: &Node, run: &Run) -> Self {
        let has_slot = run.holds_slot || node.record.drain.is_some();
        Self {
            position: run.position,
            pool: run.pool.clone(),
            has_slot,
            is_down: node.is_down(),
            is_canary: run.is_canary,
            is_resting: node.is_resting,
        }
    }

    /// Such nodes wait for no earlier pool and no canary, which may need the very slots that they have to give back.
    pub fn frees_slot(&self, step: &Step) -> bool {
        self.has_slot && step.disruptive
    }
}

/// Queues are served in this order. `rank` is the place of the queue's pool in the rollout.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Priority {
    pub position: usize,
    pub has_slot: bool,
    pub rank: usize,
}

#[derive(Debug, Clone)]
struct Members {
    priority: Priority,
    nodes: BTreeSet<NodeId>,
    /// These are the nodes' clusters, less any that was found held and has not changed since.
    awake: BTreeSet<ClusterName>,
}

#[derive(Debug, Clone, Default)]
pub struct Queues {
    members: BTreeMap<Queue, Members>,
    awake: BTreeMap<Priority, BTreeSet<Queue>>,
    held_by_pool: BTreeMap<PoolName, BTreeSet<Queue>>,
    held_by_cluster: BTreeMap<ClusterName, BTreeSet<Queue>>,
}

impl Queues {
    pub fn iter(&self) -> impl Iterator<Item = (&Queue, &BTreeSet<NodeId>)> {
        self.members.iter().map(|(queue, members)| (queue, &members.nodes))
    }

    pub fn nodes(&self, queue: &Queue) -> Option<&BTreeSet<NodeId>> {
        self.members.get(queue).map(|members| &members.nodes)
    }

    pub fn add(&mut self, queue: Queue, rank: usize, id: &NodeId) {
        let priority = Priority { position: queue.position, has_slot: queue.has_slot, rank };
        let empty = || Members { priority, nodes: BTreeSet::new(), awake: BTreeSet::new() };
        let members = self.members.entry(queue.clone()).or_insert_with(empty);
        members.nodes.insert(id.clone());
        members.awake.insert(id.cluster.clone());
        self.set_awake(&queue, true);
    }

    pub fn remove(&mut self, queue: &Queue, id: &NodeId) {
        let Some(members) = self.members.get_mut(queue) else { return };
        members.nodes.remove(id);
        if members.nodes.is_empty() {
            self.set_awake(queue, false);
            self.members.remove(queue);
        }
    }

    fn set_awake(&mut self, queue: &Queue, is_awake: bool) {
        if let Some(members) = self.members.get(queue) {
            mark_in(&mut self.awake, &members.priority, queue, is_awake);
        }
    }

    pub fn next_awake(&self, from: Bound<Priority>) -> Option<(Priority, Vec<Queue>)> {
        let (priority, queues) = self.awake.range((from, Bound::Unbounded)).next()?;
        Some((*priority, queues.iter().cloned().collect()))
    }

    pub fn next_awake_cluster(&self, queue: &Queue, from: Bound<&ClusterName>) -> Option<ClusterName> {
        self.members.get(queue)?.awake.range((from, Bound::Unbounded)).next().cloned()
    }

    /// The queue sleeps until its pool, or one of that pool's nodes, changes.
    pub fn hold_for_pool(&mut self, queue: &Queue) {
        self.set_awake(queue, false);
        mark_in(&mut self.held_by_pool, &queue.pool, queue, true);
    }

    /// The cluster's nodes in the queue sleep until the cluster changes.
    pub fn hold_for_cluster(&mut self, queue: &Queue, cluster: &ClusterName) {
        let Some(members) = self.members.get_mut(queue) else { return };
        members.awake.remove(cluster);
        if members.nodes.range(NodeId::all_in(cluster)).next().is_some() {
            mark_in(&mut self.held_by_cluster, cluster, queue, true);
        }
        if members.awake.is_empty() {
            self.set_awake(queue, false);
        }
    }

    pub fn wake_pool(&mut self, pool: &PoolName) {
        self.held_by_pool.remove(pool).iter().flatten().for_each(|queue| self.set_awake(queue, true));
    }

    pub fn wake_cluster(&mut self, cluster: &ClusterName) {
        for queue in self.held_by_cluster.remove(cluster).iter().flatten() {
            self.members.get_mut(queue).map(|members| members.awake.insert(cluster.clone()));
            self.set_awake(queue, true);
        }
    }

    pub fn wake_all(&mut self) {
        self.held_by_pool.clear();
        self.held_by_cluster.clear();
        for (queue, members) in &mut self.members {
            members.awake = members.nodes.iter().map(|id| id.cluster.clone()).collect();
            mark_in(&mut self.awake, &members.priority, queue, true);
        }
    }
}
