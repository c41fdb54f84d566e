//! These tests make, edit and pause objects.

use std::fs;

use serde_json::json;
use sluice_test_kit::lab::exec;
use sluice_test_kit::paths::checkout;
use sluice_test_kit::prelude::*;

use crate::hub::{Hub, PROGRAMS};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        the_example_runs_once_and_the_cli_cannot_edit_what_it_owns,
        a_rollout_outlasts_a_pause_a_restart_and_a_lost_watch,
    ]
}

fn the_example_runs_once_and_the_cli_cannot_edit_what_it_owns() {
    let mut hub = Hub::start();
    hub.ok("backup before.backup --state-dir c0");
    let example = checkout("examples/hub.yaml").display().to_string();
    hub.oc(&format!("apply -f {example}"));
    hub.oc(&format!("wait --for=condition=Complete --timeout 3m -f {example}"));
    for step in ["apply", "resize", "prep", "start"] {
        hub.assert_each_ran_once(step, 4, 4);
    }
    let table = Vec::from_iter(hub.oc("get sluice").split_whitespace()).join(" ");
    for row in [
        "NAME STAGE VERSION STATE NODES AGE MESSAGE",
        "prep prep 4.19.3 Complete 4/4",
        "wave-2 50% Complete 2",
    ] {
        assert_says(&table, row);
    }
    assert_says(&hub.oc("explain mtuchange.spec.pauseBefore"), "Pause each of these pools");
    assert_eq!(hub.health("imageupgrade/start"), "Healthy");

    let steps = hub.steps();
    assert!(hub.oc(&format!("apply -f {example}")).lines().all(|line| line.ends_with("unchanged")));
    fs::write(hub.path("own.yaml"), "rollouts: [{name: prep, pools: [wave-1], upgrade: {stage: abort}}]")
        .unwrap();
    for (command, owner) in [
        ("pool set wave-1 --canaries 0", "Pool/wave-1"),
        ("pool delete wave-1", "Pool/wave-1"),
        ("kubeletconfig edit --name sites --pod-pids-limit 9000", "PodPidsLimit/sites"),
        ("kubeletconfig delete --name sites --yes", "PodPidsLimit/sites"),
        ("mtu set --cluster site-00001 --machine 1500 --yes", "MtuChange/jumbo"),
        ("mtu unset --cluster site-00001", "MtuChange/jumbo"),
        ("apply -f own.yaml --yes", "ImageUpgrade/prep"),
    ] {
        hub.refuses(command, &format!("belongs to {owner}"));
    }
    for (noun, owner) in [
        ("pool", "Pool/wave-2"),
        ("kubeletconfig", "PodPidsLimit/sites"),
        ("mtu", "MtuChange/jumbo"),
        ("rollout", "ImageUpgrade/start"),
    ] {
        assert_says(&hub.ok(&format!("{noun} list")), owner);
    }

    // Each pause is lifted only where it was made.
    hub.ok("pool pause wave-1");
    hub.set_paused("pool/wave-1", true);
    hub.until_state("pool/wave-1", "Paused", "");
    hub.ok("pool resume wave-1");
    hub.refuses("pool resume wave-1", "belongs to Pool/wave-1");
    hub.ok("pool pause wave-1");
    hub.set_paused("pool/wave-1", false);
    hub.until_state("pool/wave-1", "Paused", "sluice pool resume wave-1");
    hub.ok("pool resume wave-1");

    for (name, spec, says) in [
        ("MtuChange/bad", json!({"machine": 100}), "greater than or equal to 576"),
        ("ImageUpgrade/bad", json!({"stage": "soak"}), "Unsupported value"),
        ("PodPidsLimit/bad", json!({"cluster": "a"}), "podPidsLimit: Required"),
        ("PodPidsLimit/sites", json!({"cluster": "a", "podPidsLimit": 8192}), "cluster cannot be changed"),
    ] {
        assert_says(&hub.try_apply(name, spec).unwrap_err(), says);
    }
    for (name, spec, says) in [
        ("Pool/bad", json!({"selector": {"a": "b"}, "windows": ["soon"]}), "windows: "),
        (
            "MtuChange/bad",
            json!({"cluster": "site-00001", "machine": 1500, "pasued": true}),
            "unknown field `pasued`",
        ),
        ("Pool/twin", json!({"name": "wave-2", "selector": {"a": "b"}}), "belongs to Pool/wave-2"),
        ("PodPidsLimit/bad", json!({"pools": ["default"], "podPidsLimit": 99_999}), "usual maximum"),
        ("ImageUpgrade/bad", json!({"stage": "finalize", "kexec": true}), "has no use for"),
    ] {
        hub.apply(name, spec);
        hub.until_state(name, "Refused", says);
    }
    assert_eq!(hub.health("pool/bad"), "Degraded");
    hub.apply("MtuChange/held", json!({"pools": ["bad"], "machine": 1500}));
    hub.until_state("mtuchange/held", "Waiting", "Pool/bad has yet to be accepted");
    assert_eq!(hub.health("mtuchange/held"), "Progressing");

    hub.oc("delete pool/twin --timeout 3m");

    // The restored store has never heard of the objects, and takes up their settings without repeating their runs.
    hub.restore("before.backup");
    hub.until_shown("kubeletconfig list", "PodPidsLimit/sites");
    hub.set_paused("imageupgrade/start", false);
    hub.until_state("imageupgrade/start", "Complete", "");
    hub.until_shown("pool list", "Pool/wave-2");
    assert!(!hub.ok("rollout list").contains("ImageUpgrade") && hub.steps() == steps);

    hub.apply("ImageUpgrade/finalize", json!({"stage": "finalize", "after": "start", "pools": ["wave-1"]}));
    until("the next stage gets past the one before it", || {
        let status = hub.api.get("imageupgrade/finalize")["status"].take();
        status.is_object() && status["state"] != "Waiting"
    });

    // A coordinator with no hub leaves nothing locked.
    (hub.coordinators[0], hub.flags) = (None, String::new());
    hub.start_coordinator(0);
    hub.until_logged(0, "release Pool/wave-1");
    hub.ok("pool set wave-1 --canaries 0");
}

fn a_rollout_outlasts_a_pause_a_restart_and_a_lost_watch() {
    let (mut hub, name) = (Hub::start(), "ImageUpgrade/prep");
    let mut spec = json!({"stage": "prep", "pools": ["default"], "image": "registry.example.com/seed:1",
        "version": "4.19.3", "concurrency": 1, "paused": true});
    hub.hold_steps(true);
    hub.apply(name, spec.clone());
    hub.until_state(name, "Paused", "from starting");
    assert_eq!((hub.health(name), hub.json("rollout list")), ("Suspended".into(), json!([])));
    hub.set_paused(name, false);
    hub.until_state(name, "Running", "is running on site-00000/sno");

    // A pause works even if the same edit is refused.
    spec["version"] = json!("4.19.4");
    hub.apply(name, spec.clone());
    hub.until_state(name, "Paused", "ImageUpgrade/prep is paused");
    hub.hold_steps(false);
    spec["version"] = json!("4.19.3");
    hub.apply(name, spec);
    hub.until_state(name, "Paused", "1/4");
    hub.coordinators[0] = None;
    hub.start_coordinator(0);
    hub.until_active(0);
    hub.until_shown("rollout show 1", "oc patch ImageUpgrade/prep");
    assert_eq!(hub.steps(), 1);

    // The edit is made while every packet from the API is dropped, and the API then restarts, which loses its watches.
    let address = "192.0.2.1/32";
    exec(&hub.lab.hub, &format!("ip rule add to {address} ipproto tcp sport 6443 blackhole"));
    hub.set_paused(name, false);
    hub.api.restart();
    assert_eq!(hub.steps(), 1);
    exec(&hub.lab.hub, &format!("ip rule del to {address} ipproto tcp sport 6443 blackhole"));
    hub.oc(&format!("wait --for=condition=Complete --timeout 3m {name}"));
    hub.assert_each_ran_once("prep", 4, 1);

    // The CLI can always abort, even what an object holds paused, and the object does not start it again.
    let name = "ImageUpgrade/start";
    hub.hold_steps(true);
    hub.apply(name, json!({"stage": "start", "pools": ["default"], "after": "prep"}));
    hub.until_begun("start", 1);
    hub.set_paused(name, true);
    hub.until_state(name, "Paused", "");
    hub.ok("rollout abort 2");
    hub.hold_steps(false);
    hub.set_paused(name, false);
    hub.until_state(name, "Aborted", "aborted by");
    assert_eq!((hub.work("start").len(), hub.json("rollout list").as_array().unwrap().len()), (1, 2));
}
