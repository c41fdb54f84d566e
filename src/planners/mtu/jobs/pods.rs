//! This module runs `node.py` once on every node of a cluster that has no agents. The pods use ovnkube's image,
//! which every node has already.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sluice_api::refusal::some_of;
use sluice_api::task::TaskOrder;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::Resource;
use sluice_openshift::resources::kubernetes::{DaemonSet, Pod};
use sluice_openshift::resources::network::OVN_NAMESPACE;

const LABEL: &str = "sluice/task";
const DEADLINE_SECONDS: u32 = 180;

pub async fn remove_all(api: &Objects) -> Result<()> {
    let pods = api.namespaced::<Pod>(OVN_NAMESPACE);
    for pod in pods.list_labelled(LABEL).await? {
        pods.delete(pod.name()).await?;
    }
    Ok(())
}

fn manifest(node: &str, run: &str, image: &str, arguments: &[String]) -> Value {
    let script = ["python3", "-c", include_str!("node.py")].map(String::from);
    let mounts = [("etc", "/etc"), ("ovs", "/run/openvswitch"), ("profiles", "/run/NetworkManager")];
    json!({
        "metadata": {"generateName": "sluice-mtu-", "labels": {LABEL: run}},
        "spec": {
            "nodeName": node, "hostNetwork": true, "dnsPolicy": "Default", "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never", "activeDeadlineSeconds": DEADLINE_SECONDS, "automountServiceAccountToken": false,
            "volumes": mounts.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}})),
            "containers": [{
                "name": "main", "image": image, "command": ([&script, arguments].concat()),
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "securityContext": {"privileged": true},
                "volumeMounts": mounts.map(|(name, path)| {
                    json!({"name": name, "mountPath": format!("/host{path}"), "readOnly": true})
                }),
            }],
        },
    })
}

/// Runs the script with each node's arguments, and returns each node's answer or why it has none. Until all pods
/// have ended, the error names the nodes that are awaited.
pub async fn run<T: DeserializeOwned>(
    api: &Objects,
    task_order: &TaskOrder,
    arguments: BTreeMap<String, Vec<String>>,
) -> Result<BTreeMap<String, Result<T, String>>> {
    let run =
        format!("{}-{}", task_order.rollout, task_order.running_since.unwrap_or_default().as_millisecond());
    let (pods, mut started) = (api.namespaced::<Pod>(OVN_NAMESPACE), BTreeMap::new());
    for pod in pods.list_labelled(LABEL).await? {
        match pod.metadata.labels.get(LABEL) == Some(&run) {
            true => drop(started.insert(pod.spec.node_name, pod.status)),
            false => pods.delete(pod.name()).await?,
        }
    }
    let ovnkube = api.namespaced::<DaemonSet>(OVN_NAMESPACE).get("ovnkube-node").await?;
    let image = ovnkube.spec.first_image().context("DaemonSet ovnkube-node has no container")?;
    let (mut answers, mut awaited) = (BTreeMap::new(), Vec::new());
    for (node, arguments) in arguments {
        let Some(status) = started.get(&node) else {
            pods.create(&manifest(&node, &run, image, &arguments)).await?;
            awaited.push(node);
            continue;
        };
        let message = status.container_statuses.first().map_or("", |it| &it.state.terminated.message);
        let last_line = message.lines().next_back().unwrap_or(&status.message);
        match status.phase.as_str() {
            phase @ ("Succeeded" | "Failed") => {
                let answer = serde_json::from_str(message).ok().filter(|_| phase == "Succeeded");
                answers.insert(node, answer.ok_or_else(|| format!("its pod failed: {last_line}")));
            }
            _ => awaited.push(node),
        }
    }
    if !awaited.is_empty() {
        bail!("its pods have yet to end on {}", some_of(awaited));
    }
    remove_all(api).await.map(|()| answers)
}
