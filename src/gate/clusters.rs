//! Takes in what clusters' own APIs say: their pools, the nodes that are unavailable, and the nodes that have no agent.

use std::collections::BTreeSet;

use jiff::Timestamp;
use sluice_api::cluster::{Observation, ObservedNode, ObservedPool, Unavailable};
use sluice_api::name::{ClusterName, NodeId, PoolName};
use sluice_api::node::RunState;
use sluice_api::pool::{Pause, Pool};

use crate::event::Write;
use crate::state::{ClusterStatus, Gate};

/// While a rollout holds a MachineConfigPool, a pause that it had already lives on as Sluice's own. That way
/// `pool resume` lifts it, and nobody has to unpause the pool out of turn.
fn carried_pause(old: &Pool, seen: &ObservedPool, at: Timestamp) -> Option<Pause> {
    const BY: &str = "its cluster";
    match &old.pause {
        Some(pause) if pause.by == BY && !seen.is_held => None,
        None if old.paused_in_cluster && seen.is_held && !seen.paused => {
            let reason = Some("its MachineConfigPool was paused, and the rollout now holds that".into());
            Some(Pause { by: BY.into(), reason, at })
        }
        pause => pause.clone(),
    }
}

impl Gate {
    /// A Node with no agent still belongs to its pool, and takes a slot when it is unavailable.
    pub(super) fn count_agentless(&mut self, id: &NodeId, present: bool) {
        if let Some(seen) = self.clusters.get(&id.cluster).and_then(|status| status.seen.nodes.get(&id.name))
        {
            self.index.count_agentless(id, seen, present);
        }
    }

    pub(super) fn note_api_unreachable(&mut self, cluster: ClusterName, problem: String) {
        self.wake_cluster(&cluster);
        let ids: Vec<NodeId> = self.cluster(&cluster).map(|node| node.record.id.clone()).collect();
        ids.iter().for_each(|id| self.edit(id, |node| node.is_unobserved = true));
        self.clusters.entry(cluster).or_default().problem = Some(problem);
    }

    pub(super) fn forget_cluster(&mut self, cluster: &ClusterName) {
        self.observe(cluster, Observation::default());
        self.clusters.remove(cluster);
    }

    pub(super) fn observe(&mut self, cluster: &ClusterName, seen: Observation) {
        for seen in &seen.pools {
            let fresh = || Pool { cluster: Some(cluster.clone()), ..Pool::new(seen.name.clone()) };
            let old = self.pools.get(&seen.name).cloned().unwrap_or_else(fresh);
            let max_unavailable = seen.max_unavailable.unwrap_or(old.max_unavailable);
            let pause = carried_pause(&old, seen, self.now);
            let pool = Pool { max_unavailable, paused_in_cluster: seen.paused, pause, ..old };
            // A pool of the same name that was set by hand wins.
            if pool.cluster.is_some() && self.pools.get(&pool.name) != Some(&pool) {
                self.writes.push(Write::Pool(pool.clone()));
                self.pools.insert(pool.name.clone(), pool);
                self.wake_all();
            }
        }
        let live: BTreeSet<PoolName> = seen.pools.iter().map(|pool| pool.name.clone()).collect();

        self.nodes_without_agent(cluster).iter().for_each(|id| self.count_agentless(id, false));
        self.clusters.insert(cluster.clone(), ClusterStatus { seen, problem: None });
        self.nodes_without_agent(cluster).iter().for_each(|id| self.count_agentless(id, true));
        let ids: Vec<NodeId> = self.cluster(cluster).map(|node| node.record.id.clone()).collect();
        ids.iter().for_each(|id| self.apply_observation(id));

        let is_gone =
            |name: &PoolName, pool: &mut Pool| pool.cluster.as_ref() == Some(cluster) && !live.contains(name);
        let gone: Vec<Pool> = self.pools.extract_if(.., is_gone).map(|(_, pool)| pool).collect();
        gone.iter().for_each(|pool| self.selectors.mark(pool, false));
        if gone.is_empty() {
            self.wake_cluster(cluster)
        } else {
            self.wake_all()
        }
        self.writes.extend(gone.into_iter().map(|pool| Write::PoolRemoved(pool.name)));
    }

    /// A node's pools and role are stored, so that they hold while the API is away.
    pub(super) fn apply_observation(&mut self, id: &NodeId) {
        let Some(node) = self.nodes.get(id) else { return };
        // An API that lists no Node at all says nothing of this one.
        let has_nodes = self.clusters.get(&id.cluster).is_some_and(|status| !status.seen.nodes.is_empty());
        let is_deleted = has_nodes && self.observed_node(id).is_none();
        let unlisted =
            ObservedNode { control_plane: is_deleted && node.record.control_plane, ..Default::default() };
        let seen = self.observed_node(id).cloned().unwrap_or(unlisted);
        let pools = self.pools_of(&node.record.labels, &seen.pools);
        let is_ready = seen.unavailable != Some(Unavailable::NotReady);
        // A kubelet posts NotReady when it starts, so that is news only in a boot in which it has been Ready.
        let has_become_not_ready = !is_ready && node.ready_in.as_ref() == Some(&seen.boot_id);
        let is_unobserved = self.check_cluster_api(&id.cluster).is_err();
        self.edit(id, |node| {
            (node.pools, node.unavailable) = (pools, seen.unavailable);
            (node.is_deleted, node.is_unobserved) = (is_deleted, is_unobserved);
            node.ready_in = is_ready.then_some(seen.boot_id);
            (node.record.cluster_pools, node.record.control_plane) = (seen.pools, seen.control_plane);
        });
        if has_become_not_ready {
            self.fail_if_unhealthy(id, true);
        }
        self.skip_if_gone(id);
    }

    /// Rollouts go on without a node that has left its cluster. If the change may have killed it, it fails first:
    /// at its disruptive step's deadline, or as unhealthy.
    pub(super) fn skip_if_gone(&mut self, id: &NodeId) {
        let is_gone = self.nodes.get(id).is_some_and(|node| node.is_gone() && !node.is_in_disruptive_step());
        if !is_gone {
            return;
        }
        self.fail_if_unhealthy(id, false);
        self.fail_as_deleted(id);
        self.edit(id, |node| {
            for (rollout, run) in node.record.runs.iter_mut().filter(|(_, run)| run.state == RunState::Active)
            {
                (run.state, run.holds_slot) = (RunState::Skipped, false);
                run.notes.push("it is skipped, since its cluster no longer has such a Node".into());
                node.record.order.take_if(|order| order.rollout == *rollout);
            }
        });
    }
}
