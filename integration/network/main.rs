//! This suite runs the coordinator, agents and CLI as real processes, on a cluster of network namespaces.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod changes;
mod demo;
mod faults;
mod hosts;
mod outside;
mod pods;
mod proxies;
mod refusals;
mod rotation;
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
        proxies::all(),
        refusals::all(),
        rotation::all(),
        stores::all(),
        trust::all(),
        demo::all(),
        hosts::all(),
        outside::all(),
    ];
    harness::run(tests.into_iter().flatten().collect(), sandbox)
}
