//! Reads and drafts the file of skew that someone has reviewed and accepted.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use sluice_rules::versioned;

pub use crate::finding::Exception;
use crate::finding::Finding;

const FORMAT: u32 = 1;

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

/// Drafts entries like `template` for the findings that have no exception. A whole file starts with its version.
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
