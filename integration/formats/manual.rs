//! Makes the manual's reference pages from the code, and checks that the committed ones are current.

use std::collections::BTreeSet;
use std::fmt::Write;

use serde_json::Value;

use crate::assert_is_committed;

/// Asserts that the page has this text between `<!-- NAME -->` and `<!-- /NAME -->`.
pub fn assert_section_is_committed(page: &str, name: &str, text: &str) {
    let old = std::fs::read_to_string(crate::path("../..").join(page)).unwrap();
    let (open, close) = (format!("<!-- {name} -->\n"), format!("<!-- /{name} -->\n"));
    let (before, after) = (old.split_once(&open).unwrap().0, old.split_once(&close).unwrap().1);
    assert_is_committed(page, &format!("{before}{open}{text}{close}{after}"));
}

/// Lists the keys of a configuration file from its JSON Schema, in which no type may be a reference. Each key must
/// have a description.
pub fn keys(schema: &Value, prefix: &str) -> String {
    let (mut own, mut tables) = (String::new(), String::new());
    for (key, field) in schema["properties"].as_object().unwrap() {
        let said = field["description"]
            .as_str()
            .unwrap_or_else(|| panic!("{key} is not described"))
            .replace('\n', " ");
        let is_required = schema["required"].as_array().is_some_and(|all| all.contains(&key.as_str().into()));
        let note = match &field["default"] {
            _ if is_required => " (required)".into(),
            Value::String(_) | Value::Number(_) if !said.contains("default") => {
                format!(" (default `{}`)", field["default"])
            }
            _ => String::new(),
        };
        let name = format!("{prefix}{key}");
        match [(field, "[", "]"), (&field["items"], "[[", "]]")]
            .into_iter()
            .find(|(it, ..)| it["properties"].is_object())
        {
            Some((table, open, close)) => write!(
                tables,
                "\n### `{open}{name}{close}`\n\n{said}\n\n{}",
                keys(table, &format!("{name}."))
            ),
            None => writeln!(own, "- `{key}`{note}: {said}"),
        }
        .unwrap();
    }
    own + &tables
}

/// Lists the metrics of a scrape, with their types and labels.
pub fn metrics(scrape: &str) -> String {
    let describe = |family: &str| {
        let mut lines = family.lines();
        let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
        let kind = lines.next().unwrap().rsplit(' ').next().unwrap();
        let pairs =
            lines.filter_map(|sample| sample.split_once('{')).flat_map(|(_, labels)| labels.split(','));
        let labels = BTreeSet::from_iter(
            pairs.filter_map(|pair| pair.split('=').next()).filter(|label| *label != "le"),
        );
        let labels = format!("{{{}}}", Vec::from_iter(labels).join(",")).replace("{}", "");
        let total = if kind == "counter" { "_total" } else { "" };
        format!("- `{name}{total}{labels}`{}: {help}\n", format!(" ({kind})").replace(" (gauge)", ""))
    };
    scrape.split("# HELP ").skip(1).map(describe).collect()
}
