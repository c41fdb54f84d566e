//! Steers the network operator. Its status shows a target as soon as it is set, so progress is read from what it
//! has applied, and from what the Machine Config Operator has rendered.

use anyhow::{Context, Result};
use serde_json::{Value, json};
use sluice_api::kinds::mtu::operator::{Migration, OvnkubeConfig};
use sluice_api::task::TaskStatus;
use sluice_openshift::objects::{Objects, has_condition, text};
use sluice_openshift::operators::{NETWORKS, OPERATOR_NAMESPACE, OVN_NAMESPACE, number, overlay_mtu};

use super::{pools, waiting};

fn migration_of(spec: &Value) -> Option<Migration> {
    let mtu = &spec["migration"]["mtu"];
    let (from, to) = (number(&mtu["network"]["from"])?, number(&mtu["network"]["to"])?);
    Some(Migration { from, to, machine: number(&mtu["machine"]["to"]) })
}

async fn config_map(api: &Objects, namespace: &str, name: &str, key: &str) -> Result<String> {
    let map = api.get(&format!("/api/v1/namespaces/{namespace}/configmaps"), name).await?;
    Ok(text(&map["data"][key]).into())
}

/// The operator judges each change against what it last applied, and not against the spec.
async fn applied(api: &Objects) -> Result<(u32, Option<Migration>)> {
    let spec: Value =
        serde_json::from_str(&config_map(api, OPERATOR_NAMESPACE, "applied-cluster", "applied").await?)?;
    Ok((overlay_mtu(&spec).context("the network operator has applied no MTU")?, migration_of(&spec)))
}

/// Waits until both operators have acted on the spec. A pool that had yet to render it would reboot for it later.
async fn await_effects(
    api: &Objects,
    migration: Option<Migration>,
    config: OvnkubeConfig,
) -> Result<TaskStatus> {
    let found =
        OvnkubeConfig::parse(&config_map(api, OVN_NAMESPACE, "ovnkube-config", "ovnkube.conf").await?);
    if applied(api).await?.1 != migration || found != Some(config) {
        return waiting(format!("the network operator has yet to give ovnkube {config}"));
    }
    let to = migration.map(|migration| Some(migration.to));
    pools::await_rendered(api, |_, rendered| pools::migration_unit(rendered).map(pools::target_of) == to)
        .await
}

pub async fn set(api: &Objects, wanted: Migration) -> Result<TaskStatus> {
    let Migration { from, to, machine } = wanted;
    if migration_of(&api.get(NETWORKS, "cluster").await?["spec"]) != Some(wanted) {
        let (mtu, _) = applied(api).await?;
        if mtu != from {
            let reason = format!("the network operator has overlay MTU {mtu}, and the plan expects {from}");
            return Ok(TaskStatus::Failed(reason));
        }
        let mtu = json!({"network": {"from": from, "to": to}, "machine": {"to": machine}});
        api.merge(NETWORKS, "cluster", json!({"spec": {"migration": {"mtu": mtu}}})).await?;
    }
    await_effects(api, Some(wanted), wanted.config()).await
}

/// The operator takes a new MTU only from a migration, so the way back from one is another.
pub async fn settle(api: &Objects, overlay: u32, machine: u32) -> Result<TaskStatus> {
    let (mtu, under_way) = applied(api).await?;
    let network = api.get(NETWORKS, "cluster").await?;
    let spec = &network["spec"];
    // Taken away now, it might still be applied, and then nothing would be there to end it.
    if migration_of(spec).is_some_and(|it| Some(it) != under_way) && !has_condition(&network, "Degraded") {
        return waiting("the network operator has yet to take up the migration");
    }
    if mtu != overlay {
        let news = set(api, Migration { from: mtu, to: overlay, machine: Some(machine) }).await?;
        return if matches!(news, TaskStatus::Done(_)) {
            waiting("the migration has been turned round")
        } else {
            Ok(news)
        };
    }
    if migration_of(spec).is_some() || overlay_mtu(spec) != Some(overlay) {
        if let Some(migration) = under_way.filter(|it| migration_of(spec) == Some(*it))
            && let news @ TaskStatus::Waiting(_) = await_effects(api, under_way, migration.config()).await?
        {
            return Ok(news);
        }
        let last = json!({"migration": null, "defaultNetwork": {"ovnKubernetesConfig": {"mtu": overlay}}});
        api.merge(NETWORKS, "cluster", json!({"spec": last})).await?;
    }
    await_effects(api, None, OvnkubeConfig::at(overlay)).await
}
