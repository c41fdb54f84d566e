//! Resolves the names that administrators give nodes, and makes views of nodes, enrolled or not.

use std::collections::BTreeSet;

use sluice_api::admin::{NodeFilter, NodeState, NodeView};
use sluice_api::name::{Labels, NodeId, NodeRef, PoolName};
use sluice_api::node::{Presence, RunState};
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::trust::Fingerprint;
use sluice_gate::Node;

use crate::principal::Principal;
use crate::state::State;

/// This key orders the list of nodes: enrolled ones come first, then approved ones, then pending ones.
pub type SortKey = (u8, NodeId, Fingerprint);

pub fn sort_key(view: &NodeView) -> SortKey {
    let rank = match view.state {
        NodeState::Approved => 1,
        NodeState::Pending => 2,
        NodeState::Unknown | NodeState::Online | NodeState::Offline => 0,
    };
    (rank, view.id(), view.fingerprint)
}

impl State {
    pub fn resolve(&self, name: &NodeRef) -> Result<NodeId, Refusal> {
        self.find(name, |_| true)?.ok_or_else(|| Refusal::unknown("node", name))
    }

    /// Looks for a short name `among` some nodes. One that is enrolled is never made ambiguous by an unenrolled node's
    /// request.
    pub fn find(&self, name: &NodeRef, among: impl Fn(&NodeId) -> bool) -> Result<Option<NodeId>, Refusal> {
        if let Some(cluster) = &name.cluster {
            return Ok(Some(NodeId { cluster: cluster.clone(), name: name.name.clone() }));
        }
        let is_meant = |id: &NodeId| name.matches(id) && among(id);
        let enrolled = self.gate.nodes().map(|node| node.record.id.clone());
        let mut found: BTreeSet<NodeId> = enrolled.filter(is_meant).collect();
        if found.is_empty() {
            found.extend(self.unenrolled().map(|view| view.id()).filter(is_meant));
        }
        if found.len() > 1 {
            return Err(Refusal::invalid(
                format!("more than one node is called \"{name}\": {}", some_of(&found)),
                "Write it as CLUSTER/NAME.",
            ));
        }
        Ok(found.pop_first())
    }

    pub fn resolve_all(&self, names: &[NodeRef]) -> Result<Vec<NodeId>, Refusal> {
        names.iter().map(|name| self.resolve(name)).collect()
    }

    /// Lists nodes by their sort keys. Views are made only for the nodes past `after`, and only as they are taken.
    pub fn node_views(
        &self,
        by: &Principal,
        filter: &NodeFilter,
        after: Option<&SortKey>,
    ) -> impl Iterator<Item = NodeView> {
        let is_wanted = move |id: &NodeId, pool: Option<&PoolName>| {
            filter.cluster.iter().all(|it| *it == id.cluster)
                && filter.pool.iter().all(|it| Some(it) == pool)
                && by.covers_node(&self.gate, id)
        };
        let is_past = move |id: &NodeId| after.is_none_or(|(rank, last, _)| *rank == 0 && id > last);
        let enrolled =
            self.gate.nodes().filter(move |it| is_past(&it.record.id) && is_wanted(&it.record.id, it.pool()));
        let unenrolled =
            self.unenrolled().filter(move |it| Some(&sort_key(it)) > after && is_wanted(&it.id(), None));
        let trimmed = |view: NodeView| NodeView { facts: view.facts.filter(|_| !filter.brief), ..view };
        enrolled.map(|node| self.enrolled_view(node)).map(trimmed).chain(unenrolled)
    }

    pub fn node_view(&self, id: &NodeId) -> Result<NodeView, Refusal> {
        match self.gate.node(id) {
            Ok(node) => Ok(NodeView { history: node.record.history.to_vec(), ..self.enrolled_view(node) }),
            Err(unknown) => self.unenrolled().find(|view| view.id() == *id).ok_or(unknown),
        }
    }

    fn unenrolled(&self) -> impl Iterator<Item = NodeView> {
        let approved = self
            .trust
            .approvals
            .values()
            .map(|it| bare_view(&it.node, NodeState::Approved, it.key, &it.labels));
        let pending = self.trust.pending(self.now);
        approved.chain(pending.map(|((id, key), it)| bare_view(id, NodeState::Pending, *key, &it.labels)))
    }

    fn enrolled_view(&self, node: &Node) -> NodeView {
        let record = &node.record;
        let state = match node.presence {
            Presence::Unknown => NodeState::Unknown,
            Presence::Online => NodeState::Online,
            Presence::Offline => NodeState::Offline,
        };
        let mut problems = Vec::new();
        if node.pool().is_none() {
            problems.push(format!(
                "it gets no orders, as more than one pool selects it: {}",
                some_of(&node.pools)
            ));
        }
        problems.extend(node.unavailable.map(|why| format!("it counts as unavailable, since it is {why}")));
        if record.unconfirmed {
            problems.push(
                "it has not reported since the restore, so no node gets an order; see `sluice node confirm`"
                    .into(),
            );
        }
        problems.extend(self.planners.divergence_problems(node));
        if node.is_gone() {
            problems.push(
                "its cluster has no such Node, so rollouts pass it by; see `sluice node remove`".into(),
            );
        }
        for (rollout, run) in &record.runs {
            if let RunState::Failed(failure) = &run.state {
                problems.push(format!("rollout {rollout}: {}", failure.reason()));
            }
        }
        problems.extend(self.planners.problems(node));
        NodeView {
            pool: node.pool().cloned(),
            step: record.order.as_ref().map(|order| order.step.clone()),
            rollouts: record.runs.keys().copied().collect(),
            has_steps_left: record.runs.iter().any(|(id, run)| {
                run.state == RunState::Active
                    && self.gate.rollout(*id).is_ok_and(|it| run.position < it.steps().count())
            }),
            facts: record.facts.clone(),
            problems,
            ..bare_view(&record.id, state, record.key, &record.labels)
        }
    }
}

fn bare_view(id: &NodeId, state: NodeState, fingerprint: Fingerprint, labels: &Labels) -> NodeView {
    NodeView {
        cluster: id.cluster.clone(),
        name: id.name.clone(),
        state,
        fingerprint,
        labels: labels.clone(),
        pool: None,
        step: None,
        rollouts: Vec::new(),
        has_steps_left: false,
        facts: None,
        history: Vec::new(),
        problems: Vec::new(),
    }
}
