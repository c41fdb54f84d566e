//! These tests cover backup and restore.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use sluice_test_kit::fleet::{Fleet, instant_steps, most_at_once, snos};
use sluice_test_kit::prelude::*;

use crate::faults::{advance, begin, finish};

pub fn all() -> Vec<Test> {
    let on_sqlite = tests![&["curl"];
        after_an_old_backup_nodes_that_went_further_halt_the_rollout,
        a_bad_backup_or_a_store_in_use_is_refused_and_nothing_is_lost,
        a_restore_readmits_no_context_and_lifts_no_pause,
        after_a_restore_nodes_keep_the_pid_limits_that_they_were_given_since,
    ];
    let on_etcd = tests![&["etcd", "curl"]; a_fleet_moves_to_etcd_in_the_middle_of_a_rollout];
    on_sqlite.into_iter().chain(on_etcd).collect()
}

fn a_fleet_moves_to_etcd_in_the_middle_of_a_rollout() {
    let mut fleet = Fleet::on_sqlite("peers = ['https://192.0.2.2:7443']");
    begin(&mut fleet, 40, 5, 2);
    advance(&fleet, 5);
    fleet.nodes().control(|it| it.silent = vec![39]);
    fleet.coordinators[0] = None;
    fleet.ok("backup fleet.backup --state-dir c0");
    assert_eq!(fleet.path("fleet.backup").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    fs::write(fleet.path("coordinator.toml"), "").unwrap();
    fleet.add_etcd(64);
    fleet.copy_secrets_key("c0", "c1");
    fs::set_permissions(fleet.path("c1/secrets.key"), fs::Permissions::from_mode(0o644)).unwrap();
    fleet.ok("restore fleet.backup --state-dir c1 --config coordinator.toml --up-to-date");
    fleet.start_coordinator(1);
    fleet.until_active(1);

    let begun = fleet.work("start").len();
    fleet.nodes().control(|it| it.holds_steps = false);
    until("the others have finished their steps", || fleet.metric(1, "sluice_steps_in_flight") == Some(0.0));
    fleet.until_shown("rollout show 2", "not heard from since the restore: site-00039/sno\n");
    assert_eq!(fleet.work("start").len(), begun);
    fleet.ok("node confirm site-00039/sno");
    fleet.until_begun("start", 39);
    fleet.nodes().control(|it| it.silent.clear());
    finish(&fleet, 40, 5);

    assert!(!fleet.path("c1/ca.key").exists());
    assert_eq!(fleet.path("c1/secrets.key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(fleet.ok("audit").contains("restore"));
    fleet.exits(2, "restore fleet.backup --state-dir c1 --config coordinator.toml", &["is active"]);
    assert_eq!(
        fleet.json("backup fleet.backup --state-dir c1 --config coordinator.toml")["records"]["node"],
        40
    );
}

fn after_an_old_backup_nodes_that_went_further_halt_the_rollout() {
    let mut fleet = Fleet::on_sqlite("");
    begin(&mut fleet, 40, 5, 1);
    fleet.ok("backup fleet.backup --state-dir c0");
    advance(&fleet, 10);
    fleet.restore("fleet.backup");
    let begun = fleet.work("start").len();
    until("every node has reported", || fleet.metric(0, "sluice_nodes_unconfirmed") == Some(0.0));
    fleet.exits(1, "rollout watch 2", &["does not hold"]);
    assert_eq!(fleet.work("start").len(), begun);

    // Nodes that are in a step which the restored store never knew still take their slots.
    fleet.ok("pool resume snos");
    fleet.ok("rollout retry 2");
    fleet.until_shown("rollout show 2", "no free slot");
    fleet.nodes().control(|it| it.holds_steps = false);
    fleet.ok("rollout watch 2");
    assert!(most_at_once(&fleet.work("start")) <= 5);
    assert_eq!(fleet.nodes().ledger().faults.first(), None);
}

fn a_bad_backup_or_a_store_in_use_is_refused_and_nothing_is_lost() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.ok("pool set a --selector a=b");
    fleet.exits(2, "backup fleet.backup --state-dir elsewhere", &["no fleet is kept there"]);
    fleet.exits(2, "backup c0/admin.toml --state-dir c0", &["is not a backup"]);
    fs::rename(fleet.path("c0/secrets.key"), fleet.path("elsewhere.key")).unwrap();
    fleet.exits(2, "backup fleet.backup --state-dir c0", &["c0/secrets.key is missing"]);
    fs::rename(fleet.path("elsewhere.key"), fleet.path("c0/secrets.key")).unwrap();
    fleet.exits(0, "backup fleet.backup --state-dir c0", &["Keep a copy of c0/secrets.key"]);
    fleet.ok("pool set b --selector a=c");
    fleet.exits(2, "restore fleet.backup --state-dir c0", &["another sluice process"]);
    fleet.coordinators[0] = None;
    fleet.exits(2, "restore fleet.backup --state-dir c0", &["already holds a fleet"]);

    let good = fs::read_to_string(fleet.path("fleet.backup")).unwrap();
    assert!(!good.contains("PRIVATE KEY"));
    fleet.exits(2, "restore fleet.backup --state-dir new", &["new/secrets.key is missing"]);
    assert!(!fleet.path("new").exists());
    fleet.copy_secrets_key("c0", "new");
    for (key, cause) in [("ab".repeat(32), "does not decrypt"), ("ab".into(), "is not a key")] {
        fs::write(fleet.path("new/secrets.key"), key).unwrap();
        fleet.exits(2, "restore fleet.backup --state-dir new", &[cause]);
    }
    fleet.copy_secrets_key("c0", "new");
    for (bad, cause) in [
        (good[..good.len() - 9].to_owned(), "is damaged"),
        (good.replace("\"max_failures\"", "\"max\""), "the record of pool a is damaged"),
        (good.replace("\"version\":4", "\"version\":99"), "has format 99"),
    ] {
        fs::write(fleet.path("bad.backup"), bad).unwrap();
        fleet.exits(2, "restore bad.backup --state-dir new", &[cause]);
        assert_eq!(fs::read_dir(fleet.path("new")).unwrap().count(), 1);
    }

    let store = rusqlite::Connection::open(fleet.path("c0/sluice.db")).unwrap();
    store.execute_batch("INSERT INTO records VALUES ('restoring', '-', '{}')").unwrap();
    fleet.exits(2, "coordinator --listen 192.0.2.254:7443 --state-dir c0", &["did not finish"]);
    ["c0/ca.key", "c0/ca.crt"].into_iter().for_each(|name| fs::remove_file(fleet.path(name)).unwrap());
    fleet.exits(2, "coordinator --listen 192.0.2.254:7443 --state-dir c0", &["did not finish"]);
    fleet.ok("restore fleet.backup --state-dir c0");
    fleet.start_coordinator(0);
    fleet.until_active(0);
    assert_eq!(fleet.json("pool list").as_array().unwrap().len(), 2);
}

fn a_restore_readmits_no_context_and_lifts_no_pause() {
    let mut fleet = Fleet::on_sqlite("");
    for command in ["pool set a --selector a=b", "pool set b --selector a=c", "pool pause b", "token create"]
    {
        fleet.ok(command);
    }
    fleet.ok("context create ops --role admin");
    fleet.ok("backup fleet.backup --state-dir c0");
    fleet.ok("context revoke ops");
    fleet.ok("pool pause a");
    fleet.restore("fleet.backup");
    for context in ["ops.toml", "lost/admin.toml"] {
        fleet.exits(2, &format!("pool list --context {context}"), &["has been revoked"]);
    }
    assert!(fleet.json("backup new.backup --state-dir c0")["records"]["token"].is_null());
    let paused =
        || Vec::from_iter(fleet.json("pool list").as_array().unwrap().iter().map(|it| it["paused"] == true));
    assert_eq!(paused(), [true; 3]);
    fleet.ok("pool pause a");
    fleet.ok("pool resume --after-restore");
    assert_eq!(paused(), [true, true, false]);
}

fn after_a_restore_nodes_keep_the_pid_limits_that_they_were_given_since() {
    let mut fleet = Fleet::on_sqlite("");
    ["a", "b"].iter().for_each(|pool| drop(fleet.ok(&format!("pool set {pool} --selector pool={pool}"))));
    fleet.enrol(snos(3, |node| format!("pool={}", ["a", "a", "b"][node])), instant_steps());
    fleet.ok("kubeletconfig create old --pools a --pod-pids-limit 5000 --wait");
    fleet.ok("backup fleet.backup --state-dir c0");
    fleet.ok("kubeletconfig edit old --pod-pids-limit 6000 --wait");
    fleet.ok("kubeletconfig create new --pools b --pod-pids-limit 7000 --wait");
    fleet.restore("fleet.backup");
    until("every node has reported", || fleet.metric(0, "sluice_nodes_unconfirmed") == Some(0.0));
    fleet.ok("pool resume --after-restore");
    fleet.ok("mtu set --pools a,b --machine 9000 --yes --wait");
    assert_eq!(fleet.json("kubeletconfig list")[0]["pod_pids_limit"], 6000);
    let node = fleet.json("node show site-00002/sno");
    assert!(node["problems"].to_string().contains("the store does not hold"), "{node}");
    assert_eq!((&node["facts"]["pids"]["wanted"], fleet.work("apply").len()), (&json!(7000), 5));
}
