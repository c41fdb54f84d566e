//! Shows a principal its own part of the fleet, and keeps its changes within that part.

use sluice_api::admin::{PoolView, RolloutView, Wait};
use sluice_api::name::{NodeId, NodeRef, RolloutId};
use sluice_api::owner::Item;
use sluice_api::pool::Pool;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_api::summary::Summary;
use sluice_planners::{Registered, RequestSummary};

use crate::principal::Principal;
use crate::state::State;

const ELSEWHERE: &str = "the details are outside your scope";

impl State {
    /// A short name need be unique only within the scope.
    pub fn resolve_for(&self, by: &Principal, name: &NodeRef) -> Result<NodeId, Refusal> {
        let is_covered = |id: &NodeId| by.covers_node(&self.gate, id);
        let found = self.find(name, is_covered)?.filter(is_covered);
        by.check(found.is_some() || !by.is_scoped(), format_args!("node \"{name}\""))?;
        found.ok_or_else(|| Refusal::unknown("node", name))
    }

    /// A pool that is shared counts only the nodes that are in scope.
    pub fn pool_view_for(&self, by: &Principal, pool: &Pool) -> PoolView {
        let mut view = self.pool_view(pool);
        if let Some(share) = by.share(&self.gate) {
            let own = share.pools.get(&pool.name).copied().unwrap_or_default();
            (view.nodes, view.unavailable) = (own.nodes, own.unavailable);
        }
        view
    }

    pub fn rollout_for(&self, by: &Principal, id: RolloutId) -> Result<&Rollout, Refusal> {
        let rollout = self.gate.rollout(id)?;
        self.check_seen(by, rollout).map(|()| rollout)
    }

    pub fn check_seen(&self, by: &Principal, rollout: &Rollout) -> Result<(), Refusal> {
        by.check(by.sees_rollout(&self.gate, rollout), format_args!("rollout {}", rollout.id))
    }

    /// Says whether all of the rollout's counts are of nodes in scope. Those of a principal's own rollouts are.
    pub fn is_wholly_seen(&self, by: &Principal, rollout: &Rollout) -> bool {
        rollout.started_by == by.name || by.covers_rollout(&self.gate, rollout)
    }

    pub fn rollout_view_for(&self, by: &Principal, rollout: &Rollout) -> RolloutView {
        let (gate, mut view) = (&self.gate, self.gate.rollout_view(rollout));
        if !by.is_scoped() {
            return view;
        }
        let (progress, has_node) = (&mut view.progress, |id: &NodeId| by.covers_node(gate, id));
        let is_whole = self.is_wholly_seen(by, rollout);
        progress.pools.retain(|pool| is_whole || by.covers_pool(gate, &pool.name));
        progress.failures.retain(|failure| has_node(&failure.node));
        progress.skipped.retain(has_node);
        progress.notes.retain(|note| {
            note.split(':').next().and_then(|it| it.parse().ok()).is_some_and(|id| has_node(&id))
        });
        if let Some(undo) = view.undo.as_mut().filter(|undo| !undo.node.iter().all(has_node)) {
            (undo.reason, undo.node) = (ELSEWHERE.into(), None);
        }
        // A wait can name any node that takes a slot of the rollout's pools.
        if !(is_whole && rollout.pools.iter().all(|pool| by.covers_pool(gate, pool))) {
            let before = view.waiting_for.len();
            let own = Vec::from_iter(progress.pools.iter().flat_map(|pool| {
                [Wait::approval(rollout.id, &pool.name), format!("sluice pool resume {}", pool.name)]
            }));
            view.waiting_for.retain(|wait| wait.command.as_ref().is_some_and(|it| own.contains(it)));
            if view.waiting_for.len() < before {
                view.waiting_for.push(Wait {
                    reason: format!("nodes of a shared pool or rollout; {ELSEWHERE}"),
                    command: None,
                });
            }
        }
        view
    }

    pub fn summary_for(&self, by: &Principal, rollout: &Rollout) -> Option<Summary> {
        let (gate, mut summary) = (&self.gate, self.gate.summary(rollout)?);
        if !self.is_wholly_seen(by, rollout) {
            summary.stages.retain(|row| row.pool.as_ref().is_some_and(|pool| by.covers_pool(gate, pool)));
            // A cause has the words of its first node, and counts others that it does not list.
            summary.causes.retain(|cause| {
                cause.failed + cause.recovered <= cause.nodes.len()
                    && cause.nodes.iter().all(|id| by.covers_node(gate, id))
            });
        }
        Some(summary)
    }

    /// Refuses a request that would plan for a node, or edit a setting, outside the scope.
    pub fn check_request<P: Registered>(&self, by: &Principal, request: &P::Request) -> Result<(), Refusal> {
        if !by.is_scoped() {
            return Ok(());
        }
        let (gate, planner, mut named) = (&self.gate, P::of(&self.planners), Vec::new());
        // The planner's own refusals would describe what the request names.
        let RequestSummary { cluster, pools, named: names, .. } = P::summarize(request);
        cluster.iter().try_for_each(|it| {
            by.check(by.covers_cluster(gate, it), format_args!("cluster \"{it}\", or a node of it,"))
        })?;
        pools.iter().try_for_each(|pool| by.check_pool(gate, pool))?;
        for name in names {
            named.push(self.resolve_for(by, name)?);
            // The planner resolves names over the whole fleet, and its refusal would list the others.
            self.resolve(name).map_err(|_| {
                Refusal::invalid(
                    format!("more than one node is called \"{name}\""),
                    "Write it as CLUSTER/NAME.",
                )
            })?;
        }
        let is_covered = |item: &Item| match item {
            Item::Mtu(cluster) => by.covers_cluster(gate, cluster),
            Item::Kubeletconfig(cluster, _) => by.covers_setting(gate, cluster.as_ref()),
            Item::Pool(_) | Item::Rollout(_) => false,
        };
        by.check(planner.edited_settings(gate, request).iter().all(is_covered), "a setting of this change")?;
        let nodes = planner.nodes_to_ask(gate, request, &named)?;
        by.check(nodes.iter().all(|node| by.covers_node(gate, &node.record.id)), "a node of this change")
    }
}
