//! Scenarios that need a kernel of their own. `integration/run --vm` runs them.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[path = "../rigs/guest/mod.rs"]
mod guest;
#[path = "../harness.rs"]
mod harness;
mod pids;
#[path = "../rigs/tree.rs"]
mod tree;

fn main() -> std::process::ExitCode {
    let rig = tree::available("guest")
        .and_then(|()| sluice::lab::enter_sandbox().map_err(|error| error.to_string()));
    harness::run(pids::all(), rig)
}
