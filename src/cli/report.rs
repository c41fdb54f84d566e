//! `sluice rollout report`.

use anyhow::Result;

use super::output::{Format, fields, print_csv, table};
use crate::model::api::RolloutReport;
use crate::model::refusal::first_of;
use crate::model::summary::{Cause, Spread, StageRow};

pub fn print(report: &RolloutReport, format: Format) -> Result<()> {
    if format != Format::Csv {
        return format.print(report, describe);
    }
    let header = [
        "row",
        "stage",
        "pool",
        "nodes",
        "succeeded",
        "failed",
        "skipped",
        "recovered",
        "min_s",
        "avg_s",
        "p50_s",
        "p95_s",
        "p99_s",
        "max_s",
        "cause",
        "examples",
    ];
    let padded = |cells: Vec<String>| std::array::from_fn(|at| cells.get(at).cloned().unwrap_or_default());
    let stages = report.summary.stages.iter().map(|it| {
        let kind = if it.pool.is_some() { "pool" } else { "total" };
        padded([kind.into()].into_iter().chain(cells(it, "", |seconds| seconds.to_string())).collect())
    });
    let causes = report.summary.causes.iter().map(|it| {
        let mut row = padded(vec!["cause".into(), it.stage.clone()]);
        (row[5], row[7]) = (it.failed.to_string(), it.recovered.to_string());
        (row[14], row[15]) = (it.reason.clone(), examples(it));
        row
    });
    print_csv(header, stages.chain(causes))
}

fn cells(row: &StageRow, all_pools: &str, time: fn(f64) -> String) -> Vec<String> {
    let names = [row.stage.clone(), row.pool.as_ref().map_or(all_pools.into(), ToString::to_string)];
    let counts = [row.nodes, row.succeeded, row.failed, row.skipped, row.recovered].map(|it| it.to_string());
    let times =
        row.seconds.map(|Spread { min, avg, p50, p95, p99, max }| [min, avg, p50, p95, p99, max].map(time));
    names.into_iter().chain(counts).chain(times.unwrap_or_default()).collect()
}

fn examples(cause: &Cause) -> String {
    first_of(&cause.nodes, cause.failed + cause.recovered)
}

fn brief(seconds: f64) -> String {
    match seconds.round() as u64 {
        ..60 => format!("{seconds:.1}s"),
        whole @ ..3600 => format!("{}m{:02}s", whole / 60, whole % 60),
        whole => format!("{}h{:02}m", whole / 3600, whole / 60 % 60),
    }
}

fn describe(report: &RolloutReport) -> String {
    let took = report.ended_at.map(|end| brief(report.started_at.duration_until(end).as_secs_f64()));
    let head = fields([
        ("Rollout", report.id.to_string()),
        ("Change", report.change.clone()),
        ("State", super::rollout::in_words(report.state)),
        ("Started", format!("{:.0}", report.started_at)),
        ("Took", took.unwrap_or_default()),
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
    let stages = table(header, report.summary.stages.iter().map(|row| cells(row, "(all)", brief)));
    let causes = report.summary.causes.iter().map(|it| {
        let Cause { stage, reason, failed, recovered, .. } = it;
        format!("\n{failed} failed and {recovered} recovered at \"{stage}\": {reason}\n  {}", examples(it))
    });
    format!("{head}\n{stages}\n{}", causes.collect::<String>())
}
