//! These tests inject faults in the middle of a rollout, and check the result by what the simulated nodes saw.

use std::fs;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::signal::Signal;
use serde_json::json;
use sluice_test_kit::fleet::{Fleet, PREP, snos};
use sluice_test_kit::lab::exec;
use sluice_test_kit::prelude::*;

const NODES: usize = 120;
const LIMIT: usize = 10;

pub fn all() -> Vec<Test> {
    let on_sqlite = tests![&["curl"];
        a_coordinator_killed_again_and_again_loses_and_repeats_nothing,
        a_full_disk_grants_nothing_until_there_is_room,
        every_agent_reconnecting_at_once_is_served,
        short_of_connections_idle_nodes_rest_and_all_get_their_turn,
    ];
    let on_etcd = tests![&["etcd", "curl", "ip"];
        a_standby_takes_over_from_a_killed_coordinator_and_from_one_that_is_cut_off,
        a_frozen_coordinator_grants_nothing_when_it_thaws,
        the_death_of_etcds_leader_only_delays,
        without_a_quorum_nothing_is_granted,
        a_full_etcd_grants_nothing_until_there_is_room,
    ];
    on_sqlite.into_iter().chain(on_etcd).collect()
}

/// Starts rollout 2, a disruptive one, and returns when it is well under way.
pub fn begin(fleet: &mut Fleet, nodes: usize, limit: usize, coordinators: usize) {
    fleet.ok(&format!("pool set snos --selector kind=sno --max-unavailable {limit}"));
    let takes = |node: usize, step: &str| if step == "start" { 100 + node as u64 * 37 % 300 } else { 0 };
    let script = Box::new(move |node, step: &str, _| (Duration::from_millis(takes(node, step)), None));
    fleet.enrol_with(coordinators, snos(nodes, |_| "kind=sno".into()), script);
    fleet.ok(&format!("{PREP} --pools snos --wait"));
    fleet.nodes().control(|it| it.holds_steps = true);
    fleet.ok("upgrade start --pools snos --yes");
    fleet.until_begun("start", limit);
}

/// Lets some more nodes through, and holds the next ones in their steps.
pub fn advance(fleet: &Fleet, by: usize) {
    let begun = fleet.work("start").len();
    fleet.nodes().control(|it| it.holds_steps = false);
    fleet.until_begun("start", begun + by);
    fleet.nodes().control(|it| it.holds_steps = true);
}

#[track_caller]
pub fn finish(fleet: &Fleet, nodes: usize, limit: usize) {
    fleet.nodes().control(|it| it.holds_steps = false);
    fleet.until_begun("start", nodes);
    fleet.ok("rollout watch 2");
    fleet.assert_each_ran_once("start", nodes, limit);
}

/// Lets every step in flight end, and asserts that no other step has begun by the time that `meanwhile` returns.
fn assert_nothing_is_granted(fleet: &Fleet, meanwhile: impl FnOnce()) {
    let begun = fleet.work("start").len();
    fleet.nodes().control(|it| it.holds_steps = false);
    until("the steps in flight have ended", || fleet.work("start").iter().all(|work| work.ended.is_some()));
    meanwhile();
    assert_eq!(fleet.work("start").len(), begun);
}

fn a_coordinator_killed_again_and_again_loses_and_repeats_nothing() {
    let mut fleet = Fleet::on_sqlite("");
    begin(&mut fleet, NODES, LIMIT, 1);
    for round in 0..6 {
        advance(&fleet, 3 + round);
        fleet.coordinators[0] = None;
        fleet.start_coordinator(0);
    }
    finish(&fleet, NODES, LIMIT);
}

fn a_full_disk_grants_nothing_until_there_is_room() {
    let mut fleet = Fleet::build("");
    let disk = fleet.path("c0");
    fs::create_dir(&disk).unwrap();
    mount(Some("tmpfs"), &disk, Some("tmpfs"), MsFlags::empty(), Some("size=32m")).unwrap();
    fleet.start_coordinator(0);
    fleet.until_active(0);
    begin(&mut fleet, NODES, LIMIT, 1);
    // The write-ahead log is emptied, since SQLite could go on writing inside it on a full disk.
    fleet.coordinators[0] = None;
    let store = rusqlite::Connection::open(disk.join("sluice.db")).unwrap();
    store.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    store.close().unwrap();
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fs::write(disk.join("filler"), vec![0; 32 << 20]).unwrap_err();
    assert_nothing_is_granted(&fleet, || {
        until("several commits have failed", || {
            fleet.metric(0, "sluice_store_commit_failures_total") > Some(3.0)
        });
        fleet.exits(2, "pool pause snos", &["disk is full"]);
    });
    fs::remove_file(disk.join("filler")).unwrap();
    finish(&fleet, NODES, LIMIT);
    umount2(&disk, MntFlags::MNT_DETACH).unwrap();
}

fn every_agent_reconnecting_at_once_is_served() {
    let mut fleet = Fleet::on_sqlite("");
    begin(&mut fleet, 1000, 200, 1);
    fleet.coordinators[0] = None;
    fleet.until_connected(0);
    // While the coordinator is stopped, the agents queue in its listen backlog, so they all reach it in the same
    // instant.
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.signal(0, Signal::SIGSTOP);
    until("most of them are in the queue", || {
        let listener = exec(&fleet.lab.nodes[0].host.namespace, "ss -Hltn sport 7443");
        listener.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() > 900
    });
    fleet.signal(0, Signal::SIGCONT);
    fleet.until_connected(1000);
    finish(&fleet, 1000, 200);
}

fn short_of_connections_idle_nodes_rest_and_all_get_their_turn() {
    let mut fleet = Fleet::on_sqlite("max_connections = 30\nrest_for = '2s'");
    begin(&mut fleet, NODES, LIMIT, 1);
    let rests = fleet.nodes().ledger().rests;
    until("the others have come back and rested again", || fleet.nodes().ledger().rests > rests + 2 * NODES);
    assert_eq!(
        fleet.metric(0, "sluice_agent_connections"),
        Some(30.0),
        "those in line are kept, up to the limit"
    );
    assert_eq!(fleet.metric(0, "sluice_nodes{state=\"online\"}"), Some(NODES as f64));
    let sockets = || fs::read_dir(format!("/proc/{}/fd", fleet.pid(0))).unwrap().count();
    until("resting nodes hold no file open", || sockets() < 70);
    finish(&fleet, NODES, LIMIT);
}

fn a_standby_takes_over_from_a_killed_coordinator_and_from_one_that_is_cut_off() {
    let mut fleet = Fleet::on_etcd(64);
    begin(&mut fleet, NODES, LIMIT, 2);
    assert_eq!([0, 1].map(|at| fleet.metric(at, "sluice_coordinator_active")), [Some(1.0), Some(0.0)]);
    fleet.ok("node list --context c1/admin.toml");
    advance(&fleet, 15);
    fleet.coordinators[0] = None;
    fleet.ok("pool set snos --max-failures 1");
    advance(&fleet, 15);

    fleet.start_coordinator(0);
    fleet.until_logged(0, "standing by, since https://192.0.2.2:7443 is active");
    fleet.cut_off(1);
    finish(&fleet, NODES, LIMIT);
    fleet.until_logged(1, "stepping down");
}

fn a_frozen_coordinator_grants_nothing_when_it_thaws() {
    let mut fleet = Fleet::on_etcd(64);
    begin(&mut fleet, NODES, LIMIT, 2);
    advance(&fleet, 15);
    // Once every slot is held, no order can be on its way to a node.
    until("every slot is held", || {
        fleet.work("start").iter().filter(|it| it.ended.is_none()).count() == LIMIT
    });
    fleet.signal(0, Signal::SIGSTOP);
    fleet.until_active(1);
    // The frozen coordinator knows of no pause. It still holds the idle nodes' polls, and the busy nodes try it first.
    fleet.ok("pool pause snos --context c1/admin.toml");
    assert_nothing_is_granted(&fleet, || {
        fleet.signal(0, Signal::SIGCONT);
        fleet.until_logged(0, "standing by");
        until("all have reported", || {
            fleet.metric(1, "sluice_nodes{state=\"online\"}") == Some(NODES as f64)
        });
    });
    fleet.ok("pool resume snos");
    finish(&fleet, NODES, LIMIT);
}

fn the_death_of_etcds_leader_only_delays() {
    let mut fleet = Fleet::on_etcd(64);
    begin(&mut fleet, NODES, LIMIT, 2);
    for _ in 0..2 {
        let leader = fleet.etcd.as_ref().unwrap().leader();
        advance(&fleet, 10);
        fleet.etcd.as_mut().unwrap().members[leader] = None;
        advance(&fleet, 15);
        fleet.etcd.as_mut().unwrap().start_member(leader);
    }
    finish(&fleet, NODES, LIMIT);
}

fn without_a_quorum_nothing_is_granted() {
    let mut fleet = Fleet::on_etcd(64);
    begin(&mut fleet, NODES, LIMIT, 2);
    let members = &mut fleet.etcd.as_mut().unwrap().members;
    (members[0], members[1]) = (None, None);
    assert_nothing_is_granted(&fleet, || {
        fleet.until_logged(0, "stepping down");
        fleet.until_connected(0);
    });
    fleet.etcd.as_mut().unwrap().start_member(0);
    finish(&fleet, NODES, LIMIT);
}

fn a_full_etcd_grants_nothing_until_there_is_room() {
    let mut fleet = Fleet::on_etcd(8);
    begin(&mut fleet, NODES, LIMIT, 2);
    let (etcd, key) = (fleet.etcd.as_ref().unwrap(), BASE64_STANDARD.encode("filler"));
    let filler = json!({"key": key, "value": BASE64_STANDARD.encode(vec![0; 1 << 20])});
    until("etcd is full", || etcd.call(0, "kv/put", &filler).to_string().contains("space exceeded"));
    assert_nothing_is_granted(&fleet, || {
        fleet.until_logged(0, "stepping down: etcd refused: etcdserver: mvcc: database space exceeded");
        fleet.until_logged(0, "cannot become active");
    });

    let revision = etcd.call(0, "kv/deleterange", &json!({"key": key}))["header"]["revision"].clone();
    etcd.call(0, "kv/compaction", &json!({"revision": revision, "physical": true}));
    until("etcd takes writes again", || {
        (0..3).for_each(|member| drop(etcd.call(member, "maintenance/defragment", &json!({}))));
        let alarms = etcd.call(0, "maintenance/alarm", &json!({"action": "GET"}));
        for alarm in alarms["alarms"].as_array().into_iter().flatten() {
            let clear = json!({"action": "DEACTIVATE", "memberID": alarm["memberID"], "alarm": "NOSPACE"});
            etcd.call(0, "maintenance/alarm", &clear);
        }
        alarms["alarms"].is_null() && fleet.work("start").len() > LIMIT
    });
    finish(&fleet, NODES, LIMIT);
}
