//! This module steers the network operator. Its status shows a target as soon as one is set, so progress is read
//! from what it has applied, and from what the Machine Config Operator has rendered.

use anyhow::{Context, Result};
use serde_json::json;
use sluice_api::kinds::mtu::operator::{Migration, OvnkubeConfig};
use sluice_api::task::TaskStatus;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::kubernetes::ConfigMap;
use sluice_openshift::resources::network::{Network, NetworkSpec, OPERATOR_NAMESPACE, OVN_NAMESPACE};
use sluice_openshift::resources::parse;

use super::pools;
use super::status::waiting;

/// The operator judges each change against what it last applied, and not against the spec.
async fn applied(api: &Objects) -> Result<(u32, Option<Migration>)> {
    let map = api.namespaced::<ConfigMap>(OPERATOR_NAMESPACE).get("applied-cluster").await?;
    let spec: NetworkSpec = parse(&serde_json::from_str(map.text("applied"))?);
    Ok((spec.overlay_mtu().context("the network operator has applied no MTU")?, spec.mtu_migration()))
}

/// Waits until both operators have acted on the spec. A pool that had yet to render it would reboot for it later.
async fn await_effects(
    api: &Objects,
    migration: Option<Migration>,
    config: OvnkubeConfig,
) -> Result<TaskStatus> {
    let map = api.namespaced::<ConfigMap>(OVN_NAMESPACE).get("ovnkube-config").await?;
    let found = OvnkubeConfig::parse(map.text("ovnkube.conf"));
    if applied(api).await?.1 != migration || found != Some(config) {
        return waiting(format!("the network operator has yet to give ovnkube {config}"));
    }
    let to = migration.map(|migration| Some(migration.to));
    pools::await_rendered(api, |_, rendered| pools::migration_unit(rendered).map(pools::target_mtu) == to)
        .await
}

pub async fn set(api: &Objects, wanted: Migration) -> Result<TaskStatus> {
    let Migration { from, to, machine } = wanted;
    if api.all::<Network>().get("cluster").await?.spec.mtu_migration() != Some(wanted) {
        let (mtu, _) = applied(api).await?;
        if mtu != from {
            let reason = format!("the network operator has overlay MTU {mtu}, and the plan expects {from}");
            return Ok(TaskStatus::Failed(reason));
        }
        let mtu = json!({"network": {"from": from, "to": to}, "machine": {"to": machine}});
        api.all::<Network>().merge("cluster", &json!({"spec": {"migration": {"mtu": mtu}}})).await?;
    }
    await_effects(api, Some(wanted), wanted.config()).await
}

/// The operator takes a new MTU only from a migration, so undoing a migration takes another.
pub async fn settle(api: &Objects, overlay: u32, machine: u32) -> Result<TaskStatus> {
    let (mtu, under_way) = applied(api).await?;
    let Network { spec, status, .. } = api.all().get("cluster").await?;
    // A migration that is removed now might still be applied, and then nothing would be there to end it.
    if spec.mtu_migration().is_some_and(|it| Some(it) != under_way) && !status.conditions.is_true("Degraded")
    {
        return waiting("the network operator has yet to take up the migration");
    }
    if mtu != overlay {
        let progress = set(api, Migration { from: mtu, to: overlay, machine: Some(machine) }).await?;
        return if matches!(progress, TaskStatus::Done(_)) {
            waiting("the migration has been turned round")
        } else {
            Ok(progress)
        };
    }
    if spec.mtu_migration().is_some() || spec.overlay_mtu() != Some(overlay) {
        if let Some(migration) = under_way.filter(|it| spec.mtu_migration() == Some(*it))
            && let progress @ TaskStatus::Waiting(_) =
                await_effects(api, under_way, migration.config()).await?
        {
            return Ok(progress);
        }
        let last = json!({"migration": null, "defaultNetwork": {"ovnKubernetesConfig": {"mtu": overlay}}});
        api.all::<Network>().merge("cluster", &json!({"spec": last})).await?;
    }
    await_effects(api, None, OvnkubeConfig::at(overlay)).await
}
