//! This module writes the MachineConfigs that give nodes with no agents their machine MTU.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use sluice_api::kinds::mtu::operator::InspectionResult;
use sluice_api::task::TaskStatus;
use sluice_openshift::mtu_owners::NMSTATE_SCRIPT;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::machine_config::{MachineConfig, ROLE};

use super::pools;

pub const FILE: &str = "/etc/NetworkManager/conf.d/99-sluice-mtu.conf";
/// Sluice has two MachineConfigs for a role. Each has one of these in its name and its label.
const MTU: &str = "mtu";
const NMSTATE: &str = "nmstate";

/// The worker role's MachineConfig sorts first, so that a custom pool's own takes its place.
fn config_name(role: &str, purpose: &str) -> String {
    format!("{}-{role}-sluice-{purpose}", if role == "worker" { 98 } else { 99 })
}

fn source_of<'a>(config: &'a MachineConfig, path: &str) -> Option<&'a String> {
    config.files().iter().find(|file| file.path == path)?.contents.source.as_ref()
}

fn data_url(text: &str) -> String {
    format!("data:text/plain;charset=utf-8;base64,{}", BASE64_STANDARD.encode(text))
}

async fn sources(api: &Objects, purpose: &str, path: &str) -> Result<BTreeMap<String, String>> {
    let entry =
        |it: &MachineConfig| Some((it.metadata.labels.get(ROLE)?.clone(), source_of(it, path)?.clone()));
    Ok(api.all().list_labelled(&format!("sluice/{purpose}")).await?.iter().filter_map(entry).collect())
}

/// Returns the file that each role's MachineConfig of Sluice's holds now.
pub async fn written(api: &Objects) -> Result<BTreeMap<String, String>> {
    sources(api, MTU, FILE).await
}

/// Returns the roles that have Sluice's unit for nmstate.
pub async fn adapted(api: &Objects) -> Result<BTreeSet<String>> {
    Ok(sources(api, NMSTATE, NMSTATE_SCRIPT).await?.into_keys().collect())
}

async fn apply(api: &Objects, role: &str, purpose: &str, mut config: Value) -> Result<()> {
    config["ignition"] = json!({"version": "3.2.0"});
    let name = config_name(role, purpose);
    let object = json!({
        "apiVersion": "machineconfiguration.openshift.io/v1",
        "kind": "MachineConfig",
        "metadata": {"name": name, "labels": {ROLE: role, format!("sluice/{purpose}"): ""}},
        "spec": {"config": config},
    });
    api.all::<MachineConfig>().apply(&name, pools::FIELD_MANAGER, &object).await
}

fn storage(path: &str, mode: u32, source: &str) -> Value {
    json!({"files": [{"path": path, "mode": mode, "overwrite": true, "contents": {"source": source}}]})
}

pub async fn configure(
    api: &Objects,
    findings: &InspectionResult,
    machine: Option<u32>,
) -> Result<TaskStatus> {
    let mut wanted = findings.earlier.clone();
    for (role, links) in &findings.links {
        let Some(mtu) = machine else { break };
        let kept = findings.kept.get(role).into_iter().flatten();
        let sizes = links.iter().map(|link| (link, &mtu)).chain(kept).enumerate();
        let text: String = sizes
            .map(|(at, (link, mtu))| {
                format!("[connection-sluice-{at}]\nmatch-device=interface-name:={link}\nethernet.mtu={mtu}\n")
            })
            .collect();
        wanted.insert(role.clone(), data_url(&text));
    }
    let present = written(api).await?;
    for role in present.keys().filter(|role| !wanted.contains_key(*role)) {
        api.all::<MachineConfig>().delete(&config_name(role, MTU)).await?;
    }
    for (role, source) in wanted.iter().filter(|(role, source)| present.get(*role) != Some(source)) {
        apply(api, role, MTU, json!({"storage": storage(FILE, 0o644, source)})).await?;
    }
    pools::await_rendered(api, |pool, rendered| {
        let own = wanted.iter().filter(|(role, _)| pool.takes_role(role));
        source_of(rendered, FILE)
            == own.max_by_key(|(role, _)| config_name(role, MTU)).map(|(_, source)| source)
    })
    .await
}

/// After the migration, the unit stays only where it has an MTU to give. An undo leaves what the inspection found.
pub async fn adapt_nmstate(
    api: &Objects,
    findings: &InspectionResult,
    is_migrating: bool,
    is_undo: bool,
) -> Result<TaskStatus> {
    let has_mtu = !is_undo && !written(api).await?.is_empty();
    let needed = findings.with_nmstate.iter().filter(|_| is_migrating || has_mtu);
    let (wanted, present) = (needed.chain(&findings.adapted_earlier).cloned().collect(), adapted(api).await?);
    for role in present.difference(&wanted) {
        api.all::<MachineConfig>().delete(&config_name(role, NMSTATE)).await?;
    }
    for role in wanted.difference(&present) {
        let contents = include_str!("sluice-nmstate-mtu.service");
        let unit = json!({"name": "sluice-nmstate-mtu.service", "enabled": true, "contents": contents});
        let storage = storage(NMSTATE_SCRIPT, 0o755, &data_url(include_str!("sluice-nmstate-mtu")));
        apply(api, role, NMSTATE, json!({"storage": storage, "systemd": {"units": [unit]}})).await?;
    }
    pools::await_rendered(api, |pool, rendered| {
        source_of(rendered, NMSTATE_SCRIPT).is_some() == wanted.iter().any(|role| pool.takes_role(role))
    })
    .await
}
