//! How far the pools' MachineDeployments have come towards the topology.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use sluice_openshift::capi::{ClusterApi, Deployment};

use crate::topology::pools;
use crate::{items, named};

#[derive(Serialize)]
pub struct PoolStatus {
    pub name: String,
    pub namespace: String,
    pub phase: String,
    /// What the topology asks for. A pool that is left to an autoscaler has no figure.
    pub desired: Option<u64>,
    pub replicas: u64,
    pub ready: u64,
    pub updated: u64,
    pub unavailable: u64,
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    Done,
    Waiting(String),
    Failed(&'static str),
}

pub struct Snapshot {
    pub(super) topology: Value,
    pub(super) unreconciled: Option<String>,
    pub(super) deployments: BTreeMap<String, Deployment>,
}

impl Snapshot {
    /// The Cluster is read first, so the MachineDeployments are no older than what it says of them.
    pub async fn read(api: &ClusterApi) -> Result<Self> {
        let cluster = api.cluster().await?;
        let deployments = api.deployments().await?;
        Ok(Self { topology: cluster.topology, unreconciled: cluster.unreconciled, deployments })
    }

    /// In the topology's order.
    pub fn pools(&self, namespace: &str) -> Vec<PoolStatus> {
        let status = |pool: &Value| {
            let name = pool["name"].as_str().unwrap_or_default();
            let Deployment { phase, replicas, ready, updated, unavailable, .. } =
                self.deployments.get(name).cloned().unwrap_or_default();
            PoolStatus {
                name: name.into(),
                namespace: namespace.into(),
                phase: phase.unwrap_or("Pending".into()),
                desired: pool["replicas"].as_u64(),
                replicas,
                ready,
                updated,
                unavailable,
            }
        };
        items(pools(&self.topology)).iter().map(status).collect()
    }

    pub fn progress_of_set(&self, name: &str) -> Progress {
        let Some(pool) = named(pools(&self.topology), name) else {
            return Progress::Failed("someone has deleted it");
        };
        // Until then, the MachineDeployment may look settled only because nothing has reached it.
        if let Some(why) = &self.unreconciled {
            return Progress::Waiting(format!("waiting for the topology controller: {why}"));
        }
        let Some(deployment) = self.deployments.get(name) else {
            return Progress::Waiting("waiting for its MachineDeployment".into());
        };
        let Deployment { phase, is_observed, desired, replicas, ready, updated, .. } = deployment;
        if !is_observed || pool["replicas"].as_u64().is_some_and(|wanted| wanted != *desired) {
            Progress::Waiting("waiting for its MachineDeployment to take up the change".into())
        } else if [replicas, ready, updated] == [desired; 3] {
            Progress::Done
        } else if phase.as_deref() == Some("Failed") {
            Progress::Failed("its MachineDeployment has failed")
        } else {
            Progress::Waiting(format!("{ready} of {desired} ready, {updated} updated, {replicas} in all"))
        }
    }

    pub fn progress_of_delete(&self, name: &str) -> Progress {
        match (named(pools(&self.topology), name), self.deployments.get(name)) {
            (Some(_), _) => Progress::Failed("someone has created it again"),
            (None, Some(deployment)) => Progress::Waiting(format!("{} left", deployment.replicas)),
            (None, None) => Progress::Done,
        }
    }
}
