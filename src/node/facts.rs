//! This module shows a node's facts, for `sluice status` and `sluice node show`.

use sluice_api::kinds::Facts;
use sluice_api::kinds::mtu::{self, Layer};
use sluice_api::kinds::pids::PidsFacts;
use sluice_api::kinds::upgrade::{Target, UpgradeFacts};

use crate::output::{fields, joined, or_dash, table};

pub fn describe(facts: &Facts) -> String {
    let network = &facts.network;
    let head = fields([
        ("Agent", facts.agent_version.clone()),
        ("Agent image", facts.agent_update.image.as_ref().map(ToString::to_string).unwrap_or_default()),
        ("TLS", facts.tls.clone().unwrap_or_default()),
        ("Clamped to", mtu::describe(&network.clamp)),
        ("MTU drift", network.drift().join("; ")),
    ]);
    let links = network.interfaces.iter().map(|link| (link.name.clone(), link.layer, link.mtu));
    let pods = network.pods.iter().map(|pods| (pods.to_string(), Layer::Pod, pods.mtu));
    let rows = links.chain(pods).map(|(name, layer, mtu)| vec![name, layer.to_string(), mtu.to_string()]);
    format!(
        "{head}{}{}\n{}",
        facts.upgrade.booted.as_ref().map(|_| describe_upgrade(&facts.upgrade)).unwrap_or_default(),
        describe_pids(&facts.pids),
        table(["interface", "layer", "mtu"], rows)
    )
}

pub(crate) fn describe_upgrade(facts: &UpgradeFacts) -> String {
    let since = facts.since.map(|at| format!(" since {at:.0}")).unwrap_or_default();
    let image = |target: &Target| {
        format!("{} from {}", target.version, facts.pinned_image.as_ref().unwrap_or(&target.image))
    };
    let head = [
        ("Stateroot", facts.booted.clone().unwrap_or("none; this node does not run ostree".into())),
        ("Upgrade", format!("{}{since}", facts.state.in_words())),
        ("Target", facts.target.as_ref().map(image).unwrap_or_default()),
        ("Progress", facts.progress.clone().unwrap_or_default()),
        ("Reason", facts.reason.clone().unwrap_or_default()),
        ("Rollback", facts.rollback_expires_at.map(|at| format!("until {at:.0}")).unwrap_or_default()),
    ];
    let warnings = facts.warnings.iter().map(|it| ("Warning", it.clone()));
    let log = facts.failed_boot_log.iter().map(|it| ("Failed boot", it.clone()));
    fields(head.into_iter().chain(warnings).chain(log))
}

/// The text is empty for a node that has no kubelet.
fn describe_pids(facts: &PidsFacts) -> String {
    let limit = match (&facts.failure, facts.effective()) {
        (Some(failure), _) => format!("not applied ({failure}); pods have {}", pods_have(facts)),
        (None, Some(limit)) => format!("{limit} ({})", facts.source()),
        (None, None) => return String::new(),
    };
    let near = facts.usage.busiest.iter().filter(|pod| pod.is_near_limit() || pod.refused_forks > 0);
    fields([
        ("PID limit", format!("{limit}; the kubelet has {}", or_dash(facts.loaded))),
        ("Lower caps", ceilings(facts)),
        (
            "Near limit",
            joined(near.map(|pod| {
                format!("{} ({} PIDs, {} forks refused)", pod.pod, pod.current, pod.refused_forks)
            })),
        ),
    ])
}

pub fn ceilings(facts: &PidsFacts) -> String {
    let lower = facts.effective().into_iter().flat_map(|limit| facts.ceilings_below(limit));
    joined(lower.map(|(source, ceiling)| format!("{source} {ceiling}")))
}

/// The limits are those in the pods' cgroups. A node with no pods shows what its next pod would get.
pub fn pods_have(facts: &PidsFacts) -> String {
    match facts.usage.pod_limits.is_empty() {
        true => or_dash(facts.wanted.filter(|_| facts.failure.is_none())),
        false => joined(facts.usage.pod_limits.iter().map(ToString::to_string)),
    }
}
