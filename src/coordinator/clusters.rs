//! Adds, observes and removes clusters.

use sluice_api::admin::ClusterView;
use sluice_api::cluster::{ClusterRecord, Observation, ObservedPool};
use sluice_api::name::ClusterName;
use sluice_api::record::Write;
use sluice_api::refusal::Refusal;
use sluice_gate::Event;

use crate::state::State;

impl State {
    /// Adding a cluster again replaces its credentials.
    pub fn add_cluster(&mut self, record: ClusterRecord, seen: Observation) -> Result<(), Refusal> {
        self.writes.push(Write::put(&record));
        self.clusters.records.insert(record.name.clone(), record.clone());
        self.clusters.is_published = false;
        self.observe_cluster(&record, Ok(seen))
    }

    /// Takes in what a cluster's controller has read. News from a controller whose record has been replaced or removed is dropped.
    pub fn observe_cluster(
        &mut self,
        record: &ClusterRecord,
        seen: Result<Observation, String>,
    ) -> Result<(), Refusal> {
        let name = &record.name;
        if self.clusters.records.get(name) != Some(record) {
            return Ok(());
        }
        let status = self.gate.cluster_status(name);
        match seen.map(|seen| self.with_empty_node_pools(record, seen)) {
            Ok(seen) if status.is_some_and(|status| status.problem.is_none() && status.seen == seen) => {
                Ok(())
            }
            Ok(seen) => {
                self.decide(Event::Observe(name.clone(), seen))?;
                self.prompt_catch_ups(Some(name));
                Ok(())
            }
            Err(problem) => {
                if status.is_none_or(|status| status.problem.as_ref() != Some(&problem)) {
                    tracing::warn!("cannot read the API of cluster {name}: {problem}");
                }
                self.decide(Event::ClusterUnreachable(name.clone(), problem))
            }
        }
    }

    /// A NodePool shows only in its nodes' labels, and must not lose its pause or its windows while it has no nodes.
    fn with_empty_node_pools(&self, record: &ClusterRecord, mut seen: Observation) -> Observation {
        if record.hypershift {
            let known = self.gate.pools().filter(|pool| pool.cluster.as_ref() == Some(&record.name));
            seen.pools.extend(known.map(|pool| ObservedPool::named(pool.name.clone())));
            seen.pools.sort_by(|a, b| a.name.cmp(&b.name));
            seen.pools.dedup();
        }
        seen
    }

    pub fn remove_cluster(&mut self, name: &ClusterName) -> Result<ClusterView, Refusal> {
        let view = self.cluster_view(name)?;
        if let Some(node) = self.gate.cluster(name).find(|node| node.record.drain.is_some()) {
            return Err(Refusal::conflict(
                format!("node {} is drained, and only this cluster's API can uncordon it", node.record.id),
                "Let its rollout finish or abort it, or remove the node with `sluice node remove`.",
            ));
        }
        if let Some(id) = self.gate.claimant(name) {
            return Err(Refusal::conflict(
                format!("rollout {id} has work left in cluster \"{name}\", which only its API can do"),
                format!(
                    "Let it finish or abort it. If the cluster is gone for good: sluice rollout skip {id} {name}"
                ),
            ));
        }
        self.planners.check_pool_removal(&|pool| {
            self.gate.pool(pool).is_ok_and(|it| it.cluster.as_ref() == Some(name))
        })?;
        self.decide(Event::ForgetCluster(name.clone()))?;
        self.writes.push(Write::delete::<ClusterRecord>(name));
        self.clusters.records.remove(name);
        self.clusters.is_published = false;
        Ok(view)
    }

    pub fn cluster_view(&self, name: &ClusterName) -> Result<ClusterView, Refusal> {
        let (record, status) = self
            .clusters
            .records
            .get(name)
            .zip(self.gate.cluster_status(name))
            .ok_or_else(|| Refusal::unknown("cluster", name))?;
        Ok(ClusterView {
            name: name.clone(),
            connected: status.problem.is_none(),
            problem: status.problem.clone(),
            nodes: status.seen.nodes.len(),
            without_agent: self.gate.nodes_without_agent(name).into_iter().map(|id| id.name).collect(),
            pools: status.seen.pools.iter().map(|pool| pool.name.clone()).collect(),
            added_at: record.added_at,
            warnings: Vec::new(),
        })
    }
}
