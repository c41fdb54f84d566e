//! Plans the rollout that brings a late node to its cluster's MTU.

use std::time::Duration;

use sluice_api::kinds::Change;
use sluice_api::kinds::mtu::{
    Mtu, MtuAction, MtuChange, MtuSetting, Network, NetworkFacts, PerNetwork, check,
};
use sluice_api::node::Presence;
use sluice_api::rollout::{CATCH_UP, Claim};
use sluice_gate::{Gate, Node, Proposal};

use super::members::Member;
use super::phases::{PhaseBuilder, Sizes};
use super::request::RESOURCE;
use super::{impact, operator};
use crate::planner::Timing;

/// Plans a rollout for one node that joined, was skipped, or lost its MTU in a reboot.
/// Each network gets one for each setting and boot, so Sluice neither loops on a failure nor fights an administrator.
pub fn plan(gate: &Gate, node: &Node, setting: Option<&MtuSetting>, timing: Timing) -> Option<Proposal> {
    let (record, facts) = (&node.record, node.record.facts.as_ref()?);
    let network = &facts.network;
    // With no setting, the only thing to mend is a clamp that was left on.
    let to = match setting {
        Some(setting) => next_sizes(network, &setting.mtu),
        None => {
            network.clamp.keys().filter_map(|on| Some((*on, network.mtu(*on)?.try_into().ok()?))).collect()
        }
    };
    let had_its_turn = record.last_rollouts.get(RESOURCE).is_some_and(|last| {
        let left_one_out = matches!(&last.catch_up, Some(Change::Mtu(change)) if to.keys().any(|on| !change.to.contains_key(on)));
        last.boot_id == facts.boot_id
            && setting.is_none_or(|setting| last.rollout >= setting.rollout)
            && !left_one_out
    });
    // Early in a boot the overlay or ovnkube may not be there yet, and a try now would waste the node's turn.
    let awaits_ovnkube =
        check::overlay_moves(network, &to) && network.ovn.as_ref().is_some_and(|ovn| ovn.config.is_none());
    let ready = node.presence == Presence::Online
        && network.problem.is_none()
        && !awaits_ovnkube
        && to.keys().all(|wanted| network.mtu(*wanted).is_some());
    if had_its_turn || !ready || to.is_empty() || network.settled_at(&to) {
        return None;
    }
    let overlay_networks = setting.map(|setting| setting.overlay_networks.clone()).unwrap_or_default();
    let Sizes { from, clamp } = Sizes::of(&[network], &to).with_networks(&[network], &overlay_networks);
    let force = setting.is_some_and(|setting| setting.force);
    let overlay = to.get(&Network::Overlay).filter(|_| check::overlay_moves(network, &to));
    let ovn = overlay.map(|to| operator::catching_up(&[network], to.get()));
    // The node's outside hosts are told of a decrease, but nobody is there to close a connection that it waited for.
    let connection_wait = network.shrinks_to(&to).then_some(Duration::ZERO);
    let action = MtuAction {
        to: to.clone(),
        clamp,
        force,
        connection_wait,
        overlay_networks,
        is_catch_up: true,
        ..MtuAction::default()
    };
    let phases = PhaseBuilder { action, has_peers: true, timing, ovn }.phases();
    let losing_network =
        impact::losing_network(gate, &[Member { node, pool: node.pool()?, facts: network }], &to);
    let change =
        MtuChange { cluster: Some(record.id.cluster.clone()), to, from, force, ..MtuChange::default() };
    let claim = Claim { resource: RESOURCE.into(), clusters: Default::default() };
    Some(Proposal {
        pools: vec![node.pool()?.clone()],
        nodes: vec![record.id.clone()],
        losing_network,
        ..Proposal::new(Change::Mtu(change), claim, phases, CATCH_UP)
    })
}

/// ovnkube exits while br-ex is too small for it, and on a new node it does so before it has made the overlay.
/// So a machine network that has to grow goes first, by itself.
fn next_sizes(network: &NetworkFacts, setting: &PerNetwork<Mtu>) -> PerNetwork<Mtu> {
    let machine = setting.get(&Network::Machine).filter(|to| network.mtu(Network::Machine) < Some(to.get()));
    match machine {
        Some(to) if network.ovn.is_some() || network.mtu(Network::Overlay).is_none() => {
            [(Network::Machine, *to)].into()
        }
        _ => setting.clone(),
    }
}
