//! This module says how far the pools' MachineDeployments and MachinePools have come towards the topology.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use sluice_openshift::capi::{ClusterApi, ReplicaCounts};
use sluice_openshift::resources::cluster_api::{NodePool, PoolKind, Topology};

#[derive(Serialize)]
pub struct PoolStatus {
    pub name: String,
    pub namespace: String,
    pub kind: PoolKind,
    pub phase: String,
    /// The topology asks for this many replicas. A pool that is left to an autoscaler has no figure.
    pub desired: Option<u64>,
    pub replicas: u64,
    pub ready: u64,
    pub updated: u64,
    pub unavailable: u64,
    /// These conditions are not as in a settled pool.
    pub conditions: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum NodePoolProgress {
    Done,
    Waiting(String),
    Failed(String),
}

pub struct TopologyStatus {
    pub(super) topology: Topology,
    pub(super) unreconciled: Option<String>,
    pub(super) counts: BTreeMap<(PoolKind, String), ReplicaCounts>,
}

impl TopologyStatus {
    /// The Cluster is read first, so the pools' objects are no older than what it says of them. A kind is listed only
    /// if the topology has such pools or it is `wanted`, since a management cluster need not serve MachinePools.
    pub async fn read(api: &ClusterApi, wanted: Option<PoolKind>) -> Result<Self> {
        let (cluster, mut counts) = (api.cluster().await?, BTreeMap::new());
        for kind in PoolKind::ALL {
            if wanted.map_or(!cluster.topology.pools(kind).is_empty(), |it| it == kind) {
                counts.extend(api.counts(kind).await?.into_iter().map(|(name, it)| ((kind, name), it)));
            }
        }
        Ok(Self { topology: cluster.topology, unreconciled: cluster.unreconciled, counts })
    }

    /// The pools are in the topology's order.
    pub fn pools(&self, namespace: &str) -> Vec<PoolStatus> {
        let status = |(kind, pool): (PoolKind, &NodePool)| {
            let name = pool.name.clone().unwrap_or_default();
            let ReplicaCounts { phase, replicas, ready, updated, unavailable, conditions, .. } =
                self.counts.get(&(kind, name.clone())).cloned().unwrap_or_default();
            PoolStatus {
                name,
                namespace: namespace.into(),
                kind,
                phase: phase.unwrap_or("Pending".into()),
                desired: replicas_of(pool),
                replicas,
                ready,
                updated,
                unavailable,
                conditions,
            }
        };
        self.topology.all_pools().map(status).collect()
    }

    pub fn progress_of_set(&self, kind: PoolKind, name: &str) -> NodePoolProgress {
        let Some(pool) = self.topology.pool(kind, name) else {
            return NodePoolProgress::Failed("someone has deleted it".into());
        };
        // Until the topology is reconciled, the pool's object may look settled only because nothing has reached it.
        if let Some(why) = &self.unreconciled {
            return NodePoolProgress::Waiting(format!("waiting for the topology controller: {why}"));
        }
        let Some(counts) = self.counts.get(&(kind, name.into())) else {
            return NodePoolProgress::Waiting(format!("waiting for its {kind}"));
        };
        let ReplicaCounts { phase, is_observed, desired, replicas, ready, updated, .. } = counts;
        if !is_observed || replicas_of(pool).is_some_and(|wanted| wanted != *desired) {
            NodePoolProgress::Waiting(format!("waiting for its {kind} to take up the change"))
        } else if [replicas, ready, updated] == [desired; 3] {
            NodePoolProgress::Done
        } else if phase.as_deref() == Some("Failed") {
            NodePoolProgress::Failed(explained(format!("its {kind} has failed"), counts))
        } else {
            // Current controllers never call a pool failed. Only its conditions say what is wrong with its machines.
            let line = format!("{ready} of {desired} ready, {updated} updated, {replicas} in all");
            NodePoolProgress::Waiting(explained(line, counts))
        }
    }

    pub fn progress_of_delete(&self, kind: PoolKind, name: &str) -> NodePoolProgress {
        match (self.topology.pool(kind, name), self.counts.get(&(kind, name.into()))) {
            (Some(_), _) => NodePoolProgress::Failed("someone has created it again".into()),
            (None, Some(counts)) => {
                NodePoolProgress::Waiting(explained(format!("{} left", counts.replicas), counts))
            }
            (None, None) => NodePoolProgress::Done,
        }
    }
}

fn explained(line: String, counts: &ReplicaCounts) -> String {
    counts.conditions.iter().fold(line, |text, condition| format!("{text}\n  {condition}"))
}

fn replicas_of(pool: &NodePool) -> Option<u64> {
    pool.replicas?.try_into().ok()
}
