//! Measures what it costs the coordinator to give each single-node cluster a pool of its own.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};
use sluice_test_kit::fleet::{Fleet, PREP, snos};
use sluice_test_kit::measure::{cpu_time, mib, rounded};
use sluice_test_kit::prelude::*;

use crate::{USUAL_SIZE, ratio, script};

/// Both fleets do the same work: an upgrade of all nodes at once, and then a rollback of one node after another.
fn run(pools: Vec<Value>) -> Result<Value> {
    let mut fleet = Fleet::on_sqlite("");
    eprintln!("enrolling {USUAL_SIZE} simulated nodes in {} pools", pools.len());
    std::fs::write(fleet.path("pools.json"), json!({"pools": pools}).to_string())?;
    fleet.ok("apply -f pools.json --yes");
    fleet.enrol(snos(USUAL_SIZE, |number| format!("kind=sno,site={number}")), script(USUAL_SIZE));
    let names = Vec::from_iter(pools.iter().filter_map(|pool| pool["name"].as_str())).join(",");
    fleet.ok(&format!("{PREP} --pools {names} --stagger 0s --wait"));

    let mut figures = json!({"pools": pools.len()});
    let mut time = |name: &str, code, command: String| -> Result<()> {
        let (began, before) = (Instant::now(), cpu_time(fleet.pid(0))?);
        fleet.exits(code, &format!("upgrade {command} --pools {names} --yes --wait"), &[]);
        figures[format!("{name}_cpu_s")] = json!(rounded((cpu_time(fleet.pid(0))? - before).as_secs_f64()));
        figures[format!("{name}_s")] = json!(rounded(began.elapsed().as_secs_f64()));
        Ok(())
    };
    time("together", 1, "start --stagger 0s".into())?;
    fleet.ok(&format!("pool set {} --max-unavailable 1", pools[0]["name"].as_str().unwrap()));
    time("in_turn", 0, "rollback".into())?;
    figures["coordinator_rss_mib"] = json!(mib(fleet.pid(0), "VmHWM")?);
    eprintln!("{figures}");
    Ok(figures)
}

pub fn measure() -> Result<Value> {
    let pool = |name: String, selector: Value| json!({"name": name, "selector": selector, "max_unavailable": "100%", "max_failures": "100%"});
    let baseline = run(vec![pool("snos".into(), json!({"kind": "sno"}))])?;
    let own = |number: usize| pool(format!("site-{number:05}"), json!({"site": number.to_string()}));
    let mut figures = run((0..USUAL_SIZE).map(own).collect())?;
    for name in ["together", "in_turn"] {
        figures[format!("{name}_cpu_ratio")] = ratio(&figures, &baseline, &format!("{name}_cpu_s"));
    }
    figures["baseline"] = baseline;
    Ok(figures)
}
