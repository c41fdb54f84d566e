//! This module reads the Cluster, edits it and writes it back, and starts again if someone else wrote first.

use std::time::Duration;

use anyhow::{Result, ensure};
use backon::{ExponentialBuilder, Retryable};
use serde::Serialize;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_openshift::capi::ClusterApi;
use sluice_openshift::resources::cluster_api::{PoolKind, Topology};

use crate::class::Class;
use crate::topology::{self, Edit};
pub use crate::topology::{EditOutcome, NodePoolRequest};

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_secs(1))
    .with_max_times(20)
    .with_jitter();

pub enum PoolChange {
    Set(NodePoolRequest),
    Delete { name: String, machine_pool: bool },
}

#[derive(Serialize)]
pub struct EditReport {
    pub cluster: String,
    pub namespace: String,
    pub pool: String,
    pub kind: PoolKind,
    pub action: EditOutcome,
    pub dry_run: bool,
    pub warnings: Vec<String>,
    /// This is a unified diff of the topology as YAML.
    pub diff: String,
}

impl PoolChange {
    /// A dry run goes to the server too, so that its webhooks have their say.
    pub async fn make(&self, api: &ClusterApi, dry_run: bool) -> Result<EditReport> {
        let is_conflict = |error: &anyhow::Error| {
            error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.kind == RefusalKind::Conflict)
        };
        (|| self.attempt(api, dry_run)).retry(BACKOFF).when(is_conflict).await
    }

    async fn attempt(&self, api: &ClusterApi, dry_run: bool) -> Result<EditReport> {
        let cluster = api.cluster().await?;
        ensure!(
            !cluster.is_generated,
            "cluster {:?} belongs to a TanzuKubernetesCluster, which would undo the change\n  \
             Edit the nodePools of that object with kubectl.",
            api.name
        );
        let (pool, Edit { mut topology, kind, action, warnings }) = match self {
            Self::Set(wanted) => {
                let class = Class(api.class(&cluster.topology).await?);
                (&wanted.file.name, topology::set(&cluster.topology, &class, wanted)?)
            }
            Self::Delete { name, machine_pool } => {
                (name, topology::delete(&cluster.topology, name, *machine_pool)?)
            }
        };
        if action != EditOutcome::Unchanged {
            topology = api.write(&cluster, &topology, dry_run).await?.ok_or(Refusal::conflict(
                format!("cluster {:?} changed under every attempt to write it", api.name),
                "Nothing was changed. Run the command again.",
            ))?;
        }
        Ok(EditReport {
            cluster: api.name.clone(),
            namespace: api.namespace.clone(),
            pool: pool.clone(),
            kind,
            action,
            dry_run,
            warnings,
            diff: diff(&cluster.topology, &topology)?,
        })
    }
}

fn diff(before: &Topology, after: &Topology) -> Result<String> {
    // A JSON value sorts its keys, as kubectl does.
    let yaml = |topology| anyhow::Ok(serde_saphyr::to_string(&serde_json::to_value(topology)?)?);
    let (before, after) = (yaml(before)?, yaml(after)?);
    let mut options = diffy::DiffOptions::new();
    options.set_original_filename("topology").set_modified_filename("new topology");
    let patch = options.create_patch(&before, &after);
    Ok(if patch.hunks().is_empty() { String::new() } else { patch.to_string() })
}
