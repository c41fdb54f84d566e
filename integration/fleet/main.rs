//! This suite runs real coordinators, on SQLite and on a three-member etcd, with fleets of simulated nodes.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod access;
mod backups;
mod dashboard;
mod faults;
mod gitops;
mod pruning;
mod requests;
mod sites;
mod stores;

use sluice_test_kit::harness;
use sluice_test_kit::lab;

fn main() -> std::process::ExitCode {
    let sandbox = lab::sandbox();
    let tests = [
        access::all(),
        backups::all(),
        dashboard::all(),
        faults::all(),
        gitops::all(),
        pruning::all(),
        requests::all(),
        sites::all(),
        stores::all(),
    ];
    harness::run(tests.into_iter().flatten().collect(), sandbox)
}
