//! These tests run disruptive steps in a cluster whose API the coordinator knows. They cover drains, Events and API
//! outages.

use serde_json::{Value, json};
use sluice_test_kit::cluster::link_mtu;
use sluice_test_kit::lab::{LARGE, SMALL};
use sluice_test_kit::prelude::*;

use crate::cluster::{KubeCluster, PROGRAMS};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        a_drain_respects_budgets_and_lifts_only_its_own_cordon,
        a_node_that_turns_not_ready_in_a_soak_halts_and_a_deleted_one_holds_nothing,
        with_the_api_down_no_disruptive_step_starts_and_the_own_node_goes_last,
    ]
}

/// Creates a running pod on n1. `owner` is the kind of the pod's controller, if it has one.
fn run_pod(cluster: &KubeCluster, name: &str, owner: Option<&str>, volumes: Value) {
    let owners = Vec::from_iter(owner.map(
        |kind| json!({"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": true}),
    ));
    cluster.api.create(json!({"apiVersion": "v1", "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name, "app.kubernetes.io/name": name}, "ownerReferences": owners},
        "spec": {"nodeName": "n1", "terminationGracePeriodSeconds": 0, "volumes": volumes,
            "containers": [{"name": "c", "image": "none"}]}}));
    let running = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    cluster.api.patch(&format!("pod {name} --subresource status"), json!({"status": running}));
}

fn allow_disruptions(cluster: &KubeCluster, count: u32) {
    let status = json!({"observedGeneration": 1, "disruptionsAllowed": count,
        "currentHealthy": 1 + count, "desiredHealthy": 1, "expectedPods": 2});
    cluster.api.patch("pdb keep-web --subresource status", json!({"status": status}));
}

fn a_drain_respects_budgets_and_lifts_only_its_own_cordon() {
    let mut cluster = KubeCluster::start(3, "");
    let scratch = || json!([{"name": "scratch", "emptyDir": {}}]);
    run_pod(&cluster, "web", Some("ReplicaSet"), json!([]));
    run_pod(&cluster, "sluice-coordinator", None, scratch());
    run_pod(&cluster, "logs", Some("DaemonSet"), scratch());
    run_pod(&cluster, "bare", None, json!([]));
    run_pod(&cluster, "cache", Some("ReplicaSet"), scratch());
    cluster.api.kubectl("create pdb keep-web --selector app=web --min-available 1", "");
    allow_disruptions(&cluster, 0);
    cluster.ok("pool set all --drain");

    cluster.ok(&LARGE.command());
    cluster.until_shown(
        "rollout show 1",
        "no controller (default/bare) and pods with emptyDir data (default/cache)",
    );
    cluster.ok("pool set all --force");
    cluster.until_shown("rollout show 1", "sluice pool set all --delete-emptydir-data");
    assert!(!cluster.is_cordoned("n1") && cluster.api.kubectl("get pods -o name", "").lines().count() == 5);
    cluster.ok("pool set all --delete-emptydir-data");
    cluster.until_shown("rollout show 1", "cannot evict default/web: The disruption budget keep-web");
    assert!(cluster.is_cordoned("n1") && !cluster.is_cordoned("n2"));
    assert_eq!(link_mtu(cluster.host(0), "eth0"), 1500);
    cluster.exits(2, "cluster remove lab", &["lab/n1 is drained"]);
    cluster.abort();
    cluster.ends("aborted", SMALL);
    assert!(!cluster.is_cordoned("n1"));

    cluster.ok(&LARGE.command());
    cluster.until_shown("rollout show 2", "keep-web");
    cluster.api.kubectl("cordon n3", "");
    cluster.coordinator = None;
    cluster.start_coordinator().unwrap();
    cluster.ok("pool set all --max-unavailable 2");
    allow_disruptions(&cluster, 1);
    cluster.ends("succeeded", LARGE);
    assert_eq!(["n1", "n2", "n3"].map(|node| cluster.is_cordoned(node)), [false, false, true]);
    assert_eq!(cluster.api.kubectl("get pods -o name", "").trim(), "pod/logs\npod/sluice-coordinator");
    until("the Events are recorded", || {
        let events = cluster.api.kubectl("get events --field-selector involvedObject.name=n2", "");
        ["Draining", "finished step \"resize\"", "DrainEnded"].iter().all(|words| events.contains(words))
    });
}

fn with_the_api_down_no_disruptive_step_starts_and_the_own_node_goes_last() {
    let mut cluster = KubeCluster::start(3, "own_node = 'lab/n1'");
    cluster.ok(&format!("{} --pause-before all", LARGE.command()));
    cluster.until_shown("rollout show 1", "its turn has come");
    cluster.api.process = None;
    until("the API is missed", || cluster.json("cluster list")[0]["connected"] == false);
    cluster.ok("pool resume all");
    cluster.until_shown("rollout show 1", "the API of cluster \"lab\" cannot be read");
    assert!((0..3).all(|node| link_mtu(cluster.host(node), "eth0") == 1500));

    cluster.api.restart();
    cluster.ends("succeeded", LARGE);
    let resized = |node: &str| {
        let log = cluster.log(node);
        log.lines().find(|line| line.contains("starting step \"resize\"")).unwrap().to_owned()
    };
    assert!(resized("n1") > resized("n2").max(resized("n3")));
}

fn a_node_that_turns_not_ready_in_a_soak_halts_and_a_deleted_one_holds_nothing() {
    let mut cluster = KubeCluster::start(3, "offline_after = '2s'");
    cluster.ok("pool set all --soak 1h");
    cluster.ok(&LARGE.command());
    cluster.until_finished(0, "release");
    cluster.api.patch(
        "node n3 --subresource status",
        json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}),
    );
    cluster.exits(1, "rollout watch 1", &["lab/n3: it is NotReady"]);
    cluster.ok("pool set all --soak 0s");
    cluster.ok("rollout skip 1 n3 --wait");

    cluster.nodes.pop();
    cluster.api.kubectl("delete node n3", "");
    cluster.until_shown("node show n3", "its cluster has no such Node");
    cluster.ok(&SMALL.command());
    assert_eq!(cluster.ends("succeeded", SMALL)["skipped"], json!(["lab/n3"]));
}
