//! Keeps the MTU that finished changes have left for each cluster.
//!
//! After a restore, nodes may be ahead of the store. What they have finished wins over the stored setting: it becomes
//! the setting where they agree, and they are left as they are where they do not.

use std::collections::BTreeMap;

use sluice_api::kinds::Change;
use sluice_api::kinds::mtu::{
    Mtu, MtuChange, MtuSetting, Network, NetworkFacts, PerNetwork, Strategy, describe,
};
use sluice_api::name::ClusterName;
use sluice_api::node::Presence;
use sluice_api::record::Write;
use sluice_api::rollout::Rollout;
use sluice_gate::{Event, Gate, Node};

use super::members::network_of;
use super::request::RESOURCE;
use crate::planner::Update;

#[derive(Clone)]
pub struct MtuSettings(pub BTreeMap<ClusterName, MtuSetting>);

impl MtuSettings {
    pub fn of(&self, node: &Node) -> Option<&MtuSetting> {
        self.0.get(&node.record.id.cluster)
    }

    fn put(&mut self, setting: MtuSetting) -> Write {
        let write = Write::put(&setting);
        self.0.insert(setting.cluster.clone(), setting);
        write
    }

    /// Adds sizes that the cluster's nodes have reached by no rollout that this store holds.
    pub fn extend(&mut self, cluster: &ClusterName, sizes: PerNetwork<Mtu>) -> Option<Update> {
        let old = self.0.get(cluster);
        let (mtu, overlay_networks) = Default::default();
        let empty = MtuSetting { cluster: cluster.clone(), mtu, rollout: 0, force: false, overlay_networks };
        let mut setting = old.cloned().unwrap_or(empty);
        setting.mtu.extend(sizes);
        (old != Some(&setting)).then(|| Update::Store(self.put(setting)))
    }

    /// A live change leaves its sizes when it ends. Once MachineConfigs have begun to decide the MTU, no live catch-up
    /// may, so such a change deletes the setting.
    pub fn follow(&mut self, rollout: &Rollout, change: &MtuChange) -> Vec<Write> {
        let has_begun = rollout.undo.is_none() && rollout.end.is_none() && rollout.tasks.reached > Some(0);
        let follow = |cluster| match change.strategy {
            Strategy::Mco if has_begun => {
                self.0.remove(cluster).map(|_| Write::delete::<MtuSetting>(cluster))
            }
            Strategy::Live if rollout.end.is_some() => {
                left_by(rollout, change, cluster, self.0.get(cluster)).map(|setting| self.put(setting))
            }
            Strategy::Mco | Strategy::Live => None,
        };
        rollout.claim.clusters.iter().filter_map(follow).collect()
    }

    /// Says whether a node that is in no rollout is away from its cluster's setting.
    pub fn has_drifted(&self, node: &Node) -> bool {
        let is_off = |(network, setting): (&NetworkFacts, &MtuSetting)| {
            network.problem.is_none() && !network.settled_at(&setting.mtu)
        };
        node.record.runs.is_empty() && network_of(node).zip(self.of(node)).is_some_and(is_off)
    }

    /// Says whether the node holds on to sizes that are no longer its cluster's setting.
    pub fn must_forget(&self, gate: &Gate, node: &Node) -> bool {
        let (Some(network), setting) = (network_of(node), self.of(node)) else { return false };
        // A live change leaves its setting only when it has ended everywhere.
        let is_live =
            |rollout: &Rollout| matches!(&rollout.change, Change::Mtu(it) if it.strategy == Strategy::Live);
        network.left_at.iter().any(|(on, mtu)| setting.and_then(|setting| setting.mtu.get(on)) != Some(mtu))
            && !node.record.runs.keys().any(|id| gate.rollout(*id).is_ok_and(is_live))
            && !self.is_in_doubt(gate, &node.record.id.cluster)
    }

    /// `mtu unset` and a change by MachineConfigs give nodes no order, but they tell them to forget their sizes.
    /// So a node that has forgotten this store's setting has had one of those from a newer store.
    pub fn has_forgotten(&self, node: &Node, new: &NetworkFacts) -> bool {
        let was_at_setting = network_of(node).zip(self.of(node)).is_some_and(|(old, setting)| {
            !old.left_at.is_empty() && old.left_at.iter().all(|(on, mtu)| setting.mtu.get(on) == Some(mtu))
        });
        was_at_setting
            && new.left_at.is_empty()
            && new.clamp.is_empty()
            && new.problem.is_none()
            && node.record.order.is_none()
    }

    /// Says whether the node shows an MTU change, finished or not, that its cluster's setting does not.
    pub fn is_contradicted_by(&self, node: &Node) -> bool {
        let Some(network) = network_of(node).filter(|_| node.record.is_ahead_in(RESOURCE)) else {
            return false;
        };
        let mut setting = self.of(node).map(|it| it.mtu.clone()).unwrap_or_default();
        let has_other_sizes = network.left_at.iter().any(|(on, mtu)| setting.get(on) != Some(mtu));
        setting.retain(|on, _| !network.left_at.contains_key(on));
        has_other_sizes
            || !network.links_at(&setting)
            || !network.clamp.is_empty()
            || node.record.in_unknown_step
    }

    /// While a cluster's setting is in doubt, none of its nodes is brought to it or told to forget its own sizes.
    pub fn is_in_doubt(&self, gate: &Gate, cluster: &ClusterName) -> bool {
        gate.cluster(cluster).any(|node| node.record.unconfirmed || self.is_contradicted_by(node))
    }

    /// The setting follows only a majority of the nodes, so that no single node can choose the MTU of the others.
    pub fn reconcile(&mut self, gate: &Gate, cluster: &ClusterName) -> Vec<Update> {
        let nodes: Vec<&Node> = gate.cluster(cluster).filter(|node| !node.is_gone()).collect();
        let mut votes: BTreeMap<&PerNetwork<Mtu>, usize> = BTreeMap::new();
        let voters =
            nodes.iter().filter(|node| self.is_contradicted_by(node)).filter_map(|node| network_of(node));
        for network in voters.filter(|network| !network.left_at.is_empty()) {
            *votes.entry(&network.left_at).or_default() += 1;
        }
        let mut updates = Vec::new();
        if let Some((sizes, _)) = votes.into_iter().find(|(_, count)| 2 * count > nodes.len()) {
            tracing::debug!("cluster {cluster} takes its MTU setting from its nodes: {}", describe(sizes));
            updates.extend(self.extend(cluster, sizes.clone()));
        }
        if nodes.iter().all(|node| node.presence == Presence::Online) && !self.is_in_doubt(gate, cluster) {
            updates.extend(mark_reconciled(gate, cluster));
        }
        updates
    }
}

/// Makes the cluster's setting hold for all of its nodes again.
pub fn mark_reconciled(gate: &Gate, cluster: &ClusterName) -> Vec<Update> {
    if !gate.cluster(cluster).any(|node| node.record.is_ahead_in(RESOURCE)) {
        return Vec::new();
    }
    let events = gate.cluster(cluster).map(|node| Event::Reconcile(node.record.id.clone(), RESOURCE));
    events.map(|event| Update::Decide(event.into())).collect()
}

/// Gives the cluster's setting once `rollout` has ended, if that changes it. An undone change leaves the old sizes,
/// for the sake of a node that was skipped half way.
fn left_by(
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
    let earlier = before.filter(|_| change.overlay_networks.is_empty() && !change.moves_overlay());
    let overlay_networks = earlier.map_or(&change.overlay_networks, |it| &it.overlay_networks).clone();
    Some(MtuSetting { cluster: cluster.clone(), mtu, rollout: rollout.id, force, overlay_networks })
}
