//! Checks what an upgrade assumes about this node and its cluster. These are the checks of prep that need no seed.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use indicatif::HumanBytes;
use sluice_api::diagnosis::Check;
use sluice_host::machine_config::MachineConfig;
use sluice_host::ostree::{Deployment, Ostree};
use sluice_host::{mounts, program};
use sluice_openshift::access::NODE_ADMIN;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::kubernetes::Node;
use tokio::time::timeout;

use super::site::Site;
use super::{facts, health, prep, volumes};

/// The coordinator waits only a little longer for all of a node's checks.
const API_TIMEOUT: Duration = Duration::from_secs(12);
const ONLY_SINGLE_NODES: &str = "an image-based upgrade is only for a single-node cluster";

pub async fn checks(root: &Path) -> Vec<Check> {
    if !root.join(NODE_ADMIN).exists() {
        return vec![Check::skip(
            "upgrade.cluster",
            &format!("this is no control-plane node, and {ONLY_SINGLE_NODES}"),
        )];
    }
    let booted = Ostree(root).booted().map(|entry| entry.deployment);
    let of_cluster = timeout(API_TIMEOUT, cluster_checks(root, booted.as_ref().ok())).await;
    let mut checks =
        match of_cluster.unwrap_or_else(|_| Err(anyhow!("the cluster's API did not answer in time"))) {
            Ok(None) => return vec![Check::skip("upgrade.cluster", ONLY_SINGLE_NODES)],
            Ok(Some(checks)) => checks,
            Err(error) => {
                vec![Check::fail("upgrade.cluster", &format!("{error:#}"), "Bring the cluster's API back.")]
            }
        };
    let state = facts(root);
    let failure = state.reason.filter(|_| state.state.is_failed());
    let way_out = "`sluice status` has the details, and `sluice upgrade abort` clears it.";
    checks.push(Check::unless("upgrade.state", failure, &state.state.in_words(), way_out));
    let ostree = booted.and_then(|booted| {
        prep::check_ostree(root, &booted)
            .map(|()| format!("stateroot {} is booted, and is the default", booted.stateroot))
    });
    let fallback = MachineConfig::current(root).and_then(|config| prep::can_arm_fallback(root, &config));
    let own_checks =
        health::check_programs(root).map(|found| format!("{} checks of your own can be run", found.len()));
    checks.extend([
        Check::of("upgrade.ostree", ostree, "Image-based upgrades need RHCOS."),
        Check::of(
            "upgrade.fallback",
            fallback.map(|()| "GRUB can boot a trial once".into()),
            "Put that right, or accept with --allow-no-fallback that a system that does not boot strands the node.",
        ),
        Check::of("upgrade.programs", programs(), "Install it."),
        Check::of("upgrade.space", space(root), "Make room."),
        Check::of("upgrade.health-checks", own_checks, "Correct the file."),
    ]);
    checks
}

/// A cluster of several nodes gives no checks.
async fn cluster_checks(root: &Path, booted: Option<&Deployment>) -> Result<Option<Vec<Check>>> {
    let api = Objects::connect(root).await?;
    if api.all::<Node>().list().await?.len() > 1 {
        return Ok(None);
    }
    let site = Site::read(&api).await.map(|site| format!("a single node at {}", site.version));
    let health =
        health::cluster(root).await.map(|()| "the operators, the pools and the node are healthy".into());
    let mut checks = vec![
        Check::of("upgrade.cluster", site, "Wait until the cluster has settled."),
        Check::of(
            "upgrade.health",
            health,
            "Mend that first. A new system in this state would be rolled back.",
        ),
    ];
    if let Some(booted) = booted {
        let volumes = volumes::check_none_is_left_behind(root, booted, &api).await;
        let found = volumes.map(|()| "no PersistentVolume keeps its data in the stateroot".into());
        checks.push(Check::of("upgrade.volumes", found, "Correct the volume."));
    }
    Ok(Some(checks))
}

fn programs() -> Result<String> {
    let mut versions = Vec::new();
    for name in ["podman", "skopeo", "tar"] {
        let printed = program::run(Command::new(name).arg("--version"))?;
        versions
            .push(printed.lines().next().with_context(|| format!("{name} states no version"))?.to_owned());
    }
    Ok(versions.join(", "))
}

/// Only prep knows the seed's size, so this checks the room for everything else.
fn space(root: &Path) -> Result<String> {
    prep::check_space(root, 0)?;
    super::precache::check_room(root, 0)?;
    Ok(format!("/sysroot has {} free for the seed", HumanBytes(mounts::space(&root.join("sysroot"))?.0)))
}
