//! This suite runs `sluice skew` on small must-gathers that the tests make, and on real ones.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod comparing;
mod credentials;
mod input;
mod must_gather;
mod planting;
mod real;
mod review;
mod risks;
mod rules;
mod run;

use sluice_test_kit::harness;

fn main() -> std::process::ExitCode {
    let tests = [
        comparing::all(),
        credentials::all(),
        input::all(),
        planting::all(),
        real::all(),
        review::all(),
        risks::all(),
        rules::all(),
    ];
    harness::run(tests.into_iter().flatten().collect(), Ok(()))
}
