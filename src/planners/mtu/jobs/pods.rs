//! Runs `node.py` once on every node, for clusters that have no agents. The image is ovnkube's, which every node
//! has already.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sluice_api::refusal::some_of;
use sluice_api::task::TaskOrder;
use sluice_openshift::objects::{Objects, items, name, text};
use sluice_openshift::operators::OVN_NAMESPACE;

const LABEL: &str = "sluice/task";
const SECONDS: u32 = 180;

fn collection() -> String {
    format!("/api/v1/namespaces/{OVN_NAMESPACE}/pods")
}

pub async fn remove_all(api: &Objects) -> Result<()> {
    for pod in api.scan(&collection(), LABEL, Some).await? {
        api.delete(&collection(), name(&pod)).await?;
    }
    Ok(())
}

async fn image(api: &Objects) -> Result<Value> {
    let sets = format!("/apis/apps/v1/namespaces/{OVN_NAMESPACE}/daemonsets");
    let set = api.get(&sets, "ovnkube-node").await?;
    let container = items(&set["spec"]["template"]["spec"]["containers"]).next();
    container.map(|it| it["image"].clone()).context("DaemonSet ovnkube-node has no container")
}

fn pod(node: &str, run: &str, image: &Value, arguments: &[String]) -> Value {
    let script = ["python3", "-c", include_str!("node.py")].map(String::from);
    let mounts = [("etc", "/etc"), ("ovs", "/run/openvswitch")];
    json!({
        "metadata": {"generateName": "sluice-mtu-", "labels": {LABEL: run}},
        "spec": {
            "nodeName": node, "hostNetwork": true, "dnsPolicy": "Default", "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never", "activeDeadlineSeconds": SECONDS, "automountServiceAccountToken": false,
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

/// Given each node's arguments, each node's answer or why it has none. Until all have ended, the error says who
/// is awaited.
pub async fn run<T: DeserializeOwned>(
    api: &Objects,
    task_order: &TaskOrder,
    arguments: BTreeMap<String, Vec<String>>,
) -> Result<BTreeMap<String, Result<T, String>>> {
    let run =
        format!("{}-{}", task_order.rollout, task_order.running_since.unwrap_or_default().as_millisecond());
    let mut pods = BTreeMap::new();
    for pod in api.scan(&collection(), LABEL, Some).await? {
        match pod["metadata"]["labels"][LABEL] == run {
            true => drop(pods.insert(text(&pod["spec"]["nodeName"]).to_owned(), pod)),
            false => api.delete(&collection(), name(&pod)).await?,
        }
    }
    let (image, mut answers, mut awaited) = (image(api).await?, BTreeMap::new(), Vec::new());
    for (node, arguments) in arguments {
        let Some(status) = pods.get(&node).map(|pod| &pod["status"]) else {
            api.create(&collection(), &pod(&node, &run, &image, &arguments)).await?;
            awaited.push(node);
            continue;
        };
        let said = text(&status["containerStatuses"][0]["state"]["terminated"]["message"]);
        let last_words = said.lines().next_back().unwrap_or(text(&status["message"]));
        match text(&status["phase"]) {
            phase @ ("Succeeded" | "Failed") => {
                let answer = serde_json::from_str(said).ok().filter(|_| phase == "Succeeded");
                answers.insert(node, answer.ok_or_else(|| format!("its pod failed: {last_words}")));
            }
            _ => awaited.push(node),
        }
    }
    if !awaited.is_empty() {
        bail!("its pods have yet to end on {}", some_of(awaited));
    }
    remove_all(api).await.map(|()| answers)
}
