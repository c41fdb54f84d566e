//! From a request and what the nodes report, to phases that lose no packet.

use std::collections::BTreeSet;
use std::time::Duration;

use super::check;
use crate::gate::{Gate, Node, Proposal};
use crate::model::api::{InterfaceChange, MtuPlanView, MtuRequest, PhaseView};
use crate::model::mtu::{Layer, Mtu, MtuAction, MtuChange, MtuStep, Network, NetworkFacts, PerNetwork};
use crate::model::name::{ClusterName, NodeId, NodeRef, PoolName};
use crate::model::node::Presence;
use crate::model::pool::Pool;
use crate::model::refusal::{Refusal, RefusalKind, some_of};
use crate::model::rollout::{Action, Barrier, Change, Claim, Phase, Step};

/// No other rollout that needs the whole node may run beside an MTU change.
pub const RESOURCE: &str = "node";

pub(super) const LAST_PROBE: &str = "probe";

/// Time for large packets sent before the clamp to leave the queues.
const DRAIN: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct Timing {
    pub step_deadline: Duration,
    pub revert_after: Duration,
}

pub struct Plan {
    /// Absent when every node already has the wanted MTUs.
    pub proposal: Option<Proposal>,
    pub view: MtuPlanView,
}

pub(super) fn network_of(node: &Node) -> Option<&NetworkFacts> {
    node.record.facts.as_ref().map(|facts| &facts.network)
}

pub fn targets(request: &MtuRequest) -> PerNetwork<Mtu> {
    let asked = [(Network::Machine, request.machine), (Network::Overlay, request.overlay)];
    asked.into_iter().filter_map(|(network, mtu)| Some((network, mtu?))).collect()
}

pub fn plan(gate: &Gate, request: &MtuRequest, timing: Timing, by: &str) -> Result<Plan, Refusal> {
    let (cluster, to) = (&request.cluster, targets(request));
    if to.is_empty() {
        return Err(Refusal::invalid("no MTU was given", "Give --machine, --overlay or both."));
    }
    let nodes: Vec<&Node> = gate.cluster(cluster).collect();
    if nodes.is_empty() {
        let known: BTreeSet<&ClusterName> = gate.nodes().map(|node| &node.record.id.cluster).collect();
        let hint = match known.is_empty() {
            true => "No node is enrolled yet: see `sluice token create`.".into(),
            false => format!("Clusters with enrolled nodes: {}.", some_of(known)),
        };
        return Err(Refusal::new(RefusalKind::NotFound, format!("there is no cluster \"{cluster}\""), hint));
    }
    let claim = Claim { resource: RESOURCE.into(), clusters: [cluster.clone()].into() };
    gate.check_claim(&claim, nodes.iter().copied())?;
    let skipped = resolve_skips(gate, request, &nodes)?;
    check_no_strangers(gate, cluster, &skipped)?;
    let members = members(cluster, &nodes, &skipped)?;
    let pools = pool_order(gate, request, &members)?;
    let pause_before = gate.resolve_pools(cluster, &request.pause_before)?;
    if let Some(stray) = pause_before.iter().find(|pool| !pools.contains(pool)) {
        let error = format!("--pause-before names \"{stray}\", which is not part of this change");
        return Err(Refusal::invalid(error, format!("Its pools are: {}.", some_of(&pools))));
    }
    for member in &members {
        check::fits(&member.node.record.id, member.facts, &to)?;
    }

    let mut view = MtuPlanView {
        cluster: cluster.clone(),
        phases: Vec::new(),
        interfaces: interface_changes(&members, &pools, &to),
        pools: pools.clone(),
        warnings: skipped.iter().map(skip_warning).collect(),
    };
    if members.iter().all(|member| member.facts.settled_at(&to)) {
        return Ok(Plan { proposal: None, view });
    }
    let facts: Vec<&NetworkFacts> = members.iter().map(|member| member.facts).collect();
    let (change, phases) = change(cluster, to, &facts, timing);
    view.phases.extend(phases.iter().map(|phase| PhaseView {
        name: phase.name.clone(),
        steps: phase.steps.iter().map(|step| step.name.clone()).collect(),
        disruptive: phase.steps.iter().any(|step| step.disruptive),
        barrier: phase.barrier.is_some(),
    }));
    for Member { node, facts, .. } in members.iter().filter(|member| !member.facts.other_tables.is_empty()) {
        view.warnings.push(format!(
            "{} sends through routing table {}, which is not clamped: large packets on those routes may be lost",
            node.record.id,
            some_of(&facts.other_tables)
        ));
    }
    let host = members.iter().find(|member| gate.host() == Some(&member.node.record.id));
    view.warnings.extend(host.filter(|host| pools.last() != Some(host.pool)).map(|host| {
        format!(
            "the coordinator runs on {}, and its pool \"{}\" is not the last in --pools",
            host.node.record.id, host.pool
        )
    }));
    let paused = pools.iter().filter(|name| gate.pool(name).is_ok_and(Pool::is_paused));
    view.warnings.extend(paused.map(|pool| {
        format!("pool \"{pool}\" is paused, so no link will move until it is resumed; see --pause-before")
    }));
    let nodes = nodes.iter().map(|node| node.record.id.clone()).collect();
    Ok(Plan {
        proposal: Some(Proposal {
            change,
            claim,
            phases,
            pools,
            pause_before,
            nodes,
            skipped,
            takes_over: false,
            by: by.into(),
        }),
        view,
    })
}

fn skip_warning(node: &NodeId) -> String {
    format!("{node} is skipped: packets to and from it may be lost until it is brought to the same MTU")
}

/// A Node with no agent would neither clamp nor resize.
fn check_no_strangers(gate: &Gate, cluster: &ClusterName, skipped: &[NodeId]) -> Result<(), Refusal> {
    if let Some(problem) = gate.sight(cluster).and_then(|sight| sight.problem.as_ref()) {
        return Err(Refusal::conflict(
            format!("the API of cluster \"{cluster}\" cannot be read, so its Nodes are not known: {problem}"),
            format!(
                "Try again when it is back, or give new credentials with `sluice cluster add {cluster}`."
            ),
        ));
    }
    let strangers: Vec<_> =
        gate.strangers(cluster).into_iter().filter(|id| !skipped.contains(id)).map(|id| id.name).collect();
    match strangers.first() {
        None => Ok(()),
        Some(first) => Err(Refusal::conflict(
            format!("Nodes of cluster \"{cluster}\" have no agent: {}", some_of(&strangers)),
            format!(
                "Install it with `sluice machineconfig`, or accept loss for such a node with --skip {first}."
            ),
        )),
    }
}

fn resolve_skips(gate: &Gate, request: &MtuRequest, nodes: &[&Node]) -> Result<Vec<NodeId>, Refusal> {
    let strangers = gate.strangers(&request.cluster);
    let resolve = |name: &NodeRef| {
        nodes
            .iter()
            .map(|node| &node.record.id)
            .chain(&strangers)
            .find(|id| name.matches(id))
            .cloned()
            .ok_or_else(|| {
                let error =
                    format!("--skip names \"{name}\", which is no node of cluster \"{}\"", request.cluster);
                Refusal::new(RefusalKind::NotFound, error, "`sluice node list` shows its nodes.")
            })
    };
    request.skip.iter().map(resolve).collect()
}

struct Member<'a> {
    node: &'a Node,
    pool: &'a PoolName,
    facts: &'a NetworkFacts,
}

fn members<'a>(
    cluster: &ClusterName,
    nodes: &[&'a Node],
    skipped: &[NodeId],
) -> Result<Vec<Member<'a>>, Refusal> {
    let (mut members, mut offline) = (Vec::new(), Vec::new());
    for node in nodes.iter().filter(|node| !skipped.contains(&node.record.id)) {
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

fn pool_order(gate: &Gate, request: &MtuRequest, members: &[Member]) -> Result<Vec<PoolName>, Refusal> {
    let needed: BTreeSet<&PoolName> = members.iter().map(|member| member.pool).collect();
    if request.pools.is_empty() {
        return Ok(gate.usual_order(members.iter().map(|member| member.node)));
    }
    let mut named = BTreeSet::new();
    let pools = gate.resolve_pools(&request.cluster, &request.pools)?;
    for pool in &pools {
        if !named.insert(pool) {
            return Err(Refusal::invalid(format!("--pools names \"{pool}\" twice"), "Name each pool once."));
        }
    }
    if !needed.is_subset(&named) {
        return Err(Refusal::invalid(
            format!(
                "--pools leaves out part of cluster \"{}\": {}",
                request.cluster,
                some_of(needed.difference(&named))
            ),
            "All nodes of a network must change together. Name every pool, and hold some back with --pause-before.",
        ));
    }
    Ok(pools.clone())
}

fn interface_changes(members: &[Member], pools: &[PoolName], to: &PerNetwork<Mtu>) -> Vec<InterfaceChange> {
    let mut changes = Vec::new();
    for Member { node, pool, facts } in
        pools.iter().flat_map(|pool| members.iter().filter(move |it| it.pool == pool))
    {
        let links = facts.interfaces.iter().map(|link| (link.name.clone(), link.layer, link.mtu));
        let pods = facts.pods.iter().map(|pods| (pods.to_string(), Layer::Pod, pods.mtu));
        changes.extend(links.chain(pods).map(|(interface, layer, old_mtu)| InterfaceChange {
            pool: (*pool).clone(),
            node: node.record.id.name.clone(),
            interface,
            layer,
            old_mtu,
            new_mtu: to.get(&layer.network()).map_or(old_mtu, |mtu| mtu.get()),
        }));
    }
    changes
}

/// The same phases serve an increase and a decrease: while every sender keeps to the smaller size,
/// links may differ in any way.
pub(super) fn change(
    cluster: &ClusterName,
    to: PerNetwork<Mtu>,
    nodes: &[&NetworkFacts],
    timing: Timing,
) -> (Change, Vec<Phase>) {
    let (mut clamp, mut from, mut grows) = (PerNetwork::new(), PerNetwork::new(), false);
    for (network, mtu) in &to {
        let smallest = nodes.iter().flat_map(|node| node.sizes(*network)).fold(mtu.get(), u32::min);
        grows |= smallest < mtu.get();
        clamp.insert(*network, smallest);
        let present: BTreeSet<u32> = nodes.iter().filter_map(|node| node.mtu(*network)).collect();
        from.extend(present.first().filter(|_| present.len() == 1).map(|mtu| (*network, *mtu)));
    }

    let step = |name: &str, step: MtuStep| {
        let moves_links = matches!(step, MtuStep::Resize | MtuStep::Restore);
        Step {
            name: name.into(),
            action: Action::Mtu(MtuAction { step, to: to.clone(), clamp: clamp.clone(), peers: Vec::new() }),
            disruptive: moves_links,
            drain: false,
            after_pool: false,
            at_once: None,
            deadline: timing.step_deadline,
            // Restoring has no timer: there is no better state to fall back to.
            revert_after: (step == MtuStep::Resize).then_some(timing.revert_after),
            undoes: None,
        }
    };
    let phase = |steps: Vec<Step>, settle: Option<Duration>, undo: &[Phase]| Phase {
        name: steps[0].name.clone(),
        steps,
        barrier: settle.map(|settle| Barrier { settle }),
        undo: undo.to_vec(),
    };

    let mut resize = vec![step("resize", MtuStep::Resize)];
    resize.extend(grows.then(|| Step { after_pool: true, ..step("probe pool", MtuStep::Probe) }));
    let (clamp_at, resize_at) = (1, 2);
    let release_at = resize_at + resize.len() + 1;
    let undoing = |forward, step| vec![Step { undoes: Some(forward), ..step }];
    let back = [
        phase(undoing(release_at, step("clamp", MtuStep::Clamp)), Some(DRAIN), &[]),
        phase(undoing(resize_at, step("restore", MtuStep::Restore)), Some(Duration::ZERO), &[]),
        phase(undoing(clamp_at, step("release", MtuStep::Release)), None, &[]),
    ];
    let phases = vec![
        phase(vec![step("check", MtuStep::Check)], Some(Duration::ZERO), &[]),
        phase(vec![step("clamp", MtuStep::Clamp)], Some(DRAIN), &back[2..]),
        phase(resize, Some(Duration::ZERO), &back[1..]),
        phase(vec![step(LAST_PROBE, MtuStep::Probe)], Some(Duration::ZERO), &back[1..]),
        phase(vec![step("release", MtuStep::Release)], None, &back),
    ];
    (Change::Mtu(MtuChange { cluster: cluster.clone(), to, from }), phases)
}
