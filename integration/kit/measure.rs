//! The benchmarks share these ways of measuring time and memory.

use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// The idle period is long enough to include the full survey that an agent makes every five minutes.
const IDLE: Duration = Duration::from_secs(330);

pub fn rounded(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

pub fn percentile(samples: impl Iterator<Item = f64>, rank: usize) -> f64 {
    let mut samples: Vec<f64> = samples.collect();
    samples.sort_by(f64::total_cmp);
    rounded(samples[(samples.len() * rank).div_ceil(100) - 1])
}

/// Reads a memory field of /proc/PID/status, such as `VmRSS`, in MiB.
pub fn mib(pid: u32, field: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<f64>().ok());
    Ok(rounded(kib.with_context(|| format!("no {field}"))? / 1024.0))
}

pub fn cpu_time(pid: u32) -> Result<Duration> {
    Ok(nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid.cast_signed()))?.now()?.into())
}

/// Leaves the agent idle, and adds the CPU and memory that it used to the figures.
pub fn add_idle_cost(figures: &mut Value, agent: u32) -> Result<()> {
    sleep(Duration::from_secs(2));
    let before = cpu_time(agent)?;
    sleep(IDLE);
    let busy = cpu_time(agent)? - before;
    figures["agent_cpu_percent"] = json!(rounded(100.0 * busy.div_duration_f64(IDLE)));
    figures["agent_rss_mib"] = json!(mib(agent, "VmRSS")?);
    figures["agent_anonymous_mib"] = json!(mib(agent, "RssAnon")?);
    Ok(())
}
