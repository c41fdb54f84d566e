//! `sluice upgrade status`, and a node's upgrade as other commands show it.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use sluice_api::kinds::upgrade::{UpgradeAction, UpgradeFacts, Verb};
use sluice_api::name::{NodeId, PoolName};
use sluice_api::refusal::Refusal;
use sluice_executors::upgrade::{self, Machine};

use crate::output::{fields, or_dash, table};
use crate::upgrade::Choice;
use crate::{Global, Outcome};

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    choice: Choice,
}

#[derive(Serialize)]
struct Row {
    node: NodeId,
    pool: Option<PoolName>,
    #[serde(flatten)]
    upgrade: UpgradeFacts,
}

/// This node, once a fallback that no agent has noted yet is in its journal.
pub async fn here(config: &Path) -> Result<(Machine, UpgradeFacts)> {
    ensure!(nix::unistd::geteuid().is_root(), "only root can use --local\n  Run it with sudo.");
    let machine = sluice_agent::upgrades::machine(config)?;
    if upgrade::is_unsettled(&upgrade::facts(&machine.root)) {
        machine.perform(&UpgradeAction::bare(Verb::Settle), None).await?;
    }
    let facts = upgrade::facts(&machine.root);
    Ok((machine, facts))
}

impl Status {
    pub async fn run(self, global: &Global) -> Result<Outcome> {
        let Choice { pools, nodes, failed, local, config } = self.choice;
        if local {
            return global.output.print(&here(&config).await?.1, describe).map(|()| Outcome::Done);
        }
        let client = global.client()?;
        let (all, known) = (client.nodes(&Default::default()).await?, client.pools().await?);
        if let Some(pool) = pools.iter().find(|pool| !known.iter().any(|it| it.pool.name == **pool)) {
            return Err(Refusal::unknown("pool", pool).into());
        }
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
        global
            .output
            .print(&rows.filter(is_chosen).collect::<Vec<_>>(), |rows| list(rows))
            .map(|()| Outcome::Done)
    }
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

pub fn describe(facts: &UpgradeFacts) -> String {
    let since = facts.since.map(|at| format!(" since {at:.0}")).unwrap_or_default();
    let image = |target: &sluice_api::kinds::upgrade::Target| {
        format!("{} from {}", target.version, facts.pinned_image.as_ref().unwrap_or(&target.image))
    };
    let head = [
        ("Stateroot", facts.booted.clone().unwrap_or("none; this node does not run ostree".into())),
        ("Upgrade", format!("{}{since}", facts.state.in_words())),
        ("Target", facts.target.as_ref().map(image).unwrap_or_default()),
        ("Progress", facts.progress.clone().unwrap_or_default()),
        ("Reason", facts.reason.clone().unwrap_or_default()),
        ("Rollback", facts.rollback_expires_at.map(|at| format!("until {at:.0}")).unwrap_or_default()),
    ];
    let warnings = facts.warnings.iter().map(|it| ("Warning", it.clone()));
    let log = facts.failed_boot_log.iter().map(|it| ("Failed boot", it.clone()));
    fields(head.into_iter().chain(warnings).chain(log))
}
