//! These tests run `sluice demo` as a new user would.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::Value;
use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::{LARGE, SMALL, send_signal};
use sluice_test_kit::paths::sluice;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    let mut tests = tests![&[]; the_demo_needs_no_root_and_no_other_program_and_leaves_nothing];
    tests.extend(tests![&["ip"]; a_kept_demo_can_be_driven_and_cleans_up_when_interrupted]);
    tests
}

fn the_demo_needs_no_root_and_no_other_program_and_leaves_nothing() {
    let home = tempfile::tempdir().unwrap();
    std::fs::set_permissions(home.path(), PermissionsExt::from_mode(0o777)).unwrap();
    let program = home.path().join("sluice");
    // Another process copies the program, since a child of this one could inherit the file while it is open for
    // writing.
    assert!(Command::new("cp").arg(sluice()).arg(&program).status().unwrap().success());
    let mut demo = Command::new(program);
    demo.args(["demo", "--nodes", "3", "-o", "json"]).env_clear().env("TMPDIR", home.path()).current_dir("/");
    // A suite that was started without root has only one user ID, so it cannot switch to an unprivileged one.
    if std::fs::read_to_string("/proc/self/uid_map").unwrap().split_whitespace().nth(2) != Some("1") {
        demo.uid(65534).gid(65534);
    }
    let output = demo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let figures: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(figures["naive"]["lost"].as_u64() > Some(0), "{figures}");
    for run in ["sluice", "bad_path"] {
        assert!(figures[run]["sent"].as_u64() > Some(100) && figures[run]["lost"] == 0, "{figures}");
    }
    assert_eq!(figures["bad_path"]["rolled_back"], true);
    assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 1);
}

fn a_kept_demo_can_be_driven_and_cleans_up_when_interrupted() {
    let (outside, temporary) = (Cluster::build(0, SMALL, ""), tempfile::tempdir().unwrap());
    let mut demo = outside.sluice("demo --nodes 3 --keep").unwrap();
    let mut demo =
        demo.env("TMPDIR", temporary.path()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(demo.stderr.take().unwrap()).lines().map(Result::unwrap);
    let context = lines.find_map(|line| Some(line.split_once("SLUICE_CONTEXT=")?.1.to_owned())).unwrap();
    let status = lines.find_map(|line| Some(line.split_once("sluice status")?.1.to_owned())).unwrap();

    assert_eq!(
        outside.json(&format!("{} --wait --context {context}", LARGE.command()))["state"],
        "succeeded"
    );
    assert_eq!(outside.json(&format!("status {status}"))["network"]["interfaces"][0]["mtu"], 9000);
    send_signal(demo.id(), Signal::SIGINT);
    assert!(demo.wait().unwrap().success());
    assert_eq!(std::fs::read_dir(temporary.path()).unwrap().count(), 0);
}
