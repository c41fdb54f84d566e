//! This suite installs and removes Sluice. It uses the shipped units under a real systemd, podman with a registry, and
//! a real API server.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod installer;
mod machineconfig;
mod manifests;
mod packages;
mod uninstall;
mod units;
mod updates;

use sluice_test_kit::harness;
use sluice_test_kit::rootfs;

fn main() -> std::process::ExitCode {
    let rig = rootfs::sandbox("nspawn");
    let tests = [
        installer::all(),
        units::all(),
        updates::all(),
        uninstall::all(),
        machineconfig::all(),
        manifests::all(),
        packages::all(),
    ];
    harness::run(tests.into_iter().flatten().collect(), rig)
}
