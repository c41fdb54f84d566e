//! This module runs `sluice skew` in a scratch folder, and reads its reports.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use sluice_test_kit::paths::sluice;
use sluice_test_kit::prelude::*;

use crate::must_gather::MustGather;

pub struct WorkDir(tempfile::TempDir);

pub struct Run {
    pub stdout: String,
    pub stderr: String,
}

impl WorkDir {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Makes a folder that holds the two must-gathers as `fresh` and `updated`.
    pub fn with(fresh: &MustGather, updated: &MustGather) -> Self {
        let dir = Self::new();
        fresh.save(&dir.path("fresh"));
        updated.save(&dir.path("updated"));
        dir
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Arguments are split at spaces.
    fn run(&self, arguments: &str) -> (Option<i32>, Run) {
        let mut command = Command::new(sluice());
        let output = command.arg("skew").args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        (output.status.code(), Run { stdout, stderr })
    }

    #[track_caller]
    pub fn exits(&self, code: i32, arguments: &str) -> Run {
        let (found, run) = self.run(arguments);
        assert_eq!(found, Some(code), "{arguments}\n{}{}", run.stdout, run.stderr);
        run
    }

    #[track_caller]
    pub fn refuses(&self, arguments: &str, says: &str) {
        assert_says(&self.exits(2, arguments).stderr, says);
    }

    /// Returns the JSON report of a run, which must exit 1 if it has findings and 0 if it has none.
    #[track_caller]
    pub fn report(&self, arguments: &str) -> Value {
        let (code, run) = self.run(&format!("{arguments} -o json"));
        let report: Value = serde_json::from_str(&run.stdout).expect(&run.stderr);
        assert_eq!(code, Some(i32::from(!items(&report["findings"]).is_empty())), "{}", run.stderr);
        report
    }
}

#[track_caller]
pub fn diff(fresh: &MustGather, updated: &MustGather) -> Value {
    WorkDir::with(fresh, updated).report("diff fresh updated")
}

#[track_caller]
pub fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns one line for each finding, in sorted order, with its change, kind, name and path.
pub fn lines(findings: &Value) -> Vec<String> {
    let line = |it: &Value| ["change", "kind", "name", "path"].map(|key| text(&it[key])).join(" ");
    let mut lines: Vec<_> = items(findings).iter().map(|it| line(it).trim_end().to_owned()).collect();
    lines.sort();
    lines
}

#[track_caller]
pub fn assert_finds(report: &Value, expected: &[&str]) {
    let mut expected = expected.to_vec();
    expected.sort();
    assert_eq!(lines(&report["findings"]), expected, "{}", report["findings"]);
}
