//! Plans MTU changes, and runs their tasks through a cluster's API. Its settings are each cluster's MTU.

mod catch_up;
mod diagnosis;
mod impact;
mod jobs;
mod live;
mod mco;
mod members;
mod operator;
mod peers;
mod phases;
mod request;
mod settings;

use std::time::Duration;

use sluice_api::diagnosis::{Check, DiagnosedNode};
use sluice_api::kinds::mtu::operator::MtuJob;
use sluice_api::kinds::mtu::request::{MtuPlanView, MtuRequest};
use sluice_api::kinds::mtu::{
    Mtu, MtuAction, MtuChange, MtuSetting, MtuStep, Network, PerNetwork, Strategy, describe,
};
use sluice_api::kinds::{Change, Facts};
use sluice_api::name::{ClusterName, NodeId, PoolName};
use sluice_api::node::Run;
use sluice_api::owner::Item;
use sluice_api::protocol::{Order, SyncReply};
use sluice_api::record::{Snapshot, Write};
use sluice_api::refusal::{Refusal, RefusalKind, some_of};
use sluice_api::rollout::Rollout;
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_gate::{Gate, Node, Proposal};
use sluice_openshift::objects::Objects;

use self::operator::Readings;
use self::request::{Plan, RESOURCE};
use self::settings::MtuSettings;
use crate::planner::{AddedClusters, CatchUpScope, Gauge, Planned, Planner, RequestSummary, Timing, Update};

#[derive(Clone)]
pub struct MtuPlanner {
    settings: MtuSettings,
    timing: Timing,
}

/// These clusters need no rollout, since their nodes have reached the sizes by other means.
pub struct SettledClusters {
    clusters: Vec<ClusterName>,
    sizes: PerNetwork<Mtu>,
}

impl MtuPlanner {
    pub fn settings(&self) -> impl Iterator<Item = &MtuSetting> {
        self.settings.0.values()
    }

    pub fn unset(
        &mut self,
        gate: &Gate,
        cluster: &ClusterName,
    ) -> Result<(MtuSetting, Vec<Update>), Refusal> {
        let setting = self.settings.0.remove(cluster).ok_or_else(|| {
            let error = format!("cluster \"{cluster}\" has no MTU setting");
            Refusal::new(RefusalKind::NotFound, error, "`sluice mtu list` shows those that exist.")
        })?;
        let mut updates = vec![Update::Store(Write::delete::<MtuSetting>(cluster))];
        updates.extend(settings::mark_reconciled(gate, cluster));
        Ok((setting, updates))
    }
}

impl Planner for MtuPlanner {
    type Request = MtuRequest;
    type Change = MtuChange;
    type Action = MtuAction;
    type Job = MtuJob;
    type Readings = Readings;
    type SettingsEdit = SettledClusters;

    const OPERATION_ID: &str = "starts_set_mtu";
    const OPERATION_SUMMARY: &str = "Plan or start an MTU change";

    fn load(store: &mut Snapshot, timing: Timing) -> anyhow::Result<Self> {
        let settings = store.take::<MtuSetting>()?.into_iter().map(|it| (it.cluster.clone(), it));
        Ok(Self { settings: MtuSettings(settings.collect()), timing })
    }

    fn summarize(request: &MtuRequest) -> RequestSummary<'_> {
        RequestSummary {
            is_node_by_node: false,
            action: "mtu set".into(),
            target: request
                .spec
                .cluster
                .as_ref()
                .map_or_else(|| some_of(&request.pools), ToString::to_string),
            cluster: request.spec.cluster.as_ref(),
            pools: request.pools.iter().chain(&request.spec.pause_before).collect(),
            named: &[],
            skipped: &request.spec.skip,
            pacing: request.pacing,
        }
    }

    fn nodes_to_ask<'a>(
        &self,
        gate: &'a Gate,
        request: &MtuRequest,
        _: &[NodeId],
    ) -> Result<Vec<&'a Node>, Refusal> {
        let clusters = members::clusters(gate, request)?;
        Ok(match request.spec.strategy {
            Strategy::Live => clusters.iter().flat_map(|cluster| gate.cluster(cluster)).collect(),
            Strategy::Mco => Vec::new(),
        })
    }

    fn edited_settings(&self, gate: &Gate, request: &MtuRequest) -> Vec<Item> {
        members::clusters(gate, request).into_iter().flatten().map(Item::Mtu).collect()
    }

    fn choose_clusters(gate: &Gate, added: &AddedClusters, request: &MtuRequest, readings: &mut Readings) {
        readings.choose(gate, added, request);
    }

    async fn read_clusters(readings: &mut Readings) {
        readings.read().await;
    }

    fn plan(
        &self,
        gate: &Gate,
        request: &MtuRequest,
        _: &[NodeId],
        readings: &Readings,
        by: &str,
    ) -> Result<Planned<Self>, Refusal> {
        request::check(request)?;
        let Plan { proposal, settled, view } = match request.spec.strategy {
            Strategy::Live => live::plan(gate, request, readings, self.timing, by)?,
            Strategy::Mco => mco::plan(gate, request, readings, by)?,
        };
        let edit = SettledClusters { clusters: settled, sizes: request::targets(request) };
        Ok(Planned { proposal, plan: view, edit, lacks_nodes: false })
    }

    fn warnings(plan: &mut MtuPlanView) -> &mut Vec<String> {
        &mut plan.warnings
    }

    fn step_deadline(action: &MtuAction, asked: Duration, _: &mut Vec<String>) -> Duration {
        asked + action.connection_wait.unwrap_or_default()
    }

    /// An older setting must not pull back the nodes that have reached the sizes by other means.
    fn accept(&mut self, gate: &Gate, SettledClusters { clusters, sizes }: SettledClusters) -> Vec<Update> {
        let mut updates = Vec::new();
        for cluster in &clusters {
            if self.settings.0.contains_key(cluster) || self.settings.is_in_doubt(gate, cluster) {
                updates.extend(self.settings.extend(cluster, sizes.clone()));
                updates.extend(settings::mark_reconciled(gate, cluster));
            }
        }
        updates
    }

    fn fill_in_order(&self, gate: &Gate, node: &Node, order: &Order, action: &mut MtuAction) {
        action.peers = peers::peers(gate, order, node, action);
        action.inside =
            action.connection_wait.map(|_| peers::cluster_addresses(gate, node)).unwrap_or_default();
        if let Ok(Rollout { change: Change::Mtu(change), .. }) = gate.rollout(order.rollout)
            && let Some(group) = change.group_of(&node.record.id.cluster)
        {
            action.clamp = group.clamp.clone();
        }
    }

    async fn run_task(api: &Objects, order: &TaskOrder, job: &MtuJob) -> TaskStatus {
        jobs::advance(api, order, job).await
    }

    /// The overlay is left out under OVN-Kubernetes, since ovnkube sets its own port by itself.
    fn drift(&self, action: &MtuAction, _: &Node, _: &Run, facts: &Facts) -> Option<String> {
        let mut sizes = action.own_sizes();
        sizes.retain(|on, _| *on == Network::Machine || facts.network.ovn.is_none());
        (action.step == MtuStep::Resize && !facts.network.links_at(&sizes))
            .then(|| format!("its links are no longer at {}", describe(&sizes)))
    }

    fn leave_settings(&mut self, rollout: &Rollout, change: &MtuChange) -> Vec<Write> {
        self.settings.follow(rollout, change)
    }

    fn blocked_catch_ups(_: &MtuChange) -> CatchUpScope<'_> {
        CatchUpScope::NoOthers
    }

    fn has_diverged(&self, node: &Node, facts: &Facts) -> bool {
        self.settings.has_forgotten(node, &facts.network)
    }

    fn reconcile(&mut self, gate: &Gate, node: &Node, _: bool) -> Vec<Update> {
        match node.record.is_ahead_in(RESOURCE) {
            true => self.settings.reconcile(gate, &node.record.id.cluster),
            false => Vec::new(),
        }
    }

    fn catch_up(&self, gate: &Gate, node: &Node) -> Option<Proposal> {
        catch_up::plan(gate, node, self.settings.of(node), self.timing)
            .filter(|_| !self.settings.is_in_doubt(gate, &node.record.id.cluster))
    }

    fn fill_in_reply(&self, gate: &Gate, node: &Node, reply: &mut SyncReply) {
        reply.forget_mtu = self.settings.must_forget(gate, node);
    }

    fn divergence_problem(&self, node: &Node) -> Option<String> {
        let problem = "it has had an MTU change that the store does not hold, so its cluster is left as it is until `sluice mtu set`";
        self.settings.is_contradicted_by(node).then(|| problem.into())
    }

    fn problem(&self, node: &Node) -> Option<String> {
        if let Some(problem) = &members::network_of(node)?.problem {
            return Some(format!("its MTU cannot be changed: {problem}"));
        }
        let setting = self.settings.of(node).filter(|_| self.settings.has_drifted(node))?;
        Some(format!(
            "it is not at its cluster's MTU ({}); `sluice mtu set` brings it there",
            describe(&setting.mtu)
        ))
    }

    async fn diagnose(api: &Objects, nodes: &[DiagnosedNode]) -> Vec<Check> {
        diagnosis::checks(api, nodes).await
    }

    fn check_pool_removal(&self, _: &dyn Fn(&PoolName) -> bool) -> Result<(), Refusal> {
        Ok(())
    }

    fn gauges(&self, gate: &Gate) -> Vec<Gauge> {
        let value = gate.nodes().filter(|node| self.settings.has_drifted(node)).count();
        vec![Gauge { name: "nodes_mtu_drifted", help: "Nodes that are not at their cluster's MTU", value }]
    }
}
