//! Describes, for a dry run, what a change will cost and what it will leave alone.

use std::collections::{BTreeMap, BTreeSet};

use sluice_api::kinds::mtu::request::{MtuPlanView, PhaseView, WindowNeed};
use sluice_api::kinds::mtu::{Floor, Interface, Mtu, Network, PerNetwork, Reset};
use sluice_api::name::{NodeId, PoolName};
use sluice_api::refusal::some_of;
use sluice_api::rollout::Phase;
use sluice_gate::{Gate, Proposal};

use super::members::Member;
use super::phases::RELOAD;

pub(super) fn describe_phases(
    gate: &Gate,
    plan: &Proposal,
    size: impl Fn(&PoolName) -> usize,
    view: &mut MtuPlanView,
) {
    let needs = |phase: &Phase| {
        let steps = phase.steps.iter().filter(|step| step.disruptive).map(sluice_gate::time_needed);
        steps.chain(phase.tasks.iter().filter(|task| task.pool.is_some()).map(|task| task.needs)).max()
    };
    for phase in &plan.phases {
        let tasks = phase.tasks.iter().map(|task| task.name.clone());
        let mut steps: Vec<String> = tasks.chain(phase.steps.iter().map(|step| step.name.clone())).collect();
        steps.dedup();
        let barrier = phase.barrier.is_some() || phase.steps.is_empty();
        view.phases.push(PhaseView {
            name: phase.name.clone(),
            steps,
            disruptive: needs(phase).is_some(),
            barrier,
        });
    }
    let turns: Vec<_> = plan.phases.iter().filter_map(needs).collect();
    view.windows.extend(plan.pools.iter().filter_map(|name| {
        Some(WindowNeed {
            pool: name.clone(),
            turns: turns.len(),
            rounds: size(name).div_ceil(gate.slots(name)),
            at_least: *turns.iter().max()?,
            windows: gate.pool(name).ok()?.windows.clone(),
        })
    }));
}

/// Lists the NICs that will be resized, and that may reset.
fn resets<'a>(member: &Member<'a>, to: &PerNetwork<Mtu>) -> impl Iterator<Item = (&'a Interface, &'a Reset)> {
    let moves =
        |link: &&Interface| to.get(&Network::Machine).is_some_and(|mtu| link.target(*mtu) != link.mtu);
    member.facts.interfaces.iter().filter(moves).filter_map(|link| Some((link, link.reset.as_ref()?)))
}

/// Lists the nodes to drain before their NICs reset. Only a node of an added cluster can be drained.
pub(super) fn losing_network(gate: &Gate, members: &[Member], to: &PerNetwork<Mtu>) -> BTreeSet<NodeId> {
    let ids =
        members.iter().filter(|member| resets(member, to).next().is_some()).map(|it| &it.node.record.id);
    ids.filter(|id| gate.cluster_status(&id.cluster).is_some()).cloned().collect()
}

pub(super) fn describe_nodes(
    members: &[Member],
    plan: &Proposal,
    to: &PerNetwork<Mtu>,
    overlay_networks: &BTreeSet<String>,
    view: &mut MtuPlanView,
) {
    let (mut outages, mut kept) =
        <(BTreeMap<String, BTreeSet<&NodeId>>, BTreeMap<String, BTreeSet<&NodeId>>)>::default();
    let mut counts: BTreeMap<String, usize> = BTreeMap::new();
    for member @ Member { node, facts, .. } in members {
        let id = &node.record.id;
        for (_, Reset { driver, is_certain, has_spare }) in resets(member, to) {
            let cause = if *is_certain { "resets its NIC" } else { "is not known to keep its link up" };
            let effect = match has_spare {
                true => "Members change one at a time, so each costs a failover",
                false => "The node is off the network until the link is back, for up to 20 s",
            };
            let drain = match plan.losing_network.contains(id) {
                true => "It is drained first, if its cluster has other nodes",
                false => "It cannot be drained, since its cluster has not been added",
            };
            outages.entry(format!("driver {driver} {cause}. {effect}. {drain}")).or_default().insert(id);
        }
        for (what, count) in &facts.untouched {
            *counts.entry(what.clone()).or_default() += count;
        }
        for (name, pods) in facts.secondary_networks.iter().filter(|it| !overlay_networks.contains(it.0)) {
            *counts.entry(format!("pods on the network {name}")).or_default() += pods.count;
        }
        for link in facts
            .interfaces
            .iter()
            .filter(|link| to.get(&link.layer.network()).is_some_and(|to| link.target(*to) > to.get()))
        {
            let Some(Floor { mtu, needed_by }) = &link.floor else { continue };
            let why = needed_by
                .as_ref()
                .map_or("it has room to spare".into(), |other| format!("{other} needs that"));
            kept.entry(format!("{} stays at {mtu}, since {why}", link.name)).or_default().insert(id);
        }
    }
    let on_nodes = |(what, nodes): (String, BTreeSet<&NodeId>)| format!("on {}: {what}", some_of(nodes));
    view.outages.extend(outages.into_iter().map(on_nodes));
    let restarts =
        plan.phases.iter().flat_map(|phase| &phase.steps).filter(|step| step.name == RELOAD).count();
    view.outages.extend((restarts > 0).then(|| {
        let times = if restarts == 1 { "once" } else { "twice" };
        format!("ovnkube restarts {times} on each node, and no pod can start there meanwhile")
    }));
    view.keeps_old_mtu.extend(counts.iter().map(|(what, count)| format!("{what}: {count}")));
    view.keeps_old_mtu.extend(kept.into_iter().map(on_nodes));
    if members.iter().any(|it| it.facts.shrinks_to(to))
        && counts.keys().any(|what| what.starts_with("pods") || what.contains("network"))
    {
        view.warnings.push(
            "VM guests and secondary networks keep their larger MTU, and lose large packets where they rely on a link \
             that shrinks; lower theirs first"
                .into(),
        );
    }
}
