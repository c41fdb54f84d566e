//! These tests delete objects, at rest and in the middle of their rollouts.

use serde_json::{Value, json};
use sluice_test_kit::prelude::*;

use crate::hub::{Hub, PROGRAMS};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS; deleting_reverts_no_node_except_for_a_pid_limit]
}

fn facts(hub: &Hub, node: usize) -> Value {
    hub.json(&format!("node show site-{node:05}/sno"))["facts"].take()
}

fn until_gone(hub: &Hub, name: &str) {
    hub.oc(&format!("wait --for=delete --timeout 3m {name}"));
}

fn deleting_reverts_no_node_except_for_a_pid_limit() {
    let hub = Hub::start();
    hub.apply("Pool/one", json!({"selector": {"wave": "1"}}));
    hub.apply("Pool/default", json!({"canaries": 1}));
    an_upgrade_stops_where_it_is(&hub);
    an_mtu_change_ends_at_one_size(&hub);
    a_limit_is_taken_off(&hub);

    hub.set_paused("pool/default", true);
    hub.until_state("pool/default", "Paused", "");
    hub.oc("delete pool/default --timeout 3m");
    let pool = &hub.json("pool list")[0];
    assert_eq!(json!([pool["canaries"], pool["paused"], pool["owner"]]), json!([1, true, null]));
    hub.ok("pool resume default");

    // An object whose finalizer is taken off by hand leaves its pool to the CLI.
    hub.apply("Pool/two", json!({"selector": {"wave": "2"}}));
    hub.until_state("pool/two", "Complete", "");
    hub.signal(0, nix::sys::signal::SIGSTOP);
    hub.api.patch("pool/two", json!({"metadata": {"finalizers": null}}));
    hub.oc("delete pool/two");
    hub.signal(0, nix::sys::signal::SIGCONT);
    hub.until_logged(0, "release Pool/two");
    hub.ok("pool delete two");
}

fn an_upgrade_stops_where_it_is(hub: &Hub) {
    let name = "ImageUpgrade/prep";
    hub.hold_steps(true);
    let spec = json!({"stage": "prep", "pools": ["one", "default"], "image": "registry.example.com/seed:1",
        "version": "4.19.3", "concurrency": 1});
    hub.apply(name, spec);
    hub.until_begun("prep", 1);
    hub.oc(&format!("delete {name} --wait=false"));
    hub.until_state(name, "Deleting", "steps in flight on site-00000/sno");
    hub.hold_steps(false);
    until_gone(hub, name);
    assert_eq!((hub.steps(), hub.json("rollout show 1")["state"].take()), (1, json!("aborted")));
    assert_ne!(facts(hub, 0)["upgrade"]["state"], facts(hub, 1)["upgrade"]["state"]);
    assert_says(&hub.ok("rollout show 1"), "ImageUpgrade/prep was deleted");
}

fn an_mtu_change_ends_at_one_size(hub: &Hub) {
    let name = "MtuChange/jumbo";
    let sizes =
        || Vec::from_iter((0..4).map(|node| facts(hub, node)["network"]["interfaces"][0]["mtu"].take()));
    let start = |pause_before: &str| {
        hub.apply(name, json!({"pools": ["one", "default"], "machine": 9000, "pauseBefore": [pause_before]}));
        hub.until_state(name, "Running", &format!("sluice pool resume {pause_before}"));
        hub.oc(&format!("delete {name} --wait=false"));
    };
    // No link has moved yet, so the change only takes its clamps off.
    start("one");
    hub.until_state(name, "Deleting", "");
    hub.ok("pool resume one");
    until_gone(hub, name);
    assert!(
        hub.work("resize").is_empty()
            && facts(hub, 0)["network"]["clamp"].as_object().is_none_or(|it| it.is_empty())
    );

    start("default");
    hub.until_state(name, "Deleting", "cannot stop half way");
    assert_eq!(sizes(), [9000, 9000, 1500, 1500]);
    hub.ok("pool resume default");
    until_gone(hub, name);
    assert_eq!(sizes(), [9000; 4]);
    assert_eq!(hub.json("mtu list")[0]["owner"], Value::Null);
}

fn a_limit_is_taken_off(hub: &Hub) {
    let name = "PodPidsLimit/one";
    hub.apply(name, json!({"pools": ["one"], "podPidsLimit": 8192}));
    hub.until_state(name, "Complete", "2/2");
    hub.oc("delete pool/one --wait=false");
    hub.until_state("pool/one", "Deleting", "has its pod PID limit from the config");

    hub.hold_steps(true);
    hub.apply(name, json!({"pools": ["one"], "podPidsLimit": 9000}));
    hub.until_state(name, "Running", "is running on");
    hub.oc(&format!("delete {name} --wait=false"));
    hub.until_state(name, "Deleting", "");
    hub.hold_steps(false);
    until_gone(hub, name);
    assert_eq!([0, 1].map(|node| facts(hub, node)["pids"]["wanted"].take()), [Value::Null, Value::Null]);
    until_gone(hub, "pool/one");
    assert_eq!(
        (hub.json("kubeletconfig list"), hub.json("pool list").as_array().unwrap().len()),
        (json!([]), 1)
    );
}
