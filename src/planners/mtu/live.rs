//! Plans a live MTU change, which needs no reboot and loses no packet, from what the nodes report.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sluice_api::kinds::Change;
use sluice_api::kinds::mtu::request::{InterfaceChange, MtuPlanView, MtuRequest};
use sluice_api::kinds::mtu::{
    Layer, Mtu, MtuAction, MtuChange, MtuGroup, Network, NetworkFacts, PerNetwork, Strategy, check,
};
use sluice_api::name::{ClusterName, NodeId, PoolName};
use sluice_api::pool::Pool;
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::rollout::Claim;
use sluice_gate::{Gate, Node, Proposal};

use super::impact;
use super::members::{self, Member};
use super::operator::{self, Readings};
use super::phases::{PhaseBuilder, Sizes};
use super::request::{Plan, RESOURCE, pause_before, targets};
use crate::planner::Timing;

const CONNECTION_WAIT: Duration = Duration::from_secs(30);
const MAX_WARNINGS: usize = 10;

pub fn plan(
    gate: &Gate,
    request: &MtuRequest,
    readings: &Readings,
    timing: Timing,
    by: &str,
) -> Result<Plan, Refusal> {
    let to = targets(request);
    let clusters = members::clusters(gate, request)?;
    let mut claim = Claim { resource: RESOURCE.into(), clusters: clusters.clone() };
    gate.check_claim(&claim, clusters.iter().flat_map(|cluster| gate.cluster(cluster)))?;
    claim.clusters.clear();
    let skipped = members::resolve_skips(gate, request, &clusters)?;
    let ChosenMembers { members: mut all, deferred, warnings: mut left_out } =
        choose(gate, &clusters, &skipped)?;
    let pools = pool_order(gate, request, &all)?;
    let pause_before = pause_before(gate, request, &pools)?;
    for member in &all {
        // Owners are checked below, together with those that only the cluster's API knows of.
        check::fits(&member.node.record.id, member.facts, &to, true)?;
    }

    let (spans_clusters, mut ovn) = (request.spec.cluster.is_none(), None);
    if let Some(member) = all.iter().find(|member| spans_clusters && check::overlay_moves(member.facts, &to))
    {
        let cluster = &member.node.record.id.cluster;
        return Err(Refusal::invalid(
            format!("cluster \"{cluster}\" runs OVN-Kubernetes, whose overlay changes one cluster at a time"),
            format!("Give --cluster {cluster}, or leave out --overlay."),
        ));
    }
    let (mut settled, mut groups) = (Vec::new(), BTreeMap::<Sizes, BTreeSet<ClusterName>>::new());
    for members in all.chunk_by(|a, b| a.node.record.id.cluster == b.node.record.id.cluster) {
        let (cluster, facts) = (&members[0].node.record.id.cluster, facts_of(members));
        if facts.iter().all(|facts| facts.settled_at(&to) && !check::overlay_moves(facts, &to)) {
            settled.push(cluster.clone());
        } else {
            ovn = operator::check_cluster(readings, members, &to, request.spec.force, &mut left_out)?;
            groups.entry(Sizes::of(&facts, &to)).or_default().insert(cluster.clone());
            claim.clusters.insert(cluster.clone());
        }
    }
    if let Some(more) = left_out.len().checked_sub(MAX_WARNINGS).filter(|more| *more > 0) {
        left_out.splice(MAX_WARNINGS.., [format!("there are {more} more warnings like these")]);
    }
    let migrating = request.spec.cluster.as_ref().filter(|_| ovn.is_some());
    let overlay_networks = operator::overlay_networks(readings, migrating);
    let mut view = MtuPlanView {
        cluster: request.spec.cluster.clone(),
        interfaces: interface_changes(&all, &pools, &to, &overlay_networks, spans_clusters),
        pools: pools.clone(),
        warnings: left_out.into_iter().chain(skipped.iter().map(skip_warning)).collect(),
        ..MtuPlanView::default()
    };
    if groups.is_empty() {
        return Ok(Plan { proposal: None, settled, view });
    }

    all.retain(|member| claim.clusters.contains(&member.node.record.id.cluster));
    let facts = facts_of(&all);
    let Sizes { from, clamp } = Sizes::of(&facts, &to).with_networks(&facts, &overlay_networks);
    let action = MtuAction {
        to: to.clone(),
        clamp,
        outside: request.spec.probe.clone(),
        connection_wait: all
            .iter()
            .any(|it| it.facts.shrinks_to(&to))
            .then(|| request.spec.connection_wait.unwrap_or(CONNECTION_WAIT)),
        force: request.spec.force,
        overlay_networks: overlay_networks.clone(),
        ..MtuAction::default()
    };
    let has_peers = !spans_clusters || all.len() > claim.clusters.len() || !request.spec.probe.is_empty();
    let phases = PhaseBuilder { action, has_peers, timing, ovn }.phases();
    view.warnings.extend(warnings(gate, &all, &pools));
    let nodes =
        claim.clusters.iter().flat_map(|it| gate.cluster(it)).map(|node| node.record.id.clone()).collect();
    for node in deferred {
        let (cluster, facts) = (&node.record.id.cluster, Vec::from_iter(members::network_of(node)));
        groups.entry(Sizes::of(&facts, &to)).or_default().insert(cluster.clone());
        claim.clusters.insert(cluster.clone());
    }
    let groups = groups.into_iter().filter(|_| spans_clusters);
    let groups = groups.map(|(Sizes { from, clamp }, clusters)| MtuGroup { clusters, from, clamp }).collect();
    let change = Change::Mtu(MtuChange {
        cluster: request.spec.cluster.clone(),
        to: to.clone(),
        from,
        groups,
        strategy: Strategy::Live,
        force: request.spec.force,
        overlay_networks: overlay_networks.clone(),
    });
    let losing_network = impact::losing_network(gate, &all, &to);
    let proposal = Proposal {
        pools,
        pause_before,
        nodes,
        skipped,
        losing_network,
        ..Proposal::new(change, claim, phases, by)
    };
    let mut sizes: BTreeMap<&PoolName, usize> = BTreeMap::new();
    all.iter().for_each(|member| *sizes.entry(member.pool).or_default() += 1);
    impact::describe_phases(gate, &proposal, |pool| sizes.get(pool).copied().unwrap_or(0), &mut view);
    impact::describe_nodes(&all, &proposal, &to, &overlay_networks, &mut view);
    Ok(Plan { proposal: Some(proposal), settled, view })
}

fn facts_of<'a>(members: &[Member<'a>]) -> Vec<&'a NetworkFacts> {
    members.iter().map(|member| member.facts).collect()
}

#[derive(Default)]
struct ChosenMembers<'a> {
    members: Vec<Member<'a>>,
    /// These nodes are offline, and alone in their clusters. They get the setting, and catch up when they return.
    deferred: Vec<&'a Node>,
    warnings: Vec<String>,
}

/// In a fleet some site is always away, so a cluster that cannot change now is passed by, unless all are.
fn choose<'a>(
    gate: &'a Gate,
    clusters: &BTreeSet<ClusterName>,
    skipped: &[NodeId],
) -> Result<ChosenMembers<'a>, Refusal> {
    let (mut selection, mut refusals, mut left_out) = (ChosenMembers::default(), Vec::new(), Vec::new());
    for cluster in clusters {
        match (members::members(gate, cluster, skipped), members::lone_offline_node(gate, cluster, skipped)) {
            (Ok(members), _) => selection.members.extend(members),
            (Err(refusal), lone) => {
                left_out.extend(lone.is_none().then(|| refusal.error.clone()));
                selection.deferred.extend(lone);
                refusals.push(refusal);
            }
        }
    }
    if let Some(refusal) = refusals.into_iter().next().filter(|_| selection.members.is_empty()) {
        return Err(refusal);
    }
    let deferred = some_of(selection.deferred.iter().map(|node| &node.record.id));
    selection.warnings.extend(
        (!deferred.is_empty()).then(|| format!("offline, and changed after a rollout has ended: {deferred}")),
    );
    selection
        .warnings
        .extend((!left_out.is_empty()).then(|| format!("some clusters are left out: {}", some_of(left_out))));
    Ok(selection)
}

fn skip_warning(node: &NodeId) -> String {
    format!("{node} is skipped: packets to and from it may be lost until it is brought to the same MTU")
}

fn warnings(gate: &Gate, members: &[Member], pools: &[PoolName]) -> Vec<String> {
    let mut warnings = Vec::new();
    for Member { node, facts, .. } in members.iter().filter(|member| !member.facts.other_tables.is_empty()) {
        warnings.push(format!(
            "{} sends through routing table {}, which is not clamped: large packets on those routes may be lost",
            node.record.id,
            some_of(&facts.other_tables)
        ));
    }
    let host = members.iter().find(|member| gate.host() == Some(&member.node.record.id));
    warnings.extend(host.filter(|host| pools.last() != Some(host.pool)).map(|host| {
        format!(
            "the coordinator runs on {}, and its pool \"{}\" is not the last in --pools",
            host.node.record.id, host.pool
        )
    }));
    let paused = pools.iter().filter(|name| gate.pool(name).is_ok_and(Pool::is_paused));
    warnings.extend(paused.map(|pool| {
        format!("pool \"{pool}\" is paused, so no link will move until it is resumed; see --pause-before")
    }));
    warnings
}

fn pool_order(gate: &Gate, request: &MtuRequest, members: &[Member]) -> Result<Vec<PoolName>, Refusal> {
    let needed: BTreeSet<&PoolName> = members.iter().map(|member| member.pool).collect();
    if request.pools.is_empty() {
        return Ok(gate.default_pool_order(members.iter().map(|member| member.node)));
    }
    let mut named = BTreeSet::new();
    let pools = gate.resolve_pools(request.spec.cluster.as_ref(), &request.pools)?;
    for pool in &pools {
        if !named.insert(pool) {
            return Err(Refusal::invalid(format!("--pools names \"{pool}\" twice"), "Name each pool once."));
        }
    }
    if let Some(stray) = members.iter().find(|member| !named.contains(member.pool)) {
        return Err(Refusal::invalid(
            format!(
                "--pools leaves out part of cluster \"{}\": {}",
                stray.node.record.id.cluster,
                some_of(needed.difference(&named))
            ),
            "All nodes of a network must change together. Name every pool, and hold some back with --pause-before.",
        ));
    }
    Ok(pools.clone())
}

fn interface_changes(
    members: &[Member],
    pools: &[PoolName],
    to: &PerNetwork<Mtu>,
    overlay_networks: &BTreeSet<String>,
    spans_clusters: bool,
) -> Vec<InterfaceChange> {
    let mut changes = Vec::new();
    for Member { node, pool, facts } in
        pools.iter().flat_map(|pool| members.iter().filter(move |it| it.pool == pool))
    {
        let links = facts.interfaces.iter().map(|link| {
            (
                link.name.clone(),
                link.layer,
                link.mtu,
                to.get(&link.layer.network()).map(|mtu| link.target(*mtu)),
            )
        });
        let overlay = to.get(&Network::Overlay).map(|mtu| mtu.get());
        let pods = facts.pods.iter().map(|pods| (pods.to_string(), Layer::Pod, pods.mtu, overlay));
        let secondary = facts.secondary_networks.iter().filter(|(name, _)| overlay_networks.contains(*name));
        let secondary =
            secondary.map(|(name, pods)| (format!("{pods} on {name}"), Layer::Pod, pods.mtu, overlay));
        changes.extend(links.chain(pods).chain(secondary).map(|(interface, layer, old_mtu, new_mtu)| {
            InterfaceChange {
                pool: (*pool).clone(),
                cluster: spans_clusters.then(|| node.record.id.cluster.clone()),
                node: node.record.id.name.clone(),
                interface,
                layer,
                old_mtu,
                new_mtu: new_mtu.unwrap_or(old_mtu),
            }
        }));
    }
    changes
}
