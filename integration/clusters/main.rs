//! The coordinator and agents beside a real etcd and kube-apiserver.

#![allow(clippy::unwrap_used, clippy::expect_used)]

#[expect(dead_code, reason = "each suite uses a part of the rig")]
#[path = "../rigs/cluster.rs"]
mod cluster;
mod drains;
mod enrolment;
#[path = "../harness.rs"]
mod harness;
#[path = "../rigs/kube.rs"]
mod kube_rig;
mod pools;
mod site;

fn main() -> std::process::ExitCode {
    let sandbox = sluice_demo::lab::enter_sandbox().map_err(|error| error.to_string());
    harness::run([enrolment::all(), pools::all(), drains::all()].into_iter().flatten().collect(), sandbox)
}
