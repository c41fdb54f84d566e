//! One round of evicting a node's pods.

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{EvictParams, ListParams};
use kube::{Api, Client, ResourceExt};

use super::access::{ask, explain};
use crate::model::name::NodeName;
use crate::model::refusal::some_of;

const AT_ONCE: usize = 8;

/// Succeeds once no pod is left to evict. Until then the error says what is in the way.
pub async fn evict_all(client: &Client, node: &NodeName) -> Result<()> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let mut pods =
        ask(Api::<Pod>::all(client.clone()).list(&on_node)).await.context("cannot list its pods")?.items;
    pods.retain(must_go);
    let running = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let evictions: Vec<_> = running.map(|pod| evict(client, pod)).collect();
    let results: Vec<Result<()>> = stream::iter(evictions).buffered(AT_ONCE).collect().await;
    results.into_iter().collect::<Result<()>>()?;
    if !pods.is_empty() {
        bail!("pods are still stopping: {}", some_of(pods.iter().map(full_name)));
    }
    Ok(())
}

/// Static pods and those of DaemonSets would only come back, and finished ones use nothing.
/// A coordinator with a local volume could not start elsewhere, and so could never lift its own cordon.
fn must_go(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    !(pod.annotations().contains_key("kubernetes.io/config.mirror")
        || pod.labels().get("app.kubernetes.io/name").is_some_and(|name| name == "sluice-coordinator")
        || pod
            .owner_references()
            .iter()
            .any(|owner| owner.kind == "DaemonSet" && owner.controller == Some(true))
        || matches!(phase, Some("Succeeded" | "Failed")))
}

fn full_name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

async fn evict(client: &Client, pod: &Pod) -> Result<()> {
    let api = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    let evicted = match ask(async { Ok(api.evict(&pod.name_any(), &EvictParams::default()).await) }).await? {
        Ok(_) => Ok(()),
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        // Only the cause names the disruption budget.
        Err(kube::Error::Api(status)) if status.code == 429 => {
            let cause = status.details.and_then(|details| details.causes.into_iter().next());
            Err(anyhow::anyhow!(cause.map_or(status.message, |cause| cause.message)))
        }
        Err(error) => Err(explain(error)),
    };
    evicted.with_context(|| format!("cannot evict {}", full_name(pod)))
}
