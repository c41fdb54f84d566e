//! `sluice rollout report` prints a rollout's counts, times and failures.

use anyhow::Result;
use sluice_api::admin::RolloutReport;
use sluice_api::sheet::{cells, examples};
use sluice_api::summary::{Cause, short_duration};
use sluice_node::output::{Format, fields, table};

pub fn print(report: &RolloutReport, format: Format) -> Result<()> {
    if format != Format::Csv {
        return format.print(report, describe);
    }
    Format::Table.print(&report.to_csv()?, Clone::clone)
}

fn describe(report: &RolloutReport) -> String {
    let took = report.ended_at.map(|end| short_duration(report.started_at.duration_until(end).as_secs_f64()));
    let head = fields([
        ("Rollout", report.id.to_string()),
        ("Change", report.change.clone()),
        ("State", report.state.in_words()),
        ("Started", format!("{:.0}", report.started_at)),
        ("Took", took.unwrap_or_default()),
        ("Estimate", report.estimate.as_ref().map(ToString::to_string).unwrap_or_default()),
    ]);
    let header = [
        "stage",
        "pool",
        "nodes",
        "succeeded",
        "failed",
        "skipped",
        "recovered",
        "min",
        "avg",
        "p50",
        "p95",
        "p99",
        "max",
    ];
    let stages = table(header, report.summary.stages.iter().map(|row| cells(row, "(all)", short_duration)));
    let causes = report.summary.causes.iter().map(|it| {
        let Cause { stage, reason, failed, recovered, .. } = it;
        format!("\n{failed} failed and {recovered} recovered at \"{stage}\": {reason}\n  {}", examples(it))
    });
    format!("{head}\n{stages}\n{}", causes.collect::<String>())
}
