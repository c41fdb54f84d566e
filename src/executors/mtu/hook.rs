//! Keeps an OCI hook that holds each new container until the agent has clamped and resized its pod.
//!
//! The CNI plugin has finished by then, and nothing in the pod has yet sent a packet.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;
use sluice_api::kinds::mtu::Network;
use sluice_api::status::RECONCILED;
use sluice_os::{document, file};

use crate::environment::NetworkConfig;
use crate::journal::Entry;

/// OpenShift's CRI-O watches this folder. It is in memory, so no hook outlives a boot.
pub const HOOKS_DIR: &str = "/run/containers/oci/hooks.d";
/// The hook always succeeds, and runs nothing of Sluice's, so a dead or broken agent only delays a container.
const SCRIPT: &str = r#"curl -q --silent --noproxy '*' --max-time 5 --unix-socket "$1" "$2" || :"#;

fn path(root: &Path) -> PathBuf {
    root.join(HOOKS_DIR.trim_start_matches('/')).join("sluice.json")
}

/// Installs the hook while new pods need the agent, and removes it afterwards. A fault here is no reason to fail a
/// step, least of all while links are being put back.
pub fn keep_or_warn(config: &NetworkConfig, entry: &Entry) {
    keep(config, entry)
        .unwrap_or_else(|error| tracing::warn!("cannot keep the hook for new containers: {error:#}"));
}

fn keep(config: &NetworkConfig, entry: &Entry) -> Result<()> {
    let changes_pods = entry.open_mtu().is_some_and(|change| change.clamp.contains_key(&Network::Overlay));
    if !changes_pods && entry.pod_mtu.is_none() {
        return remove(&config.root);
    }
    let arguments = json!(["sh", "-c", SCRIPT, "sh", config.socket, format!("http://agent{RECONCILED}")]);
    let hook = json!({"path": "/bin/sh", "args": arguments, "env": ["PATH=/usr/bin:/bin"]});
    let text =
        json!({"version": "1.0.0", "hook": hook, "when": {"always": true}, "stages": ["createRuntime"]});
    let (path, text) = (path(&config.root), text.to_string());
    if document::read_if_present(&path)?.as_ref() == Some(&text) {
        return Ok(());
    }
    // The root itself is never made, so one that is being taken away, as the demo's is, does not come back.
    let mut folder = config.root.clone();
    for name in HOOKS_DIR.split('/').skip(1) {
        folder.push(name);
        match fs::create_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => (),
            made => made.with_context(|| format!("cannot make {}", folder.display()))?,
        }
    }
    file::replace(&path, text.as_bytes(), file::PUBLIC)
}

pub fn remove(root: &Path) -> Result<()> {
    file::remove(&path(root))
}
