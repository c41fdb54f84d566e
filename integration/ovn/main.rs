//! This suite changes the MTU on real Open vSwitch, in user space, with a Geneve overlay. Stand-ins play ovnkube and
//! the operators.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod cluster;
mod machine;
mod mco;
mod overlay;

use sluice_test_kit::harness;
use sluice_test_kit::lab;

fn main() -> std::process::ExitCode {
    let sandbox = lab::sandbox();
    harness::run([mco::all(), overlay::all(), machine::all()].into_iter().flatten().collect(), sandbox)
}
