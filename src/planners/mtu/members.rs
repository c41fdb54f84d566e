//! Chooses the clusters and nodes that take part in an MTU change.

use std::collections::BTreeSet;

use sluice_api::kinds::mtu::request::MtuRequest;
use sluice_api::kinds::mtu::{NetworkFacts, Strategy};
use sluice_api::name::{ClusterName, NodeId, NodeRef, PoolName};
use sluice_api::node::Presence;
use sluice_api::refusal::{Refusal, RefusalKind, some_of};
use sluice_gate::{Gate, Node};

pub(super) struct Member<'a> {
    pub node: &'a Node,
    pub pool: &'a PoolName,
    pub facts: &'a NetworkFacts,
}

pub(super) fn network_of(node: &Node) -> Option<&NetworkFacts> {
    node.record.facts.as_ref().map(|facts| &facts.network)
}

/// Gives the cluster that the request names, or else those that have a node in its pools.
pub fn clusters(gate: &Gate, request: &MtuRequest) -> Result<BTreeSet<ClusterName>, Refusal> {
    let Some(cluster) = &request.spec.cluster else {
        let pools = gate.resolve_pools(None, &request.pools)?;
        let nodes = gate.nodes().filter(|node| node.pools.iter().any(|pool| pools.contains(pool)));
        let clusters: BTreeSet<ClusterName> = nodes.map(|node| node.record.id.cluster.clone()).collect();
        let none = Refusal::invalid("no nodes were chosen", "Give --cluster, or --pools that have nodes.");
        return if clusters.is_empty() { Err(none) } else { Ok(clusters) };
    };
    if gate.cluster(cluster).next().is_none() && request.spec.strategy == Strategy::Live {
        let known: BTreeSet<&ClusterName> = gate.nodes().map(|node| &node.record.id.cluster).collect();
        let hint = match known.is_empty() {
            true => "No node is enrolled yet: see `sluice token create`.".into(),
            false => format!("Clusters with enrolled nodes: {}.", some_of(known)),
        };
        return Err(Refusal::new(RefusalKind::NotFound, format!("there is no cluster \"{cluster}\""), hint));
    }
    Ok([cluster.clone()].into())
}

pub(super) fn resolve_skips(
    gate: &Gate,
    request: &MtuRequest,
    clusters: &BTreeSet<ClusterName>,
) -> Result<Vec<NodeId>, Refusal> {
    let enrolled = |cluster| gate.cluster(cluster).map(|node| node.record.id.clone());
    let all: Vec<NodeId> =
        clusters.iter().flat_map(|it| enrolled(it).chain(gate.nodes_without_agent(it))).collect();
    let scope = request
        .spec
        .cluster
        .as_ref()
        .map_or("these pools' clusters".into(), |it| format!("cluster \"{it}\""));
    let resolve = |name: &NodeRef| match all.iter().filter(|id| name.matches(id)).collect::<Vec<_>>()[..] {
        [only] => Ok(only.clone()),
        [] => Err(Refusal::new(
            RefusalKind::NotFound,
            format!("--skip names \"{name}\", which is no node of {scope}"),
            "`sluice node list` shows its nodes.",
        )),
        _ => Err(Refusal::invalid(
            format!("more than one node is called \"{name}\""),
            "Write it as CLUSTER/NAME.",
        )),
    };
    request.spec.skip.iter().map(resolve).collect()
}

/// A Node with no agent would neither clamp nor resize.
fn check_all_have_agents(gate: &Gate, cluster: &ClusterName, skipped: &[NodeId]) -> Result<(), Refusal> {
    if let Some(problem) = gate.cluster_status(cluster).and_then(|status| status.problem.as_ref()) {
        return Err(Refusal::conflict(
            format!("the API of cluster \"{cluster}\" cannot be read, so its Nodes are not known: {problem}"),
            format!(
                "Try again when it is back, or give new credentials with `sluice cluster add {cluster}`."
            ),
        ));
    }
    let agentless: Vec<_> = gate
        .nodes_without_agent(cluster)
        .into_iter()
        .filter(|id| !skipped.contains(id))
        .map(|id| id.name)
        .collect();
    match agentless.first() {
        None => Ok(()),
        Some(first) => Err(Refusal::conflict(
            format!("Nodes of cluster \"{cluster}\" have no agent: {}", some_of(&agentless)),
            format!(
                "Install it with `sluice machineconfig`, or accept loss for such a node with --skip {first}."
            ),
        )),
    }
}

/// Gives the cluster's nodes that are not skipped, or refuses if the cluster cannot change now.
pub(super) fn members<'a>(
    gate: &'a Gate,
    cluster: &ClusterName,
    skipped: &[NodeId],
) -> Result<Vec<Member<'a>>, Refusal> {
    check_all_have_agents(gate, cluster, skipped)?;
    let (mut members, mut offline) = (Vec::new(), Vec::new());
    for node in gate.cluster(cluster).filter(|node| !skipped.contains(&node.record.id) && !node.is_gone()) {
        let id = &node.record.id;
        let pool = node.pool().ok_or_else(|| {
            Refusal::conflict(
                format!("node {id} is selected by more than one pool: {}", some_of(&node.pools)),
                "Change its labels with `sluice node label`, or a selector with `sluice pool set`.",
            )
        })?;
        match network_of(node).filter(|_| node.presence == Presence::Online) {
            Some(facts) => members.push(Member { node, pool, facts }),
            None => offline.push(&id.name),
        }
    }
    if let Some(first) = offline.first() {
        return Err(Refusal::conflict(
            format!("offline in cluster \"{cluster}\": {}", some_of(&offline)),
            format!("Every node must take part. Bring it back, or accept loss for it with --skip {first}."),
        ));
    }
    if members.is_empty() {
        return Err(Refusal::invalid(
            format!("every node of cluster \"{cluster}\" is skipped"),
            "Skip fewer nodes.",
        ));
    }
    Ok(members)
}

pub(super) fn lone_offline_node<'a>(
    gate: &'a Gate,
    cluster: &ClusterName,
    skipped: &[NodeId],
) -> Option<&'a Node> {
    let is_alone = gate.cluster(cluster).nth(1).is_none() && gate.nodes_without_agent(cluster).is_empty();
    let node = gate.cluster(cluster).next().filter(|_| is_alone)?;
    (node.presence != Presence::Online && !skipped.contains(&node.record.id)).then_some(node)
}
