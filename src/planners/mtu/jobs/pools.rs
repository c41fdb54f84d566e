//! Keeps the Machine Config Operator from rebooting nodes, or lets it do so in one pool.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sluice_api::refusal::some_of;
use sluice_api::task::TaskStatus;
use sluice_openshift::objects::{Objects, has_condition, items, name, text};
use sluice_openshift::operators::{
    MACHINE_CONFIGS, MACHINE_CONFIGURATIONS, MIGRATION_SCRIPT, MIGRATION_UNIT, NODES, POOLS,
};
use sluice_openshift::pools::{HOLD, Status, TURN, is_ready, is_updated};

use super::{DONE, waiting};

pub const MANAGER: &str = "sluice-mtu";

fn annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    object["metadata"]["annotations"][key].as_str()
}

/// The write fails if anyone has changed the pool since it was read.
async fn set_pause(api: &Objects, pool: &Value, paused: bool, annotations: Value) -> Result<()> {
    let metadata =
        json!({"resourceVersion": pool["metadata"]["resourceVersion"], "annotations": annotations});
    api.merge(POOLS, name(pool), json!({"metadata": metadata, "spec": {"paused": paused}})).await.map(drop)
}

async fn hold_one(api: &Objects, pool: &Value) -> Result<()> {
    let (is_paused, before) = (pool["spec"]["paused"] == true, annotation(pool, HOLD));
    if is_paused && before.is_some() && annotation(pool, TURN).is_none() {
        return Ok(());
    }
    set_pause(api, pool, true, json!({HOLD: before.map_or(is_paused.to_string(), String::from), TURN: null}))
        .await
}

pub async fn hold(api: &Objects) -> Result<TaskStatus> {
    for pool in api.list_required(POOLS).await? {
        hold_one(api, &pool).await?;
    }
    DONE
}

/// After a skipped task, pools that were given back together would reboot together.
pub async fn expect_updated(api: &Objects) -> Result<TaskStatus> {
    let mut behind = api.list_required(POOLS).await?;
    behind.retain(|pool| annotation(pool, HOLD) == Some("false") && !is_updated(pool));
    if behind.iter().any(|pool| Status::of(pool).is_none()) {
        return waiting("the Machine Config Operator has yet to look at every pool");
    }
    if behind.len() < 2 {
        return DONE;
    }
    let names = some_of(behind.iter().map(name));
    Ok(TaskStatus::Failed(format!("{names} would update together; unpause them yourself, one at a time")))
}

pub async fn give_back(api: &Objects) -> Result<TaskStatus> {
    if let news @ TaskStatus::Waiting(_) = await_rendered(api, |_, it| migration_unit(it).is_none()).await? {
        return Ok(news);
    }
    for pool in api.list_required(POOLS).await? {
        if let Some(before) = annotation(&pool, HOLD) {
            set_pause(api, &pool, before == "true", json!({HOLD: null, TURN: null})).await?;
        }
    }
    DONE
}

/// Each node's name, with the rendered configs that it has and is to have.
async fn node_configs(api: &Objects) -> Result<Vec<(String, [String; 2])>> {
    let config = |node: &Value, which| {
        annotation(node, &format!("machineconfiguration.openshift.io/{which}Config"))
            .unwrap_or_default()
            .to_owned()
    };
    let both = |node: Value| Some((name(&node).into(), ["current", "desired"].map(|it| config(&node, it))));
    let nodes = api.scan(NODES, "", both).await?;
    ensure!(!nodes.is_empty(), "the cluster lists no nodes");
    Ok(nodes)
}

pub async fn update(api: &Objects, own: &str, is_undo: bool) -> Result<TaskStatus> {
    let (pool, others): (Vec<Value>, Vec<Value>) =
        api.list_required(POOLS).await?.into_iter().partition(|it| name(it) == own);
    for other in &others {
        hold_one(api, other).await?;
    }
    let Some(pool) = pool.first() else { return DONE };
    let status = &pool["status"];
    // Going back may be what mends it.
    if has_condition(pool, "Degraded") && !is_undo {
        let said =
            items(&status["conditions"]).filter(|it| it["status"] == "True").map(|it| text(&it["message"]));
        let said = said.max_by_key(|message| message.len()).unwrap_or_default();
        return Ok(TaskStatus::Failed(format!("MachineConfigPool {own} is Degraded: {said}")));
    }
    if is_updated(pool) && is_ready(pool) {
        return hold_one(api, pool).await.and(DONE);
    }
    if pool["spec"]["paused"] == true && annotation(pool, TURN).is_none() {
        // A pause stops no node that has begun, as one of another pool may have before an abort.
        let theirs = |config: &str| others.iter().any(|it| is_rendered_for(config, name(it)));
        let mut busy = node_configs(api).await?;
        busy.retain(|(_, [current, desired])| current != desired && theirs(desired));
        if !busy.is_empty() {
            return waiting(format!(
                "other pools are still updating {}",
                some_of(busy.iter().map(|it| &it.0))
            ));
        }
        hold_one(api, pool).await?;
        set_pause(api, &api.get(POOLS, own).await?, false, json!({TURN: "true"})).await?;
    }
    waiting(format!(
        "{} of {} nodes are updated and ready",
        status["readyMachineCount"], status["machineCount"]
    ))
}

/// Its name is `rendered-POOL-HASH`.
fn is_rendered_for(config: &str, pool: &str) -> bool {
    config
        .strip_prefix("rendered-")
        .and_then(|rest| rest.rsplit_once('-'))
        .is_some_and(|(own, _)| own == pool)
}

/// One that cannot be read must not pass for one with no migration, or with no file of Sluice's.
pub async fn rendered(api: &Objects, name: &str) -> Result<Value> {
    let rendered = api.get(MACHINE_CONFIGS, name).await?;
    ensure!(rendered["spec"]["config"].is_object(), "MachineConfig {name} holds no configuration");
    Ok(rendered)
}

pub fn migration_unit(rendered: &Value) -> Option<&Value> {
    items(&rendered["spec"]["config"]["systemd"]["units"]).find(|unit| unit["name"] == MIGRATION_UNIT)
}

/// The overlay MTU that a migration's unit leads to.
pub fn target_of(unit: &Value) -> Option<u32> {
    text(&unit["contents"])
        .lines()
        .find_map(|line| line.strip_prefix("Environment=CNI_TARGET_MTU=")?.parse().ok())
}

/// A paused pool is rendered too.
pub async fn await_rendered(api: &Objects, is_right: impl Fn(&Value, &Value) -> bool) -> Result<TaskStatus> {
    for pool in api.list_required(POOLS).await? {
        let rendered = rendered(api, text(&pool["spec"]["configuration"]["name"])).await?;
        if !is_right(&pool, &rendered) {
            return waiting(format!("the Machine Config Operator has yet to render pool {}", name(&pool)));
        }
    }
    DONE
}

async fn apply_policy(api: &Objects, spec: Value) -> Result<()> {
    let kind = "MachineConfiguration";
    let object = json!({"apiVersion": "operator.openshift.io/v1", "kind": kind, "metadata": {"name": "cluster"}, "spec": spec});
    api.apply(MACHINE_CONFIGURATIONS, MANAGER, &object).await
}

/// Nodes go by the status, which the operator fills in.
pub async fn add_policy(api: &Objects) -> Result<TaskStatus> {
    let none = json!([{"type": "None"}]);
    let (file, unit) = (
        json!({"path": MIGRATION_SCRIPT, "actions": none}),
        json!({"name": MIGRATION_UNIT, "actions": none}),
    );
    apply_policy(api, json!({"nodeDisruptionPolicy": {"files": [file], "units": [unit]}})).await?;
    let stored = api.get(MACHINE_CONFIGURATIONS, "cluster").await?;
    let active = &stored["status"]["nodeDisruptionPolicyStatus"]["clusterPolicies"];
    match items(&active["files"]).any(|it| *it == file) && items(&active["units"]).any(|it| *it == unit) {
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
