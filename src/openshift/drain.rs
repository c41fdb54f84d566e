//! This module makes one attempt to evict a node's pods.

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{EvictParams, ListParams};
use kube::{Api, Client, ResourceExt};
use sluice_api::name::NodeName;
use sluice_api::pool::Pool;
use sluice_api::refusal::some_of;

use crate::access::{ask, explain};
use crate::node::set_cordon;

const CONCURRENT_EVICTIONS: usize = 8;

/// Cordons the node and evicts its pods, and succeeds once none is left. Until then the error says what is in the way.
/// While a pod would lose something that its pool does not allow, it neither cordons nor evicts.
pub async fn drain(client: &Client, node: &NodeName, pool: &Pool) -> Result<()> {
    pods_to_evict(client, node, pool).await?;
    set_cordon(client, node, true).await?;
    // A pod may have been scheduled before the cordon.
    let pods = pods_to_evict(client, node, pool).await?;
    let running = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
    let evictions: Vec<_> = running.map(|pod| evict(client, pod)).collect();
    let results: Vec<Result<()>> = stream::iter(evictions).buffered(CONCURRENT_EVICTIONS).collect().await;
    results.into_iter().collect::<Result<()>>()?;
    if !pods.is_empty() {
        bail!("pods are still stopping: {}", some_of(pods.iter().map(full_name)));
    }
    Ok(())
}

async fn pods_to_evict(client: &Client, node: &NodeName, pool: &Pool) -> Result<Vec<Pod>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let mut pods =
        ask(Api::<Pod>::all(client.clone()).list(&on_node)).await.context("cannot list its pods")?.items;
    pods.retain(needs_eviction);
    let guards = [
        (pool.eviction.force, has_no_controller as fn(&Pod) -> bool, "pods with no controller", "--force"),
        (
            pool.eviction.delete_emptydir_data,
            has_empty_dir,
            "pods with emptyDir data",
            "--delete-emptydir-data",
        ),
    ];
    let (mut losses, mut flags) = (Vec::new(), Vec::new());
    for (_, applies, what, flag) in guards.into_iter().filter(|(is_allowed, ..)| !is_allowed) {
        let running = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        let names = some_of(running.filter(|pod| applies(pod)).map(full_name));
        if !names.is_empty() {
            losses.push(format!("{what} ({names})"));
            flags.push(flag);
        }
    }
    ensure!(
        losses.is_empty(),
        "it would lose {}. Move them, or allow it: sluice pool set {} {}",
        losses.join(" and "),
        pool.name,
        flags.join(" ")
    );
    Ok(pods)
}

fn has_no_controller(pod: &Pod) -> bool {
    !pod.owner_references().iter().any(|owner| owner.controller == Some(true))
}

fn has_empty_dir(pod: &Pod) -> bool {
    pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten()).any(|volume| volume.empty_dir.is_some())
}

/// Static pods and those of DaemonSets stay, since they would only come back. Finished pods use nothing.
/// A coordinator with a local volume could not start elsewhere, and so could never lift its own cordon.
fn needs_eviction(pod: &Pod) -> bool {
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
        // Only the error's cause names the disruption budget.
        Err(kube::Error::Api(status)) if status.code == 429 => {
            let cause = status.details.and_then(|details| details.causes.into_iter().next());
            Err(anyhow::anyhow!(cause.map_or(status.message, |cause| cause.message)))
        }
        Err(error) => Err(explain(error)),
    };
    evicted.with_context(|| format!("cannot evict {}", full_name(pod)))
}
