//! Draws when each pool of a rollout took each step, and says when the rollout may end.

use jiff::Timestamp;
use maud::{Markup, html};
use sluice_api::admin::RolloutReport;
use sluice_api::name::PoolName;
use sluice_api::summary::{StageRow, short_duration};

use crate::parts::{or_dash, table, utc};

/// The style sheet has this many colours for steps.
const COLOURS: usize = 4;

fn is_finished(row: &StageRow) -> bool {
    row.succeeded + row.failed + row.skipped >= row.nodes
}

pub fn show(report: &RolloutReport) -> Markup {
    let stages = &report.summary.stages;
    let now = report.ended_at.unwrap_or_else(Timestamp::now);
    let since_start = |at: Timestamp| report.started_at.duration_until(at).as_secs_f64().max(0.0);
    let end = report.estimate.as_ref().map_or(now, |estimate| estimate.ends_at.max(now));
    let share = |seconds: f64| format!("{:.2}%", 99.0 * seconds / since_start(end).max(0.001));
    let steps = Vec::from_iter(stages.iter().filter(|row| row.pool.is_none()).map(|row| &row.stage));
    let colour =
        |step: &String| format!("step-{}", steps.iter().position(|it| *it == step).unwrap_or(0) % COLOURS);
    let mut pools: Vec<&PoolName> = Vec::new();
    for pool in stages.iter().filter_map(|row| row.pool.as_ref()) {
        pools.extend((!pools.contains(&pool)).then_some(pool));
    }
    let row = |pool: &PoolName| {
        let rows = Vec::from_iter(stages.iter().filter(|row| row.pool.as_ref() == Some(pool)));
        let began = rows.iter().filter_map(|row| row.started_at).min();
        let is_over = report.ended_at.is_some() || rows.iter().all(|row| is_finished(row));
        let ended = rows.iter().filter_map(|row| row.ended_at).max().filter(|_| is_over);
        html! { tr data-key=(pool) {
            th scope="row" { (pool) }
            td.chart { svg aria-hidden="true" {
                @for row in &rows { @if let Some(from) = row.started_at.map(since_start) {
                    @let to = since_start(row.ended_at.filter(|_| is_finished(row) || is_over).unwrap_or(now));
                    rect.(colour(&row.stage)) x=(share(from)) width=(share((to - from).max(since_start(end) / 300.0))) height="100%" {
                        title { (row.stage) ": " (short_duration((to - from).max(0.0))) }
                    }
                } }
                @if report.ended_at.is_none() { line x1=(share(since_start(now))) x2=(share(since_start(now))) y1="0" y2="100%" {} }
            } }
            @for at in [began, ended] { td { (or_dash(at.map(|at| at.strftime("%m-%d %T")))) } }
            td { (rows.iter().map(|row| row.failed).sum::<usize>()) }
        } }
    };
    let scale = format!("From {} to {}", utc(report.started_at), utc(end));
    html! {
        @if let Some(estimate) = &report.estimate { p #estimate { (estimate) } }
        p.legend { @for step in &steps { span { i.(colour(step)) {} (step) } } }
        (table(&["Pool", &scale, "Began", "Ended", "Failed"], pools.into_iter().map(row)))
    }
}
