//! This module checks whether the cluster is healthy. Each check fails with what it is waiting for.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sluice_api::refusal::some_of;
use sluice_host::program;
use sluice_openshift::access::NODE_ADMIN;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::Resource;
use sluice_openshift::resources::addons::ClusterServiceVersion;
use sluice_openshift::resources::config::ClusterOperator;
use sluice_openshift::resources::kubernetes::{CertificateSigningRequest, Node};
use sluice_openshift::resources::machine_config::MachineConfigPool;
use sluice_openshift::resources::network::SriovNetworkNodeState;
use sluice_os::file;

use super::report::masked;

const CHECKS: &str = "etc/sluice/upgrade-checks.d";
const CHECK_TIMEOUT: Duration = Duration::from_mins(1);

fn ensure_all<T: Resource>(objects: &[T], is_healthy: fn(&T) -> bool, problem: &str) -> Result<()> {
    let unhealthy: Vec<&str> = objects.iter().filter(|it| !is_healthy(it)).map(T::name).collect();
    ensure!(unhealthy.is_empty(), "{problem}: {}", some_of(unhealthy));
    Ok(())
}

fn check_cluster_operators(operators: &[ClusterOperator]) -> Result<()> {
    ensure!(!operators.is_empty(), "there are no cluster operators");
    ensure_all(operators, ClusterOperator::is_settled, "cluster operators are not settled")
}

fn check_pools(pools: &[MachineConfigPool]) -> Result<()> {
    ensure!(!pools.is_empty(), "there are no MachineConfigPools");
    ensure_all(pools, MachineConfigPool::is_ready, "MachineConfigPools are not ready")
}

fn check_sriov(states: &[SriovNetworkNodeState]) -> Result<()> {
    ensure!(!states.is_empty(), "SR-IOV is installed, and has no SriovNetworkNodeState");
    ensure_all(states, |it| it.status.sync_status == "Succeeded", "SR-IOV is not in sync on")
}

fn check_nodes(nodes: &[Node]) -> Result<()> {
    ensure!(!nodes.is_empty(), "the node has not registered");
    ensure_all(nodes, Node::is_ready, "the node is not ready")
}

fn check_olm(operators: &[ClusterServiceVersion]) -> Result<()> {
    // OLM always lists its own package server.
    ensure!(!operators.is_empty(), "OLM is installed, and has no ClusterServiceVersion");
    let is_installed =
        |it: &ClusterServiceVersion| it.status.phase == "Succeeded" || it.name().contains("lifecycle-agent");
    ensure_all(operators, is_installed, "operators are not installed")
}

/// Checks what the extra manifests depend on.
pub async fn platform(api: &Objects) -> Result<()> {
    check_cluster_operators(&api.all().list().await?)?;
    check_pools(&api.all().list().await?)
}

/// Extra manifests may configure SR-IOV, and OADP's restores may depend on it.
pub async fn sriov(api: &Objects) -> Result<()> {
    api.all().list_if_served("").await?.as_deref().map_or(Ok(()), check_sriov)
}

/// Checks what may depend on OADP's restores.
pub async fn workloads(api: &Objects) -> Result<()> {
    check_nodes(&api.all().list().await?)?;
    // OLM copies an operator into every namespace that it serves, and only the original counts.
    api.all().list_if_served("!olm.copiedFrom").await?.as_deref().map_or(Ok(()), check_olm)?;
    let requests = api.all().list_if_served("").await?;
    let requests = requests.context("the cluster does not list its certificate requests")?;
    ensure_all(&requests, CertificateSigningRequest::is_answered, "certificate requests are pending")
}

/// Runs the user's own checks. One that cannot be run fails, so that a forgotten `chmod` passes no broken system.
pub async fn programs(root: &Path) -> Result<()> {
    for path in check_programs(root)? {
        let name = path.file_name().unwrap_or_default().display();
        let mut command = tokio::process::Command::new(&path);
        command.env("KUBECONFIG", root.join(NODE_ADMIN)).stdin(Stdio::null()).kill_on_drop(true);
        let output = tokio::time::timeout(CHECK_TIMEOUT, command.output()).await;
        let output = output.ok().with_context(|| format!("the check {name} did not end in a minute"))?;
        let output = output.with_context(|| format!("cannot run the check {name}"))?;
        ensure!(
            output.status.success(),
            "the check {name} failed: {}",
            masked(&program::failure_message(&output))?
        );
    }
    Ok(())
}

/// Lists the user's checks. Hidden files and those that end in `~` are skipped, since editors leave them behind.
pub fn check_programs(root: &Path) -> Result<Vec<std::path::PathBuf>> {
    let mut paths = file::list(&root.join(CHECKS))?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !name.starts_with('.') && !name.ends_with('~') && !path.is_dir()
    });
    for path in &paths {
        let is_executable = path.metadata().is_ok_and(|it| it.permissions().mode() & 0o111 != 0);
        ensure!(
            is_executable,
            "the check {} is not executable\n  Run `chmod +x` on it, or remove it.",
            path.display()
        );
        let mut start = [0; 256];
        let length = std::io::Read::read(&mut std::fs::File::open(path)?, &mut start)?;
        let first_line = start[..length].split(|byte| *byte == b'\n').next().unwrap_or_default();
        ensure!(
            first_line.starts_with(b"\x7fELF")
                || first_line.starts_with(b"#!") && !first_line.ends_with(b"\r"),
            "the check {} cannot be run\n  Start it with a #! line, and save it with Unix line ends and no byte-order mark.",
            path.display()
        );
    }
    Ok(paths)
}

pub async fn cluster(root: &Path) -> Result<()> {
    let api = Objects::connect(root).await?;
    platform(&api).await?;
    sriov(&api).await?;
    workloads(&api).await
}

pub async fn require(root: &Path) -> Result<()> {
    cluster(root)
        .await
        .map_err(|error| anyhow!("the cluster is not healthy: {error:#}\n  Put that right, or run this stage by itself with --force."))
}

pub async fn everything(root: &Path) -> Result<()> {
    cluster(root).await?;
    programs(root).await
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use sluice_openshift::resources::parse;

    use super::*;

    /// The check must pass the `healthy` status. It must fail an empty list, and an object that lacks any of `fields`.
    fn needs<T: Resource>(check: fn(&[T]) -> Result<()>, healthy: Value, fields: &[&str]) {
        let object = |name, status: &Value| {
            parse(&json!({"metadata": {"name": name, "generation": 1}, "status": status}))
        };
        check(&[object("whole", &healthy)]).unwrap();
        assert!(check(&[]).is_err());
        for field in fields.iter().chain(&[""]) {
            let mut status = healthy.clone();
            status.pointer_mut(field).unwrap().take();
            let error = check(&[object("whole", &healthy), object("silent", &status)]).expect_err(field);
            assert!(error.to_string().ends_with(": silent"), "{field}: {error}");
        }
    }

    #[test]
    fn a_cluster_operator_must_report_all_three_conditions() {
        let conditions = [("Available", "True"), ("Progressing", "False"), ("Degraded", "False")]
            .map(|(kind, status)| json!({"type": kind, "status": status}));
        let fields = ["/conditions", "/conditions/0/status", "/conditions/1/status", "/conditions/2/type"];
        needs(check_cluster_operators, json!({"conditions": conditions}), &fields);
    }

    #[test]
    fn a_pool_must_report_its_counts_and_a_node_its_readiness() {
        let counts = json!({"observedGeneration": 1, "machineCount": 0, "updatedMachineCount": 0, "readyMachineCount": 0});
        needs(check_pools, counts, &["/observedGeneration", "/machineCount", "/readyMachineCount"]);
        needs(
            check_nodes,
            json!({"conditions": [{"type": "Ready", "status": "True"}]}),
            &["/conditions/0/status"],
        );
    }

    #[test]
    fn sriov_and_olm_must_report_success_if_they_are_installed() {
        needs(check_sriov, json!({"syncStatus": "Succeeded"}), &["/syncStatus"]);
        needs(check_olm, json!({"phase": "Succeeded"}), &["/phase"]);
    }
}
