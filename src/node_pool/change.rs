//! Reads the Cluster, edits it and writes it back, and starts again if someone else wrote first.

use std::time::Duration;

use anyhow::{Result, ensure};
use backon::{ExponentialBuilder, Retryable};
use serde::Serialize;
use serde_json::Value;
use similar::TextDiff;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_openshift::capi::ClusterApi;

use crate::class::Class;
use crate::topology::{self, Edit};
pub use crate::topology::{Action, Wanted};

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(Duration::from_secs(1))
    .with_max_times(20)
    .with_jitter();

pub enum Change {
    Set(Wanted),
    Delete(String),
}

#[derive(Serialize)]
pub struct Report {
    pub cluster: String,
    pub namespace: String,
    pub pool: String,
    pub action: Action,
    pub dry_run: bool,
    pub warnings: Vec<String>,
    /// A unified diff of the topology as YAML.
    pub diff: String,
}

impl Change {
    /// A dry run goes to the server too, so that its webhooks have their say.
    pub async fn make(&self, api: &ClusterApi, dry_run: bool) -> Result<Report> {
        let is_conflict = |error: &anyhow::Error| {
            error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.kind == RefusalKind::Conflict)
        };
        (|| self.attempt(api, dry_run)).retry(BACKOFF).when(is_conflict).await
    }

    async fn attempt(&self, api: &ClusterApi, dry_run: bool) -> Result<Report> {
        let cluster = api.cluster().await?;
        ensure!(
            !cluster.is_generated,
            "cluster {:?} belongs to a TanzuKubernetesCluster, which would undo the change\n  \
             Edit the nodePools of that object with kubectl.",
            api.name
        );
        let (pool, Edit { mut topology, action, warnings }) = match self {
            Self::Set(wanted) => {
                let (name, object) = api.class(&cluster).await?;
                (&wanted.file.name, topology::set(&cluster.topology, &Class { name, object }, wanted)?)
            }
            Self::Delete(name) => (name, topology::delete(&cluster.topology, name)?),
        };
        if action != Action::Unchanged {
            topology = api.write(&cluster, &topology, dry_run).await?.ok_or(Refusal::conflict(
                format!("cluster {:?} changed under every attempt to write it", api.name),
                "Nothing was changed. Run the command again.",
            ))?;
        }
        Ok(Report {
            cluster: api.name.clone(),
            namespace: api.namespace.clone(),
            pool: pool.clone(),
            action,
            dry_run,
            warnings,
            diff: diff(&cluster.topology, &topology)?,
        })
    }
}

fn diff(before: &Value, after: &Value) -> Result<String> {
    let (before, after) = (serde_saphyr::to_string(before)?, serde_saphyr::to_string(after)?);
    Ok(TextDiff::from_lines(&before, &after).unified_diff().header("topology", "new topology").to_string())
}
