//! These tests run `sluice demo` as a new user would.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::Value;
use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::{LARGE, SMALL, send_signal, within};
use sluice_test_kit::paths::sluice;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    let mut tests = tests![&[]; the_mtu_demo_loses_nothing_and_catches_the_bad_port, the_fleet_demo_stops_at_the_canaries, the_skew_demo_finds_what_was_planted_and_no_more];
    tests.extend(tests![&["ip"]; a_kept_demo_can_be_driven_and_cleans_up_when_interrupted]);
    tests
}

/// Runs a part of the demo with no root and no other program, and checks that it leaves nothing behind.
fn unprivileged(arguments: &str) -> Value {
    let home = tempfile::tempdir().unwrap();
    std::fs::set_permissions(home.path(), PermissionsExt::from_mode(0o777)).unwrap();
    let program = home.path().join("sluice");
    // Another process copies the program, since a child of this one could inherit the file while it is open for
    // writing.
    assert!(Command::new("cp").arg(sluice()).arg(&program).status().unwrap().success());
    let mut demo = Command::new(program);
    demo.args(format!("demo {arguments} -o json").split(' '))
        .env_clear()
        .env("TMPDIR", home.path())
        .current_dir("/");
    // A suite that was started without root has only one user ID, so it cannot switch to an unprivileged one.
    if std::fs::read_to_string("/proc/self/uid_map").unwrap().split_whitespace().nth(2) != Some("1") {
        demo.uid(65534).gid(65534);
    }
    // The suite's own namespace has no loopback.
    let output = within(&Cluster::build(0, SMALL, "").hub, || demo.output().unwrap());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 1);
    serde_json::from_slice(&output.stdout).unwrap()
}

fn the_mtu_demo_loses_nothing_and_catches_the_bad_port() {
    let figures = unprivileged("--nodes 3");
    assert!(figures["naive"]["lost"].as_u64() > Some(0), "{figures}");
    for run in ["sluice", "bad_path"] {
        assert!(figures[run]["sent"].as_u64() > Some(100) && figures[run]["lost"] == 0, "{figures}");
    }
    assert_eq!(figures["bad_path"]["rolled_back"], true);
}

fn the_fleet_demo_stops_at_the_canaries() {
    let figures = unprivileged("fleet --nodes 140");
    let counts = ["booted_bad_image", "fell_back", "never_rebooted"].map(|key| &figures[key]);
    assert_eq!((counts.map(Value::as_u64), &figures["simulated"]), ([2, 2, 138].map(Some), &true.into()));
}

fn the_skew_demo_finds_what_was_planted_and_no_more() {
    let reports = unprivileged("skew");
    assert_eq!(reports["diff"]["findings"].as_array().unwrap().len(), 3, "{reports}");
    assert_says(&reports["check"]["findings"].to_string(), "EarlyAPICertRotation");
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
