//! This suite runs the coordinator, agents and CLI as real processes, on a cluster of network namespaces.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod changes;
mod demo;
mod faults;
mod hosts;
mod outside;
mod pods;
mod refusals;
mod routes;
mod stores;
mod trust;

use sluice_test_kit::harness;
use sluice_test_kit::lab;

fn main() -> std::process::ExitCode {
    let sandbox = lab::sandbox();
    let tests = [
        changes::all(),
        routes::all(),
        pods::all(),
        faults::all(),
        refusals::all(),
        stores::all(),
        trust::all(),
        demo::all(),
        hosts::all(),
        outside::all(),
    ];
    harness::run(tests.into_iter().flatten().collect(), sandbox)
}
