//! Which config covers which node, and the rollouts that bring nodes to it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::check;
use crate::gate::{Gate, Node, Proposal};
use crate::model::api::{KubeletConfigPlan, LimitChange, RolloutOptions};
use crate::model::name::ConfigName;
use crate::model::node::Presence;
use crate::model::pids::{Cap, KubeletConfig, PidLimit, PidsAction, PidsChange, PidsStep};
use crate::model::refusal::{Refusal, some_of};
use crate::model::rollout::{Action, Change, Claim, Phase, Step};

const RESOURCE: &str = "pids";
/// Servers with much memory spend many minutes in firmware.
const REBOOT_DEADLINE: Duration = Duration::from_mins(45);

/// Those of one cluster.
pub type Configs = BTreeMap<ConfigName, KubeletConfig>;

/// A pool's own config wins. The cluster's covers workers only.
/// A node keeps the config of its cluster's pool when a hand-set pool takes it only to pace rollouts.
pub fn covering<'a>(configs: &'a Configs, node: &Node) -> Option<&'a KubeletConfig> {
    let mut pools = node.pool().into_iter().chain(&node.record.cluster_pools);
    let own = pools.find_map(|pool| configs.values().find(|config| config.pools.contains(pool)));
    own.or(configs.values().find(|config| config.pools.is_empty() && !node.record.is_control_plane()))
}

pub fn wanted(configs: &Configs, node: &Node) -> Option<PidLimit> {
    covering(configs, node).map(|config| config.pod_pids_limit)
}

/// One config a pool, and one for the cluster.
pub fn check_overlap(configs: &Configs, config: &KubeletConfig) -> Result<(), Refusal> {
    for other in configs.values().filter(|other| other.name != config.name) {
        let shared = match config.pools.iter().find(|pool| other.pools.contains(pool)) {
            Some(pool) => format!("pool \"{pool}\""),
            None if config.pools.is_empty() && other.pools.is_empty() => {
                format!("cluster \"{}\"", config.cluster)
            }
            None => continue,
        };
        return Err(Refusal::conflict(
            format!("{shared} already has the config \"{}\"", other.name),
            format!(
                "Change it with `sluice kubeletconfig edit --cluster {} --name {}`.",
                other.cluster, other.name
            ),
        ));
    }
    Ok(())
}

fn step(name: &str, step: PidsStep, force: bool, deadline: Duration) -> Step {
    Step {
        name: name.into(),
        action: Action::Pids(PidsAction { step, limit: None, force }),
        disruptive: false,
        drain: false,
        after_pool: false,
        at_once: None,
        deadline,
        revert_after: None,
        undoes: None,
    }
}

fn phase(steps: Vec<Step>, undo: Vec<Phase>) -> Phase {
    Phase { name: steps[0].name.clone(), steps, barrier: None, undo }
}

fn proposal(gate: &Gate, change: PidsChange, phases: Vec<Phase>, nodes: &[&Node], by: &str) -> Proposal {
    Proposal {
        change: Change::Pids(change),
        claim: claim(),
        phases,
        pools: gate.usual_order(nodes.iter().copied()),
        pause_before: Vec::new(),
        nodes: nodes.iter().map(|node| node.record.id.clone()).collect(),
        skipped: Vec::new(),
        takes_over: false,
        by: by.into(),
    }
}

fn claim() -> Claim {
    Claim { resource: RESOURCE.into(), clusters: Default::default() }
}

/// The way from the configs `before` a change to those `after` it. Offline nodes catch up when they return.
pub fn plan(
    gate: &Gate,
    change: PidsChange,
    [before, after]: [&Configs; 2],
    options: &RolloutOptions,
    deadline: Duration,
    by: &str,
) -> Result<(Option<Proposal>, KubeletConfigPlan), Refusal> {
    let cluster = &change.cluster;
    gate.check_claim(&claim(), gate.cluster(cluster))?;
    let is_touched = |node: &&Node| {
        [before, after]
            .iter()
            .any(|configs| covering(configs, node).is_some_and(|it| Some(&it.name) == change.config.as_ref()))
    };
    let mut plan = KubeletConfigPlan { reboot: options.reboot, ..Default::default() };
    let (mut nodes, mut away) = (Vec::new(), Vec::new());
    for node in gate.cluster(cluster).filter(is_touched) {
        let (id, limit) = (&node.record.id, wanted(after, node));
        let facts = node.record.facts.as_ref().filter(|_| node.presence == Presence::Online);
        let Some((facts, pool)) = facts.map(|facts| &facts.pids).zip(node.pool()) else {
            away.push(&id.name);
            continue;
        };
        let target = limit.map(Cap::from).or(facts.platform);
        if facts.wanted == limit && !facts.withdrawn && !(options.reboot && facts.loaded != target) {
            continue;
        }
        check::fits(id, facts, limit, options.force)?;
        for (source, ceiling) in target.into_iter().flat_map(|target| facts.ceilings_below(target)) {
            plan.warnings
                .push(format!("on {}, the {source} of {ceiling} is lower, and is met first", id.name));
        }
        plan.nodes.push(LimitChange {
            pool: pool.clone(),
            node: id.name.clone(),
            pods: facts.usage.pods,
            old_limit: facts.effective(),
            new_limit: target,
        });
        nodes.push(node);
    }
    plan.warnings.truncate(10);
    if !away.is_empty() {
        plan.warnings.push(format!(
            "these will get the limit, with no reboot, once they can take orders: {}",
            some_of(away)
        ));
    } else if !gate.cluster(cluster).any(|node| is_touched(&node)) {
        plan.warnings.push(format!("it covers no enrolled node of \"{cluster}\"; control-plane nodes need their pool named with --pools"));
    }
    plan.warnings.extend(conflicts(gate, &nodes));

    let mut steps = vec![step("apply", PidsStep::Apply, options.force, deadline)];
    if options.reboot {
        let drain = gate.sight(cluster).is_some();
        let is_control_plane = |node: &&Node| node.record.is_control_plane();
        if !drain
            && nodes.iter().any(is_control_plane)
            && gate.cluster(cluster).filter(is_control_plane).count() > 1
        {
            return Err(Refusal::invalid(
                "rebooting a control plane could cost etcd its quorum, since only the cluster's API says when a node is back",
                format!("Run `sluice cluster add {cluster}` first, or leave out --reboot."),
            ));
        }
        plan.warnings.extend((!drain).then(|| "nodes will reboot without a drain, since the cluster has not been added with `sluice cluster add`".into()));
        steps.push(Step {
            disruptive: true,
            drain,
            ..step("reboot", PidsStep::Reboot, true, REBOOT_DEADLINE)
        });
    }
    let restore = Step { undoes: Some(0), ..step("restore", PidsStep::Apply, true, deadline) };
    let phases = vec![phase(steps, vec![phase(vec![restore], Vec::new())])];
    Ok(((!nodes.is_empty()).then(|| proposal(gate, change, phases, &nodes, by)), plan))
}

/// The cluster's own KubeletConfigs that set the limit on these nodes. Sluice's value silently outranks theirs.
pub fn conflicts(gate: &Gate, nodes: &[&Node]) -> Vec<String> {
    let sight = nodes.first().and_then(|node| gate.sight(&node.record.id.cluster));
    let configs = sight.into_iter().flat_map(|sight| &sight.seen.pid_configs);
    let clashing = configs.filter(|(_, pools)| {
        nodes.iter().any(|node| node.record.cluster_pools.iter().any(|it| pools.contains(it)))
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

/// A one-node rollout for a node that joined, returned or changed pools. It gets one for each limit and boot.
pub fn catch_up(gate: &Gate, node: &Node, configs: &Configs, deadline: Duration) -> Option<Proposal> {
    let (facts, limit) = (node.record.facts.as_ref()?, wanted(configs, node));
    let last = node.record.served.get(RESOURCE).filter(|served| served.boot_id == facts.boot_id);
    let last = last.and_then(|served| gate.rollout(served.rollout).ok());
    let had_its_turn =
        last.is_some_and(|last| matches!(&last.change, Change::Pids(change) if change.config.is_none() && change.limit == limit));
    // Until its cluster's API has been read, a node's pool and role may not be known.
    let is_placed = node.pool().is_some()
        && gate.sight(&node.record.id.cluster).is_none_or(|sight| sight.problem.is_none());
    if facts.pids.wanted == limit
        || facts.pids.problem.is_some()
        || had_its_turn
        || node.record.diverged
        || !is_placed
    {
        return None;
    }
    let change = PidsChange { cluster: node.record.id.cluster.clone(), limit, config: None, previous: None };
    let phases = vec![phase(vec![step("apply", PidsStep::Apply, false, deadline)], Vec::new())];
    Some(proposal(gate, change, phases, &[node], "sluice"))
}
