//! Backup and restore.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::faults::{advance, begin, finish};
use crate::fleet::{Fleet, most_at_once, until};
use crate::harness::Test;
use crate::tests;

pub fn all() -> Vec<Test> {
    let on_sqlite = tests![&["curl"];
        after_an_old_backup_nodes_that_went_further_halt_the_rollout,
        a_bad_backup_or_a_store_in_use_is_refused_and_nothing_is_lost,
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
    fleet.ok("restore fleet.backup --state-dir c1 --config coordinator.toml");
    fleet.start_coordinator(1);
    fleet.until_active(1);

    let begun = fleet.work("start").len();
    fleet.nodes().control(|it| it.holds_steps = false);
    until("the others have finished their steps", || fleet.metric(1, "sluice_steps_in_flight") == Some(0.0));
    fleet.until_waiting(2, "not heard from since the restore: site-00039/sno\n");
    assert_eq!(fleet.work("start").len(), begun);
    fleet.ok("node confirm site-00039/sno");
    fleet.until_begun("start", 39);
    fleet.nodes().control(|it| it.silent.clear());
    finish(&fleet, 40, 5);

    assert!(!fleet.path("c1/ca.key").exists());
    assert!(fleet.ok("audit").contains("restore"));
    fleet.exits(2, "restore fleet.backup --state-dir c2 --config coordinator.toml", "is active");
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
    fleet.coordinators[0] = None;
    fs::rename(fleet.path("c0"), fleet.path("lost")).unwrap();
    fleet.ok("restore fleet.backup --state-dir c0");
    let begun = fleet.work("start").len();
    fleet.start_coordinator(0);
    until("every node has reported", || fleet.metric(0, "sluice_nodes_unconfirmed") == Some(0.0));
    fleet.exits(1, "rollout watch 2 --context lost/admin.toml", "does not hold");
    assert_eq!(fleet.work("start").len(), begun);

    // Those in a step that the store never knew still take their slots.
    fleet.ok("rollout retry 2");
    fleet.until_waiting(2, "no free slot");
    fleet.nodes().control(|it| it.holds_steps = false);
    fleet.ok("rollout watch 2");
    assert!(most_at_once(&fleet.work("start")) <= 5);
    assert_eq!(fleet.nodes().ledger().faults.first(), None);
}

fn a_bad_backup_or_a_store_in_use_is_refused_and_nothing_is_lost() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.ok("pool set a --selector a=b");
    fleet.exits(2, "backup fleet.backup --state-dir elsewhere", "no fleet is kept there");
    fleet.exits(2, "backup c0/admin.toml --state-dir c0", "is not a backup");
    fleet.ok("backup fleet.backup --state-dir c0");
    fleet.ok("pool set b --selector a=c");
    fleet.exits(2, "restore fleet.backup --state-dir c0", "another sluice process");
    fleet.coordinators[0] = None;
    fleet.exits(2, "restore fleet.backup --state-dir c0", "already holds a fleet");

    let good = fs::read_to_string(fleet.path("fleet.backup")).unwrap();
    for (bad, cause) in [
        (good[..good.len() - 9].to_owned(), "is damaged"),
        (good.replace("\"max_failures\"", "\"max\""), "the record of pool a is damaged"),
        (good.replace("\"version\":2", "\"version\":3"), "has format 3"),
    ] {
        fs::write(fleet.path("bad.backup"), bad).unwrap();
        fleet.exits(2, "restore bad.backup --state-dir new", cause);
        assert!(!fleet.path("new").exists());
    }

    let store = rusqlite::Connection::open(fleet.path("c0/sluice.db")).unwrap();
    store.execute_batch("INSERT INTO records VALUES ('restoring', '-', '{}')").unwrap();
    fleet.exits(2, "coordinator --listen 192.0.2.254:7443 --state-dir c0", "did not finish");
    ["c0/ca.key", "c0/ca.crt"].into_iter().for_each(|name| fs::remove_file(fleet.path(name)).unwrap());
    fleet.exits(2, "coordinator --listen 192.0.2.254:7443 --state-dir c0", "did not finish");
    fleet.ok("restore fleet.backup --state-dir c0");
    fleet.start_coordinator(0);
    fleet.until_active(0);
    assert_eq!(fleet.json("pool list").as_array().unwrap().len(), 2);
}
