//! These tests cover the rollouts that have ended, which leave a coordinator's memory but not its store.

use std::fs;

use serde_json::Value;
use sluice_test_kit::fleet::{Fleet, PREP, instant_steps, snos};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&[]; old_rollouts_are_still_listed_shown_and_backed_up_until_their_retention_ends]
}

fn old_rollouts_are_still_listed_shown_and_backed_up_until_their_retention_ends() {
    let mut fleet = Fleet::on_sqlite("keep_rollouts = 54\nkeep_node_history = 3");
    fleet.enrol(snos(2, |_| String::new()), instant_steps());
    fleet.ok("context create other --role viewer --clusters site-00001");
    let ids = |fleet: &Fleet, flags: &str| -> Vec<u64> {
        let rollouts = fleet.json(&format!("rollout list {flags}"));
        rollouts.as_array().unwrap().iter().filter_map(|it| it["id"].as_u64()).collect()
    };
    let mut third = Value::Null;
    for round in 1..=28 {
        fleet.ok(&format!("{PREP} --nodes site-00000/sno --wait"));
        fleet.ok("upgrade abort --nodes site-00000/sno --yes --wait");
        if round == 2 {
            third = [fleet.json("rollout show 3"), fleet.json("rollout report 3")].into();
        }
    }
    fleet.ok("backup fleet.backup --state-dir c0");
    fleet.refuses("rollout show 3 --context other.toml", "outside the scope");
    assert_eq!(ids(&fleet, "--context other.toml"), [0; 0]);
    for is_restored in [false, true] {
        if is_restored {
            fleet.restore("fleet.backup");
        }
        assert_eq!((ids(&fleet, ""), ids(&fleet, "--recent")), ((3..=56).collect(), (7..=56).collect()));
        assert_eq!(fleet.exits(0, "rollout list", &["--all"]).lines().count(), 51);
        assert_eq!(third, Value::from([fleet.json("rollout show 3"), fleet.json("rollout report 3")]));
        fleet.refuses("rollout abort 3", "has already ended");
        fleet.refuses("rollout show 2", "no rollout");
        assert_eq!(fleet.json("node show site-00000/sno")["history"].as_array().unwrap().len(), 3);
    }

    fleet.coordinators[0] = None;
    fs::write(fleet.path("coordinator.toml"), "keep_rollouts = 52").unwrap();
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.ok("pool list");
    assert_eq!(ids(&fleet, ""), Vec::from_iter(5..=56));
}
