//! Plans agent updates. They leave no setting: a new node starts from the image that its MachineConfig pins.

use std::convert::Infallible;
use std::time::Duration;

use sluice_api::diagnosis::{Check, DiagnosedNode};
use sluice_api::kinds::agent_update::{
    AgentUpdateAction, AgentUpdateChange, AgentUpdatePlan, AgentUpdateRequest,
};
use sluice_api::kinds::upgrade::ImageRef;
use sluice_api::kinds::{Action, Change, Facts};
use sluice_api::name::{NodeId, PoolName};
use sluice_api::node::Run;
use sluice_api::owner::Item;
use sluice_api::protocol::{Order, SyncReply};
use sluice_api::record::{Snapshot, Write};
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::rollout::{Claim, Phase, Rollout, Step};
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_gate::{Gate, Node, Proposal};
use sluice_openshift::objects::Objects;

use crate::planner::{AddedClusters, CatchUpScope, Gauge, Planned, Planner, RequestSummary, Timing, Update};
use crate::selection;

const RESOURCE: &str = "agent";
/// This covers the 15 minutes that the installer gives a pull, a trial, and the way back.
const DEADLINE: Duration = Duration::from_mins(25);

#[derive(Clone)]
pub struct AgentUpdatePlanner;

fn digest_on(node: &Node) -> Option<&str> {
    node.record.facts.as_ref()?.agent_update.image.as_ref()?.digest()
}

/// A node with no agent cannot be steered, so the step takes a slot like any that is disruptive.
fn step(name: &str, image: Option<ImageRef>) -> Step {
    Step {
        disruptive: true,
        keeps_pods: true,
        ..Step::new(name, Action::AgentUpdate(AgentUpdateAction { image }), DEADLINE)
    }
}

fn propose(
    gate: &Gate,
    request: &AgentUpdateRequest,
    named: &[NodeId],
    by: &str,
) -> Result<(Option<Proposal>, AgentUpdatePlan), Refusal> {
    let digest = request.image.digest().ok_or_else(|| {
        Refusal::invalid(
            "the image is not pinned by digest, so nodes could get different agents",
            "Write it IMAGE@sha256:DIGEST.",
        )
    })?;
    let chosen = AgentUpdatePlanner.nodes_to_ask(gate, request, named)?;
    let (mut taken, unable): (Vec<&Node>, Vec<_>) =
        chosen.into_iter().partition(|node| digest_on(node).is_some());
    let unable = some_of(unable.iter().map(|node| &node.record.id));
    let why = "the agent is too old for this, or Sluice's installer did not put it there";
    if taken.is_empty() && !unable.is_empty() {
        return Err(Refusal::conflict(
            format!("on {unable}, {why}"),
            "Update it through its MachineConfig or its package.",
        ));
    }
    taken.retain(|node| digest_on(node) != Some(digest));
    let plan = AgentUpdatePlan {
        pools: selection::pool_order(gate, &request.pools, &taken),
        nodes: taken.iter().map(|node| node.record.id.clone()).collect(),
        warnings: Vec::from_iter((!unable.is_empty()).then(|| format!("left out, since {why}: {unable}"))),
    };
    let claim = Claim { resource: RESOURCE.into(), clusters: Default::default() };
    gate.check_claim(&claim, taken.iter().copied())?;
    let undo = Phase::new(vec![Step { undoes: Some(0), ..step("restore agent", None) }], Vec::new());
    let phase = Phase {
        paced: true,
        ..Phase::new(vec![step("update agent", Some(request.image.clone()))], vec![undo])
    };
    let change = Change::AgentUpdate(AgentUpdateChange { image: request.image.clone() });
    let proposal = Proposal {
        pools: plan.pools.clone(),
        nodes: plan.nodes.clone(),
        ..Proposal::new(change, claim, vec![phase], by)
    };
    Ok(((!taken.is_empty()).then_some(proposal), plan))
}

impl Planner for AgentUpdatePlanner {
    type Request = AgentUpdateRequest;
    type Change = AgentUpdateChange;
    type Action = AgentUpdateAction;
    type Job = Infallible;
    type Readings = ();
    type SettingsEdit = ();

    const OPERATION_ID: &str = "starts_agent_update";
    const OPERATION_SUMMARY: &str = "Plan or start an update of the agents";

    fn load(_: &mut Snapshot, _: Timing) -> anyhow::Result<Self> {
        Ok(Self)
    }

    fn summarize(request: &AgentUpdateRequest) -> RequestSummary<'_> {
        let AgentUpdateRequest { pools, nodes, pacing, .. } = request;
        RequestSummary {
            is_node_by_node: true,
            action: "agent-update".into(),
            target: selection::describe(pools, nodes),
            cluster: None,
            pools: pools.iter().collect(),
            named: nodes,
            skipped: &[],
            pacing: *pacing,
        }
    }

    fn nodes_to_ask<'a>(
        &self,
        gate: &'a Gate,
        request: &AgentUpdateRequest,
        named: &[NodeId],
    ) -> Result<Vec<&'a Node>, Refusal> {
        if request.pools.is_empty() && named.is_empty() {
            return Err(Refusal::invalid("no nodes were chosen", "Give --pools or --nodes."));
        }
        selection::select(gate, &request.pools, named)
    }

    fn edited_settings(&self, _: &Gate, _: &AgentUpdateRequest) -> Vec<Item> {
        Vec::new()
    }

    fn choose_clusters(_: &Gate, _: &AddedClusters, _: &AgentUpdateRequest, (): &mut ()) {}

    async fn read_clusters((): &mut ()) {}

    fn plan(
        &self,
        gate: &Gate,
        request: &AgentUpdateRequest,
        named: &[NodeId],
        (): &(),
        by: &str,
    ) -> Result<Planned<Self>, Refusal> {
        propose(gate, request, named, by).map(|(proposal, plan)| Planned {
            proposal,
            plan,
            edit: (),
            lacks_nodes: false,
        })
    }

    fn warnings(plan: &mut AgentUpdatePlan) -> &mut Vec<String> {
        &mut plan.warnings
    }

    fn step_deadline(_: &AgentUpdateAction, asked: Duration, _: &mut Vec<String>) -> Duration {
        asked
    }

    fn accept(&mut self, _: &Gate, (): ()) -> Vec<Update> {
        Vec::new()
    }

    fn fill_in_order(&self, _: &Gate, _: &Node, _: &Order, _: &mut AgentUpdateAction) {}

    async fn run_task(_: &Objects, _: &TaskOrder, job: &Infallible) -> TaskStatus {
        match *job {}
    }

    fn drift(&self, action: &AgentUpdateAction, _: &Node, _: &Run, facts: &Facts) -> Option<String> {
        let (wanted, found) = action.image.as_ref().zip(facts.agent_update.image.as_ref())?;
        (wanted.digest() != found.digest()).then(|| format!("its agent is now from {found}"))
    }

    fn leave_settings(&mut self, _: &Rollout, _: &AgentUpdateChange) -> Vec<Write> {
        Vec::new()
    }

    fn blocked_catch_ups(_: &AgentUpdateChange) -> CatchUpScope<'_> {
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

    fn problem(&self, _: &Node) -> Option<String> {
        None
    }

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
