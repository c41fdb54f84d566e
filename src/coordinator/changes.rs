//! The points at which each kind of change meets the coordinator. A new kind adds an arm to each.

use std::time::Duration;

use humantime::format_duration;
use sluice_api::admin::{ChangeReply, RolloutView};
use sluice_api::kinds::mtu::Strategy;
use sluice_api::kinds::pids::PidsChange;
use sluice_api::kinds::upgrade::Verb;
use sluice_api::kinds::upgrade::request::UpgradeRequest;
use sluice_api::kinds::{Action, Change, Facts};
use sluice_api::name::{ClusterName, NodeId, RolloutName};
use sluice_api::node::Run;
use sluice_api::pacing::Pacing;
use sluice_api::protocol::Order;
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::rollout::{Rollout, Step};
use sluice_api::window;
use sluice_gate::{Event, Node, ORDER_LIFETIME, Proposal};
use sluice_planners::{mtu, pids, upgrade};

use crate::state::State;

/// Leaves room for the rollout's end, in a record that etcd takes in one request.
const MAX_PLAN: usize = 640 << 10;
const LONGEST_WAIT: Duration = Duration::from_hours(30 * 24);

/// Who asks for a rollout, and under which name if it comes from a file.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub by: &'a str,
    pub name: Option<&'a RolloutName>,
}

fn set_deadline(step: &mut Step, deadline: Duration) -> Result<(), Refusal> {
    let least = step.revert_after.map_or(Duration::from_secs(1), |timer| timer + ORDER_LIFETIME);
    if deadline <= least {
        return Err(Refusal::invalid(
            format!("step \"{}\" needs a deadline above {}", step.name, format_duration(least)),
            "Raise --step-deadline, or leave it out.",
        ));
    }
    step.deadline = match &step.action {
        Action::Upgrade(action) if action.verb == Verb::Soak => deadline + action.soak,
        Action::Mtu(action) => deadline + action.connection_wait.unwrap_or_default(),
        _ => deadline,
    };
    Ok(())
}

impl State {
    /// Makes a plan ready to start, and warns of what will hold it up.
    pub fn pace(
        &self,
        proposal: &mut Proposal,
        pacing: Pacing,
        origin: Origin,
    ) -> Result<Vec<String>, Refusal> {
        if pacing.stagger.max(pacing.step_deadline) > Some(LONGEST_WAIT) {
            return Err(Refusal::invalid("a stagger or a step deadline is too long", "The limit is 30d."));
        }
        (proposal.pacing, proposal.name) = (pacing, origin.name.cloned());
        let Proposal { change, claim, phases, pools, .. } = proposal;
        let mut warnings = Vec::new();
        if let Some(deadline) = pacing.step_deadline {
            phases.iter_mut().flat_map(|phase| &mut phase.tasks).for_each(|task| task.deadline = deadline);
            for step in phases.iter_mut().flat_map(|phase| &mut phase.steps) {
                set_deadline(step, deadline)?;
                if matches!(&step.action, Action::Upgrade(it) if it.verb == Verb::Start && it.terms.timeout >= deadline)
                {
                    warnings.push(
                        "a node can miss the step deadline while it is still on trial; lower --timeout"
                            .into(),
                    );
                }
            }
        }
        // A pool is in the record twice, the second time with its counts.
        let size = serde_json::to_vec(&(&change, &claim, &phases, &pools, &pools)).map_or(0, |it| it.len());
        if size + 80 * pools.len() > MAX_PLAN {
            return Err(Refusal::invalid(
                format!(
                    "this rollout names too many clusters or pools: its plan is above {} KiB",
                    MAX_PLAN >> 10
                ),
                "Make the change to some of its pools at a time.",
            ));
        }

        let pools = || pools.iter().filter_map(|name| self.gate.pool(name).ok());
        let steps = phases.iter().flat_map(|phase| &phase.steps);
        let tasks = phases.iter().flat_map(|phase| &phase.tasks).filter(|task| task.pool.is_some());
        let needs = steps
            .filter(|step| step.disruptive)
            .map(sluice_gate::time_needed)
            .chain(tasks.map(|task| task.needs));
        if let Some(needs) = needs.max().filter(|_| !pacing.now) {
            let closed =
                pools().filter(|pool| !pool.windows.is_empty()).filter_map(|pool| match window::next_starts(
                    &pool.windows,
                    self.now,
                    needs,
                ) {
                    Some(starts) if starts.start <= self.now => None,
                    Some(starts) => Some(format!("{} (until {:.0})", pool.name, starts.start)),
                    None => Some(format!("{} (none is as long as {})", pool.name, format_duration(needs))),
                });
            let closed = some_of(closed);
            warnings.extend(
                (!closed.is_empty()).then(|| format!("these pools will wait for a window: {closed}")),
            );
        }
        let guarded = some_of(pools().filter(|pool| pool.require_approval).map(|pool| &pool.name));
        if !guarded.is_empty() && phases.iter().any(|phase| phase.paced) {
            warnings.push(format!("these pools will wait for `sluice rollout approve`: {guarded}"));
        }
        Ok(warnings)
    }

    pub fn start(&mut self, proposal: Proposal) -> Result<RolloutView, Refusal> {
        let id = self.gate.next_rollout_id();
        self.decide(Event::Start(proposal))?;
        Ok(self.gate.rollout_view(self.gate.rollout(id)?))
    }

    pub fn upgrade(
        &mut self,
        request: &UpgradeRequest,
        origin: Origin,
    ) -> Result<ChangeReply<UpgradeRequest>, Refusal> {
        self.find_host()?;
        let named = self.resolve_all(&request.nodes)?;
        let (proposal, mut plan) = upgrade::plan(&self.gate, request, &named, origin.by)?;
        let Some(mut proposal) = proposal else { return Ok(ChangeReply { plan, rollout: None }) };
        plan.warnings.extend(self.pace(&mut proposal, request.pacing, origin)?);
        Ok(ChangeReply { plan, rollout: (!request.dry_run).then(|| self.start(proposal)).transpose()? })
    }

    /// The order with the details that are known only when it is sent.
    pub fn brief(&self, node: &Node, stored: &Order) -> Order {
        let mut order = stored.clone();
        match &mut order.action {
            Action::Mtu(action) => {
                action.peers = mtu::peers::peers(&self.gate, stored, node, action);
                action.inside =
                    action.connection_wait.map(|_| mtu::peers::inside(&self.gate, node)).unwrap_or_default();
                if let Ok(Rollout { change: Change::Mtu(change), .. }) = self.gate.rollout(stored.rollout)
                    && let Some(group) = change.group_of(&node.record.id.cluster)
                {
                    action.clamp = group.clamp.clone();
                }
            }
            Action::Pids(action) => action.limit = self.kubelet_configs.wanted(node),
            Action::Upgrade(_) | Action::Unknown(_) => (),
        }
        order
    }

    /// How the node has left what a finished step gave it, if it has.
    fn drift_from(&self, step: &Step, node: &Node, run: &Run, facts: &Facts) -> Option<String> {
        match &step.action {
            Action::Mtu(action) => mtu::settings::drift(action, &facts.network),
            // A node that changes pools is meant to get another limit.
            Action::Pids(_) => self.pids_drift(node, &facts.pids).filter(|_| node.pool() == Some(&run.pool)),
            Action::Upgrade(action) => upgrade::drift(action, &facts.upgrade),
            Action::Unknown(_) => None,
        }
    }

    /// Called ahead of the report itself, so that the gate lets no pool begin on the strength of a drifted node.
    pub fn note_drift(&mut self, id: &NodeId, facts: &Facts) -> Result<(), Refusal> {
        let (node, mut events) = (self.gate.node(id)?, Vec::new());
        for (rollout, run) in node.record.runs.iter().filter(|(_, run)| !run.undoing) {
            let mut finished = self.gate.rollout(*rollout)?.steps().take(run.position);
            let drift = finished.find_map(|step| self.drift_from(step, node, run, facts));
            if drift.as_ref() != node.drift(*rollout) {
                events.push(Event::Drift(id.clone(), *rollout, drift));
            }
        }
        events.into_iter().try_for_each(|event| self.decide(event))
    }

    /// Called before the rollout's own record is written, since a rollout that has turned or ended does so only once.
    pub fn leave_settings(&mut self, rollout: &Rollout) {
        match &rollout.change {
            Change::Mtu(change) if change.strategy == Strategy::Mco => self.drop_mtu_setting(rollout),
            Change::Mtu(change) if rollout.end.is_some() => self.leave_mtu_setting(rollout, change),
            Change::Pids(change) if rollout.undo.is_some() && rollout.end.is_none() => {
                self.undo_kubelet_config(change)
            }
            Change::Mtu(_) | Change::Pids(_) | Change::Upgrade(_) | Change::Unknown(_) => (),
        }
    }

    /// The one-node rollouts that would bring a node to its settings, and that no other rollout stands in the way of.
    fn catch_ups(&self, node: &Node) -> Vec<Proposal> {
        let cluster = &node.record.id.cluster;
        let proposals = [
            mtu::settings::catch_up(
                &self.gate,
                node,
                self.mtu_settings.get(cluster),
                self.config.mtu_timing(),
            )
            .filter(|_| !self.is_mtu_in_doubt(cluster)),
            pids::plan::catch_up(&self.gate, node, &self.kubelet_configs, self.config.step_deadline),
        ];
        proposals
            .into_iter()
            .flatten()
            .filter(|proposal| self.gate.check_claim(&proposal.claim, [node]).is_ok())
            .collect()
    }

    /// Only on a fresh report, so that a node that has just died gets none.
    pub fn catch_up(&mut self, id: &NodeId) -> Result<(), Refusal> {
        self.catch_ups(self.gate.node(id)?)
            .into_iter()
            .try_for_each(|proposal| self.decide(Event::Start(proposal)))
    }

    /// Asks for that report from the nodes that are behind: the cluster's, or with none, all.
    pub fn call_on_laggards(&mut self, cluster: Option<&ClusterName>) {
        let mut nodes: Vec<&Node> =
            cluster.map_or_else(|| self.gate.nodes().collect(), |it| self.gate.cluster(it).collect());
        nodes.retain(|node| !self.catch_ups(node).is_empty());
        let behind: Vec<NodeId> = nodes.iter().map(|node| node.record.id.clone()).collect();
        behind.iter().for_each(|node| self.sessions.call_on(node));
    }

    /// For the nodes whose catch-ups an ended rollout was holding up.
    pub fn call_on_those_behind(&mut self, ended: &Rollout) {
        ended.claim.clusters.iter().for_each(|cluster| self.call_on_laggards(Some(cluster)));
        if let Change::Pids(PidsChange { cluster, config: Some(_), .. }) = &ended.change {
            self.call_on_laggards(cluster.as_ref());
        }
    }
}
