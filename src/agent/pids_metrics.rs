//! The pod PID limit's part of `GET /metrics`.

use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use sluice_api::kinds::pids::PidsFacts;

pub fn register(registry: &mut Registry, facts: &PidsFacts) {
    let count = |count: u64| i64::try_from(count).ok();
    for (name, help, value) in [
        ("pod_pids_limit", "The limit that pods are to have; -1 is none", facts.effective().map(i64::from)),
        (
            "pod_pids_limit_loaded",
            "The limit that the running kubelet has loaded",
            facts.loaded.map(i64::from),
        ),
        (
            "pod_pids_limit_overridden",
            "Whether Sluice has set the limit",
            Some(facts.wanted.is_some().into()),
        ),
        (
            "pod_pids_limit_failed",
            "Whether the last limit that was ordered is not wholly in force",
            Some(facts.failure.is_some().into()),
        ),
        (
            "pods_near_pids_limit",
            "Pods at four fifths of their limit or more",
            count(facts.usage.pods_near_limit as u64),
        ),
        (
            "pod_forks_refused",
            "Forks refused in pods that are still running",
            count(facts.usage.refused_forks),
        ),
    ] {
        if let Some(value) = value {
            registry.register(name, help, ConstGauge::new(value));
        }
    }
    let ceilings = Family::<[(&str, &str); 1], Gauge>::default();
    for (source, ceiling) in facts.effective().into_iter().flat_map(|limit| facts.ceilings_below(limit)) {
        ceilings.get_or_create(&[("source", source)]).set(ceiling.into());
    }
    registry.register("pod_pids_lower_ceiling", "A ceiling that pods meet before their limit", ceilings);
}
