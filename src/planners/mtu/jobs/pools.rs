//! This module keeps the Machine Config Operator from rebooting nodes, or lets it do so in one pool.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sluice_api::refusal::some_of;
use sluice_api::task::TaskStatus;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::Resource;
use sluice_openshift::resources::kubernetes::Node;
use sluice_openshift::resources::machine_config::{
    IgnitionUnit, MIGRATION_SCRIPT, MIGRATION_UNIT, MachineConfig, MachineConfigPool, MachineConfiguration,
    UPDATING, WAS_PAUSED,
};

use super::status::{DONE, waiting};

pub const FIELD_MANAGER: &str = "sluice-mtu";

pub async fn list(api: &Objects) -> Result<Vec<MachineConfigPool>> {
    api.all().list_required().await
}

/// The write fails if anyone has changed the pool since it was read.
async fn set_pause(api: &Objects, pool: &MachineConfigPool, paused: bool, annotations: Value) -> Result<()> {
    let metadata = json!({"resourceVersion": pool.metadata.resource_version, "annotations": annotations});
    let patch = json!({"metadata": metadata, "spec": {"paused": paused}});
    api.all::<MachineConfigPool>().merge(pool.name(), &patch).await.map(drop)
}

async fn hold(api: &Objects, pool: &MachineConfigPool) -> Result<()> {
    let (is_paused, before) = (pool.spec.paused, pool.metadata.annotation(WAS_PAUSED));
    if is_paused && before.is_some() && pool.metadata.annotation(UPDATING).is_none() {
        return Ok(());
    }
    let was_paused = before.map_or(is_paused.to_string(), String::from);
    set_pause(api, pool, true, json!({WAS_PAUSED: was_paused, UPDATING: null})).await
}

pub async fn hold_all(api: &Objects) -> Result<TaskStatus> {
    for pool in list(api).await? {
        hold(api, &pool).await?;
    }
    DONE
}

/// After a skipped task, pools that were released together would reboot together.
pub async fn expect_updated(api: &Objects) -> Result<TaskStatus> {
    let mut behind = list(api).await?;
    behind.retain(|pool| pool.metadata.annotation(WAS_PAUSED) == Some("false") && !pool.is_updated());
    if !behind.iter().all(MachineConfigPool::has_current_status) {
        return waiting("the Machine Config Operator has yet to look at every pool");
    }
    if behind.len() < 2 {
        return DONE;
    }
    let names = some_of(behind.iter().map(Resource::name));
    Ok(TaskStatus::Failed(format!("{names} would update together; unpause them yourself, one at a time")))
}

pub async fn release(api: &Objects) -> Result<TaskStatus> {
    if let progress @ TaskStatus::Waiting(_) =
        await_rendered(api, |_, it| migration_unit(it).is_none()).await?
    {
        return Ok(progress);
    }
    for pool in list(api).await? {
        if let Some(before) = pool.metadata.annotation(WAS_PAUSED) {
            set_pause(api, &pool, before == "true", json!({WAS_PAUSED: null, UPDATING: null})).await?;
        }
    }
    // The controller takes seconds to look at a pool again, and until then the next change would be refused.
    match list(api).await?.iter().all(MachineConfigPool::has_current_status) {
        true => DONE,
        false => waiting("the Machine Config Operator has yet to look at every pool"),
    }
}

/// Returns each node's name, with the names of its current and its desired rendered MachineConfig.
async fn node_configs(api: &Objects) -> Result<Vec<(String, [String; 2])>> {
    let config = |node: &Node, which| {
        let key = format!("machineconfiguration.openshift.io/{which}Config");
        node.metadata.annotation(&key).unwrap_or_default().to_owned()
    };
    let nodes = api.all::<Node>().list().await?;
    ensure!(!nodes.is_empty(), "the cluster lists no nodes");
    Ok(nodes
        .iter()
        .map(|node| (node.name().into(), ["current", "desired"].map(|it| config(node, it))))
        .collect())
}

pub async fn update(api: &Objects, own: &str, is_undo: bool) -> Result<TaskStatus> {
    let (pool, others): (Vec<_>, Vec<_>) = list(api).await?.into_iter().partition(|it| it.name() == own);
    for other in &others {
        hold(api, other).await?;
    }
    let Some(pool) = pool.first() else { return DONE };
    // An undo goes on in a Degraded pool, because going back may be what mends it.
    if pool.is_degraded() && !is_undo {
        let messages =
            pool.status.conditions.0.iter().filter(|it| it.status == "True").map(|it| &*it.message);
        let longest = messages.max_by_key(|message| message.len()).unwrap_or_default();
        return Ok(TaskStatus::Failed(format!("MachineConfigPool {own} is Degraded: {longest}")));
    }
    if pool.is_updated() && pool.is_ready() {
        return hold(api, pool).await.and(DONE);
    }
    if pool.spec.paused && pool.metadata.annotation(UPDATING).is_none() {
        // A pause does not stop a node that has begun to update, as another pool's may have before an abort.
        let is_of_other_pool = |config: &str| others.iter().any(|it| is_rendered_for(config, it.name()));
        let mut busy = node_configs(api).await?;
        busy.retain(|(_, [current, desired])| current != desired && is_of_other_pool(desired));
        if !busy.is_empty() {
            return waiting(format!(
                "other pools are still updating {}",
                some_of(busy.iter().map(|it| &it.0))
            ));
        }
        hold(api, pool).await?;
        set_pause(api, &api.all().get(own).await?, false, json!({UPDATING: "true"})).await?;
    }
    let (ready, all) = (json!(pool.status.ready_machine_count), json!(pool.status.machine_count));
    waiting(format!("{ready} of {all} nodes are updated and ready"))
}

/// A rendered MachineConfig is named `rendered-POOL-HASH`.
fn is_rendered_for(config: &str, pool: &str) -> bool {
    config
        .strip_prefix("rendered-")
        .and_then(|rest| rest.rsplit_once('-'))
        .is_some_and(|(own, _)| own == pool)
}

/// A MachineConfig that cannot be read must not pass for one with no migration, or with no file of Sluice's.
pub async fn rendered(api: &Objects, name: &str) -> Result<MachineConfig> {
    let rendered: MachineConfig = api.all().get(name).await?;
    ensure!(rendered.spec.config.is_some(), "MachineConfig {name} holds no configuration");
    Ok(rendered)
}

pub fn migration_unit(rendered: &MachineConfig) -> Option<&IgnitionUnit> {
    rendered.units().iter().find(|unit| unit.name == MIGRATION_UNIT)
}

/// Returns the overlay MTU that a migration's unit leads to.
pub fn target_mtu(unit: &IgnitionUnit) -> Option<u32> {
    unit.contents.lines().find_map(|line| line.strip_prefix("Environment=CNI_TARGET_MTU=")?.parse().ok())
}

/// Waits until every pool's rendered MachineConfig `is_right`. The operator renders one for a paused pool too.
pub async fn await_rendered(
    api: &Objects,
    is_right: impl Fn(&MachineConfigPool, &MachineConfig) -> bool,
) -> Result<TaskStatus> {
    for pool in list(api).await? {
        let rendered = rendered(api, &pool.spec.configuration.name).await?;
        if !is_right(&pool, &rendered) {
            return waiting(format!("the Machine Config Operator has yet to render pool {}", pool.name()));
        }
    }
    DONE
}

async fn apply_policy(api: &Objects, spec: Value) -> Result<()> {
    let kind = "MachineConfiguration";
    let object = json!({"apiVersion": "operator.openshift.io/v1", "kind": kind, "metadata": {"name": "cluster"}, "spec": spec});
    api.all::<MachineConfiguration>().apply("cluster", FIELD_MANAGER, &object).await
}

/// The policy counts only once the operator has copied it into the status, which is what nodes read.
pub async fn add_policy(api: &Objects) -> Result<TaskStatus> {
    let none = json!([{"type": "None"}]);
    let (file, unit) = (
        json!({"path": MIGRATION_SCRIPT, "actions": none}),
        json!({"name": MIGRATION_UNIT, "actions": none}),
    );
    apply_policy(api, json!({"nodeDisruptionPolicy": {"files": [file], "units": [unit]}})).await?;
    let stored: MachineConfiguration = api.all().get("cluster").await?;
    let active = stored.status.node_disruption_policy_status.unwrap_or_default().cluster_policies;
    let has_file = active.files.iter().any(|rule| rule.path == MIGRATION_SCRIPT && rule.does_nothing());
    let has_unit = active.units.iter().any(|rule| rule.name == MIGRATION_UNIT && rule.does_nothing());
    match has_file && has_unit {
        true => DONE,
        false => waiting("the Machine Config Operator has yet to take up the nodeDisruptionPolicy"),
    }
}

/// Taking the migration's file off a node needs the policy as much as putting it there.
pub async fn remove_policy(api: &Objects) -> Result<TaskStatus> {
    let nodes = node_configs(api).await?;
    let configs: BTreeSet<&String> =
        nodes.iter().flat_map(|(_, both)| both).filter(|it| !it.is_empty()).collect();
    for config in configs {
        if migration_unit(&rendered(api, config).await?).is_some() {
            let behind = nodes.iter().filter(|(_, both)| both.contains(config)).map(|(node, _)| node);
            return waiting(format!("the migration's unit is still on {}", some_of(behind)));
        }
    }
    apply_policy(api, json!({})).await.and(DONE)
}
