//! What a finished MTU change leaves behind, and how a late node is brought to it.

use sluice_api::kinds::Change;
use sluice_api::kinds::mtu::{
    Mtu, MtuAction, MtuChange, MtuSetting, MtuStep, Network, NetworkFacts, PerNetwork, Strategy, check,
    describe,
};
use sluice_api::name::ClusterName;
use sluice_api::node::Presence;
use sluice_api::rollout::{CATCH_UP, Claim, Rollout};
use sluice_gate::{Gate, Node, Proposal};

use super::members::{Member, network_of};
use super::phases::{Shape, Sizes, Timing};
use super::plan::RESOURCE;
use super::{operator, outlook};

/// The cluster's setting once `rollout` has ended, if that changes it. An undone change leaves the old sizes,
/// for the sake of a node that was skipped half way.
pub fn left_by(
    rollout: &Rollout,
    change: &MtuChange,
    cluster: &ClusterName,
    before: Option<&MtuSetting>,
) -> Option<MtuSetting> {
    let left: PerNetwork<Mtu> = match &rollout.undo {
        None => change.to.clone(),
        Some(_) if rollout.plan().is_empty() => return None,
        Some(_) => change
            .group_of(cluster)
            .map_or(&change.from, |group| &group.from)
            .iter()
            .filter_map(|(network, mtu)| Some((*network, (*mtu).try_into().ok()?)))
            .collect(),
    };
    if left.is_empty() {
        return None;
    }
    let mut mtu = before.map(|setting| setting.mtu.clone()).unwrap_or_default();
    mtu.extend(left);
    let force =
        change.force || before.is_some_and(|it| it.force && !change.to.contains_key(&Network::Machine));
    Some(MtuSetting { cluster: cluster.clone(), mtu, rollout: rollout.id, force })
}

/// A one-node rollout, for a node that joined, was skipped, or lost its MTU in a reboot.
/// A node gets one for each setting and boot, so Sluice neither loops on a failure nor fights an administrator.
pub fn catch_up(gate: &Gate, node: &Node, setting: Option<&MtuSetting>, timing: Timing) -> Option<Proposal> {
    let (record, facts) = (&node.record, node.record.facts.as_ref()?);
    let network = &facts.network;
    let had_its_turn = record.last_rollouts.get(RESOURCE).is_some_and(|served| {
        served.boot_id == facts.boot_id && setting.is_none_or(|setting| served.rollout >= setting.rollout)
    });
    // With no setting, the only thing to mend is a clamp that was left on.
    let to = match setting {
        Some(setting) => setting.mtu.clone(),
        None => {
            network.clamp.keys().filter_map(|on| Some((*on, network.mtu(*on)?.try_into().ok()?))).collect()
        }
    };
    // Early in a boot the overlay may not exist yet, and a try now would waste the node's turn.
    let ready = node.presence == Presence::Online
        && network.problem.is_none()
        && to.keys().all(|wanted| network.mtu(*wanted).is_some());
    if had_its_turn || !ready || to.is_empty() || network.settled_at(&to) {
        return None;
    }
    let Sizes { from, clamp } = Sizes::of(&[network], &to);
    let force = setting.is_some_and(|setting| setting.force);
    let overlay = to.get(&Network::Overlay).filter(|_| check::overlay_moves(network, &to));
    let ovn = overlay.map(|to| operator::catching_up(&[network], to.get()));
    let action = MtuAction { to: to.clone(), clamp, force, ..MtuAction::default() };
    let phases = Shape { action, has_peers: true, timing, ovn }.phases();
    let losing_network =
        outlook::losing_network(gate, &[Member { node, pool: node.pool()?, facts: network }], &to);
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

/// How the node's links have left the sizes that a finished step gave them. ovnkube sets its own port by itself.
pub fn drift(action: &MtuAction, network: &NetworkFacts) -> Option<String> {
    let mut sizes = action.own_sizes();
    sizes.retain(|on, _| *on == Network::Machine || network.ovn.is_none());
    (action.step == MtuStep::Resize && !network.links_at(&sizes))
        .then(|| format!("its links are no longer at {}", describe(&sizes)))
}

/// Whether the node holds on to sizes that are no longer its cluster's setting.
pub fn must_forget(gate: &Gate, node: &Node, setting: Option<&MtuSetting>) -> bool {
    let Some(left) = network_of(node).map(|facts| &facts.left_at) else { return false };
    // A live change leaves its setting only when it has ended everywhere.
    let is_live =
        |rollout: &Rollout| matches!(&rollout.change, Change::Mtu(it) if it.strategy == Strategy::Live);
    left.iter().any(|(network, mtu)| setting.and_then(|setting| setting.mtu.get(network)) != Some(mtu))
        && !node.record.runs.keys().any(|id| gate.rollout(*id).is_ok_and(is_live))
}
