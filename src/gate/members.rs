//! Keeps track of which nodes and pools exist, and of which node is in which pool.

use std::collections::BTreeMap;

use sluice_api::name::{ClusterName, Labels, NodeId, PoolName, RolloutId};
use sluice_api::node::{NodeRecord, Presence, Run, RunState};
use sluice_api::pool::{Pause, Pool};
use sluice_api::refusal::Refusal;

use crate::edit::align_runs;
use crate::event::Write;
use crate::node::Node;
use crate::state::Gate;

impl Gate {
    /// Orders the nodes' pools by name. The control plane comes late, since a surprise is cheaper on a worker, and the
    /// coordinator's own pool comes last.
    pub fn default_pool_order<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Vec<PoolName> {
        let mut ranks: BTreeMap<&PoolName, (bool, bool)> = BTreeMap::new();
        for (node, pool) in nodes.filter_map(|node| Some((node, node.pools.first()?))) {
            let rank = ranks.entry(pool).or_default();
            *rank = (self.host() == Some(&node.record.id), node.record.is_control_plane()).max(*rank);
        }
        let mut pools: Vec<&PoolName> = ranks.keys().copied().collect();
        pools.sort_by_key(|pool| ranks.get(pool));
        pools.into_iter().cloned().collect()
    }

    /// Within a cluster, `worker` also names the pool `CLUSTER/worker`.
    pub fn resolve_pools(
        &self,
        cluster: Option<&ClusterName>,
        names: &[PoolName],
    ) -> Result<Vec<PoolName>, Refusal> {
        let resolve = |name: &PoolName| {
            let own = cluster
                .and_then(|cluster| format!("{cluster}/{name}").parse().ok())
                .and_then(|own| self.pools.get(&own));
            Ok(self.pool(name).or_else(|unknown| own.ok_or(unknown))?.name.clone())
        };
        names.iter().map(resolve).collect()
    }

    pub(super) fn insert(&mut self, record: NodeRecord) {
        let node = Node {
            pools: self.pools_of(&record.labels, &record.cluster_pools),
            presence: Presence::Unknown,
            is_resting: false,
            is_busy: false,
            unavailable: self.observed_node(&record.id).and_then(|seen| seen.unavailable),
            ready_in: None,
            is_unobserved: self.check_cluster_api(&record.id.cluster).is_err(),
            is_deleted: false,
            drain_obstacle: None,
            run_status: BTreeMap::new(),
            record,
        };
        self.index.add(&node);
        self.nodes.insert(node.record.id.clone(), node.into());
    }

    pub fn check_name_free(&self, id: &NodeId) -> Result<(), Refusal> {
        if self.nodes.contains_key(id) {
            return Err(Refusal::conflict(
                format!("node {id} is already enrolled with another key"),
                format!("If this machine replaces it, run `sluice node remove {id}` first."),
            ));
        }
        Ok(())
    }

    pub(super) fn join(&mut self, mut record: NodeRecord) -> Result<(), Refusal> {
        self.check_name_free(&record.id)?;
        if let Some(seen) = self.observed_node(&record.id) {
            (record.cluster_pools, record.control_plane) = (seen.pools.clone(), seen.control_plane);
        }
        self.count_agentless(&record.id, false);
        let pool = self.pools_of(&record.labels, &record.cluster_pools).swap_remove(0);
        let open = self.index.open_rollouts().filter_map(|id| self.rollouts.get(&id));
        let joined: Vec<(RolloutId, bool)> = open
            .filter(|rollout| rollout.claim.clusters.contains(&record.id.cluster))
            .map(|rollout| (rollout.id, rollout.pools.contains(&pool) || rollout.steps().next().is_none()))
            .collect();
        for (id, knows_pool) in joined {
            if !knows_pool {
                self.edit_rollout(id, |rollout| rollout.pools.push(pool.clone()));
            }
            record
                .runs
                .insert(id, Run { joined_late: true, ..Run::new(pool.clone(), RunState::Active) }.into());
        }
        align_runs(&mut record, &self.rollouts, self.keep_history);
        self.writes
            .push(Write::Node { record: record.clone().into(), has_new_facts: record.facts.is_some() });
        self.wake_for(&record);
        let id = record.id.clone();
        self.insert(record);
        self.apply_observation(&id);
        Ok(())
    }

    pub(super) fn relabel(&mut self, id: &NodeId, labels: Labels) -> Result<(), Refusal> {
        let pools = self.pools_of(&labels, &self.node(id)?.record.cluster_pools);
        self.edit(id, |node| {
            node.pools = pools;
            node.record.labels = labels;
        });
        Ok(())
    }

    pub(super) fn remove(&mut self, id: &NodeId) -> Result<(), Refusal> {
        let node = self.nodes.remove(id).ok_or_else(|| Refusal::unknown("node", id))?;
        self.index.remove(&node);
        self.count_agentless(id, true);
        self.wake_for(&node.record);
        self.writes.push(Write::NodeRemoved(id.clone()));
        Ok(())
    }

    pub(super) fn set_pool(&mut self, pool: Pool) {
        self.writes.push(Write::Pool(pool.clone()));
        let old = self.pools.insert(pool.name.clone(), pool.clone());
        if old.as_ref().is_none_or(|old| old.selector != pool.selector) {
            old.iter().for_each(|old| self.selectors.mark(old, false));
            self.selectors.mark(&pool, true);
            self.regroup(&pool);
        }
        self.wake_all();
    }

    pub(super) fn delete_pool(&mut self, name: &PoolName) -> Result<(), Refusal> {
        if let Some(cluster) = &self.pool(name)?.cluster {
            let hint = format!("Delete it there, or run `sluice cluster remove {cluster}`.");
            return Err(Refusal::invalid(
                format!("pool \"{name}\" is taken from cluster \"{cluster}\""),
                hint,
            ));
        }
        if *name == PoolName::fallback() {
            return Err(Refusal::invalid(
                "pool \"default\" cannot be deleted: it holds the nodes that no other pool selects",
                "Give those nodes a pool with `sluice pool set`, and it will be empty.",
            ));
        }
        let mut open = self.index.open_rollouts().filter_map(|id| self.rollouts.get(&id));
        if let Some(id) = open.find(|rollout| rollout.pools.contains(name)).map(|rollout| rollout.id) {
            return Err(Refusal::conflict(
                format!("pool \"{name}\" is part of rollout {id}"),
                format!("Let it finish, or run `sluice rollout abort {id}`."),
            ));
        }
        drop(open);
        self.writes.push(Write::PoolRemoved(name.clone()));
        if let Some(pool) = self.pools.remove(name) {
            self.selectors.mark(&pool, false);
            self.regroup(&pool);
        }
        self.wake_all();
        Ok(())
    }

    /// Moves the nodes that were in the pool, or that it selects now.
    fn regroup(&mut self, pool: &Pool) {
        let moved: Vec<(NodeId, Vec<PoolName>)> = self
            .nodes
            .values()
            .filter(|node| node.pools.contains(&pool.name) || pool.selector.selects(&node.record.labels))
            .map(|node| (node, self.pools_of(&node.record.labels, &node.record.cluster_pools)))
            .filter(|(node, pools)| node.pools != *pools)
            .map(|(node, pools)| (node.record.id.clone(), pools))
            .collect();
        for (id, pools) in moved {
            self.edit(&id, |node| node.pools = pools);
        }
    }

    /// The pause is written first, so a crash in between can only repeat it.
    pub(super) fn pause_for(&mut self, id: RolloutId, name: &PoolName) {
        let Some((rollout, pool)) = self.rollouts.get(&id).zip(self.pools.get(name)) else { return };
        let reason = Some(format!("its turn has come in rollout {id}"));
        let pause = Some(Pause { by: rollout.started_by.clone(), reason, at: self.now });
        self.set_pool(Pool { pause, ..pool.clone() });
        self.edit_rollout(id, |rollout| rollout.pause_before.retain(|pool| pool != name));
    }
}
