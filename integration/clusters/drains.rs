//! Disruptive steps in a cluster whose API is known: drains, Events, and an API that is away.

use serde_json::{Value, json};

use crate::cluster::{LARGE, SMALL, link_mtu, until};
use crate::harness::Test;
use crate::site::{PROGRAMS, Site};
use crate::tests;

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        a_drain_respects_budgets_and_lifts_only_its_own_cordon,
        a_node_that_turns_not_ready_in_a_soak_halts_and_a_deleted_one_holds_nothing,
        with_the_api_down_no_disruptive_step_starts_and_the_own_node_goes_last,
    ]
}

/// `owner` is the kind of its controller, if it has one.
fn run_pod(site: &Site, name: &str, owner: Option<&str>, volumes: Value) {
    let owners = Vec::from_iter(owner.map(
        |kind| json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": true}),
    ));
    site.create(json!({"apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name, "app.kubernetes.io/name": name}, "ownerReferences": owners},
        "spec": {"nodeName": "n1", "terminationGracePeriodSeconds": 0, "volumes": volumes,
            "containers": [{"name": "c", "image": "none"}]}}));
    let running = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    site.patch(&format!("pod {name} --subresource status"), json!({"status": running}));
}

fn allow_disruptions(site: &Site, count: u32) {
    let status = json!({"observedGeneration": 1, "disruptionsAllowed": count,
        "currentHealthy": 1 + count, "desiredHealthy": 1, "expectedPods": 2});
    site.patch("pdb keep-web --subresource status", json!({"status": status}));
}

fn a_drain_respects_budgets_and_lifts_only_its_own_cordon() {
    let mut site = Site::start(3, "");
    let scratch = || json!([{"name": "scratch", "emptyDir": {}}]);
    run_pod(&site, "web", Some("ReplicaSet"), json!([]));
    run_pod(&site, "sluice-coordinator", None, scratch());
    run_pod(&site, "logs", Some("DaemonSet"), scratch());
    run_pod(&site, "bare", None, json!([]));
    run_pod(&site, "cache", Some("ReplicaSet"), scratch());
    site.api.kubectl("create pdb keep-web --selector app=web --min-available 1", "");
    allow_disruptions(&site, 0);
    site.ok("pool set all --drain");

    site.ok(&LARGE.command());
    site.until_shown(
        "rollout show 1",
        "no controller (default/bare) and pods with emptyDir data (default/cache)",
    );
    site.ok("pool set all --force");
    site.until_shown("rollout show 1", "sluice pool set all --delete-emptydir-data");
    assert!(!site.is_cordoned("n1") && site.api.kubectl("get pods -o name", "").lines().count() == 5);
    site.ok("pool set all --delete-emptydir-data");
    site.until_shown("rollout show 1", "cannot evict default/web: The disruption budget keep-web");
    assert!(site.is_cordoned("n1") && !site.is_cordoned("n2"));
    assert_eq!(link_mtu(site.host(0), "eth0"), 1500);
    site.exits(2, "cluster remove lab", &["lab/n1 is drained"]);
    site.abort();
    site.ends("aborted", SMALL);
    assert!(!site.is_cordoned("n1"));

    site.ok(&LARGE.command());
    site.until_shown("rollout show 2", "keep-web");
    site.api.kubectl("cordon n3", "");
    site.coordinator = None;
    site.start_coordinator().unwrap();
    site.ok("pool set all --max-unavailable 2");
    allow_disruptions(&site, 1);
    site.ends("succeeded", LARGE);
    assert_eq!(["n1", "n2", "n3"].map(|node| site.is_cordoned(node)), [false, false, true]);
    assert_eq!(site.api.kubectl("get pods -o name", "").trim(), "pod/logs\npod/sluice-coordinator");
    until("the Events are recorded", || {
        let events = site.api.kubectl("get events --field-selector involvedObject.name=n2", "");
        ["Draining", "finished step \"resize\"", "DrainEnded"].iter().all(|words| events.contains(words))
    });
}

fn with_the_api_down_no_disruptive_step_starts_and_the_own_node_goes_last() {
    let mut site = Site::start(3, "own_node = 'lab/n1'");
    site.ok(&format!("{} --pause-before all", LARGE.command()));
    site.until_shown("rollout show 1", "its turn has come");
    site.api.process = None;
    until("the API is missed", || site.json("cluster list")[0]["connected"] == false);
    site.ok("pool resume all");
    site.until_shown("rollout show 1", "the API of cluster \"lab\" cannot be read");
    assert!((0..3).all(|node| link_mtu(site.host(node), "eth0") == 1500));

    site.api.restart();
    site.ends("succeeded", LARGE);
    let resized = |node: &str| {
        let log = site.log(node);
        log.lines().find(|line| line.contains("starting step \"resize\"")).unwrap().to_owned()
    };
    assert!(resized("n1") > resized("n2").max(resized("n3")));
}

fn a_node_that_turns_not_ready_in_a_soak_halts_and_a_deleted_one_holds_nothing() {
    let mut site = Site::start(3, "offline_after = '2s'");
    site.ok("pool set all --soak 1h");
    site.ok(&LARGE.command());
    site.until_finished(0, "release");
    site.patch(
        "node n3 --subresource status",
        json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
    );
    site.exits(1, "rollout watch 1", &["lab/n3: it is NotReady"]);
    site.ok("pool set all --soak 0s");
    site.ok("rollout skip 1 n3 --wait");

    site.nodes.pop();
    site.api.kubectl("delete node n3", "");
    site.until_shown("node show n3", "its cluster has no such Node");
    site.ok(&SMALL.command());
    assert_eq!(site.ends("succeeded", SMALL)["skipped"], json!(["lab/n3"]));
}
