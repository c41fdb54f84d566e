//! This benchmark times a change of the pod PID limit, beside a loop of `systemctl set-property`. `docs/reference/figures.md` has
//! the method.

#![allow(clippy::unwrap_used, clippy::expect_used)]

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;
use sluice_test_kit::measure::{self, percentile, rounded};
use sluice_test_kit::pods::{Pod, PodCluster};
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::{self, AGENT};

const PODS: usize = 250;
const ROUNDS: u64 = 5;
const NEW_PODS: usize = 300;

fn main() -> anyhow::Result<()> {
    rootfs::sandbox("nspawn").map_err(anyhow::Error::msg)?;
    let cluster = PodCluster::start();
    let kubelet = cluster.kubelet();
    let qos = |at: usize| ["burstable", "besteffort", ""][at % 3];
    let pods: Vec<Pod> = (0..PODS).map(|at| kubelet.add_pod(&format!("p{at}"), qos(at), 4096)).collect();
    pods.iter().for_each(|pod| cluster.run_in(pod, 1, "infinity"));
    let timed = |limit: u64, change: &dyn Fn(u64)| {
        sleep(Duration::from_secs(1));
        let started = Instant::now();
        change(limit);
        let seconds = started.elapsed().as_secs_f64();
        assert!(pods.iter().all(|pod| pod.limit() == Some(limit)), "some pods do not have {limit}");
        seconds
    };

    let slices = pods.iter().map(|pod| pod.slice.as_str()).collect::<Vec<_>>().join(" ");
    let by_hand = |limit| {
        cluster.node.run(&format!(
            "for it in {slices}; do systemctl set-property --runtime $it TasksMax={limit}; done"
        ));
    };
    let loop_s = percentile((0..ROUNDS).map(|round| timed(5000 + round, &by_hand)), 50);
    let with_sluice = |limit| {
        let verb = if limit == 8000 { "create" } else { "edit" };
        cluster.ok(&format!("kubeletconfig {verb} --cluster lab --pod-pids-limit {limit} --yes --wait"));
    };
    let apply_s = percentile((0..ROUNDS).map(|round| timed(8000 + round, &with_sluice)), 50);

    let new_pod_ms = (0..NEW_PODS).map(|at| {
        let started = Instant::now();
        let pod = kubelet.add_pod(&format!("new{at}"), qos(at), 4096);
        while pod.limit() != Some(8000 + ROUNDS - 1) {
            assert!(started.elapsed() < Duration::from_secs(60), "a new pod was never corrected");
            sleep(Duration::from_micros(500));
        }
        let milliseconds = started.elapsed().as_secs_f64() * 1000.0;
        cluster.node.run(&format!("systemctl stop {}", pod.slice));
        milliseconds
    });
    let new_pod_p99_ms = percentile(new_pod_ms, 99);

    let mut figures = json!({
        "pods": PODS,
        "apply_s": apply_s,
        "set_property_loop_s": loop_s,
        "ratio": rounded(apply_s / loop_s),
        "new_pod_p99_ms": new_pod_p99_ms,
    });
    eprintln!("{figures}");
    measure::add_idle_cost(&mut figures, cluster.node.main_process(AGENT))?;
    println!("{figures}");
    Ok(())
}
