//! This module says how far the pools' MachineDeployments have come towards the topology.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use sluice_openshift::capi::{ClusterApi, ReplicaCounts};
use sluice_openshift::resources::cluster_api::{NodePool, Topology};

#[derive(Serialize)]
pub struct PoolStatus {
    pub name: String,
    pub namespace: String,
    pub phase: String,
    /// The topology asks for this many replicas. A pool that is left to an autoscaler has no figure.
    pub desired: Option<u64>,
    pub replicas: u64,
    pub ready: u64,
    pub updated: u64,
    pub unavailable: u64,
}

#[derive(Debug, PartialEq)]
pub enum NodePoolProgress {
    Done,
    Waiting(String),
    Failed(&'static str),
}

pub struct TopologyStatus {
    pub(super) topology: Topology,
    pub(super) unreconciled: Option<String>,
    pub(super) deployments: BTreeMap<String, ReplicaCounts>,
}

impl TopologyStatus {
    /// The Cluster is read first, so the MachineDeployments are no older than what it says of them.
    pub async fn read(api: &ClusterApi) -> Result<Self> {
        let cluster = api.cluster().await?;
        let deployments = api.deployments().await?;
        Ok(Self { topology: cluster.topology, unreconciled: cluster.unreconciled, deployments })
    }

    /// The pools are in the topology's order.
    pub fn pools(&self, namespace: &str) -> Vec<PoolStatus> {
        let status = |pool: &NodePool| {
            let name = pool.name.as_deref().unwrap_or_default();
            let ReplicaCounts { phase, replicas, ready, updated, unavailable, .. } =
                self.deployments.get(name).cloned().unwrap_or_default();
            PoolStatus {
                name: name.into(),
                namespace: namespace.into(),
                phase: phase.unwrap_or("Pending".into()),
                desired: replicas_of(pool),
                replicas,
                ready,
                updated,
                unavailable,
            }
        };
        self.topology.pools().iter().map(status).collect()
    }

    pub fn progress_of_set(&self, name: &str) -> NodePoolProgress {
        let Some(pool) = self.topology.pool(name) else {
            return NodePoolProgress::Failed("someone has deleted it");
        };
        // Until the topology is reconciled, the MachineDeployment may look settled only because nothing has reached it.
        if let Some(why) = &self.unreconciled {
            return NodePoolProgress::Waiting(format!("waiting for the topology controller: {why}"));
        }
        let Some(deployment) = self.deployments.get(name) else {
            return NodePoolProgress::Waiting("waiting for its MachineDeployment".into());
        };
        let ReplicaCounts { phase, is_observed, desired, replicas, ready, updated, .. } = deployment;
        if !is_observed || replicas_of(pool).is_some_and(|wanted| wanted != *desired) {
            NodePoolProgress::Waiting("waiting for its MachineDeployment to take up the change".into())
        } else if [replicas, ready, updated] == [desired; 3] {
            NodePoolProgress::Done
        } else if phase.as_deref() == Some("Failed") {
            NodePoolProgress::Failed("its MachineDeployment has failed")
        } else {
            NodePoolProgress::Waiting(format!(
                "{ready} of {desired} ready, {updated} updated, {replicas} in all"
            ))
        }
    }

    pub fn progress_of_delete(&self, name: &str) -> NodePoolProgress {
        match (self.topology.pool(name), self.deployments.get(name)) {
            (Some(_), _) => NodePoolProgress::Failed("someone has created it again"),
            (None, Some(deployment)) => NodePoolProgress::Waiting(format!("{} left", deployment.replicas)),
            (None, None) => NodePoolProgress::Done,
        }
    }
}

fn replicas_of(pool: &NodePool) -> Option<u64> {
    pool.replicas?.try_into().ok()
}
