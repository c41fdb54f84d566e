//! This suite upgrades a real ostree sysroot, booted as a container with systemd. `vm/upgrade.rs` has the tests that
//! need GRUB.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod contents;
mod data;
mod downloads;
mod faults;
mod peers;
mod seeds;
mod stages;
mod trials;

use sluice_test_kit::harness;
use sluice_test_kit::rootfs;

/// These flags make a healthy trial boot pass at once.
const SHORT_TRIAL: &str = "--healthy-for 1s --timeout 2m";

fn main() -> std::process::ExitCode {
    let rig = rootfs::sandbox("ostree");
    harness::run(
        [
            contents::all(),
            data::all(),
            downloads::all(),
            faults::all(),
            peers::all(),
            seeds::all(),
            stages::all(),
            trials::all(),
        ]
        .into_iter()
        .flatten()
        .collect(),
        rig,
    )
}
