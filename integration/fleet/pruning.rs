//! These tests delete with `sluice apply --prune`.

use std::fs;

use sluice_test_kit::fleet::{Fleet, instant_steps, snos};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&[]; only_what_the_applyset_made_is_pruned, a_renamed_config_and_pool_take_the_old_ones_place]
}

const POOL: &str = "pools: [{name: a, selector: {wave: 1}}]\n";
const CONFIG: &str = "kubeletconfigs: [{name: c, pools: [a], pod_pids_limit: 8192}]\n";

fn start() -> Fleet {
    let mut fleet = Fleet::on_sqlite("");
    fleet.enrol(snos(2, |_| "wave=1".into()), instant_steps());
    write(&fleet, &[POOL, CONFIG].concat());
    fleet.ok("apply -f fleet.yaml --yes --wait");
    fleet
}

fn write(fleet: &Fleet, text: &str) {
    fs::write(fleet.path("fleet.yaml"), text).unwrap();
}

fn names(fleet: &Fleet, noun: &str) -> Vec<String> {
    let all = fleet.json(&format!("{noun} list"));
    all.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
}

fn limit(fleet: &Fleet) -> serde_json::Value {
    fleet.json("node show site-00001/sno")["facts"]["pids"]["wanted"].take()
}

fn only_what_the_applyset_made_is_pruned() {
    let mut fleet = start();
    fleet.ok("pool set by-hand --selector x=1");
    write(&fleet, "pools: [{name: by-hand, selector: {x: 1}}, {name: remade, selector: {x: 2}}]");
    fleet.ok("apply -f fleet.yaml");
    fleet.ok("pool delete remade");
    fleet.ok("pool set remade --selector x=2");
    write(&fleet, "pools: [{name: theirs, selector: {x: 3}}]");
    fleet.ok("apply -f fleet.yaml --applyset other");
    fleet.coordinators[0] = None;
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.until_shown("node show site-00000/sno", "online");
    fleet.until_shown("node show site-00001/sno", "online");

    write(&fleet, CONFIG);
    fleet.refuses("apply -f fleet.yaml --prune --yes", "has its pod PID limit from the config");
    write(&fleet, "# nothing");
    fleet.refuses("apply -f fleet.yaml --prune --yes", "nothing to apply");
    write(&fleet, "version: 1");
    let diff = fleet.ok("apply -f fleet.yaml --prune --dry-run");
    assert_says(&diff, "kubeletconfig c: deleted; starts");
    assert_says(&diff, "pool a: to be deleted once rollout 2 has ended");
    fleet.refuses("apply -f fleet.yaml --prune", "Add --yes");
    assert_eq!(limit(&fleet), 8192);

    fleet.exits(0, "apply -f fleet.yaml --prune --yes --wait", &["-   pod_pids_limit: 8192"]);
    assert_eq!(names(&fleet, "pool"), ["by-hand", "default", "remade", "theirs"]);
    assert!(names(&fleet, "kubeletconfig").is_empty() && limit(&fleet).is_null());
    assert_says(&fleet.ok("audit"), "pool a (deleted)");
    assert_says(&fleet.ok("apply -f fleet.yaml --prune --dry-run"), "Nothing would change");
}

fn a_renamed_config_and_pool_take_the_old_ones_place() {
    let fleet = start();
    write(&fleet, &[POOL, &CONFIG.replace("name: c", "name: d")].concat());
    fleet.refuses("apply -f fleet.yaml --yes", "already has the config");
    fleet.ok("apply -f fleet.yaml --prune --yes --wait");
    assert_eq!((names(&fleet, "kubeletconfig"), limit(&fleet)), (vec!["d".into()], 8192.into()));

    write(
        &fleet,
        &[POOL.replace("name: a", "name: b"), CONFIG.replace("c, pools: [a]", "d, pools: [b]")].concat(),
    );
    let steps = fleet.work("apply").len();
    fleet.ok("pool pause a");
    fleet.refuses("apply -f fleet.yaml --prune --yes", "cannot be pruned yet");
    fleet.ok("pool resume a");
    fleet.ok("apply -f fleet.yaml --prune --yes --wait");
    assert_eq!(names(&fleet, "pool"), ["b", "default"]);
    assert_eq!((fleet.work("apply").len(), limit(&fleet)), (steps, 8192.into()));
}
