//! This crate holds the current code to what earlier releases stored and sent. A file in `integration/formats` is never
//! edited: a new format gets a new file.

#![allow(clippy::unwrap_used, reason = "only tests call this")]

pub mod manual;

use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// Returns the sample documents of every version of a format. Each line of a sample file is one document.
pub fn documents(format: &str) -> Vec<Value> {
    let files = fs::read_dir(path("")).unwrap().map(|entry| entry.unwrap().path());
    let files =
        files.filter(|file| file.file_name().unwrap().to_str().unwrap().starts_with(&format!("{format}-")));
    let text: String = files
        .filter(|file| file.extension().is_some_and(|it| it == "jsonl"))
        .map(|file| fs::read_to_string(file).unwrap())
        .collect();
    assert!(!text.is_empty(), "there is no fixture of {format}");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Asserts that `loaded` has every field of `stored`, unchanged. It may have more.
#[track_caller]
pub fn assert_whole(stored: &Value, loaded: &impl Serialize) {
    fn compare(stored: &Value, loaded: &Value, at: &str) {
        match (stored, loaded) {
            (Value::Object(old), Value::Object(_)) => {
                old.iter().for_each(|(key, it)| compare(it, &loaded[key], &format!("{at}.{key}")))
            }
            (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
                old.iter().zip(new).for_each(|(old, new)| compare(old, new, at));
            }
            _ => assert_eq!(stored, loaded, "at {at}"),
        }
    }
    compare(stored, &json!(loaded), "");
}

pub fn assert_reads<T: Serialize + DeserializeOwned>(stored: &Value) {
    assert_whole(stored, &serde_json::from_value::<T>(stored.clone()).unwrap());
}

/// `open` is given a root in which `file` holds each fixture in turn, and then one of a newer format.
pub fn assert_opens<T: Serialize>(format: &str, file: &str, open: impl Fn(&Path) -> anyhow::Result<T>) {
    let root = tempfile::tempdir().unwrap();
    let file = root.path().join(file);
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    for stored in documents(format) {
        fs::write(&file, stored.to_string()).unwrap();
        assert_whole(&stored, &open(root.path()).unwrap());
    }
    let newer = r#"{"version": 99, "step": "unheard of"}"#;
    fs::write(&file, newer).unwrap();
    assert!(format!("{:#}", open(root.path()).err().unwrap()).contains("has format 99"));
    assert_eq!(fs::read_to_string(file).unwrap(), newer);
}

/// Asserts that a generated file of the repository has this text. `SLUICE_REGENERATE=1` writes it first.
pub fn assert_is_committed(path: &str, text: &str) {
    let file = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path);
    if std::env::var_os("SLUICE_REGENERATE").is_some() {
        std::fs::write(&file, text).unwrap();
    }
    let is_current = std::fs::read_to_string(file).is_ok_and(|committed| committed == text);
    assert!(
        is_current,
        "{path} is out of date: run `SLUICE_REGENERATE=1 cargo test --workspace --lib committed`"
    );
}
