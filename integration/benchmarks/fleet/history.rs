//! Measures start-up, memory and `rollout list` as the history grows. Ten rollouts really run over the whole fleet,
//! which fills each node's own history. The others are copies of their records.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sluice_test_kit::fleet::{Fleet, PREP, snos};
use sluice_test_kit::measure::{mib, percentile};
use sluice_test_kit::prelude::*;

use crate::{USUAL_SIZE, draw, ratio};

const REAL: usize = 10;
const WAVES: usize = 7;
const ROUNDS: usize = 9;

fn median(mut sample: impl FnMut() -> f64) -> f64 {
    percentile((0..ROUNDS).map(|_| sample()), 50)
}

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn restart(fleet: &mut Fleet) -> f64 {
    fleet.coordinators[0] = None;
    seconds(|| {
        fleet.start_coordinator(0);
        while !fleet.log(0).contains("listening on") {
            sleep(Duration::from_millis(1));
        }
    })
}

fn with_rollouts(fleet: &mut Fleet, originals: &[Value], from: usize, to: usize) -> Result<Value> {
    fleet.coordinators[0] = None;
    let store = rusqlite::Connection::open(fleet.path("c0/sluice.db"))?;
    for id in from + 1..=to {
        let mut copy = originals[id % REAL].clone();
        (copy["id"], copy["end"]["at"]) = (json!(id), json!(jiff::Timestamp::now()));
        store
            .execute("INSERT INTO records VALUES ('rollout', ?1, ?2)", (id.to_string(), copy.to_string()))?;
    }
    drop(store);
    // This start archives what a coordinator would have archived as the rollouts ended.
    restart(fleet);
    fleet.ok("pool list");
    ensure!(fleet.json("rollout list").as_array().map(Vec::len) == Some(to), "a rollout was dropped");
    Ok(json!({
        "rollouts": to,
        "start_s": median(|| restart(fleet)),
        "list_s": median(|| seconds(|| drop(fleet.ok("rollout list")))),
        "coordinator_rss_mib": mib(fleet.pid(0), "VmHWM")?,
        "list_all_s": median(|| seconds(|| drop(fleet.ok("rollout list --all")))),
    }))
}

pub fn measure() -> Result<Value> {
    let mut fleet = Fleet::on_sqlite("");
    for wave in 0..WAVES {
        fleet.ok(&format!("pool set wave-{wave} --selector wave={wave} --max-failures 5%"));
    }
    let steps = draw(USUAL_SIZE);
    let script = move |node: usize, step: &str, _| {
        (Duration::ZERO, (step == "prep" && steps[node].1).then(|| "the registry did not answer".into()))
    };
    fleet.enrol(snos(USUAL_SIZE, |number| format!("wave={}", number % WAVES)), Box::new(script));
    let pools = Vec::from_iter((0..WAVES).map(|wave| format!("wave-{wave}"))).join(",");
    for _ in 0..REAL / 2 {
        fleet.exits(1, &format!("{PREP} --pools {pools} --wait"), &[]);
        fleet.ok(&format!("upgrade abort --pools {pools} --yes --wait"));
    }
    fleet.simulation = None;

    let store = rusqlite::Connection::open(fleet.path("c0/sluice.db"))?;
    let texts: Vec<String> = store
        .prepare("SELECT value FROM records WHERE kind = 'rollout'")?
        .query_map([], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    drop(store);
    let originals = texts.iter().map(|text| serde_json::from_str(text)).collect::<Result<Vec<Value>, _>>()?;
    let fewest = with_rollouts(&mut fleet, &originals, REAL, REAL)?;
    let baseline = with_rollouts(&mut fleet, &originals, REAL, 50)?;
    let mut figures = with_rollouts(&mut fleet, &originals, 50, 500)?;
    for (name, key) in
        [("start_ratio", "start_s"), ("list_ratio", "list_s"), ("rss_ratio", "coordinator_rss_mib")]
    {
        figures[name] = ratio(&figures, &baseline, key);
    }
    (figures["baseline"], figures["fewest"]) = (baseline, fewest);
    Ok(figures)
}
