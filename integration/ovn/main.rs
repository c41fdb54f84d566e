//! This suite changes the MTU on real Open vSwitch, in user space, with a Geneve overlay. Stand-ins play ovnkube and
//! the operators, except in `peers`.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod cluster;
mod doctor;
mod machine;
mod mco;
mod overlay;
mod peers;
mod real_ovnkube;

use sluice_test_kit::harness;
use sluice_test_kit::lab;

fn main() -> std::process::ExitCode {
    let sandbox = lab::sandbox();
    harness::run(
        [mco::all(), overlay::all(), machine::all(), doctor::all(), peers::all()]
            .into_iter()
            .flatten()
            .collect(),
        sandbox,
    )
}
