//! This suite changes the pod PID limit on real cgroups, through systemd's real bus. A script stands in for the
//! kubelet.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod configs;
mod kubelet;
mod running;

use sluice_test_kit::harness;
use sluice_test_kit::pods::PodCluster;
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs;

fn main() -> std::process::ExitCode {
    let rig = rootfs::sandbox("nspawn");
    harness::run([running::all(), configs::all(), kubelet::all()].into_iter().flatten().collect(), rig)
}

/// Returns the arguments that change the cluster's only kubelet config, and wait for the rollout.
fn change(verb: &str, flags: &str) -> String {
    format!("kubeletconfig {verb} --cluster lab --yes --wait {flags}")
}

/// Counts the times that systemd has reloaded its units in this boot.
fn reloads(cluster: &PodCluster) -> String {
    cluster.node.run("journalctl --output cat _PID=1 | grep -c '^Reloading\\.' || true")
}
