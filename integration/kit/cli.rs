//! Tests run the `sluice` command as an administrator would, and check its exit status and output.

use std::fs::File;
use std::process::{Command, Output};

use serde_json::Value;

use crate::lab::Lab;
use crate::paths::sluice_node;
use crate::wait::until;

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words), "expected {words:?} in:\n{text}");
}

/// A rig implements this trait to say where the CLI runs, and with which context.
pub trait Cli {
    /// Builds the command. Arguments are split at spaces.
    fn cli(&self, arguments: &str) -> Command;

    /// Requires the exit status, and each of `says` in standard error. Returns standard output.
    #[track_caller]
    fn exits(&self, code: i32, arguments: &str, says: &[&str]) -> String {
        let Output { status, stdout, stderr } = self.cli(arguments).output().unwrap();
        let (printed, error) = (String::from_utf8(stdout).unwrap(), String::from_utf8_lossy(&stderr));
        assert_eq!(status.code(), Some(code), "{arguments}: {printed}{error}");
        assert!(says.iter().all(|words| error.contains(words)), "{arguments}: expected {says:?} in: {error}");
        printed
    }

    /// Requires the command to succeed, and returns its standard output.
    #[track_caller]
    fn ok(&self, arguments: &str) -> String {
        self.exits(0, arguments, &[])
    }

    /// Requires exit status 2, with `words` in standard error.
    #[track_caller]
    fn refuses(&self, arguments: &str, words: &str) {
        self.exits(2, arguments, &[words]);
    }

    /// Requires the command to succeed with `-o json`, and parses what it prints.
    #[track_caller]
    fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{arguments} -o json"))).unwrap()
    }

    /// Repeats the command until it prints `words`.
    #[track_caller]
    fn until_shown(&self, arguments: &str, words: &str) {
        until(&format!("`{arguments}` shows {words:?}"), || self.ok(arguments).contains(words));
    }
}

impl Cli for Lab {
    fn cli(&self, arguments: &str) -> Command {
        self.sluice(arguments).unwrap()
    }
}

/// This CLI is the node program, run in a node's network namespace.
pub struct NodeCli<'a>(pub &'a File);

impl Cli for NodeCli<'_> {
    fn cli(&self, arguments: &str) -> Command {
        let mut command = Lab::command(self.0, sluice_node()).unwrap();
        command.args(arguments.split_whitespace());
        command
    }
}
