//! Renders the report for a terminal or a CI log.

use super::{Section, Severity, SkewReport, printable};

const MAX_LINES: usize = 12;
const MAX_WIDTH: usize = 300;

pub fn render(report: &SkewReport, explains: bool) -> String {
    let mut out = report.header();
    let mut is_abridged = false;
    for Section { title, severity, entries } in report.sections() {
        out.extend([String::new(), format!("{title}: {}", entries.len())]);
        if severity == Severity::Background && !explains {
            is_abridged = true;
            continue;
        }
        for (heading, lines) in entries {
            out.push(format!("  {heading}"));
            let shown = if explains { lines.len() } else { lines.len().min(MAX_LINES) };
            for line in &lines[..shown] {
                out.push(match line.char_indices().nth(MAX_WIDTH).filter(|_| !explains) {
                    Some((end, _)) => format!("      {}...", &line[..end]),
                    None => format!("      {line}"),
                });
            }
            if shown < lines.len() {
                is_abridged = true;
                out.push(format!("      and {} more lines", lines.len() - shown));
            }
        }
    }
    let hint = if is_abridged { ". --explain lists everything." } else { "." };
    out.extend([String::new(), report.summary() + hint]);
    out.iter().map(|line| printable(line) + "\n").collect()
}
