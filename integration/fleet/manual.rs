//! These tests run the commands of the README and the tutorial, as a reader would, and compare what they print.

use std::fs::{self, File};
use std::process::Command;

use sluice_test_kit::fleet::Fleet;
use sluice_test_kit::lab::{Process, spawn};
use sluice_test_kit::paths::{checkout, sluice, source};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&[]; the_readmes_commands_work, the_tutorial_works_and_prints_what_it_shows]
}

fn the_readmes_commands_work() {
    follow("README.md");
}

fn the_tutorial_works_and_prints_what_it_shows() {
    follow("docs/tutorial.md");
}

/// Times, counts and the widths of columns differ from run to run, so words that have a digit are not compared.
fn steady(line: &str) -> String {
    Vec::from_iter(
        line.split_whitespace()
            .map(|word| if word.contains(|c: char| c.is_ascii_digit()) { "N" } else { word }),
    )
    .join(" ")
}

struct Reader {
    /// The rig gives the commands a network and a folder of their own.
    rig: Fleet,
    context: String,
    left_running: Vec<Process>,
}

impl Reader {
    fn shell(&self, line: &str) -> Command {
        let mut shell = self.rig.command("sh", "-c");
        shell.arg(format!("exec {line}")).current_dir(checkout("")).env("TMPDIR", &self.rig.lab.dir);
        shell.env("PATH", format!("{}:/usr/bin:/bin", sluice().with_file_name("").display()));
        shell.env("SLUICE_CONTEXT", &self.context);
        shell
    }

    /// Returns what the line prints. Its comment says if it keeps running, or exits with 1.
    fn run(&mut self, line: &str) -> String {
        // The programs are built already, and this test is a part of `integration/run`.
        if line.starts_with("cargo install --locked --path .") || line.starts_with("integration/run ") {
            return String::new();
        }
        let (line, log) = (line.replace("cargo run --release --", "sluice"), self.rig.path("output"));
        fs::remove_file(&log).ok();
        let mut process = spawn(&mut self.shell(&line), File::create(&log).unwrap());
        let printed = || fs::read_to_string(&log).unwrap();
        if !line.contains("keeps running") {
            let status = process.0.wait().unwrap().code();
            assert_eq!(status, Some(line.contains("exits with 1").into()), "{line}\n{}", printed());
            return printed();
        }
        until(&format!("`{line}` is ready"), || {
            assert!(process.0.try_wait().unwrap().is_none(), "{line}\n{}", printed());
            ["SLUICE_CONTEXT=", "#token="].iter().any(|it| printed().contains(it))
                && printed().ends_with('\n')
        });
        if let Some((_, rest)) = printed().split_once("export SLUICE_CONTEXT=") {
            self.context = rest.lines().next().unwrap().into();
        }
        self.left_running.push(process);
        printed()
    }
}

fn follow(page: &str) {
    let mut reader = Reader { rig: Fleet::build(""), context: "none".into(), left_running: Vec::new() };
    let (text, mut printed, mut commands) = (String::from_utf8(source(page)).unwrap(), String::new(), 0);
    for (language, block) in text.split("```").skip(1).step_by(2).map(|it| it.split_once('\n').unwrap()) {
        if language == "sh" {
            commands += block.lines().count();
            printed = block.replace("\\\n", "").lines().map(|line| reader.run(line)).collect();
            continue;
        }
        let mut lines = printed.lines().map(steady);
        for shown in block.lines().filter(|line| !["", "..."].contains(line)) {
            assert!(
                lines.any(|line| line == steady(shown)),
                "{page} shows {shown:?}, which is not in:\n{printed}"
            );
        }
    }
    assert!(commands > 3);
}
