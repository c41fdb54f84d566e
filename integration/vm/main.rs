//! These scenarios need a kernel of their own. `integration/run --vm` runs them.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod daemonset;
mod network;
mod pids;
mod ran;
mod upgrade;

use sluice_test_kit::harness;
use sluice_test_kit::lab;
use sluice_test_kit::rootfs;

fn main() -> std::process::ExitCode {
    // Each scenario fails by name if its own system has not been built.
    let rig = ["ostree", "selinux", "guest", "network", "ovn"]
        .map(rootfs::available)
        .into_iter()
        .reduce(Result::or)
        .unwrap()
        .and_then(|()| lab::sandbox());
    harness::run(
        [daemonset::all(), network::all(), pids::all(), ran::all(), upgrade::all()]
            .into_iter()
            .flatten()
            .collect(),
        rig,
    )
}
