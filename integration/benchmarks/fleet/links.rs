//! Measures a rollout and two outages with every node behind a slow and lossy link, beside the same on a perfect one.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use sluice_test_kit::fleet::Fleet;
use sluice_test_kit::measure::{cpu_time, mib, rounded};
use sluice_test_kit::prelude::*;
use sluice_test_kit::wide_area::{Quality, WideArea};

use crate::{USUAL_SIZE, prepare, ratio, roll_out};

const SLOW: Quality = Quality { delay: Duration::from_millis(200), loss: 0.02 };
/// This outlasts a poll and `offline_after`, so both sides have given up every connection.
const OUTAGE: Duration = Duration::from_secs(55);

/// Measures from the moment that `end` ends an outage until the coordinator has 99% of the nodes online, and all.
fn reconnect(fleet: &mut Fleet, end: impl FnOnce(&mut Fleet) -> Result<Duration>) -> Result<Value> {
    let (began, before) = (Instant::now(), end(fleet)?);
    let [most, all] = [USUAL_SIZE * 99 / 100, USUAL_SIZE].map(|count| {
        until("they are online", || fleet.metric(0, "sluice_nodes{state=\"online\"}") >= Some(count as f64));
        rounded(began.elapsed().as_secs_f64())
    });
    Ok(json!({
        "reconnect_s": all,
        "reconnect_p99_s": most,
        "cpu_s": rounded((cpu_time(fleet.pid(0))? - before).as_secs_f64()),
        "coordinator_rss_mib": mib(fleet.pid(0), "VmHWM")?,
    }))
}

fn run(quality: Quality) -> Result<Value> {
    let mut fleet = Fleet::on_sqlite("");
    let link = WideArea::before(&fleet.lab, 2);
    fleet.nodes_at = Some(2);
    prepare(&mut fleet, USUAL_SIZE);
    link.set(quality);
    let mut figures = roll_out(&fleet, USUAL_SIZE)?;

    eprintln!("cutting the link");
    link.set(Quality { loss: 1.0, ..quality });
    sleep(OUTAGE);
    figures["after_link_outage"] = reconnect(&mut fleet, |fleet| {
        link.set(quality);
        cpu_time(fleet.pid(0))
    })?;
    // After so short an outage, no agent has backed off, and all come within a fraction of a second.
    figures["after_restart"] = reconnect(&mut fleet, |fleet| {
        fleet.coordinators[0] = None;
        fleet.start_coordinator(0);
        Ok(Duration::ZERO)
    })?;
    eprintln!("{figures}");
    Ok(figures)
}

pub fn measure() -> Result<Value> {
    let baseline = run(Quality::default())?;
    let mut figures = run(SLOW)?;
    figures["makespan_ratio"] = ratio(&figures, &baseline, "makespan_s");
    figures["baseline"] = baseline;
    Ok(figures)
}
