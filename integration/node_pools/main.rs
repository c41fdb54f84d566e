//! This suite runs `sluice cluster node-pool` on a real etcd and kube-apiserver, with both versions of Cluster API's
//! CRDs.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod commands;
mod management;
mod proxy;

use management::{Management, Version};

use sluice_test_kit::harness;
use sluice_test_kit::lab;

fn main() -> std::process::ExitCode {
    let sandbox = lab::sandbox();
    let mut tests = Vec::new();
    for version in [Version::V1beta1, Version::V1beta2] {
        tests.extend(commands::ALL.iter().enumerate().map(|(at, (name, test))| harness::Test {
            name: format!("node_pools::{}::{name}", version.name()),
            needs: &["etcd", "kube-apiserver", "kubectl", "crds/", "crds-v1beta2/"],
            run: Box::new(move || test(&Management::namespace(version, format!("test-{at}")))),
        }));
    }
    let outcome = harness::run(tests, sandbox);
    management::stop_servers();
    outcome
}
