//! This benchmark takes one pool of simulated nodes through a disruptive step, on the real coordinator.
//! `docs/reference/figures.md` has the method.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod fleet {
    pub mod history;
    pub mod links;
    pub mod pools;
}

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use sluice_test_kit::fleet::{Fleet, PREP, most_at_once, snos};
use sluice_test_kit::lab::{self, simulated::Script};
use sluice_test_kit::measure::{cpu_time, mib, percentile, rounded};
use sluice_test_kit::prelude::*;

const LIMIT: usize = 500;
const USUAL_SIZE: usize = 3500;
/// Agents' long polls and rests end evenly over time, so the length of two polls is a fair sample of both.
const IDLE: Duration = Duration::from_secs(58);

#[derive(Clone, Copy, ValueEnum)]
enum Scenario {
    /// A pool for each node, beside one pool for all
    Pools,
    /// Links with delay and loss beside perfect ones, and outages on both
    Links,
    /// A store with 500 ended rollouts, beside stores with fewer
    History,
}

#[derive(Parser)]
struct Options {
    /// Measure this in place of the usual rollout
    scenario: Option<Scenario>,
    /// A larger fleet is measured beside one of 3,500
    #[arg(long, default_value_t = 3500, value_parser = clap::value_parser!(u32).range(3500..))]
    nodes: u32,
    /// Leave out the failovers on etcd
    #[arg(long)]
    no_etcd: bool,
    #[arg(long, hide = true)]
    bench: bool,
}

/// Draws each node's step time and whether the step fails. Times are log-normal, with a median of 2 s and a 99th
/// percentile near 13 s. One step in a hundred fails.
fn draw(nodes: usize) -> Vec<(Duration, bool)> {
    let mut random = fastrand::Rng::with_seed(7443);
    let one = |_| {
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        (Duration::from_secs_f64(2.0 * (0.8 * normal).exp()), random.f64() < 0.01)
    };
    (0..nodes).map(one).collect()
}

/// Returns the ideal length of the rollout, in which each node starts the instant that a slot is free.
fn sliding_window(times: &[Duration]) -> Duration {
    let mut slots = BinaryHeap::from(vec![Reverse(Duration::ZERO); LIMIT]);
    for time in times {
        slots.peek_mut().unwrap().0 += *time;
    }
    slots.into_iter().map(|Reverse(end)| end).max().unwrap()
}

fn script(nodes: usize) -> Script {
    let steps = draw(nodes);
    Box::new(move |node: usize, step: &str, _| match step {
        "start" => (steps[node].0, steps[node].1.then(|| "the cluster did not become healthy".into())),
        _ => (Duration::ZERO, None),
    })
}

fn prepare(fleet: &mut Fleet, nodes: usize) {
    fleet.ok(&format!("pool set snos --selector kind=sno --max-unavailable {LIMIT} --max-failures 5%"));
    fleet.enrol(snos(nodes, |_| "kind=sno".into()), script(nodes));
    fleet.ok(&format!("{PREP} --pools snos --wait"));
    sleep(Duration::from_secs(2));
}

fn on_sqlite(nodes: usize) -> Result<Value> {
    let mut fleet = Fleet::on_sqlite("");
    eprintln!("enrolling and prepping {nodes} simulated nodes");
    prepare(&mut fleet, nodes);
    let (pid, before) = (fleet.pid(0), cpu_time(fleet.pid(0))?);
    sleep(IDLE);
    let idle = cpu_time(pid)? - before;
    let mut figures = roll_out(&fleet, nodes)?;
    figures["idle_cpu_percent"] = json!(rounded(100.0 * idle.div_duration_f64(IDLE)));
    Ok(figures)
}

fn roll_out(fleet: &Fleet, nodes: usize) -> Result<Value> {
    eprintln!("running the rollout");
    let (pid, asked_at, before) = (fleet.pid(0), Instant::now(), cpu_time(fleet.pid(0))?);
    fleet.exits(1, "upgrade start --pools snos --yes --wait", &["rollout 2 failed"]);
    let busy = cpu_time(pid)? - before;
    let (work, steps) = (fleet.work("start"), draw(nodes));
    ensure!(
        work.len() == nodes && fleet.nodes().ledger().faults.is_empty(),
        "an order was lost or run twice"
    );
    let mut ends: Vec<Instant> = work.iter().map(|it| it.ended.unwrap()).collect();
    ends.sort();
    // The first result frees the slot of the first order past the limit, and so on.
    let handovers =
        || ends.iter().zip(&work[LIMIT..]).map(|(end, next)| 1000.0 * (next.started - *end).as_secs_f64());
    let makespan = ends[nodes - 1] - asked_at;
    let times: Vec<Duration> = work.iter().map(|it| steps[it.node].0).collect();
    let batches: Duration = times.chunks(LIMIT).map(|batch| *batch.iter().max().unwrap()).sum();
    Ok(json!({
        "simulated": true,
        "nodes": nodes,
        "max_unavailable": LIMIT,
        "max_in_flight": most_at_once(&work),
        "failed": work.iter().filter(|it| it.failed).count(),
        "coordinator_rss_mib": mib(pid, "VmHWM")?,

        "rollout_cpu_s": rounded(busy.as_secs_f64()),
        "handover_p50_ms": percentile(handovers(), 50),
        "handover_p99_ms": percentile(handovers(), 99),
        "first_order_s": rounded((work[0].started - asked_at).as_secs_f64()),
        "makespan_s": rounded(makespan.as_secs_f64()),
        "makespan_vs_ideal": rounded(makespan.div_duration_f64(sliding_window(&times))),
        "makespan_vs_batches": rounded(makespan.div_duration_f64(batches)),
    }))
}

/// Returns the seconds from the fault to the other coordinator's first order, which is the order that ends the longest
/// gap.
fn failover(fleet: &mut Fleet, fault: impl FnOnce(&mut Fleet)) -> f64 {
    let (failed_at, begun) = (Instant::now(), fleet.work("start").len());
    fault(fleet);
    fleet.until_begun("start", begun + LIMIT / 2);
    let starts = fleet.work("start");
    let resumed =
        starts[begun - 1..].windows(2).max_by_key(|pair| pair[1].started - pair[0].started).unwrap();
    rounded((resumed[1].started - failed_at).as_secs_f64())
}

/// Waits until every node has reported to the active coordinator, the other stands by, and the rollout moves again.
fn settle(fleet: &Fleet, active: usize, nodes: usize) {
    fleet.nodes().control(|it| it.holds_steps = true);
    until("one stands by", || {
        fleet.log(1 - active).lines().last().is_some_and(|it| it.contains("standing by"))
    });
    until("all have reported", || {
        fleet.metric(active, "sluice_nodes{state=\"online\"}") == Some(nodes as f64)
    });
    let begun = fleet.work("start").len();
    fleet.nodes().control(|it| it.holds_steps = false);
    fleet.until_begun("start", begun + LIMIT / 5);
}

fn on_etcd(nodes: usize, figures: &mut Value) -> Result<()> {
    let mut fleet = Fleet::on_etcd(2048);
    eprintln!("the same on etcd, with three failovers");
    prepare(&mut fleet, nodes);
    let before = cpu_time(fleet.pid(0))?;
    sleep(IDLE / 2);
    let idle = cpu_time(fleet.pid(0))? - before;
    figures["idle_cpu_percent_on_etcd"] = json!(rounded(100.0 * idle.div_duration_f64(IDLE / 2)));
    fleet.ok("upgrade start --pools snos --yes");
    fleet.until_begun("start", LIMIT + 100);
    let killed = failover(&mut fleet, |fleet| fleet.coordinators[0] = None);
    fleet.start_coordinator(0);
    settle(&fleet, 1, nodes);
    let frozen = failover(&mut fleet, |fleet| fleet.signal(1, Signal::SIGSTOP));
    fleet.signal(1, Signal::SIGCONT);
    settle(&fleet, 0, nodes);
    let cut_off = failover(&mut fleet, |fleet| fleet.cut_off(0));
    fleet.exits(1, "rollout watch 2", &["rollout 2 failed"]);
    fleet.assert_each_ran_once("start", nodes, LIMIT);
    figures["failover_killed_s"] = json!(killed);
    figures["failover_cut_off_s"] = json!(cut_off);
    figures["failover_frozen_s"] = json!(frozen);
    figures["failover_s"] = json!(killed.max(cut_off));
    figures["max_in_flight_on_etcd"] = json!(most_at_once(&fleet.work("start")));
    Ok(())
}

fn usual(nodes: usize, with_etcd: bool) -> Result<Value> {
    let mut figures = on_sqlite(USUAL_SIZE)?;
    if nodes > USUAL_SIZE {
        eprintln!("{figures}");
        let baseline = std::mem::replace(&mut figures, on_sqlite(nodes)?);
        figures["rollout_cpu_ratio"] = ratio(&figures, &baseline, "rollout_cpu_s");
        figures["baseline"] = baseline;
    }
    if with_etcd {
        eprintln!("{figures}");
        on_etcd(nodes, &mut figures)?;
    }
    Ok(figures)
}

fn ratio(figures: &Value, baseline: &Value, key: &str) -> Value {
    json!(rounded(figures[key].as_f64().unwrap() / baseline[key].as_f64().unwrap()))
}

fn main() -> Result<()> {
    let options = Options::parse();
    lab::enter_sandbox()?;
    let figures = match options.scenario {
        None => usual(options.nodes.try_into()?, !options.no_etcd)?,
        Some(Scenario::Pools) => fleet::pools::measure()?,
        Some(Scenario::Links) => fleet::links::measure()?,
        Some(Scenario::History) => fleet::history::measure()?,
    };
    println!("{figures}");
    Ok(())
}
