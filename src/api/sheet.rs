//! Makes rows for a spreadsheet or a terminal, in which text from nodes and colleagues cannot act as a command.

use anyhow::Result;

use crate::admin::RolloutReport;
use crate::refusal::first_of;
use crate::summary::{Cause, Spread, StageRow};

/// Replaces the characters that would drive a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

/// Writes CSV in which no cell can be taken for a formula.
pub fn csv<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Result<String> {
    let as_text = |cell: String| match cell.trim_start().starts_with(['=', '+', '-', '@']) {
        true => printable(&format!("'{cell}")),
        false => printable(&cell),
    };
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header)?;
    rows.into_iter().try_for_each(|row| writer.write_record(row.map(as_text)))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

impl RolloutReport {
    pub fn to_csv(&self) -> Result<String> {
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
        let padded =
            |cells: Vec<String>| std::array::from_fn(|at| cells.get(at).cloned().unwrap_or_default());
        let stages = self.summary.stages.iter().map(|it| {
            let kind = if it.pool.is_some() { "pool" } else { "total" };
            padded([kind.into()].into_iter().chain(cells(it, "", |seconds| seconds.to_string())).collect())
        });
        let causes = self.summary.causes.iter().map(|it| {
            let mut row = padded(vec!["cause".into(), it.stage.clone()]);
            (row[5], row[7]) = (it.failed.to_string(), it.recovered.to_string());
            (row[14], row[15]) = (it.reason.clone(), examples(it));
            row
        });
        csv(header, stages.chain(causes))
    }
}

pub fn cells(row: &StageRow, all_pools: &str, time: fn(f64) -> String) -> Vec<String> {
    let names = [row.stage.clone(), row.pool.as_ref().map_or(all_pools.into(), ToString::to_string)];
    let counts = [row.nodes, row.succeeded, row.failed, row.skipped, row.recovered].map(|it| it.to_string());
    let times =
        row.seconds.map(|Spread { min, avg, p50, p95, p99, max }| [min, avg, p50, p95, p99, max].map(time));
    names.into_iter().chain(counts).chain(times.unwrap_or_default()).collect()
}

pub fn examples(cause: &Cause) -> String {
    first_of(&cause.nodes, cause.failed + cause.recovered)
}
