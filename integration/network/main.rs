//! The coordinator, agents and CLI as real processes, on a cluster of network namespaces.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod changes;
#[path = "../rigs/cluster.rs"]
mod cluster;
mod demo;
mod faults;
#[path = "../harness.rs"]
mod harness;
mod hosts;
mod outside;
mod refusals;
mod routes;
mod stores;
mod trust;

fn main() -> std::process::ExitCode {
    let sandbox = sluice_demo::lab::enter_sandbox().map_err(|error| error.to_string());
    let tests = [
        changes::all(),
        routes::all(),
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
