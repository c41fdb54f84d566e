//! Renders the report as one page that loads nothing and runs nothing.

use maud::{DOCTYPE, PreEscaped, html};

use super::{Severity, SkewReport, printable};

const STYLE: &str = ":root{color-scheme:light dark}\
    body{font:15px/1.5 system-ui,sans-serif;max-width:75rem;margin:2rem auto;padding:0 1rem}\
    summary{cursor:pointer;font-size:1.2rem;font-severity:600;margin-top:1rem}\
    h2{font:600 14px ui-monospace,monospace;margin:1rem 0 .3rem;overflow-wrap:anywhere}\
    pre{background:#8882;margin:0;max-height:24rem;overflow:auto;padding:.5rem;white-space:pre-wrap}\
    .fails>summary,.warning{color:#d33}";

pub fn render(report: &SkewReport) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                title { "Skew: " (report.summary()) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                h1 { (report.summary()) }
                @for line in report.header() { p { (printable(&line)) } }
                @for line in report.damage().map(|it| it.0).chain(report.warnings.clone()) {
                    p.warning { "Warning: " (printable(&line)) }
                }
                @for section in report.sections() {
                    details.fails[section.severity == Severity::Fails] open[section.severity != Severity::Background] {
                        summary { (section.title) ": " (section.entries.len()) }
                        @for (heading, lines) in &section.entries {
                            h2 { (printable(heading)) }
                            @if !lines.is_empty() { pre { @for line in lines { (printable(line)) "\n" } } }
                        }
                    }
                }
            }
        }
    };
    page.into_string()
}
