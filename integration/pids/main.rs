//! The pod PID limit, on real cgroups and systemd's real bus. A script stands in for the kubelet.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod configs;
#[path = "../harness.rs"]
mod harness;
mod kubelet;
#[path = "../rigs/nspawn.rs"]
mod nspawn;
#[path = "../rigs/pods.rs"]
mod pods;
mod running;
#[path = "../rigs/site.rs"]
mod site;
#[path = "../rigs/tree.rs"]
mod tree;

fn main() -> std::process::ExitCode {
    let rig = nspawn::available()
        .and_then(|()| sluice_demo::lab::enter_sandbox().map_err(|error| error.to_string()));
    harness::run([running::all(), configs::all(), kubelet::all()].into_iter().flatten().collect(), rig)
}

/// The arguments that change the site's one config, and wait for it.
fn change(verb: &str, flags: &str) -> String {
    format!("kubeletconfig {verb} --cluster lab --yes --wait {flags}")
}
