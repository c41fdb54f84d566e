//! This suite runs real coordinators, on SQLite and on a three-member etcd, with fleets of simulated nodes.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod access;
mod backups;
mod dashboard;
mod dashboard_work;
mod faults;
mod gitops;
mod history;
mod keys;
mod manual;
mod pruning;
mod requests;
mod roles;
mod sites;
mod stores;
mod webhooks;

use sluice_test_kit::harness;
use sluice_test_kit::lab;

fn main() -> std::process::ExitCode {
    let sandbox = lab::sandbox();
    let tests = [
        access::all(),
        backups::all(),
        dashboard::all(),
        dashboard_work::all(),
        faults::all(),
        gitops::all(),
        history::all(),
        keys::all(),
        manual::all(),
        pruning::all(),
        requests::all(),
        roles::all(),
        sites::all(),
        stores::all(),
        webhooks::all(),
    ];
    harness::run(tests.into_iter().flatten().collect(), sandbox)
}
