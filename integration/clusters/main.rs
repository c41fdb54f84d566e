//! This suite runs the coordinator and agents beside a real etcd and kube-apiserver.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod cluster;
mod drains;
mod enrolment;
mod pools;

use sluice_test_kit::harness;
use sluice_test_kit::lab;

fn main() -> std::process::ExitCode {
    let sandbox = lab::sandbox();
    harness::run([enrolment::all(), pools::all(), drains::all()].into_iter().flatten().collect(), sandbox)
}
