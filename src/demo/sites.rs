//! Adds simulated single-node clusters to a demo. Their upgrades and PID limits only wait, and change what they report.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sluice_client::context::Context;

use crate::lab::simulated::{Simulation, SimulationSpec};

pub const GOOD_IMAGE: &str = "registry.example.com/seed:4.19.3";
pub const BAD_IMAGE: &str = "registry.example.com/seed:4.19.3-bad";
/// Enrolment has failed if no further site connects for this long.
const PATIENCE: Duration = Duration::from_secs(30);

pub fn canaries(sites: usize, pools: usize) -> usize {
    (sites / pools / 10).clamp(1, 3)
}

/// Shares the sites out evenly among new pools, and returns when all are online. `sluice` runs a command as an admin.
pub fn start(
    count: usize,
    pools: &[String],
    context: &Context,
    namespace: Option<&File>,
    sluice: impl Fn(&str) -> Result<String>,
) -> Result<Simulation> {
    let (labels, mut tokens) = (|pool: &String| format!("pool={pool},simulated=true"), BTreeMap::new());
    let canaries = canaries(count, pools.len());
    for pool in pools {
        sluice(&format!(
            "pool set {pool} --selector pool={pool} --max-unavailable 10% --canaries {canaries}"
        ))?;
        let token = sluice(&format!("token create --cluster simulated-* --label {}", labels(pool)))?;
        tokens.insert(labels(pool), token.trim().to_owned());
    }
    let site =
        |at: usize| (format!("simulated-{:04}/sno", at + 1), labels(&pools[at * pools.len() / count]), 1500);
    let script = |_, step: &str, _| {
        let millis = if matches!(step, "start" | "rollback") { 1500..3000 } else { 50..300 };
        (Duration::from_millis(fastrand::u64(millis)), None)
    };
    let simulation = Simulation::start(
        namespace,
        SimulationSpec {
            coordinators: context.coordinators.iter().cloned().map(String::from).collect(),
            ca: context.ca.clone(),
            tokens,
            nodes: (0..count).map(site).collect(),
            script: Box::new(script),
            bad_image: Some(BAD_IMAGE.into()),
        },
    )?;
    let (mut connected, mut since) = (0, Instant::now());
    while connected < count {
        std::thread::sleep(Duration::from_millis(50));
        let ledger = simulation.ledger();
        ensure!(ledger.faults.is_empty(), "a simulated site has stopped: {}", ledger.faults[0]);
        if ledger.connected > connected {
            (connected, since) = (ledger.connected, Instant::now());
        }
        ensure!(since.elapsed() < PATIENCE, "only {connected} of {count} simulated sites came online");
    }
    Ok(simulation)
}

/// These commands can be tried on the pools.
pub fn suggestions(pools: &str) -> [String; 2] {
    [
        format!("sluice kubeletconfig create --pools {pools} --pod-pids-limit 8192 --wait"),
        format!("sluice upgrade run --pools {pools} --image {GOOD_IMAGE} --version 4.19.3 --wait"),
    ]
}
