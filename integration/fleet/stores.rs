//! One suite on both stores, and stores that a coordinator must or must not open.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::fleet::Fleet;
use crate::harness::Test;
use crate::tests;

pub fn all() -> Vec<Test> {
    let on_etcd = tests![&["etcd", "curl"];
        etcd_conforms,
        a_write_from_a_coordinator_that_has_lost_its_place_is_refused,
        etcd_that_is_foreign_newer_or_unwelcoming_is_refused_by_name,
    ];
    tests![&[]; sqlite_conforms, a_store_of_format_1_opens_whole, a_store_of_format_2_opens_whole]
        .into_iter()
        .chain(on_etcd)
        .collect()
}

fn conforms(fleet: &Fleet) {
    let check = || {
        setns(&fleet.lab.hub, CloneFlags::CLONE_NEWNET).unwrap();
        sluice::check_store(&fleet.path("c0"), Some(&fleet.path("coordinator.toml"))).unwrap();
    };
    std::thread::scope(|scope| scope.spawn(check).join().unwrap());
}

fn sqlite_conforms() {
    conforms(&Fleet::wire(""));
}

fn etcd_conforms() {
    let mut fleet = Fleet::wire("");
    fleet.add_etcd(64);
    conforms(&fleet);
}

fn opening(dump: &str) -> Fleet {
    let mut fleet = Fleet::wire("");
    fs::create_dir(fleet.path("c0")).unwrap();
    let store = rusqlite::Connection::open(fleet.path("c0/sluice.db")).unwrap();
    store.execute_batch(dump).unwrap();
    fleet.start_coordinator(0);
    fleet.until_active(0);
    assert_eq!(store.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)).unwrap(), 2);
    fleet
}

fn a_store_of_format_2_opens_whole() {
    let fleet = opening(include_str!("../formats/store-2.sql"));
    let nodes = fleet.json("node list");
    assert_eq!([&nodes[0]["name"], &nodes[3]["state"]], ["n1", "approved"]);
    assert_eq!(fleet.json("node show n1")["history"][2]["outcome"], "undone");
    assert_eq!(fleet.json("pool list")[1]["canaries"], 1);
    assert_eq!(fleet.json("kubeletconfig list")[0]["pod_pids_limit"], 8192);
    assert!(fleet.ok("context list").contains("noc") && fleet.ok("audit").contains("mtu set"));
    assert!(fleet.ok("rollout report 3").contains("does not carry 9000 bytes"));
    assert_eq!(fleet.json("rollout show 4")["pools"][1]["finished"], json!([1, 1, 1, 0, 0]));
    assert_eq!(fleet.json("rollout abort 4")["state"], "undoing");
}

fn a_store_of_format_1_opens_whole() {
    let fleet = opening(include_str!("../formats/store-1.sql"));
    assert_eq!(fleet.json("node list").as_array().unwrap().len(), 2);
    assert_eq!(fleet.json("mtu list")[0]["mtu"]["machine"], 9000);
    assert_eq!(fleet.json("kubeletconfig list")[0]["cluster"], "other");
    assert_eq!(fleet.json("pool list")[1]["pause"]["by"], "admin");
    let rollouts = fleet.json("rollout list");
    assert_eq!([0, 1].map(|at| &rollouts[at]["state"]), ["succeeded", "running"]);
    assert_eq!(rollouts[1]["pools"][0]["finished"], json!([1, 1, 1, 0, 0]));
    fleet.exits(2, "rollout report 1", "kept no times");
    assert_eq!(fleet.json("rollout abort 2")["state"], "undoing");
}

/// The lease is left alone, so only the fence can stop it.
fn a_write_from_a_coordinator_that_has_lost_its_place_is_refused() {
    let fleet = Fleet::on_etcd(64);
    let (etcd, key) = (fleet.etcd.as_ref().unwrap(), BASE64_STANDARD.encode("/sluice/active"));
    fleet.ok("pool set early --selector a=b");
    etcd.call(0, "kv/put", &json!({"key": key, "value": BASE64_STANDARD.encode("another")}));
    fleet.exits(2, "pool set late --selector a=c", "");
    fleet.until_logged(0, "stepping down: it is no longer the active one");

    fleet.signal(0, Signal::SIGTERM);
    etcd.call(0, "kv/deleterange", &json!({"key": key}));
    let pools = fleet.ok("pool list");
    assert!(pools.contains("early") && !pools.contains("late"), "{pools}");
}

fn etcd_that_is_foreign_newer_or_unwelcoming_is_refused_by_name() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.coordinators[0] = None;
    fleet.add_etcd(64);
    let start =
        |dir| format!("coordinator --listen 192.0.2.254:7443 --state-dir {dir} --config coordinator.toml");
    fleet.exits(2, &start("c0"), "To move its fleet there");

    let newer = json!({"key": BASE64_STANDARD.encode("/sluice/fleet"), "value": BASE64_STANDARD.encode(r#"{"version":3}"#)});
    fleet.etcd.as_ref().unwrap().call(0, "kv/put", &newer);
    fleet.exits(2, &start("c1"), "has format 3");

    let config = fs::read_to_string(fleet.path("coordinator.toml")).unwrap();
    fs::write(fleet.path("coordinator.toml"), config.replace("etcd/ca.crt", "c0/ca.crt")).unwrap();
    fleet.exits(2, &start("c1"), "certificate");
}
