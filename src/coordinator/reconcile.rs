//! Nodes that are ahead of the store, as after a restore. What they have finished wins over the stored settings:
//! it becomes the setting where they agree, and they are left as they are where they do not.

use std::collections::BTreeMap;

use sluice_api::kinds::Facts;
use sluice_api::kinds::mtu::{Mtu, PerNetwork, describe};
use sluice_api::kinds::pids::{KubeletConfig, PidLimit};
use sluice_api::name::{ClusterName, NodeId};
use sluice_api::node::Presence;
use sluice_api::refusal::Refusal;
use sluice_gate::{Event, Node};
use sluice_planners::mtu::plan::RESOURCE as MTU;
use sluice_planners::pids::plan::RESOURCE as PIDS;

use crate::state::State;

fn limit_of(node: &Node) -> Option<PidLimit> {
    node.record.facts.as_ref()?.pids.wanted
}

impl State {
    /// Called ahead of each report. `mtu unset` and a change by MachineConfigs give nodes no order, but they tell them
    /// to forget their sizes. So a node that has forgotten this store's setting has had one of those.
    pub fn note_forgotten_mtu(&mut self, id: &NodeId, facts: &Facts) -> Result<(), Refusal> {
        let record = &self.gate.node(id)?.record;
        let was_at_setting =
            record.facts.as_ref().zip(self.mtu_settings.get(&id.cluster)).is_some_and(|(old, setting)| {
                let left = &old.network.left_at;
                !left.is_empty() && left.iter().all(|(on, mtu)| setting.mtu.get(on) == Some(mtu))
            });
        match was_at_setting
            && facts.network.left_at.is_empty()
            && facts.network.clamp.is_empty()
            && facts.network.problem.is_none()
            && record.order.is_none()
        {
            true => self.decide(Event::Diverge(id.clone())),
            false => Ok(()),
        }
    }

    /// Called after each report. `is_news` says that the report changed the node's record.
    pub fn reconcile(&mut self, id: &NodeId, is_news: bool) -> Result<(), Refusal> {
        if self.gate.node(id)?.record.is_ahead_in(MTU) {
            self.reconcile_mtu(&id.cluster)?;
        }
        if is_news && self.gate.node(id)?.record.is_ahead_in(PIDS) {
            self.adopt_pid_limit(id)?;
        }
        let node = self.gate.node(id)?;
        let has_its_limit =
            !node.record.in_unknown_step && limit_of(node) == self.kubelet_configs.wanted(node);
        match node.record.is_ahead_in(PIDS) && has_its_limit {
            true => self.decide(Event::Reconcile(id.clone(), PIDS)),
            false => Ok(()),
        }
    }

    /// Whether the node shows an MTU change, finished or not, that its cluster's setting does not.
    pub fn contradicts_mtu_setting(&self, node: &Node) -> bool {
        let Some(facts) = node.record.facts.as_ref().filter(|_| node.record.is_ahead_in(MTU)) else {
            return false;
        };
        let network = &facts.network;
        let mut setting =
            self.mtu_settings.get(&node.record.id.cluster).map(|it| it.mtu.clone()).unwrap_or_default();
        let has_other_sizes = network.left_at.iter().any(|(on, mtu)| setting.get(on) != Some(mtu));
        setting.retain(|on, _| !network.left_at.contains_key(on));
        has_other_sizes
            || !network.links_at(&setting)
            || !network.clamp.is_empty()
            || node.record.in_unknown_step
    }

    /// While it is, no node of the cluster is brought to the setting or told to forget its own sizes.
    pub fn is_mtu_in_doubt(&self, cluster: &ClusterName) -> bool {
        self.gate.cluster(cluster).any(|node| node.record.unconfirmed || self.contradicts_mtu_setting(node))
    }

    /// It takes a majority, so that no single node can choose the MTU of the others.
    fn reconcile_mtu(&mut self, cluster: &ClusterName) -> Result<(), Refusal> {
        let nodes: Vec<&Node> = self.gate.cluster(cluster).filter(|node| !node.is_gone()).collect();
        let mut votes: BTreeMap<&PerNetwork<Mtu>, usize> = BTreeMap::new();
        for node in nodes.iter().filter(|node| self.contradicts_mtu_setting(node)) {
            let left = node.record.facts.iter().map(|facts| &facts.network.left_at);
            left.filter(|left| !left.is_empty()).for_each(|left| *votes.entry(left).or_default() += 1);
        }
        let are_all_online = nodes.iter().all(|node| node.presence == Presence::Online);
        let majority = votes.into_iter().find(|(_, count)| 2 * count > nodes.len());
        if let Some(sizes) = majority.map(|(sizes, _)| sizes.clone()) {
            tracing::debug!("cluster {cluster} takes its MTU setting from its nodes: {}", describe(&sizes));
            self.extend_mtu_setting(cluster, sizes);
        }
        match are_all_online && !self.is_mtu_in_doubt(cluster) {
            true => self.reconcile_cluster(cluster),
            false => Ok(()),
        }
    }

    /// The cluster's MTU setting holds for all of its nodes again.
    pub fn reconcile_cluster(&mut self, cluster: &ClusterName) -> Result<(), Refusal> {
        if self.gate.cluster(cluster).any(|node| node.record.is_ahead_in(MTU)) {
            let nodes: Vec<NodeId> = self.gate.cluster(cluster).map(|node| node.record.id.clone()).collect();
            nodes.into_iter().try_for_each(|node| self.decide(Event::Reconcile(node, MTU)))?;
        }
        Ok(())
    }

    /// It takes every node that the config covers, since some of them may have been given a config of their own.
    fn adopt_pid_limit(&mut self, id: &NodeId) -> Result<(), Refusal> {
        let (configs, node) = (&self.kubelet_configs, self.gate.node(id)?);
        let Some((config, limit)) = configs.covering(node).zip(limit_of(node)) else { return Ok(()) };
        let is_claimed = |node: &Node| {
            node.record.runs.keys().any(|it| self.gate.rollout(*it).is_ok_and(|it| it.claim.resource == PIDS))
        };
        let agrees =
            |node: &Node| node.record.is_ahead_in(PIDS) && limit_of(node) == Some(limit) && !is_claimed(node);
        let scope: Vec<&Node> = config
            .cluster
            .as_ref()
            .map_or_else(|| self.gate.nodes().collect(), |it| self.gate.cluster(it).collect());
        let mut covered = scope.into_iter().filter(|node| configs.covering(node) == Some(config));
        if limit != config.pod_pids_limit && covered.all(agrees) {
            let config = KubeletConfig { pod_pids_limit: limit, ..config.clone() };
            tracing::info!("the config {} takes its limit from its nodes: {limit}", config.name);
            let write = self.set_kubelet_config(config.cluster.as_ref(), &config.name, Some(config.clone()));
            self.writes.push(write);
        }
        Ok(())
    }
}
