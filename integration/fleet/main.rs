//! Real coordinators on SQLite and on a real three-member etcd, with fleets of simulated nodes.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod access;
mod backups;
#[path = "../rigs/browser.rs"]
mod browser;
mod dashboard;
#[path = "../rigs/etcd.rs"]
mod etcd;
mod faults;
#[path = "../rigs/fleet.rs"]
mod fleet;
mod gitops;
#[path = "../harness.rs"]
mod harness;
mod requests;
mod sites;
mod stores;

fn main() -> std::process::ExitCode {
    let sandbox = sluice_demo::lab::enter_sandbox().map_err(|error| error.to_string());
    let tests = [
        access::all(),
        backups::all(),
        dashboard::all(),
        faults::all(),
        gitops::all(),
        requests::all(),
        sites::all(),
        stores::all(),
    ];
    harness::run(tests.into_iter().flatten().collect(), sandbox)
}
