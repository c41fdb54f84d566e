//! This module reads a Node, and makes the few changes that Sluice makes to one.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Event, Node};
use kube::api::{Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use sluice_api::cluster::{ObservedNode, Unavailable};
use sluice_api::name::{Labels, NodeName};
use sluice_api::trust::Fingerprint;

use crate::access::ask;

const KEY: &str = "sluice/key-fingerprint";
/// This annotation is set in the same write as the cordon, so no crash can hide whose cordon it is.
const CORDONED: &str = "sluice/cordoned";
const MCO: &str = "machineconfiguration.openshift.io";

/// The result has no pools, since a Node alone does not say which it is in.
pub(crate) fn observe(node: &Node) -> ObservedNode {
    let annotations = node.annotations();
    let mco = |key: &str| annotations.get(&format!("{MCO}/{key}"));
    let conditions = node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let is =
        |kind: &str| conditions.iter().any(|condition| condition.type_ == kind && condition.status == "True");
    let cordoned_by_sluice = annotations.contains_key(CORDONED);
    let unavailable =
        if mco("currentConfig") != mco("desiredConfig") || mco("state").is_some_and(|it| it == "Working") {
            Some(Unavailable::Updating)
        } else if !is("Ready") || is("NetworkUnavailable") {
            Some(Unavailable::NotReady)
        } else {
            // Sluice's own cordon is counted by the drain that made it.
            (is_cordoned(node) && !cordoned_by_sluice).then_some(Unavailable::Cordoned)
        };
    let labels = Labels::from_node(node.labels());
    ObservedNode {
        pools: Vec::new(),
        control_plane: labels.has_control_plane_role(),
        unavailable,
        cordoned_by_sluice,
        schedulable: !is_cordoned(node),
        boot_id: node.status.iter().flat_map(|it| &it.node_info).map(|it| it.boot_id.as_str()).collect(),
        key: annotations.get(KEY).and_then(|key| key.parse().ok()),
        labels,
    }
}

fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true)
}

/// The answer is not parsed, which keeps the large parser of a Node out of the node's program.
async fn patch(client: &Client, name: &NodeName, patch: Value) -> Result<()> {
    let request = Request::new("/api/v1/nodes").patch(
        &name.to_string(),
        &PatchParams::default(),
        &Patch::Merge(&patch),
    )?;
    ask(client.request_text(request)).await.map(drop)
}

/// A kubelet may write only its own Node, so the annotation proves whose key it is.
pub async fn publish_key(client: &Client, name: &NodeName, key: Fingerprint) -> Result<()> {
    let annotate = json!({"metadata": {"annotations": {KEY: key}}});
    patch(client, name, annotate).await.with_context(|| format!("cannot put the key on Node {name}"))
}

/// Someone else's cordon is neither taken over nor lifted. A Node that is gone needs no change.
pub async fn set_cordon(client: &Client, name: &NodeName, on: bool) -> Result<()> {
    let Some(node) = ask(Api::<Node>::all(client.clone()).get_opt(&name.to_string())).await? else {
        return Ok(());
    };
    let is_needed = if on { !is_cordoned(&node) } else { node.annotations().contains_key(CORDONED) };
    if !is_needed {
        return Ok(());
    }
    let mut change = json!({
        // The write fails if anyone has changed the Node since it was read.
        "metadata": {"resourceVersion": node.resource_version(), "annotations": {CORDONED: on.then_some("true")}},
    });
    // On a node that is updating, the Machine Config Operator has taken the cordon over, and will lift it itself.
    if on || observe(&node).unavailable != Some(Unavailable::Updating) {
        change["spec"] = json!({"unschedulable": on.then_some(true)});
    }
    patch(client, name, change).await
}

#[derive(Debug, Clone)]
pub struct NodeEvent {
    pub node: NodeName,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

pub async fn record_event(client: &Client, node_event: &NodeEvent) -> Result<()> {
    let now = format!("{:.0}", jiff::Timestamp::now());
    let event: Event = serde_json::from_value(json!({
        "metadata": {"generateName": "sluice-"},
        // The kubelet too uses the name as the uid, and `oc describe node` looks for that.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node_event.node, "uid": node_event.node},
        "type": if node_event.is_warning { "Warning" } else { "Normal" },
        "reason": node_event.reason,
        "message": node_event.message.chars().take(1000).collect::<String>(),
        "source": {"component": "sluice"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }))?;
    ask(Api::<Event>::namespaced(client.clone(), "default").create(&PostParams::default(), &event))
        .await
        .map(drop)
}
