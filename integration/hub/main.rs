//! This suite drives a real coordinator and simulated nodes with the real `oc`, through a real kube-apiserver.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod deleting;
mod hub;
mod logins;
mod reconciling;

use sluice_test_kit::{harness, lab};

fn main() -> std::process::ExitCode {
    let sandbox = lab::sandbox();
    harness::run(
        [reconciling::all(), deleting::all(), logins::all()].into_iter().flatten().collect(),
        sandbox,
    )
}
