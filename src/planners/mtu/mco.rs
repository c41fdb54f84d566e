//! Plans OpenShift's documented MTU migration, which reboots nodes, one MachineConfigPool at a time.

use std::collections::BTreeSet;
use std::time::Duration;

use sluice_api::kinds::Change;
use sluice_api::kinds::mtu::operator::{Confirmation, MachinePool, Migration, MtuJob, RebootGuard};
use sluice_api::kinds::mtu::request::{MtuPlanView, MtuRequest};
use sluice_api::kinds::mtu::{Mtu, MtuChange, Network, Strategy};
use sluice_api::name::{ClusterName, PoolName};
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::rollout::{Claim, Phase};
use sluice_api::task::Task;
use sluice_gate::{Gate, Proposal};

use super::impact;
use super::operator::{self, Readings};
use super::phases::{guard_tasks, task};
use super::request::{Plan, RESOURCE, pause_before, targets};

/// A node's drain and reboot take about this long. With less of a window left, the pool is paused, so that no
/// further node begins.
const NODE_UPDATE_TIME: Duration = Duration::from_mins(20);
/// A drain alone may take an hour before the operator calls it failed.
const NODE_DEADLINE: Duration = Duration::from_mins(90);

pub(super) fn plan(
    gate: &Gate,
    request: &MtuRequest,
    readings: &Readings,
    by: &str,
) -> Result<Plan, Refusal> {
    let cluster = check_request(request)?;
    let claim = Claim { resource: RESOURCE.into(), clusters: [cluster.clone()].into() };
    gate.check_claim(&claim, gate.cluster(cluster))?;
    let (operators, network) = operator::ready(readings, cluster)?;
    let (machine, to) =
        (request.spec.machine.map(Mtu::get), request.spec.overlay.map_or(network.mtu, Mtu::get));
    operator::check_sizes(cluster, network, to, machine)?;
    operator::check_secondary_networks(operators, machine)?;
    operator::check_localnets(operators, network.mtu < to && !request.spec.force)?;
    let pools = pool_order(gate, request, cluster, &operators.pools)?;
    let names: Vec<PoolName> = pools.iter().map(|(name, _)| name.clone()).collect();
    let mut view =
        MtuPlanView { cluster: Some(cluster.clone()), pools: names.clone(), ..MtuPlanView::default() };

    let sizes = targets(request);
    let agents = gate.cluster(cluster).filter_map(super::members::network_of);
    let is_there = gate.nodes_without_agent(cluster).is_empty()
        && agents.into_iter().all(|facts| facts.settled_at(&sizes));
    if to == network.mtu && (machine.is_none() || is_there) {
        return Ok(Plan { proposal: None, settled: vec![cluster.clone()], view });
    }
    for (name, pool) in &pools {
        if pool.is_degraded || !(pool.is_updated || pool.is_paused) {
            let state = if pool.is_degraded { "Degraded" } else { "still updating" };
            let hint = "Wait until `oc get mcp` shows it updated and not degraded.";
            return Err(Refusal::conflict(format!("MachineConfigPool {} is {state}", pool.name), hint));
        }
        let pending =
            if pool.is_updated { "" } else { ". It will also take the changes that it has pending" };
        view.warnings.extend(pool.is_paused.then(|| {
            format!("MachineConfigPool {} is paused, and will be again afterwards; leave it so, and give it its turns with `sluice pool resume {name}`{pending}", pool.name)
        }));
    }
    for policy in operators.policies.iter().filter(|policy| machine.is_some_and(|mtu| mtu != policy.mtu)) {
        let warning = format!(
            "{} gives {} MTU {}; change it too if that is an uplink",
            policy.what, policy.link, policy.mtu
        );
        if !view.warnings.contains(&warning) {
            view.warnings.push(warning);
        }
    }

    view.warnings.extend((to > network.mtu && machine.is_some()).then(|| {
        "until its pool's first turn, a node whose ovnkube restarts finds br-ex too small and starts no pods; \
         keep the first pass short"
            .into()
    }));

    let migration = Migration { from: network.mtu, to, machine };
    let phases = phases(request, &pools, migration, network.overhead);
    view.reboots = if machine.is_some() { 3 } else { 2 };
    let nodes: usize = pools.iter().map(|(_, pool)| pool.nodes).sum();
    view.outages.push(format!(
        "each of {nodes} nodes is drained and rebooted {} times, {} reboots in all",
        view.reboots,
        nodes * view.reboots
    ));
    view.keeps_old_mtu.push("SR-IOV devices, and secondary networks that have an MTU of their own".into());
    let size = |name: &PoolName| pools.iter().find(|(own, _)| own == name).map_or(0, |(_, pool)| pool.nodes);
    let from = [(Network::Overlay, network.mtu)].into();
    let change = MtuChange {
        cluster: Some(cluster.clone()),
        to: sizes,
        from,
        strategy: Strategy::Mco,
        ..Default::default()
    };
    let proposal = Proposal {
        pause_before: pause_before(gate, request, &names)?,
        pools: names,
        // The nodes take no step, but no other rollout may have them meanwhile.
        nodes: gate.cluster(cluster).map(|node| node.record.id.clone()).collect(),
        ..Proposal::new(Change::Mtu(change), claim, phases, by)
    };
    impact::describe_phases(gate, &proposal, size, &mut view);
    Ok(Plan { proposal: Some(proposal), settled: Vec::new(), view })
}

fn check_request(request: &MtuRequest) -> Result<&ClusterName, Refusal> {
    let live_only = [
        ("--skip", !request.spec.skip.is_empty()),
        ("--stagger", request.pacing.stagger.is_some()),
        ("--connection-wait", request.spec.connection_wait.is_some()),
    ];
    if let Some((flag, _)) = live_only.iter().find(|(_, is_given)| *is_given) {
        return Err(Refusal::invalid(format!("--strategy mco has no use for {flag}"), "Leave it out."));
    }
    let one = || Refusal::invalid("--strategy mco changes one cluster at a time", "Give --cluster.");
    request.spec.cluster.as_ref().ok_or_else(one)
}

/// Orders the pools that have nodes. By default the control plane comes last.
fn pool_order<'a>(
    gate: &Gate,
    request: &MtuRequest,
    cluster: &ClusterName,
    all: &'a [MachinePool],
) -> Result<Vec<(PoolName, &'a MachinePool)>, Refusal> {
    let mut pools = Vec::new();
    for pool in all.iter().filter(|pool| pool.nodes > 0) {
        let name = format!("{cluster}/{}", pool.name).parse().ok().filter(|name| gate.pool(name).is_ok());
        let unknown = || {
            let error = format!("MachineConfigPool {} is not one of the coordinator's pools", pool.name);
            Refusal::conflict(
                error,
                "Add the cluster without Cluster API's node pools, or try again if it is new.",
            )
        };
        pools.push((name.ok_or_else(unknown)?, pool));
    }
    let named = gate.resolve_pools(Some(cluster), &request.pools)?;
    let (given, needed) =
        (BTreeSet::from_iter(&named), BTreeSet::from_iter(pools.iter().map(|(name, _)| name)));
    let is_own = |name: &PoolName| gate.pool(name).is_ok_and(|pool| pool.cluster.as_ref() == Some(cluster));
    if !named.is_empty()
        && (!given.is_superset(&needed) || given.len() < named.len() || !named.iter().all(is_own))
    {
        return Err(Refusal::invalid(
            "--pools must name each MachineConfigPool of the cluster once, and no other pool",
            format!("They are: {}.", some_of(needed)),
        ));
    }
    pools.sort_by_key(|(name, pool)| (named.iter().position(|it| it == name), pool.name == "master"));
    Ok(pools)
}

/// The operators are changed only while every pool is paused, and then each pool has its turn.
fn phases(
    request: &MtuRequest,
    pools: &[(PoolName, &MachinePool)],
    migration: Migration,
    overhead: u32,
) -> Vec<Phase> {
    let Migration { from, to, machine } = migration;
    let turns = |confirm: Option<Confirmation>| {
        pools.iter().map(move |(name, pool)| Task {
            pool: Some(name.clone()),
            deadline: NODE_DEADLINE * u32::try_from(pool.nodes).unwrap_or(1),
            needs: NODE_UPDATE_TIME,
            ..task("update pool", MtuJob::UpdatePool { name: pool.name.clone(), confirm })
        })
    };
    let phase = |name: &str, tasks: Vec<Task>, undo: &[Phase]| Phase {
        name: name.into(),
        tasks,
        ..Phase::new(Vec::new(), undo.into())
    };
    let [pause, give_back] = guard_tasks(RebootGuard::Pause);
    let give_back = [task("check pools", MtuJob::ExpectUpdated), give_back];
    let probe = task("probe paths", MtuJob::Probe { size: machine, outside: request.spec.probe.clone() });
    let tidy = task("remove pods", MtuJob::Tidy);
    let adapt = |is_migrating| task("adapt to nmstate", MtuJob::AdaptNmstate { is_migrating });
    let before = [
        task("inspect nodes", MtuJob::Inspect { machine, least: to + overhead, force: request.spec.force }),
        pause.clone(),
        adapt(true),
        task("set migration", MtuJob::Migrate(migration)),
    ];

    // Until the last pass every sender is clamped, so one pass takes a pool back from any point before it.
    let unset = [
        pause,
        tidy.clone(),
        task(
            "end migration",
            MtuJob::Settle {
                overlay: from,
                machine: Some(machine.unwrap_or(0).max(from.max(to) + overhead)),
            },
        ),
        // These come last, because the Machine Config Operator passes on no change of the migration while the
        // control plane's pool still runs a MachineConfig that has been deleted.
        task("restore MachineConfigs", MtuJob::Configure { machine: None }),
        adapt(false),
    ];
    let turns_back =
        turns(None).zip(before.len()..).map(|(turn, forward)| Task { undoes: Some(forward), ..turn });
    let back =
        [phase("restore", unset.into_iter().chain(turns_back).chain(give_back.clone()).collect(), &[])];

    let (inspect, set) = before.split_at(1);
    let mut phases = vec![
        phase("check", inspect.into(), &[phase("restore", vec![tidy], &[])]),
        Phase { paced: true, ..phase("migrate", set.iter().cloned().chain(turns(None)).collect(), &back) },
    ];
    if machine.is_some() {
        // The links are large by now, and a bad switch is cheaper to find before another pass.
        let first = [probe.clone(), task("write MachineConfigs", MtuJob::Configure { machine })];
        phases.push(phase(
            "machine",
            first.into_iter().chain(turns(machine.map(Confirmation::Profile))).collect(),
            &back,
        ));
    }
    let last = [task("end migration", MtuJob::Settle { overlay: to, machine }), adapt(false)];
    let last = last.into_iter().chain(turns(machine.map(Confirmation::Links)));
    phases.push(phase("probe", vec![probe], &back));
    phases.push(Phase { is_final: true, ..phase("finalize", last.chain(give_back).collect(), &[]) });
    phases
}
