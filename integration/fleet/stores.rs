//! These tests run one conformance suite on both stores, and check which stores a coordinator opens and which it
//! refuses.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_test_kit::fleet::Fleet;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    let on_etcd = tests![&["etcd", "curl"];
        etcd_conforms,
        an_etcd_of_format_2_gets_its_secrets_encrypted_and_each_coordinator_needs_the_key,
        etcd_is_compacted_only_while_it_holds_nobody_elses_keys,
        a_write_from_a_coordinator_that_has_lost_its_place_is_refused,
        etcd_that_is_foreign_newer_or_unwelcoming_is_refused_by_name,
    ];
    tests![&[]; sqlite_conforms, a_store_of_format_2_opens_whole, a_store_of_format_3_opens_whole, an_ended_rollout_with_no_summary_has_no_report]
        .into_iter()
        .chain(on_etcd)
        .collect()
}

fn sqlite_conforms() {
    Fleet::build("").check_store();
}

fn etcd_conforms() {
    let mut fleet = Fleet::build("");
    fleet.add_etcd(64);
    fleet.check_store();
}

fn started_on_dump(dump: &str) -> Fleet {
    let mut fleet = Fleet::build("");
    fs::create_dir(fleet.path("c0")).unwrap();
    // The dump of format 3 was made under this key.
    fs::write(fleet.path("c0/secrets.key"), "3".repeat(64)).unwrap();
    let store = rusqlite::Connection::open(fleet.path("c0/sluice.db")).unwrap();
    store.execute_batch(dump).unwrap();
    fleet.start_coordinator(0);
    fleet.until_active(0);
    assert_eq!(store.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0)).unwrap(), 4);
    fleet
}

fn a_store_of_format_2_opens_whole() {
    assert_is_whole(&started_on_dump(include_str!("../formats/store-2.sql")));
}

fn a_store_of_format_3_opens_whole() {
    assert_is_whole(&started_on_dump(include_str!("../formats/store-3.sql")));
}

fn assert_is_whole(fleet: &Fleet) {
    assert!(fleet.json("context list").to_string().contains(r#"{"role":"read_only"}"#));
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

fn an_ended_rollout_with_no_summary_has_no_report() {
    let edit = "UPDATE records SET value = json_remove(value, '$.end.summary') WHERE kind = 'rollout'";
    let fleet = started_on_dump(&[include_str!("../formats/store-2.sql"), edit].concat());
    fleet.exits(2, "rollout report 3", &["kept no times"]);
}

/// The coordinator keeps its etcd lease here, so only the fence on each write can stop it.
fn a_write_from_a_coordinator_that_has_lost_its_place_is_refused() {
    let fleet = Fleet::on_etcd(64);
    let (etcd, key) = (fleet.etcd.as_ref().unwrap(), BASE64_STANDARD.encode("/sluice/active"));
    fleet.ok("pool set early --selector a=b");
    etcd.call(0, "kv/put", &json!({"key": key, "value": BASE64_STANDARD.encode("another")}));
    fleet.exits(2, "pool set late --selector a=c", &[]);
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
    fleet.exits(2, &start("c0"), &["To move its fleet there"]);

    let newer = json!({"key": BASE64_STANDARD.encode("/sluice/fleet"), "value": BASE64_STANDARD.encode(r#"{"version":99}"#)});
    fleet.etcd.as_ref().unwrap().call(0, "kv/put", &newer);
    fleet.exits(2, &start("c1"), &["has format 99"]);

    let config = fs::read_to_string(fleet.path("coordinator.toml")).unwrap();
    fs::write(fleet.path("coordinator.toml"), config.replace("etcd/ca.crt", "c0/ca.crt")).unwrap();
    fleet.exits(2, &start("c1"), &["certificate"]);
}

fn put(fleet: &Fleet, key: &str, value: &str) -> Value {
    let request = json!({"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(value)});
    fleet.etcd.as_ref().unwrap().call(0, "kv/put", &request)["header"]["revision"].clone()
}

fn an_etcd_of_format_2_gets_its_secrets_encrypted_and_each_coordinator_needs_the_key() {
    let mut fleet = Fleet::build("");
    fleet.add_etcd(64);
    let released: Value = serde_json::from_str(include_str!("../formats/fleet-2/fleet.backup")).unwrap();
    put(&fleet, "/sluice/fleet", &json!({"version": 2, "ca": released["ca"]}).to_string());
    for (kind, records) in released["records"].as_object().unwrap() {
        for (key, record) in records.as_object().unwrap() {
            put(&fleet, &format!("/sluice/records/{kind}/{key}"), &record.to_string());
        }
    }
    fleet.start_coordinator(0);
    fleet.until_active(0);
    assert_eq!(fleet.json("cluster list")[0]["name"], "other");
    let all = fleet.etcd.as_ref().unwrap().call(0, "kv/range", &json!({"key": "AA==", "range_end": "AA=="}));
    for pair in all["kvs"].as_array().unwrap() {
        let value =
            String::from_utf8(BASE64_STANDARD.decode(pair["value"].as_str().unwrap()).unwrap()).unwrap();
        assert!(!value.contains("client-key-data") && !value.contains("PRIVATE KEY"), "{value}");
    }

    let standby = "coordinator --listen 192.0.2.254:7443 --state-dir c1 --config coordinator.toml";
    fleet.exits(2, standby, &["c1/secrets.key is missing"]);
    fleet.copy_secrets_key("c0", "credentials");
    let mut backup = fleet.cli("backup fleet.backup --state-dir c1 --config coordinator.toml");
    assert!(
        backup.env("CREDENTIALS_DIRECTORY", fleet.path("credentials")).output().unwrap().status.success()
    );
    let config = fs::read_to_string(fleet.path("coordinator.toml")).unwrap();
    fs::write(
        fleet.path("coordinator.toml"),
        format!("secrets_key_file = 'credentials/secrets.key'\n{config}"),
    )
    .unwrap();
    fleet.signal(0, Signal::SIGTERM);

    // Format 3 differs from the present one only in its number, which has to go up to keep older coordinators out.
    let record = |fleet: &Fleet| -> Value {
        let key = json!({"key": BASE64_STANDARD.encode("/sluice/fleet")});
        let found = fleet.etcd.as_ref().unwrap().call(0, "kv/range", &key);
        serde_json::from_slice(&BASE64_STANDARD.decode(found["kvs"][0]["value"].as_str().unwrap()).unwrap())
            .unwrap()
    };
    put(&fleet, "/sluice/fleet", &json!({"version": 3, "ca": record(&fleet)["ca"]}).to_string());
    fleet.start_coordinator(1);
    fleet.until_active(1);
    assert_eq!(fleet.json("cluster list")[0]["name"], "other");
    assert_eq!(record(&fleet)["version"], 4);
}

fn etcd_is_compacted_only_while_it_holds_nobody_elses_keys() {
    let mut fleet = Fleet::build("");
    fleet.add_etcd(64);
    let config = fs::read_to_string(fleet.path("coordinator.toml")).unwrap();
    fs::write(fleet.path("coordinator.toml"), config + "history = '1s'").unwrap();
    let revision = put(&fleet, "/sluice-other", "1");
    put(&fleet, "/sluice-other", "2");
    fleet.start_coordinator(0);
    fleet.until_active(0);
    let (etcd, key) = (fleet.etcd.as_ref().unwrap(), BASE64_STANDARD.encode("/sluice-other"));
    let is_compacted = || {
        fleet.ok("token create");
        etcd.call(0, "kv/range", &json!({"key": key, "revision": revision})).to_string().contains("compacted")
    };
    until("it has found the other key", || {
        assert!(!is_compacted());
        fleet.log(0).contains("does not compact it")
    });
    assert!(!is_compacted());
    etcd.call(0, "kv/deleterange", &json!({"key": key}));
    until("it is compacted", is_compacted);
}
