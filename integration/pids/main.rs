//! The pod PID limit, on real cgroups and systemd's real bus. A script stands in for the kubelet.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod configs;
mod kubelet;
mod running;

use sluice_test_kit::harness;
use sluice_test_kit::rootfs;

fn main() -> std::process::ExitCode {
    let rig = rootfs::sandbox("nspawn");
    harness::run([running::all(), configs::all(), kubelet::all()].into_iter().flatten().collect(), rig)
}

/// The arguments that change the site's one config, and wait for it.
fn change(verb: &str, flags: &str) -> String {
    format!("kubeletconfig {verb} --cluster lab --yes --wait {flags}")
}
