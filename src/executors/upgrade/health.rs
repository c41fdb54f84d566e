//! Whether the cluster is well. Each check fails with what it is waiting for.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sluice_api::refusal::some_of;
use sluice_host::program;
use sluice_openshift::access::NODE_ADMIN;
use sluice_openshift::objects::{Objects, condition, has_condition, name};
use sluice_openshift::operators::{POOLS, SRIOV_STATES};
use sluice_openshift::pools;
use sluice_os::file;

use super::site::{CONFIG, NODES};

const CHECKS: &str = "etc/sluice/upgrade-checks.d";
const CHECK_TIMEOUT: Duration = Duration::from_mins(1);

/// Returns how many there are, or `None` if the kind is not installed.
async fn all_are(
    api: &Objects,
    collection: &str,
    labels: &str,
    what: &str,
    is_well: fn(&Value) -> bool,
) -> Result<Option<usize>> {
    let judge = |it: Value| Some((is_well(&it), name(&it).to_owned()));
    let Some(found) = api.scan_if_served(collection, labels, judge).await? else { return Ok(None) };
    let unwell: Vec<&String> = found.iter().filter(|(is_well, _)| !is_well).map(|(_, name)| name).collect();
    ensure!(unwell.is_empty(), "{what}: {}", some_of(unwell));
    Ok(Some(found.len()))
}

/// What restores depend on.
pub async fn platform(api: &Objects) -> Result<()> {
    let operators = format!("{CONFIG}/clusteroperators");
    let operators = all_are(api, &operators, "", "cluster operators are not settled", |it| {
        ["Available", "Progressing", "Degraded"].map(|kind| condition(it, kind))
            == [true, false, false].map(Some)
    });
    ensure!(matches!(operators.await?, Some(1..)), "there are no cluster operators");
    let pools = all_are(api, POOLS, "", "MachineConfigPools are not ready", pools::is_ready);
    ensure!(matches!(pools.await?, Some(1..)), "there are no MachineConfigPools");
    let cards = all_are(api, SRIOV_STATES, "", "SR-IOV is not in sync on", |it| {
        it["status"]["syncStatus"] == "Succeeded"
    });
    ensure!(cards.await? != Some(0), "SR-IOV is installed, and has no SriovNetworkNodeState");
    Ok(())
}

/// What may depend on restores.
pub async fn workloads(api: &Objects) -> Result<()> {
    // Only some network plugins ever set NetworkUnavailable.
    let nodes = all_are(api, NODES, "", "the node is not ready", |it| {
        has_condition(it, "Ready") && !has_condition(it, "NetworkUnavailable")
    });
    ensure!(matches!(nodes.await?, Some(1..)), "the node has not registered");
    // An operator is copied into every namespace that it serves. OLM's own package server is always one of them.
    let operators = "/apis/operators.coreos.com/v1alpha1/clusterserviceversions";
    let operators = all_are(api, operators, "!olm.copiedFrom", "operators are not installed", |it| {
        it["status"]["phase"] == "Succeeded" || name(it).contains("lifecycle-agent")
    });
    ensure!(operators.await? != Some(0), "OLM is installed, and has no ClusterServiceVersion");
    let requests = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
    let is_answered = |it: &Value| has_condition(it, "Approved") || has_condition(it, "Denied");
    let requests = all_are(api, requests, "", "certificate requests are pending", is_answered);
    requests.await?.map(drop).context("the cluster does not list its certificate requests")
}

/// The user's own. One that cannot be run fails, so that a forgotten `chmod` does not pass a broken system.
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
            super::masked(&program::failure_message(&output))?
        );
    }
    Ok(())
}

/// Hidden files and those that end in `~` are editors' leavings.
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
    workloads(&api).await
}

pub async fn everything(root: &Path) -> Result<()> {
    cluster(root).await?;
    programs(root).await
}
