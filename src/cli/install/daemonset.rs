//! This module renders the DaemonSet that installs or removes the host service where MachineConfigs are not allowed.

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sluice_api::trust::Fingerprint;

use super::files::AgentInstall;
use super::pod::{HOST, INSTALL_VARIABLE, TOKEN_VARIABLE};

const NAMESPACE: &str = "sluice-installer";
const ACCOUNT: &str = "installer";

/// Both purposes give the same objects, so applying one replaces the other.
pub fn render(spec: &AgentInstall, is_removal: bool) -> Result<Value> {
    let name = format!("sluice-{}", spec.role);
    let object = |api_version: &str, kind: &str, name: &str, mut fields: Value| {
        (fields["apiVersion"], fields["kind"]) = (api_version.into(), kind.into());
        fields["metadata"] = json!({"name": name, "namespace": NAMESPACE});
        fields
    };
    let privileged = json!({
        "pod-security.kubernetes.io/enforce": "privileged",
        "pod-security.kubernetes.io/audit": "privileged",
        "pod-security.kubernetes.io/warn": "privileged",
        "security.openshift.io/scc.podSecurityLabelSync": "false",
    });
    // The empty selector keeps the cluster's default one from hiding nodes.
    let metadata =
        json!({"name": NAMESPACE, "labels": privileged, "annotations": {"openshift.io/node-selector": ""}});
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:openshift:scc:privileged"},
        "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": NAMESPACE}],
    });
    let token = spec.join_token.as_ref().filter(|_| !is_removal);
    let secret = token.map(|token| {
        object("v1", "Secret", &name, json!({"data": {"token": BASE64_STANDARD.encode(token)}}))
    });
    let mut env = vec![json!({"name": INSTALL_VARIABLE, "value": serde_json::to_string(spec)?})];
    env.extend(token.map(
        |_| json!({"name": TOKEN_VARIABLE, "valueFrom": {"secretKeyRef": {"name": name, "key": "token"}}}),
    ));

    let labels = json!({"app.kubernetes.io/name": "sluice-installer", "app.kubernetes.io/instance": name});
    let resources = json!({"requests": {"cpu": "1m", "memory": "16Mi"}});
    // The work is an init container's, so a pod is ready only when its node is done, and a failure stops the update.
    let pod = json!({
        "serviceAccountName": ACCOUNT,
        "automountServiceAccountToken": false,
        "hostPID": true,
        "hostNetwork": true,
        "nodeSelector": {format!("node-role.kubernetes.io/{}", spec.role): "", "kubernetes.io/os": "linux"},
        "tolerations": [{"operator": "Exists"}],
        "initContainers": [{
            "name": "installer",
            "image": spec.image,
            "args": ["daemonset", if is_removal { "remove" } else { "install" }],
            "env": env,
            "resources": resources,
            "securityContext": {"privileged": true, "runAsUser": 0},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [{"name": "host", "mountPath": HOST, "mountPropagation": "HostToContainer"}],
        }],
        "containers": [{
            "name": "done",
            "image": spec.image,
            "args": ["daemonset", "idle"],
            "resources": resources,
            "securityContext": {"allowPrivilegeEscalation": false, "runAsNonRoot": true, "capabilities": {"drop": ["ALL"]}},
        }],
        "volumes": [{"name": "host", "hostPath": {"path": "/", "type": "Directory"}}],
    });
    // A pod reads the Secret only when it starts, so a new token has to change the template.
    let annotations =
        token.map_or(json!({}), |it| json!({"sluice.io/join-token-hash": Fingerprint::of(it.as_bytes())}));
    let daemonset = json!({"spec": {
        "selector": {"matchLabels": labels},
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "10%"}},
        "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod},
    }});
    let mut items = vec![
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}),
        object("v1", "ServiceAccount", ACCOUNT, json!({})),
        object("rbac.authorization.k8s.io/v1", "RoleBinding", ACCOUNT, binding),
    ];
    items.extend(secret);
    items.push(object("apps/v1", "DaemonSet", &name, daemonset));
    Ok(json!({"apiVersion": "v1", "kind": "List", "items": items}))
}
