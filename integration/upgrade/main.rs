//! Upgrades of a real ostree sysroot, booted as a container with systemd. `vm/upgrade.rs` has those that need GRUB.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod contents;
mod data;
mod faults;
#[path = "../harness.rs"]
mod harness;
#[path = "../rigs/kube.rs"]
mod kube;
#[path = "../rigs/nspawn.rs"]
mod nspawn;
#[path = "../rigs/ostree/mod.rs"]
mod ostree;
#[path = "../rigs/shell.rs"]
mod shell;
mod stages;
#[path = "../rigs/tree.rs"]
mod tree;
mod trials;

/// A trial that passes at once.
const BRIEF: &str = "--healthy-for 1s --timeout 2m";

fn main() -> std::process::ExitCode {
    let rig = tree::available("ostree")
        .and_then(|()| sluice_demo::lab::enter_sandbox().map_err(|error| error.to_string()));
    harness::run(
        [contents::all(), data::all(), faults::all(), stages::all(), trials::all()]
            .into_iter()
            .flatten()
            .collect(),
        rig,
    )
}
