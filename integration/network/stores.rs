//! These tests run real agents against a store that is older than their state, or that another release wrote.

use std::fs;

use serde_json::json;
use sluice_test_kit::cluster::{Cluster, route_mtu};
use sluice_test_kit::lab::{LARGE, Mtus, SMALL, exec};
use sluice_test_kit::paths::checkout;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["ip"];
        an_old_store_leaves_a_half_changed_cluster_clamped,
        after_a_restore_the_nodes_mtu_wins_and_a_removed_node_stays_out,
        a_restore_does_not_bring_back_an_mtu_that_was_unset,
        a_node_that_enrolled_after_the_backup_keeps_its_mtu_when_it_enrols_again,
        a_rollout_goes_on_from_a_store_of_format_2,
        a_rollout_goes_on_from_a_backup_of_format_2,
        an_order_of_an_unknown_kind_is_refused_by_name_and_the_agent_goes_on,
    ]
}

fn an_old_store_leaves_a_half_changed_cluster_clamped() {
    let mut cluster = Cluster::start(3, SMALL);
    let dir = cluster.dir.display().to_string();
    cluster.coordinator = None;
    exec(&cluster.hub, &format!("cp -a {dir}/coordinator {dir}/backup"));
    cluster.start_coordinator().unwrap();
    cluster.wait_until_online().unwrap();
    cluster.run_up_to(LARGE, "resize");
    cluster.enter("resize");
    cluster.coordinator = None;
    exec(&cluster.hub, &format!("cp -aT {dir}/backup {dir}/coordinator"));
    cluster.start_coordinator().unwrap();
    cluster.wait_until_online().unwrap();
    assert!(cluster.latest().is_null() && cluster.ok("node show n1").contains("store does not hold"));
    assert_eq!(route_mtu(cluster.host(0), "192.0.2.2"), Some(1500));
    cluster.ok(&LARGE.command());
    cluster.ends("succeeded", LARGE);
}

fn back_up(cluster: &Cluster) {
    cluster.ok(&format!("backup {0}/fleet.backup --state-dir {0}/coordinator", cluster.dir.display()));
}

fn restore(cluster: &mut Cluster) {
    let dir = cluster.dir.display().to_string();
    cluster.coordinator = None;
    exec(&cluster.hub, &format!("mv {dir}/coordinator {dir}/lost"));
    exec(&cluster.hub, &format!("install -D {dir}/lost/secrets.key {dir}/coordinator/secrets.key"));
    cluster.ok(&format!("restore {dir}/fleet.backup --state-dir {dir}/coordinator"));
    cluster.start_coordinator().unwrap();
}

fn a_restore_does_not_bring_back_an_mtu_that_was_unset() {
    let mut cluster = Cluster::start(1, SMALL);
    cluster.ok("mtu set --cluster lab --machine 1600 --yes --wait");
    back_up(&cluster);
    cluster.ok("mtu unset --cluster lab");
    until("n1 has forgotten it", || cluster.status(0)["network"]["left_at"].is_null());
    exec(cluster.host(0), "ip link set eth0 mtu 1500");
    restore(&mut cluster);
    cluster.wait_until_online().unwrap();
    assert!(cluster.ok("node show n1").contains("store does not hold"));
    assert_eq!(cluster.ends("succeeded", SMALL)["id"], 1);
}

fn a_node_that_enrolled_after_the_backup_keeps_its_mtu_when_it_enrols_again() {
    let mut cluster = Cluster::build(1, SMALL, "");
    cluster.start_coordinator().unwrap();
    back_up(&cluster);
    cluster.issue_tokens().unwrap();
    cluster.start_agent(0).unwrap();
    cluster.wait_until_online().unwrap();
    cluster.ok(&format!("{} --wait", LARGE.command()));
    restore(&mut cluster);
    until("the old token is refused", || cluster.log("n1").contains("wrong, expired or used up"));
    cluster.coordinator = None;
    cluster.start_coordinator().unwrap();
    cluster.issue_tokens().unwrap();
    cluster.wait_until_online().unwrap();
    assert_eq!(cluster.json("mtu list")[0]["mtu"], json!({"machine": 9000, "overlay": 8950}));
}

fn after_a_restore_the_nodes_mtu_wins_and_a_removed_node_stays_out() {
    let mut cluster = Cluster::start(4, SMALL);
    cluster.ok("mtu set --cluster lab --machine 1600 --yes --wait");
    back_up(&cluster);
    cluster.ok(&format!("{} --wait", LARGE.command()));
    cluster.ok("node remove n4");
    until("n4 knows", || cluster.log("n4").contains("revoked"));
    cluster.nodes[3].agent = None;
    restore(&mut cluster);
    cluster.start_agent(3).unwrap();
    until("the setting is the nodes'", || {
        cluster.json("mtu list")[0]["mtu"] == json!({"machine": 9000, "overlay": 8950})
    });
    until("n4 keeps out", || cluster.status(3)["connection_problem"].to_string().contains("revoked"));
    assert_ne!(cluster.json("node show n4")["state"], "online");

    cluster.ok("node remove n4");
    cluster.ok("pool resume --after-restore");
    assert_eq!(cluster.json(&format!("{} --dry-run", LARGE.command()))["phases"], json!([]));
    assert_eq!(cluster.ends("succeeded", LARGE)["id"], 1, "no node was brought back");
    assert_eq!(cluster.status(0)["network"]["left_at"]["machine"], 9000);
}

/// Builds a cluster from the state that a release wrote. n1 and n2 have gone from 1600 to 9000, and n3 waits in a
/// paused pool.
fn released_nodes() -> Cluster {
    let cluster = Cluster::build(3, Mtus { machine: 1600, ..SMALL }, "");
    let released = checkout("integration/formats/fleet-2");
    exec(&cluster.hub, &format!("cp -rT {} {}", released.display(), cluster.dir.display()));
    cluster
}

fn finish_the_rollout(mut cluster: Cluster) {
    cluster.start_coordinator().unwrap();
    (0..3).for_each(|node| cluster.start_agent(node).unwrap());
    cluster.wait_until_online().unwrap();
    assert_eq!(cluster.json("cluster list")[0]["name"], "other");
    assert!(cluster.ok("audit").contains("cluster add") && cluster.ok("context list").contains("noc"));
    cluster.ok("pool resume c");
    assert_eq!(cluster.ends("succeeded", LARGE)["id"], 2);

    let dir = cluster.dir.display();
    cluster.ok(&format!("backup {dir}/new.backup --state-dir {dir}/coordinator"));
    for name in ["coordinator/sluice.db", "coordinator/sluice.db-wal", "new.backup"] {
        let text = String::from_utf8_lossy(&fs::read(cluster.dir.join(name)).unwrap()).into_owned();
        assert!(!text.contains("client-key-data") && !text.contains("PRIVATE KEY"), "{name} holds a secret");
    }
}

fn a_rollout_goes_on_from_a_store_of_format_2() {
    let cluster = released_nodes();
    let store = rusqlite::Connection::open(cluster.dir.join("coordinator/sluice.db")).unwrap();
    store.execute_batch(&fs::read_to_string(cluster.dir.join("store.sql")).unwrap()).unwrap();
    store.close().unwrap();
    finish_the_rollout(cluster);
}

fn a_rollout_goes_on_from_a_backup_of_format_2() {
    let cluster = released_nodes();
    ["ca.crt", "ca.key"]
        .iter()
        .for_each(|it| fs::remove_file(cluster.dir.join("coordinator").join(it)).unwrap());
    let dir = cluster.dir.display();
    cluster.ok(&format!("restore {dir}/fleet.backup --state-dir {dir}/coordinator --up-to-date"));
    finish_the_rollout(cluster);
}

fn an_order_of_an_unknown_kind_is_refused_by_name_and_the_agent_goes_on() {
    let mut cluster = Cluster::start(3, SMALL);
    cluster.begin(LARGE);
    cluster.coordinator = None;
    let store = rusqlite::Connection::open(cluster.dir.join("coordinator/sluice.db")).unwrap();
    let edits = r#"
        UPDATE records SET value = json_set(value, '$.phases[0].steps[0].action', json('{"kind": "sysctl", "keys": [1]}'))
            WHERE kind = 'rollout';
        INSERT INTO records VALUES ('applied', 'tune', '{"spec": {"name": "tune", "sysctl": {}}}');"#;
    store.execute_batch(edits).unwrap();
    cluster.start_coordinator().unwrap();
    cluster.wait_until_online().unwrap();
    cluster.resume_all();
    cluster.exits(1, "rollout watch 1", &["cannot read a change of kind \"sysctl\""]);
    cluster.ok(&LARGE.command());
    cluster.ends("succeeded", LARGE);
}
