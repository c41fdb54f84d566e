//! Renders the report as JUnit XML. What fails the run fails here, and the rest is skipped.

use anyhow::Result;
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::{Severity, SkewReport, printable};

struct Case {
    class: String,
    name: String,
    /// This element says how the case came out. A case that passed has none.
    outcome: Option<&'static str>,
    lines: Vec<String>,
}

pub fn render(report: &SkewReport, allows_gaps: bool) -> Result<String> {
    // This case always passes, so that a clean run is not an empty suite.
    let mut cases =
        vec![Case { class: "Run".into(), name: "the report was made".into(), outcome: None, lines: vec![] }];
    for (name, damage) in report.damage() {
        let outcome = Some(if damage.leaves_gap && !allows_gaps { "error" } else { "skipped" });
        cases.push(Case { class: "Damaged files".into(), name, outcome, lines: vec![] });
    }
    for section in report.sections() {
        let outcome = Some(if section.severity == Severity::Fails { "failure" } else { "skipped" });
        let case = |(name, lines)| Case { class: section.title.clone(), name, outcome, lines };
        cases.extend(section.entries.into_iter().map(case));
    }
    let count = |outcome| cases.iter().filter(|case| case.outcome == Some(outcome)).count().to_string();
    let text = |lines: &[String]| lines.iter().map(|line| printable(line) + "\n").collect::<String>();

    let mut writer = Writer::new_with_indent(Vec::new(), ' ', 2);
    writer.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let suite = writer.create_element("testsuite").with_attributes([
        ("name", "sluice skew"),
        ("tests", &cases.len().to_string()),
        ("failures", &count("failure")),
        ("errors", &count("error")),
        ("skipped", &count("skipped")),
    ]);
    suite.write_inner_content(|writer| {
        for Case { class, name, outcome, lines } in &cases {
            let name = printable(name);
            let case = writer.create_element("testcase");
            let case = case.with_attributes([("classname", &*printable(class)), ("name", &name)]);
            match outcome {
                None => case.write_empty()?,
                Some(outcome) => case.write_inner_content(|writer| {
                    let outcome = writer.create_element(*outcome).with_attribute(("message", &*name));
                    outcome.write_text_content(BytesText::new(&text(lines))).map(drop)
                })?,
            };
        }
        writer
            .create_element("system-out")
            .write_text_content(BytesText::new(&text(&report.header())))
            .map(drop)
    })?;
    Ok(String::from_utf8(writer.into_inner())? + "\n")
}
