//! Installing and removing Sluice: the shipped units under a real systemd, podman with a registry, and a real API server.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../harness.rs"]
mod harness;
mod installer;
#[path = "../rigs/kube.rs"]
mod kube;
mod machineconfig;
mod manifests;
#[path = "../rigs/nspawn.rs"]
mod nspawn;
mod packages;
#[path = "../rigs/site.rs"]
mod site;
#[path = "../rigs/tree.rs"]
mod tree;
mod uninstall;
mod units;

fn main() -> std::process::ExitCode {
    let rig = nspawn::available()
        .and_then(|()| sluice_demo::lab::enter_sandbox().map_err(|error| error.to_string()));
    let tests = [
        installer::all(),
        units::all(),
        uninstall::all(),
        machineconfig::all(),
        manifests::all(),
        packages::all(),
    ];
    harness::run(tests.into_iter().flatten().collect(), rig)
}
