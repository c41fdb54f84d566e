//! This module renders the MachineConfig, and the ConfigMap in which HyperShift takes one.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::files::{AgentInstall, HostFile, units};

/// All of a pool's MachineConfigs share one object in etcd, and a fleet's hub holds copies for each cluster.
const MAX_SIZE: usize = 32 * 1024;
/// This is the newest version that every OpenShift from 4.11 accepts.
const IGNITION_VERSION: &str = "3.2.0";

/// The same input gives the same bytes, so applying it again changes no node.
pub fn render(spec: &AgentInstall) -> Result<Value> {
    let files = spec.files("A MachineConfig owns this file, and editing it degrades the node.", "")?;
    let files: Vec<Value> = files.iter().map(file).collect();
    let units = units().map(|(name, text)| json!({"name": name, "enabled": true, "contents": text}));
    let object = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1",
        "kind": "MachineConfig",
        "metadata": {
            "name": format!("99-{}-sluice", spec.role),
            "labels": {"machineconfiguration.openshift.io/role": spec.role.to_string()},
        },
        "spec": {"config": {
            "ignition": {"version": IGNITION_VERSION},
            "storage": {"files": files},
            "systemd": {"units": units},
        }},
    });
    let size = serde_json::to_string_pretty(&object)?.len().max(serde_saphyr::to_string(&object)?.len());
    ensure!(
        size < MAX_SIZE,
        "the MachineConfig would be {size} bytes, and the limit is 32 KiB\n  \
         Give only the coordinator's own CA in --ca-file, or fewer labels."
    );
    Ok(object)
}

/// A NodePool names this ConfigMap in its `spec.config`.
pub fn for_hypershift(machineconfig: &Value) -> Result<Value> {
    Ok(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": machineconfig["metadata"]["name"]},
        "data": {"config": serde_saphyr::to_string(machineconfig)?},
    }))
}

fn file(HostFile { path, mode, text }: &HostFile) -> Value {
    let source = format!("data:text/plain;charset=utf-8;base64,{}", BASE64_STANDARD.encode(text));
    json!({"path": path, "mode": mode, "overwrite": true, "contents": {"source": source}})
}
