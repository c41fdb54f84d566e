//! `sluice audit` shows who did what.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use sluice_api::audit::AuditEntry;
use sluice_api::sheet::csv;
use sluice_gate::after;
use sluice_node::output::{Format, table};
use sluice_node::{Exit, Global};

const COLUMNS: [&str; 8] = ["id", "at", "by", "action", "target", "rollout", "detail", "refused"];

#[derive(Args)]
pub struct Audit {
    /// Only what this context did
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
    /// Only what was done in the last so long
    #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
    since: Option<Duration>,
}

fn row(entry: &AuditEntry) -> [String; 8] {
    let AuditEntry { id, at, by, action, target, detail, rollout, refused, omitted } = entry.clone();
    let rollout = rollout.map(|id| id.to_string()).unwrap_or_default();
    let more = if omitted > 0 {
        format!(" ({omitted} refusals before this one were not stored)")
    } else {
        String::new()
    };
    [
        id.to_string(),
        format!("{at:.0}"),
        by,
        action,
        target,
        rollout,
        detail,
        refused.unwrap_or_default() + &more,
    ]
}

impl Audit {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let (mut entries, now) = (global.client()?.audit().await?, Timestamp::now());
        entries.retain(|entry| {
            self.by.iter().all(|by| *by == entry.by)
                && self.since.is_none_or(|span| after(entry.at, span) >= now)
        });
        match global.output {
            Format::Csv => Format::Table.print(&csv(COLUMNS, entries.iter().map(row))?, Clone::clone),
            format => format.print(&entries, |all| table(COLUMNS, all.iter().map(|entry| row(entry).into()))),
        }
        .map(|()| Exit::Done)
    }
}
