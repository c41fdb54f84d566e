//! This benchmark measures the packet loss, speed and idle cost of an MTU change, beside a naive node-by-node change.
//! `docs/reference/figures.md` has the method.

use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use sluice_test_kit::lab::{self, Flow, LARGE, Lab, Mtus, SMALL, Traffic};
use sluice_test_kit::measure;
use sluice_test_kit::paths::tempdir_on_disk;

const CHANGES: usize = 20;
/// The benchmark pauses this long between two changes, so that traffic also runs at the new size.
const REST: Duration = Duration::from_millis(300);

fn main() -> Result<()> {
    lab::enter_sandbox()?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (baseline, mut large) = (with_lab(50, under_traffic)?, with_lab(250, under_traffic)?);
    let ratio =
        large["rollout_s"].as_f64().zip(baseline["rollout_s"].as_f64()).map(|(large, small)| large / small);
    (large["time_ratio"], large["baseline"]) = (json!(ratio.map(measure::rounded)), baseline);
    if std::env::args().any(|it| it == "--large-only") {
        println!("{}", json!({"large": large}));
        return Ok(());
    }
    let naive = with_lab(6, naive)?;
    let mut figures = with_lab(6, loss)?;
    figures["born_mid_change"] = with_lab(6, new_pods)?;
    (figures["naive"], figures["large"]) = (naive, large);
    for (key, value) in with_lab(50, scale)?.as_object().into_iter().flatten() {
        figures[key] = value.clone();
    }
    println!("{figures}");
    Ok(())
}

/// Runs one measurement on a new lab. The lab starts at the large MTU, since a TCP stream never exceeds the segment
/// size that it began with.
fn with_lab(nodes: u8, measure: fn(&mut Lab) -> Result<Value>) -> Result<Value> {
    let dir = tempdir_on_disk();
    let mut lab = lab::build(dir.path(), nodes, 2, LARGE);
    for node in &lab.nodes {
        node.pods
            .iter()
            .map(|pod| &pod.host)
            .chain([&node.host])
            .try_for_each(|host| block_too_big(&host.namespace))?;
    }
    let figures = measure(&mut lab)?;
    eprintln!("{figures}");
    Ok(figures)
}

fn block_too_big(namespace: &File) -> Result<()> {
    let rules = "add table inet bench { chain input { type filter hook input priority 0; \
                 icmp type destination-unreachable icmp code frag-needed drop; icmpv6 type packet-too-big drop; }; }";
    ensure!(
        Lab::command(namespace, "nft")?.arg(rules).status().context("cannot run nft")?.success(),
        "nft failed"
    );
    Ok(())
}

fn alternate(lab: &Lab, change: impl Fn(Mtus) -> Result<()>) -> Result<Value> {
    let traffic = Traffic::start(&lab.flows())?;
    for to in [SMALL, LARGE].into_iter().cycle().take(CHANGES) {
        change(to)?;
        ensure!(lab.is_at(to)?, "the links are not at {to:?}");
        sleep(REST);
    }
    let counts = traffic.stop()?;
    Ok(json!({
        "changes": CHANGES,
        "sent": counts.sent,
        "lost": counts.lost,
        "refused_by_sender": counts.refused,
        "largest": counts.largest,
        "longest_tcp_gap_ms": counts.longest_tcp_gap.as_millis(),
    }))
}

fn with_sluice(lab: &Lab, to: Mtus) -> Result<()> {
    lab.run(&format!("{} --wait", to.command())).map(drop)
}

/// Measures the naive change, paced to get round the cluster in about the time that Sluice takes.
fn naive(lab: &mut Lab) -> Result<Value> {
    alternate(lab, |to| lab.change_naively(to, Duration::from_millis(200)))
}

fn loss(lab: &mut Lab) -> Result<Value> {
    lab.start()?;
    alternate(lab, |to| with_sluice(lab, to))
}

/// Measures the loss of pods that are created during changes. Each pod starts with the MTU from before the change, and
/// sends as soon as it can.
fn new_pods(lab: &mut Lab) -> Result<Value> {
    lab.start()?;
    let (lab, new_pod_mtu, is_over) = (&*lab, AtomicU32::new(LARGE.overlay), AtomicBool::new(false));
    let create_pods = || -> Result<Value> {
        let (mut pods, mut sent, mut lost) = (0, 0, 0);
        while !is_over.load(Relaxed) && pods < 240 {
            let [node, next] = [0, 1].map(|step| &lab.nodes[(usize::from(pods) + step) % lab.nodes.len()]);
            let pod = lab.new_pod(node, 2 + pods, new_pod_mtu.load(Relaxed))?;
            sluice_test_kit::lab::run_container_hook(lab, node);
            let traffic = Traffic::start(&Flow::between(&pod.host, &next.pods[0].host).collect::<Vec<_>>())?;
            sleep(Duration::from_millis(100));
            let counts = traffic.stop()?;
            (pods, sent, lost) = (pods + 1, sent + counts.sent, lost + counts.lost);
        }
        Ok(json!({"pods": pods, "sent": sent, "lost": lost}))
    };
    std::thread::scope(|scope| {
        let creator = scope.spawn(create_pods);
        let changed = [SMALL, LARGE]
            .into_iter()
            .cycle()
            .take(CHANGES)
            .try_for_each(|to| with_sluice(lab, to).map(|()| new_pod_mtu.store(to.overlay, Relaxed)));
        is_over.store(true, Relaxed);
        changed.and(creator.join().map_err(|_| anyhow!("a thread panicked"))?)
    })
}

/// Times a large cluster with the default pool settings, under which nodes resize one at a time. The idle figures are
/// those of the node with 250 pods.
fn scale(lab: &mut Lab) -> Result<Value> {
    for pod in 2..250 {
        let pod = lab.new_pod(&lab.nodes[0], pod, LARGE.overlay)?;
        lab.nodes[0].pods.push(pod);
    }
    lab.start()?;
    let slowest = slower_way(lab)?;

    let agent = lab.nodes[0].agent.as_ref().context("no agent")?.0.id();
    let mut figures = json!({"rollout_s": slowest});
    measure::add_idle_cost(&mut figures, agent)?;
    Ok(figures)
}

/// Returns the seconds that the slower of a decrease and an increase takes.
fn slower_way(lab: &Lab) -> Result<f64> {
    let mut slowest = Duration::ZERO;
    for to in [SMALL, LARGE] {
        let started = Instant::now();
        with_sluice(lab, to)?;
        slowest = slowest.max(started.elapsed());
        ensure!(lab.is_at(to)?, "the links are not at {to:?}");
    }
    Ok(measure::rounded(slowest.as_secs_f64()))
}

fn under_traffic(lab: &mut Lab) -> Result<Value> {
    lab.start()?;
    let traffic = Traffic::start(&lab.flows())?;
    let seconds = slower_way(lab)?;
    let counts = traffic.stop()?;
    Ok(json!({"nodes": lab.nodes.len(), "rollout_s": seconds, "sent": counts.sent, "lost": counts.lost}))
}
