//! Plans changes to the pod PID limit. Its settings are the kubelet configs.

mod configs;
mod plan;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use sluice_api::apply::UndoneConfig;
use sluice_api::diagnosis::{Check, DiagnosedNode};
use sluice_api::kinds::Facts;
use sluice_api::kinds::pids::request::{
    CoveredNode, KubeletConfigPlan, KubeletConfigRequest, KubeletConfigView,
};
use sluice_api::kinds::pids::{KubeletConfig, PidLimit, PidsAction, PidsChange};
use sluice_api::name::{ClusterName, ConfigName, NodeId, PoolName, RolloutId};
use sluice_api::node::Run;
use sluice_api::owner::{Item, Owned};
use sluice_api::protocol::{Order, SyncReply};
use sluice_api::record::{Record, Snapshot, Write};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_gate::{Event, Gate, Node, Proposal};
use sluice_openshift::objects::Objects;

use self::configs::Configs;
use self::plan::RESOURCE;
use crate::planner::{AddedClusters, CatchUpScope, Gauge, Planned, Planner, RequestSummary, Timing, Update};

#[derive(Clone)]
pub struct PidsPlanner {
    configs: Configs,
    /// These configs were tried and then undone. They are kept by path, so that no file applies them again.
    undone: BTreeMap<String, UndoneConfig>,
    step_deadline: Duration,
}

pub struct ConfigEdit {
    cluster: Option<ClusterName>,
    name: ConfigName,
    /// A deletion has no config.
    config: Option<KubeletConfig>,
}

fn reported_limit(node: &Node) -> Option<PidLimit> {
    node.record.facts.as_ref()?.pids.wanted
}

impl PidsPlanner {
    pub fn configs(&self) -> &Configs {
        &self.configs
    }

    pub fn was_undone(&self, config: &KubeletConfig) -> bool {
        self.undone.get(&config.key()).is_some_and(|undone| undone.0 == *config)
    }

    pub fn forget_undone(&mut self, cluster: Option<&ClusterName>, name: &ConfigName) -> Option<Write> {
        let path = KubeletConfig::path(cluster, name);
        self.undone.remove(&path).map(|_| Write::delete::<UndoneConfig>(&path))
    }

    /// Finds a rollout that has to end before the request can be made.
    pub fn blocking_rollout(
        &self,
        gate: &Gate,
        request: &KubeletConfigRequest,
    ) -> Result<Option<RolloutId>, Refusal> {
        Ok(self.nodes_to_ask(gate, request, &[])?.into_iter().find_map(|node| plan::claimant(gate, node)))
    }

    pub fn covered_by<'a>(&self, gate: &'a Gate, config: &KubeletConfig) -> Vec<&'a Node> {
        gate.nodes().filter(|node| self.configs.covering(node) == Some(config)).collect()
    }

    pub fn view(&self, gate: &Gate, config: &KubeletConfig) -> KubeletConfigView {
        let covered = self.covered_by(gate, config);
        let node = |node: &&Node| CoveredNode {
            cluster: config.cluster.is_none().then(|| node.record.id.cluster.clone()),
            node: node.record.id.name.clone(),
            pool: node.pool().cloned(),
            pids: node.record.facts.as_ref().map(|facts| facts.pids.clone()).unwrap_or_default(),
        };
        KubeletConfigView {
            config: Owned { value: config.clone(), owner: None },
            nodes: covered.iter().map(node).collect(),
            conflicts: plan::conflicts(gate, &covered),
        }
    }

    /// Gives the change that a request asks for, the configs that would then bear on its nodes, and the edit itself.
    fn preview(
        &self,
        gate: &Gate,
        request: &KubeletConfigRequest,
    ) -> Result<(PidsChange, Configs, ConfigEdit), Refusal> {
        let (cluster, (name, config)) = (request.cluster.clone(), self.configs.edited(gate, request)?);
        let mut after = self.configs.copy_for(cluster.as_ref());
        let change = PidsChange {
            cluster: cluster.clone(),
            limit: config.as_ref().map(|config| config.pod_pids_limit),
            config: Some(name.clone()),
            previous: after.set(cluster.as_ref(), &name, config.clone()),
        };
        Ok((change, after, ConfigEdit { cluster, name, config }))
    }

    fn set(
        &mut self,
        cluster: Option<&ClusterName>,
        name: &ConfigName,
        config: Option<KubeletConfig>,
    ) -> Write {
        let deletion = Write::delete::<KubeletConfig>(&KubeletConfig::path(cluster, name));
        let write = config.as_ref().map_or(deletion, Write::put);
        self.configs.set(cluster, name, config);
        write
    }

    /// A config takes a node's limit only if every node that it covers has that limit, since some of them may have
    /// been given a config of their own.
    fn adopt_limit(&mut self, gate: &Gate, node: &Node) -> Option<Write> {
        let (config, limit) = self.configs.covering(node).zip(reported_limit(node))?;
        let agrees = |node: &Node| {
            node.record.is_ahead_in(RESOURCE)
                && reported_limit(node) == Some(limit)
                && plan::claimant(gate, node).is_none()
        };
        let scope: Vec<&Node> =
            config.cluster.as_ref().map_or_else(|| gate.nodes().collect(), |it| gate.cluster(it).collect());
        let mut covered = scope.into_iter().filter(|node| self.configs.covering(node) == Some(config));
        if limit == config.pod_pids_limit || !covered.all(agrees) {
            return None;
        }
        let config = KubeletConfig { pod_pids_limit: limit, ..config.clone() };
        tracing::info!("the config {} takes its limit from its nodes: {limit}", config.name);
        Some(self.set(config.cluster.as_ref(), &config.name, Some(config.clone())))
    }
}

impl Planner for PidsPlanner {
    type Request = KubeletConfigRequest;
    type Change = PidsChange;
    type Action = PidsAction;
    type Job = Infallible;
    type Readings = ();
    type SettingsEdit = ConfigEdit;

    const OPERATION_ID: &str = "pids_change";
    const OPERATION_SUMMARY: &str = "Plan or make a change to a kubelet config";

    fn load(store: &mut Snapshot, timing: Timing) -> anyhow::Result<Self> {
        let undone = store.take::<UndoneConfig>()?.into_iter().map(|it| (it.key(), it)).collect();
        let mut configs = Configs::default();
        for config in store.take::<KubeletConfig>()? {
            configs.set(config.cluster.as_ref(), &config.name, Some(config.clone()));
        }
        Ok(Self { configs, undone, step_deadline: timing.step_deadline })
    }

    fn summarize(request: &KubeletConfigRequest) -> RequestSummary<'_> {
        let cluster = request.cluster.as_ref().map(ToString::to_string);
        RequestSummary {
            is_node_by_node: false,
            action: format!("kubeletconfig {}", request.verb),
            target: cluster.or(request.name.as_ref().map(ToString::to_string)).unwrap_or_default(),
            cluster: request.cluster.as_ref(),
            pools: Vec::new(),
            named: &[],
            skipped: &[],
            pacing: request.options.pacing,
        }
    }

    fn nodes_to_ask<'a>(
        &self,
        gate: &'a Gate,
        request: &KubeletConfigRequest,
        _: &[NodeId],
    ) -> Result<Vec<&'a Node>, Refusal> {
        let (change, after, _) = self.preview(gate, request)?;
        Ok(plan::scope(gate, &change, [&self.configs, &after]))
    }

    fn edited_settings(&self, gate: &Gate, request: &KubeletConfigRequest) -> Vec<Item> {
        let name = self.configs.edited(gate, request).map(|(name, _)| name);
        Vec::from_iter(name.map(|name| Item::Kubeletconfig(request.cluster.clone(), name)))
    }

    fn choose_clusters(_: &Gate, _: &AddedClusters, _: &Self::Request, (): &mut ()) {}

    async fn read_clusters((): &mut ()) {}

    fn plan(
        &self,
        gate: &Gate,
        request: &KubeletConfigRequest,
        _: &[NodeId],
        (): &(),
        by: &str,
    ) -> Result<Planned<Self>, Refusal> {
        let (change, after, edit) = self.preview(gate, request)?;
        let (proposal, mut plan) =
            plan::plan(gate, change, [&self.configs, &after], &request.options, self.step_deadline, by)?;
        plan.config = edit.config.clone();
        Ok(Planned { proposal, plan, edit, lacks_nodes: false })
    }

    fn warnings(plan: &mut KubeletConfigPlan) -> &mut Vec<String> {
        &mut plan.warnings
    }

    fn step_deadline(_: &PidsAction, asked: Duration, _: &mut Vec<String>) -> Duration {
        asked
    }

    fn accept(&mut self, _: &Gate, ConfigEdit { cluster, name, config }: ConfigEdit) -> Vec<Update> {
        // A config that outlived its rollout in a crash would reach every node unpaced, by catch-ups.
        let mut updates = vec![Update::StoreWithRollout(self.set(cluster.as_ref(), &name, config))];
        updates.extend(self.forget_undone(cluster.as_ref(), &name).map(Update::Store));
        updates
    }

    fn fill_in_order(&self, _: &Gate, node: &Node, _: &Order, action: &mut PidsAction) {
        action.limit = self.configs.limit_for(node);
    }

    async fn run_task(_: &Objects, _: &TaskOrder, job: &Infallible) -> TaskStatus {
        match *job {}
    }

    fn drift(&self, _: &PidsAction, node: &Node, run: &Run, facts: &Facts) -> Option<String> {
        // A node that changes pools is meant to get another limit.
        if node.pool() != Some(&run.pool) {
            return None;
        }
        if facts.pids.withdrawn {
            return Some("its kubelet would not start with the pod PID limit".into());
        }
        (facts.pids.wanted != self.configs.limit_for(node))
            .then(|| "it no longer has the pod PID limit".into())
    }

    /// A rollout that turns back puts back the config that it replaced, and notes the one that was tried.
    fn leave_settings(&mut self, rollout: &Rollout, change: &PidsChange) -> Vec<Write> {
        let is_undoing = rollout.undo.is_some() && rollout.end.is_none();
        let Some(name) = change.config.as_ref().filter(|_| is_undoing) else { return Vec::new() };
        let (cluster, mut writes) = (change.cluster.as_ref(), Vec::new());
        let tried = self.configs.of(cluster).get(name).filter(|it| Some(*it) != change.previous.as_ref());
        if let Some(tried) = tried.cloned().map(UndoneConfig) {
            writes.push(Write::put(&tried));
            self.undone.insert(tried.key(), tried);
        }
        writes.push(self.set(cluster, name, change.previous.clone()));
        writes
    }

    fn blocked_catch_ups(change: &PidsChange) -> CatchUpScope<'_> {
        match (&change.config, &change.cluster) {
            (None, _) => CatchUpScope::NoOthers,
            (Some(_), Some(cluster)) => CatchUpScope::Cluster(cluster),
            (Some(_), None) => CatchUpScope::Fleet,
        }
    }

    /// A limit changes only by an order, and the gate notices an order that it does not know.
    fn has_diverged(&self, _: &Node, _: &Facts) -> bool {
        false
    }

    fn reconcile(&mut self, gate: &Gate, node: &Node, is_news: bool) -> Vec<Update> {
        let mut updates = Vec::new();
        if !node.record.is_ahead_in(RESOURCE) {
            return updates;
        }
        if is_news {
            updates.extend(self.adopt_limit(gate, node).map(Update::Store));
        }
        if !node.record.in_unknown_step && reported_limit(node) == self.configs.limit_for(node) {
            updates.push(Update::Decide(Event::Reconcile(node.record.id.clone(), RESOURCE).into()));
        }
        updates
    }

    fn catch_up(&self, gate: &Gate, node: &Node) -> Option<Proposal> {
        plan::catch_up(gate, node, &self.configs, self.step_deadline)
    }

    fn fill_in_reply(&self, _: &Gate, _: &Node, _: &mut SyncReply) {}

    /// A node that keeps its own limit holds up no other.
    fn divergence_problem(&self, _: &Node) -> Option<String> {
        None
    }

    fn problem(&self, node: &Node) -> Option<String> {
        let facts = &node.record.facts.as_ref()?.pids;
        let wanted = self.configs.limit_for(node);
        if facts.withdrawn {
            return Some(
                "its kubelet would not start with the pod PID limit, and has its old configuration back"
                    .into(),
            );
        }
        (!facts.is_at(wanted) && node.record.runs.is_empty()).then(|| {
            let why = match node.record.is_ahead_in(RESOURCE) {
                true => "it keeps what a change that the store does not hold gave it, until a `kubeletconfig` change covers it",
                false => facts.problem.as_deref().or(facts.failure.as_deref()).unwrap_or("see its last rollout"),
            };
            format!("it does not have the pod PID limit that its config asks for: {why}")
        })
    }

    /// The limit needs nothing of the cluster's API. A plan warns of a KubeletConfig that it would outrank.
    async fn diagnose(_: &Objects, _: &[DiagnosedNode]) -> Vec<Check> {
        Vec::new()
    }

    /// A pool that went away would take its limit off running pods unasked.
    fn check_pool_removal(&self, is_removed: &dyn Fn(&PoolName) -> bool) -> Result<(), Refusal> {
        for config in self.configs.all() {
            if let Some(pool) = config.pools.iter().find(|pool| is_removed(pool)) {
                return Err(Refusal::conflict(
                    format!("pool \"{pool}\" has its pod PID limit from the config \"{}\"", config.name),
                    format!(
                        "Give that other pools, or run `sluice kubeletconfig delete {}`.",
                        config.flags()
                    ),
                ));
            }
        }
        Ok(())
    }

    fn gauges(&self, _: &Gate) -> Vec<Gauge> {
        Vec::new()
    }
}
