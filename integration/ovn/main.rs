//! MTU changes on real Open vSwitch, in user space, with a Geneve overlay. Stand-ins play ovnkube and the operators.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[expect(dead_code, reason = "each suite uses a part of the rig")]
#[path = "../rigs/cluster.rs"]
mod cluster;
#[path = "../harness.rs"]
mod harness;
#[path = "../rigs/kube.rs"]
mod kube;
mod machine;
mod overlay;
#[path = "../rigs/ovn/mod.rs"]
mod ovn;
mod site;
mod vendor;

fn main() -> std::process::ExitCode {
    let sandbox = sluice_demo::lab::enter_sandbox().map_err(|error| error.to_string());
    harness::run([vendor::all(), overlay::all(), machine::all()].into_iter().flatten().collect(), sandbox)
}
