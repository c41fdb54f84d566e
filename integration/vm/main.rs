//! Scenarios that need a kernel of their own. `integration/run --vm` runs them.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../rigs/guest/mod.rs"]
mod guest;
#[path = "../harness.rs"]
mod harness;
#[path = "../rigs/kube.rs"]
mod kube;
#[path = "../rigs/nspawn.rs"]
mod nspawn;
#[path = "../rigs/ostree/mod.rs"]
mod ostree;
mod pids;
#[path = "../rigs/shell.rs"]
mod shell;
#[path = "../rigs/tree.rs"]
mod tree;
mod upgrade;

fn main() -> std::process::ExitCode {
    let rig = tree::available("ostree")
        .and_then(|()| sluice::lab::enter_sandbox().map_err(|error| error.to_string()));
    harness::run([pids::all(), upgrade::all()].into_iter().flatten().collect(), rig)
}
