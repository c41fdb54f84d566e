//! The file of skew that someone has reviewed and accepted.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use jiff::civil::Date;
use serde::{Deserialize, Deserializer, Serialize};
use sluice_rules::versioned;

use crate::finding::Finding;

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exception {
    pub id: String,
    /// For the reader. Only the id is matched.
    #[serde(default)]
    pub finding: String,
    pub owner: String,
    pub reason: String,
    pub link: String,
    /// The last day on which it holds, in UTC.
    #[serde(default, deserialize_with = "date", skip_serializing_if = "Option::is_none")]
    pub expires: Option<Date>,
}

/// With or without quotes.
fn date<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Date>, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    text.parse()
        .map(Some)
        .map_err(|_| serde::de::Error::custom(format!("`{text}` is not a date such as 2030-01-31")))
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version", deserialize_with = "sluice_api::number::lenient", skip_serializing)]
    _version: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    exception: Vec<Exception>,
}

pub fn load(path: &Path) -> Result<Vec<Exception>> {
    let exceptions = versioned::read::<File>(path, FORMAT)?.exception;
    let path = path.display();
    let mut seen = HashSet::new();
    for Exception { id, owner, reason, link, .. } in &exceptions {
        ensure!(
            id.len() == 12 && id.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f')),
            "{path}: `{id}` is not a finding's id\n  Copy the 12 characters that the report shows."
        );
        ensure!(seen.insert(id), "{path}: exception {id} is there twice\n  Remove one.");
        for (field, value) in [("owner", owner), ("reason", reason), ("link", link)] {
            ensure!(!value.trim().is_empty(), "{path}: exception {id} has no {field}\n  Fill it in.");
        }
    }
    Ok(exceptions)
}

/// Entries like `template` for those findings that have none. A whole file starts with its version.
pub fn draft(findings: &[Finding], template: &Exception, is_whole_file: bool) -> Result<String> {
    let mut seen = HashSet::new();
    let new = findings.iter().filter(|it| it.exception.is_none() && seen.insert(&it.id));
    let entries = new.map(|it| Exception { id: it.id.clone(), finding: it.title(), ..template.clone() });
    let head = if is_whole_file { format!("version = {FORMAT}\n") } else { String::new() };
    Ok(format!("{head}\n{}", toml::to_string(&File { _version: FORMAT, exception: entries.collect() })?))
}

#[test]
fn the_example_reads_the_same_with_a_quoted_version_crlf_and_a_byte_order_mark() {
    let (example, file) =
        (include_str!("../../examples/skew-exceptions.toml"), tempfile::NamedTempFile::new().unwrap());
    let typed = example.replace("version = 1", "version = \"1\"").replace('\n', "\r\n");
    std::fs::write(&file, format!("\u{feff}{typed}")).unwrap();
    assert_eq!(load(file.path()).unwrap()[0].id, "006ee1fcb65f");
}
