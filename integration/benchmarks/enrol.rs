//! This benchmark times an agent from its start until it is online, when it enrols through its Node and when it has a
//! join token. `docs/reference/figures.md` has the method.

#![allow(clippy::unwrap_used, clippy::expect_used)]

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use sluice_test_kit::kube;
use sluice_test_kit::lab::{self, Lab, SMALL};
use sluice_test_kit::measure;
use sluice_test_kit::paths::tempdir_on_disk;

const EACH_WAY: usize = 10;

fn main() -> Result<()> {
    lab::enter_sandbox()?;
    let dir = tempdir_on_disk();
    let mut lab = lab::build(dir.path(), (2 * EACH_WAY).try_into()?, 2, SMALL);
    lab.start_coordinator()?;
    let api = kube::ApiServer::start(&lab);
    lab.run(&format!("cluster add lab --kubeconfig {}", api.kubeconfig("admin").display()))?;
    for node in &lab.nodes[..EACH_WAY] {
        api.register_node(&node.name);
        api.write_kubelet(&node.name, &lab.dir.join(&node.name).join("root"));
    }
    let enrol_s = slowest(&mut lab, 0)?;
    lab.issue_tokens()?;
    let with_token_s = slowest(&mut lab, EACH_WAY)?;
    let agent = lab.nodes[0].agent.as_ref().context("no agent")?.0.id();
    let rss = measure::mib(agent, "VmRSS")?;
    println!("{}", json!({"enrol_s": enrol_s, "with_token_s": with_token_s, "agent_rss_mib": rss}));
    Ok(())
}

fn slowest(lab: &mut Lab, first: usize) -> Result<f64> {
    let mut slowest = Duration::ZERO;
    for at in first..first + EACH_WAY {
        let (show, started) = (format!("node show lab/{} -o json", lab.nodes[at].name), Instant::now());
        lab.start_agent(at)?;
        while !lab.run(&show).is_ok_and(|node| node.contains("\"online\"")) {
            ensure!(started.elapsed() < Duration::from_secs(60), "`{show}` never showed it online");
            std::thread::sleep(Duration::from_millis(10));
        }
        slowest = slowest.max(started.elapsed());
    }
    Ok(measure::rounded(slowest.as_secs_f64()))
}
