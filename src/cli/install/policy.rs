//! This module renders the nodeDisruptionPolicy, without which a changed file or unit reboots the node.

use serde_json::{Value, json};
use sluice_host::install::{CA, CONFIG, INSTALL_UNIT, JOIN_TOKEN, SCRIPT, SETTINGS, UNITS};

/// A fleet's MachineConfig may still hold this file, and taking it away must not reboot the nodes.
const EARLIER_CA: &str = "/etc/sluice/ca.crt";

/// Only the installer is restarted, and it restarts the agent. A restart that fails degrades the node,
/// and the installer's returns at once.
pub fn for_install() -> Value {
    policy(&json!([{"type": "DaemonReload"}, {"type": "Restart", "restart": {"serviceName": INSTALL_UNIT}}]))
}

/// Actions run after the files have changed, and by then there is no installer to restart.
pub fn for_removal() -> Value {
    policy(&json!([{"type": "DaemonReload"}]))
}

fn policy(actions: &Value) -> Value {
    json!({
        "apiVersion": "operator.openshift.io/v1",
        "kind": "MachineConfiguration",
        "metadata": {"name": "cluster"},
        "spec": {"nodeDisruptionPolicy": {
            "files": ([CONFIG, CA, EARLIER_CA, JOIN_TOKEN, SETTINGS, SCRIPT].map(|path| json!({"path": path, "actions": actions}))),
            "units": UNITS.map(|(name, _)| json!({"name": name, "actions": actions})),
        }},
    })
}
