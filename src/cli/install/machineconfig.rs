//! This module renders the MachineConfig. It names no cluster and no node, so one serves a whole fleet.

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use sluice_api::name::Labels;
use sluice_client::Endpoint;
use sluice_host::install::{BINARY, CA, CONFIG, PACKAGED_BINARY, SCRIPT, SETTINGS, UNITS};

use super::input::{Checksum, Image, PoolRole};

/// All of a pool's MachineConfigs share one object in etcd, and a fleet's hub holds copies for each cluster.
const MAX_SIZE: usize = 32 * 1024;
/// This is the newest version that every OpenShift from 4.11 accepts.
const IGNITION_VERSION: &str = "3.2.0";

pub struct AgentInstall {
    pub role: PoolRole,
    pub image: Image,
    pub sha256: Option<Checksum>,
    pub coordinators: Vec<Endpoint>,
    pub ca: String,
    pub labels: Labels,
}

#[derive(Serialize)]
struct AgentConfig<'a> {
    coordinators: &'a [Endpoint],
    ca_file: &'a str,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: &'a Labels,
}

/// The same input gives the same bytes, so applying it again changes no node.
pub fn render(spec: &AgentInstall) -> Result<Value> {
    // In a cluster that has not been added, nothing else tells the coordinator which nodes are the control plane.
    let role = if spec.role.to_string() == "master" { "node-role.kubernetes.io/master=" } else { "" };
    let labels = role.parse().and_then(|role| spec.labels.edited(&role, &[])).map_err(anyhow::Error::msg)?;
    let config = AgentConfig { coordinators: &spec.coordinators, ca_file: CA, labels: &labels };
    let config = format!(
        "# A MachineConfig owns this file, and editing it degrades the node. Add files to agent.toml.d instead.\n{}",
        toml::to_string(&config)?
    );
    let sha256 = spec.sha256.as_ref().map(|sum| format!("SHA256={sum}\n")).unwrap_or_default();
    let files = [
        file(CONFIG, 0o644, &config),
        file(CA, 0o644, &spec.ca),
        file(SETTINGS, 0o644, &format!("IMAGE={}\n{sha256}", spec.image)),
        file(SCRIPT, 0o755, include_str!("../../../systemd/sluice-install")),
    ];
    let units = UNITS.map(
        |(name, text)| json!({"name": name, "enabled": true, "contents": text.replace(PACKAGED_BINARY, BINARY)}),
    );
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

fn file(path: &str, mode: u32, text: &str) -> Value {
    let source = format!("data:text/plain;charset=utf-8;base64,{}", BASE64_STANDARD.encode(text));
    json!({"path": path, "mode": mode, "overwrite": true, "contents": {"source": source}})
}
