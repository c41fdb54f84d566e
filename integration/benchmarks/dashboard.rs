//! This benchmark times the dashboard's first view of a large fleet in mid-rollout, and its updates. `docs/reference/figures.md`
//! has the method.

#![allow(clippy::unwrap_used, clippy::expect_used)]

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use sluice_test_kit::browser::{Browser, dashboard};
use sluice_test_kit::fleet::{Fleet, PREP, snos};
use sluice_test_kit::lab;
use sluice_test_kit::measure::percentile;
use sluice_test_kit::prelude::*;

const NODES: usize = 3500;
const WAVES: usize = 7;
const LOADS: usize = 9;
/// This script collects the page's own measure of each view: when it began, and how long it took until its frame was
/// drawn.
const OBSERVER: &str =
    "views = []; new PerformanceObserver(it => views.push(...it.getEntries())).observe({type: 'measure'})";

fn main() -> Result<()> {
    lab::enter_sandbox()?;
    let mut fleet = Fleet::on_sqlite("");
    let pools = Vec::from_iter((1..=WAVES).map(|wave| format!("wave-{wave}")));
    for (at, pool) in pools.iter().enumerate() {
        fleet.ok(&format!("pool set {pool} --selector wave={at} --max-unavailable 60 --max-failures 5%"));
    }
    let script = |node: usize, step: &str, _| {
        let mut chance = fastrand::Rng::with_seed(node as u64);
        let takes = Duration::from_millis(if step == "prep" { 0 } else { chance.u64(3000..12000) });
        (
            takes,
            (step != "prep" && chance.u8(..100) == 0).then(|| "the cluster was not healthy in time".into()),
        )
    };
    fleet.enrol(snos(NODES, |node| format!("wave={}", node * WAVES / NODES)), Box::new(script));
    fleet.ok(&format!("{PREP} --pools {} --wait", pools.join(",")));
    fleet.ok("pool set wave-4 --require-approval");
    fleet.ok(&format!("upgrade start --pools {} --stagger 25s --yes", pools.join(",")));

    let page = Browser::start(&fleet);
    page.devtools("Page.addScriptToEvaluateOnNewDocument", json!({"source": OBSERVER}));
    let (mut first_views, mut lists, mut server) = (Vec::new(), Vec::new(), None);
    for _ in 0..LOADS {
        let (_, link) = server.insert(dashboard(&fleet, ""));
        page.open(link);
        let drawn = "new Promise(function look(done) { views[0] ? done(views[0].startTime + views[0].duration) : setTimeout(look, 20, done) })";
        first_views.push(page.eval(drawn).as_f64().unwrap() / 1000.0);
        assert_eq!(page.count(".map a"), NODES);
        let started = Instant::now();
        fleet.ok("node list");
        lists.push(started.elapsed().as_secs_f64());
    }
    std::thread::sleep(Duration::from_secs(60));
    let updates: Vec<f64> = serde_json::from_value(page.eval("views.slice(1).map(it => it.duration)"))?;
    page.screenshot("fleet");
    let figures = json!({
        "nodes": NODES,
        "first_view_s": percentile(first_views.iter().copied(), 50),
        "first_view_max_s": percentile(first_views.into_iter(), 100),
        "node_list_s": percentile(lists.into_iter(), 50),
        "updates": updates.len(),
        "update_ms": percentile(updates.iter().copied(), 50),
        "update_max_ms": percentile(updates.into_iter(), 100),
    });
    println!("{figures}");
    Ok(())
}
