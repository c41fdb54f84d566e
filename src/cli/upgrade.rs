//! This module carries out `sluice upgrade` through the coordinator. The node's crate declares its flags.

use anyhow::{Result, ensure};
use serde::Serialize;
use sluice_api::admin::NodeView;
use sluice_api::kinds::upgrade::UpgradeFacts;
use sluice_api::kinds::upgrade::request::{PlannedNode, UpgradePlan, UpgradeRequest};
use sluice_api::name::{NodeId, PoolName};
use sluice_api::refusal::Refusal;
use sluice_node::output::{confirm, joined, note, or_dash, table, warn_of};
use sluice_node::upgrade::{Command, NodeSelection, Remote, question};
use sluice_node::{Exit, Global, StartFlags};

use crate::rollout;

pub async fn run(command: Command, global: &Global) -> Result<Exit> {
    let remote = async |remote| match remote {
        Remote::Change(request, start) => change(*request, start, global).await,
        Remote::Status(selection) => status(selection, global).await,
    };
    command.run(global, remote).await
}

async fn change(request: UpgradeRequest, start: StartFlags, global: &Global) -> Result<Exit> {
    let client = global.client()?;
    let request = UpgradeRequest { dry_run: start.dry_run || !start.yes, ..request };
    let mut reply = client.change(&request).await?;
    warn_of(&reply.plan.warnings);
    if !start.dry_run && !start.yes && !reply.plan.steps.is_empty() {
        note(describe(&reply.plan));
        confirm(question(request.action.verb))?;
        reply = client.change(&UpgradeRequest { dry_run: false, ..request }).await?;
    }
    rollout::report_change(&client, global, reply, start.wait, describe).await
}

fn describe(plan: &UpgradePlan) -> String {
    let row = |it: &PlannedNode| {
        vec![it.pool.to_string(), it.node.to_string(), it.state.in_words(), or_dash(it.left_out.as_ref())]
    };
    let head = match plan.steps.is_empty() {
        true => "There is nothing to do.".into(),
        false => format!("Steps: {}\nPools, in this order: {}", joined(&plan.steps), joined(&plan.pools)),
    };
    match plan.nodes.is_empty() {
        true => format!("No node matches. {head}"),
        false => {
            format!("{head}\n\n{}", table(["pool", "node", "state", "left out"], plan.nodes.iter().map(row)))
        }
    }
}

#[derive(Serialize)]
struct Row {
    node: NodeId,
    pool: Option<PoolName>,
    #[serde(flatten)]
    upgrade: UpgradeFacts,
}

/// Lists all nodes, once the pools are known to exist.
async fn all_nodes(pools: &[PoolName], global: &Global) -> Result<Vec<NodeView>> {
    let client = global.client()?;
    let (all, known) = (client.nodes(&Default::default()).await?, client.pools().await?);
    match pools.iter().find(|pool| !known.iter().any(|it| it.pool.name == **pool)) {
        Some(pool) => Err(Refusal::unknown("pool", pool).into()),
        None => Ok(all),
    }
}

pub async fn nodes_of(pools: &[PoolName], global: &Global) -> Result<Vec<NodeView>> {
    let mut nodes = all_nodes(pools, global).await?;
    nodes.retain(|node| node.pool.as_ref().is_some_and(|pool| pools.contains(pool)));
    ensure!(!nodes.is_empty(), "the pools have no nodes\n  `sluice pool list` shows how many each has.");
    Ok(nodes)
}

async fn status(NodeSelection { pools, nodes, failed, .. }: NodeSelection, global: &Global) -> Result<Exit> {
    let all = all_nodes(&pools, global).await?;
    if let Some(node) = nodes.iter().find(|node| !all.iter().any(|it| node.matches(&it.id()))) {
        return Err(Refusal::unknown("node", node).into());
    }
    let rows = all
        .into_iter()
        .filter_map(|it| Some(Row { node: it.id(), pool: it.pool, upgrade: it.facts?.upgrade.clone() }));
    let is_chosen = |row: &Row| {
        let is_named = nodes.iter().any(|it| it.matches(&row.node))
            || pools.iter().any(|it| row.pool.as_ref() == Some(it));
        (is_named || pools.is_empty() && nodes.is_empty()) && (!failed || row.upgrade.state.is_failed())
    };
    global.output.print(&rows.filter(is_chosen).collect::<Vec<_>>(), |rows| list(rows)).map(|()| Exit::Done)
}

fn list(rows: &[Row]) -> String {
    let row = |Row { node, pool, upgrade }: &Row| {
        let note = [upgrade.reason.as_ref(), upgrade.progress.as_ref(), upgrade.warnings.first()]
            .into_iter()
            .flatten()
            .next();
        vec![
            node.to_string(),
            or_dash(pool.as_ref()),
            upgrade.stage.to_string(),
            upgrade.state.in_words(),
            or_dash(upgrade.booted.as_ref()),
            or_dash(upgrade.target.as_ref().map(|target| &target.version)),
            or_dash(upgrade.rollback_expires_at.map(|at| format!("{at:.0}"))),
            or_dash(note.and_then(|note| note.lines().next())),
        ]
    };
    table(
        ["node", "pool", "stage", "state", "booted", "target", "rollback until", "note"],
        rows.iter().map(row),
    )
}
