//! Scenarios that need a kernel of their own. `integration/run --vm` runs them.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../rigs/guest/mod.rs"]
mod guest;
#[path = "../harness.rs"]
mod harness;
#[path = "../rigs/kube.rs"]
mod kube;
mod network;
#[path = "../rigs/nspawn.rs"]
mod nspawn;
#[path = "../rigs/ostree/mod.rs"]
mod ostree;
#[path = "../rigs/ovn/mod.rs"]
mod ovn;
mod pids;
#[path = "../rigs/shell.rs"]
mod shell;
#[path = "../rigs/stack/mod.rs"]
mod stack;
#[path = "../rigs/tree.rs"]
mod tree;
mod upgrade;

fn main() -> std::process::ExitCode {
    // Each scenario fails by name if its own system has not been built.
    let rig = ["ostree", "guest", "network"]
        .map(tree::available)
        .into_iter()
        .reduce(Result::or)
        .unwrap()
        .and_then(|()| sluice_demo::lab::enter_sandbox().map_err(|error| error.to_string()));
    harness::run([network::all(), pids::all(), upgrade::all()].into_iter().flatten().collect(), rig)
}
