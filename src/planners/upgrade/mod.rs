//! Plans image-based upgrades. They leave no settings, so no node ever catches up with one.

mod plan;

use std::convert::Infallible;
use std::time::Duration;

use sluice_api::diagnosis::{Check, DiagnosedNode};
use sluice_api::kinds::Facts;
use sluice_api::kinds::upgrade::request::{UpgradePlan, UpgradeRequest};
use sluice_api::kinds::upgrade::{UpgradeAction, UpgradeState, Verb};
use sluice_api::name::{NodeId, PoolName};
use sluice_api::node::Run;
use sluice_api::owner::Item;
use sluice_api::protocol::{Order, SyncReply};
use sluice_api::record::{Snapshot, Write};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_gate::{Gate, Node, Proposal};
use sluice_openshift::objects::Objects;

use crate::planner::{AddedClusters, CatchUpScope, Gauge, Planned, Planner, RequestSummary, Timing, Update};

#[derive(Clone)]
pub struct UpgradePlanner;

impl Planner for UpgradePlanner {
    type Request = UpgradeRequest;
    type Change = UpgradeAction;
    type Action = UpgradeAction;
    type Job = Infallible;
    type Readings = ();
    type SettingsEdit = ();

    const OPERATION_ID: &str = "starts_upgrade";
    const OPERATION_SUMMARY: &str = "Plan or start a stage of an upgrade";

    fn load(_: &mut Snapshot, _: Timing) -> anyhow::Result<Self> {
        Ok(Self)
    }

    fn summarize(request: &UpgradeRequest) -> RequestSummary<'_> {
        RequestSummary {
            is_node_by_node: true,
            action: format!("upgrade {}", request.action.verb),
            target: crate::selection::describe(&request.pools, &request.nodes),
            cluster: None,
            pools: request.pools.iter().collect(),
            named: &request.nodes,
            skipped: &[],
            pacing: request.pacing,
        }
    }

    fn nodes_to_ask<'a>(
        &self,
        gate: &'a Gate,
        request: &UpgradeRequest,
        named: &[NodeId],
    ) -> Result<Vec<&'a Node>, Refusal> {
        plan::select(gate, request, named)
    }

    fn edited_settings(&self, _: &Gate, _: &UpgradeRequest) -> Vec<Item> {
        Vec::new()
    }

    fn choose_clusters(_: &Gate, _: &AddedClusters, _: &Self::Request, (): &mut ()) {}

    async fn read_clusters((): &mut ()) {}

    fn plan(
        &self,
        gate: &Gate,
        request: &UpgradeRequest,
        named: &[NodeId],
        (): &(),
        by: &str,
    ) -> Result<Planned<Self>, Refusal> {
        let (proposal, plan) = plan::plan(gate, request, named, by)?;
        Ok(Planned { lacks_nodes: plan.nodes.is_empty() && !request.failed, proposal, plan, edit: () })
    }

    fn warnings(plan: &mut UpgradePlan) -> &mut Vec<String> {
        &mut plan.warnings
    }

    fn step_deadline(action: &UpgradeAction, asked: Duration, warnings: &mut Vec<String>) -> Duration {
        if action.verb == Verb::Start && action.terms.timeout >= asked {
            warnings
                .push("a node can miss the step deadline while it is still on trial; lower --timeout".into());
        }
        if action.verb == Verb::Soak { asked + action.soak } else { asked }
    }

    fn accept(&mut self, _: &Gate, (): ()) -> Vec<Update> {
        Vec::new()
    }

    fn fill_in_order(&self, _: &Gate, _: &Node, _: &Order, _: &mut UpgradeAction) {}

    async fn run_task(_: &Objects, _: &TaskOrder, job: &Infallible) -> TaskStatus {
        match *job {}
    }

    /// A node has drifted if it has finished its start and is on its way back to the old stateroot, or there already.
    fn drift(&self, action: &UpgradeAction, _: &Node, _: &Run, facts: &Facts) -> Option<String> {
        let state = facts.upgrade.state;
        let is_back =
            matches!(state, UpgradeState::FellBack | UpgradeState::RollingBack | UpgradeState::RolledBack);
        (action.verb == Verb::Start && is_back)
            .then(|| format!("its upgrade is now \"{}\"", state.in_words()))
    }

    fn leave_settings(&mut self, _: &Rollout, _: &UpgradeAction) -> Vec<Write> {
        Vec::new()
    }

    fn blocked_catch_ups(_: &UpgradeAction) -> CatchUpScope<'_> {
        CatchUpScope::NoOthers
    }

    fn has_diverged(&self, _: &Node, _: &Facts) -> bool {
        false
    }

    fn reconcile(&mut self, _: &Gate, _: &Node, _: bool) -> Vec<Update> {
        Vec::new()
    }

    fn catch_up(&self, _: &Gate, _: &Node) -> Option<Proposal> {
        None
    }

    fn fill_in_reply(&self, _: &Gate, _: &Node, _: &mut SyncReply) {}

    fn divergence_problem(&self, _: &Node) -> Option<String> {
        None
    }

    fn problem(&self, node: &Node) -> Option<String> {
        let state = node.record.facts.as_ref()?.upgrade.state;
        state.is_failed().then(|| format!("its upgrade ended as \"{}\"", state.in_words()))
    }

    /// A node checks its own cluster, with the credentials that its upgrade would use.
    async fn diagnose(_: &Objects, _: &[DiagnosedNode]) -> Vec<Check> {
        Vec::new()
    }

    fn check_pool_removal(&self, _: &dyn Fn(&PoolName) -> bool) -> Result<(), Refusal> {
        Ok(())
    }

    fn gauges(&self, _: &Gate) -> Vec<Gauge> {
        Vec::new()
    }
}
