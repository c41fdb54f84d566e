//! Plans the rollouts that bring nodes to their configs.

use std::time::Duration;

use sluice_api::kinds::pids::request::{KubeletConfigPlan, LimitChange, RolloutOptions};
use sluice_api::kinds::pids::{PidsAction, PidsChange, PidsMax, PidsStep, check};
use sluice_api::kinds::{Action, Change};
use sluice_api::name::{ClusterName, RolloutId};
use sluice_api::node::Presence;
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::rollout::{CATCH_UP, Claim, Phase, Step};
use sluice_gate::{Gate, Node, Proposal};

use super::configs::Configs;

pub const RESOURCE: &str = "pids";
/// Servers with much memory spend many minutes in firmware.
const REBOOT_DEADLINE: Duration = Duration::from_mins(45);

fn step(name: &str, step: PidsStep, force: bool, deadline: Duration) -> Step {
    Step::new(name, Action::Pids(PidsAction { step, limit: None, force }), deadline)
}

fn proposal(gate: &Gate, change: PidsChange, phases: Vec<Phase>, nodes: &[&Node], by: &str) -> Proposal {
    Proposal {
        pools: gate.default_pool_order(nodes.iter().copied()),
        nodes: nodes.iter().map(|node| node.record.id.clone()).collect(),
        ..Proposal::new(Change::Pids(change), claim(), phases, by)
    }
}

fn claim() -> Claim {
    Claim { resource: RESOURCE.into(), clusters: Default::default() }
}

/// Finds an open PID rollout that the node takes part in.
pub fn claimant(gate: &Gate, node: &Node) -> Option<RolloutId> {
    node.record
        .runs
        .keys()
        .copied()
        .find(|id| gate.rollout(*id).is_ok_and(|it| it.claim.resource == RESOURCE))
}

/// A change to a config must have its cluster's nodes to itself. If it has no cluster, it needs the nodes that it covers.
pub fn scope<'a>(gate: &'a Gate, change: &PidsChange, configs: [&Configs; 2]) -> Vec<&'a Node> {
    match &change.cluster {
        Some(cluster) => gate.cluster(cluster).collect(),
        None => gate.nodes().filter(|node| is_touched(change, configs, node)).collect(),
    }
}

fn is_touched(change: &PidsChange, configs: [&Configs; 2], node: &Node) -> bool {
    let mut covering = configs.into_iter().filter_map(|configs| configs.covering(node));
    covering.any(|it| it.cluster == change.cluster && Some(&it.name) == change.config.as_ref())
}

/// Plans the way from the configs `before` a change to those `after` it. Offline nodes catch up when they return.
pub fn plan(
    gate: &Gate,
    change: PidsChange,
    [before, after]: [&Configs; 2],
    options: &RolloutOptions,
    deadline: Duration,
    by: &str,
) -> Result<(Option<Proposal>, KubeletConfigPlan), Refusal> {
    let mut touched = scope(gate, &change, [before, after]);
    gate.check_claim(&claim(), touched.iter().copied())?;
    touched.retain(|node| is_touched(&change, [before, after], node));
    let spans_clusters = change.cluster.is_none();
    let mut plan = KubeletConfigPlan { reboot: options.reboot, ..Default::default() };
    let (mut nodes, mut away) = (Vec::new(), Vec::new());
    for &node in &touched {
        let (id, limit) = (&node.record.id, after.limit_for(node));
        let name = if spans_clusters { id.to_string() } else { id.name.to_string() };
        let facts = node.record.facts.as_ref().filter(|_| node.presence == Presence::Online);
        let Some((facts, pool)) = facts.map(|facts| &facts.pids).zip(node.pool()) else {
            away.push((node, name));
            continue;
        };
        let target = limit.map(PidsMax::from).or(facts.platform);
        if facts.is_at(limit) && !facts.withdrawn && !(options.reboot && facts.loaded != target) {
            continue;
        }
        check::fits(id, facts, limit, options.force)?;
        for (source, ceiling) in target.into_iter().flat_map(|target| facts.ceilings_below(target)) {
            plan.warnings.push(format!("on {name}, the {source} of {ceiling} is lower, and is met first"));
        }
        plan.nodes.push(LimitChange {
            pool: pool.clone(),
            cluster: spans_clusters.then(|| id.cluster.clone()),
            node: id.name.clone(),
            pods: facts.usage.pods,
            old_limit: facts.effective(),
            new_limit: target,
        });
        nodes.push(node);
    }
    plan.warnings.truncate(10);
    // A pool that needs approval has to be part of the rollout, even if all of its nodes are away.
    let asked = gate.default_pool_order(nodes.iter().copied());
    let needs_approval = |pool| gate.pool(pool).is_ok_and(|it| it.require_approval) && !asked.contains(pool);
    nodes.extend(
        away.extract_if(.., |(node, _)| node.pool().is_some_and(needs_approval)).map(|(node, _)| node),
    );
    nodes.sort_by_key(|node| &node.record.id);
    if !away.is_empty() {
        plan.warnings.push(format!(
            "these will get the limit, with no reboot, once they can take orders: {}",
            some_of(away.iter().map(|(_, name)| name))
        ));
    } else if touched.is_empty() {
        plan.warnings.push(match &change.cluster {
            Some(cluster) => format!(
                "it covers no enrolled node of \"{cluster}\"; control-plane nodes need their pool named with --pools"
            ),
            None => "it covers no enrolled node".into(),
        });
    }
    plan.warnings.extend(conflicts(gate, &nodes));

    let mut steps = vec![step("apply", PidsStep::Apply, options.force, deadline)];
    if options.reboot {
        let drain = can_drain(gate, &nodes)?;
        plan.warnings.extend((!drain).then(|| "a cluster that has not been added is taken to have no node but its enrolled one, which will reboot without a drain".into()));
        steps.push(Step {
            disruptive: true,
            drain,
            ..step("reboot", PidsStep::Reboot, true, REBOOT_DEADLINE)
        });
    }
    let restore = Step { undoes: Some(0), ..step("restore", PidsStep::Apply, true, deadline) };
    let phases =
        vec![Phase { paced: true, ..Phase::new(steps, vec![Phase::new(vec![restore], Vec::new())]) }];
    Ok(((!nodes.is_empty()).then(|| proposal(gate, change, phases, &nodes, by)), plan))
}

fn by_cluster<'a, 'b>(nodes: &'a [&'b Node]) -> impl Iterator<Item = (&'b ClusterName, &'a [&'b Node])> {
    nodes.chunk_by(|a, b| a.record.id.cluster == b.record.id.cluster).map(|it| (&it[0].record.id.cluster, it))
}

/// Such a node has its control plane on other nodes, whether or not those have agents.
fn is_only_a_worker(node: &Node) -> bool {
    node.record.labels.has_worker_role() && !node.record.is_control_plane()
}

/// Only a cluster of one node may reboot with no drain, since its pods have nowhere else to go.
fn can_drain(gate: &Gate, nodes: &[&Node]) -> Result<bool, Refusal> {
    let (added, not_added): (Vec<_>, Vec<_>) =
        by_cluster(nodes).partition(|(it, _)| gate.cluster_status(it).is_some());
    let must_drain =
        added.iter().any(|(it, _)| gate.cluster_status(it).is_some_and(|status| status.seen.nodes.len() > 1));
    for (cluster, _) in &not_added {
        let hint = format!("Run `sluice cluster add {cluster}` first, or leave out --reboot.");
        if gate.cluster(cluster).nth(1).is_some() || gate.cluster(cluster).any(is_only_a_worker) {
            return Err(Refusal::invalid(
                format!(
                    "cluster \"{cluster}\" has several nodes and has not been added, so they cannot be drained"
                ),
                hint,
            ));
        }
        if must_drain {
            return Err(Refusal::invalid(
                format!("these nodes are to be drained, and those of \"{cluster}\" cannot be"),
                hint,
            ));
        }
    }
    Ok(not_added.is_empty())
}

/// Lists the clusters' own KubeletConfigs that set the limit on these nodes. Sluice's value silently outranks theirs.
pub fn conflicts(gate: &Gate, nodes: &[&Node]) -> Vec<String> {
    let clashing = by_cluster(nodes).flat_map(|(cluster, nodes)| {
        let configs = gate.cluster_status(cluster).into_iter().flat_map(|status| &status.seen.pid_configs);
        configs.filter(|(_, pools)| {
            nodes.iter().any(|node| node.record.cluster_pools.iter().any(|it| pools.contains(it)))
        })
    });
    clashing
        .map(|(name, pools)| {
            format!(
                "KubeletConfig \"{name}\" also sets podPidsLimit on {}; a limit from Sluice outranks it",
                some_of(pools)
            )
        })
        .collect()
}

/// Plans a rollout for one node that joined, returned or changed pools. A node gets one for each limit and boot.
pub fn catch_up(gate: &Gate, node: &Node, configs: &Configs, deadline: Duration) -> Option<Proposal> {
    let (facts, limit) = (node.record.facts.as_ref()?, configs.limit_for(node));
    let last = node.record.last_rollouts.get(RESOURCE).filter(|last| last.boot_id == facts.boot_id);
    let last =
        last.and_then(|last| last.catch_up.as_ref().or(gate.rollout(last.rollout).ok().map(|it| &it.change)));
    let had_its_turn = last.is_some_and(
        |last| matches!(last, Change::Pids(change) if change.config.is_none() && change.limit == limit),
    );
    // Until its cluster's API has been read, a node's pool and role may not be known.
    let is_placed = node.pool().is_some()
        && gate.cluster_status(&node.record.id.cluster).is_none_or(|status| status.problem.is_none());
    // A config is stored when its rollout starts, and must not pass approvals and canaries by this back door.
    let may_cover = |change: &PidsChange| change.cluster.iter().all(|it| *it == node.record.id.cluster);
    if facts.pids.is_at(limit)
        // A kubelet that would not start with this limit gets it again only when someone asks.
        || facts.pids.withdrawn && facts.pids.wanted == limit
        || facts.pids.problem.is_some()
        || had_its_turn
        || node.record.is_ahead_in(RESOURCE)
        || !is_placed
        || claimant(gate, node).is_some()
        || gate.undecided().any(|it| matches!(&it.change, Change::Pids(change) if may_cover(change)))
    {
        return None;
    }
    let change =
        PidsChange { cluster: Some(node.record.id.cluster.clone()), limit, config: None, previous: None };
    let phases = vec![Phase::new(vec![step("apply", PidsStep::Apply, false, deadline)], Vec::new())];
    Some(proposal(gate, change, phases, &[node], CATCH_UP))
}
