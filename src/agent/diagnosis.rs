//! Runs this node's checks for `sluice doctor`. They need no running agent, and change nothing.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use sluice_api::diagnosis::{Check, DiagnosedNode, Diagnosis};
use sluice_api::status::AgentStatus;
use sluice_client::{AGENT_SOCKET, Client, TLS_LIBRARY};
use sluice_executors::journal::Journal;
use sluice_host::systemd::Systemd;
use sluice_os::document;

use crate::config::Config;

const CHECKS_TIMEOUT: Duration = Duration::from_mins(1);
const BOOT_UNIT: &str = "sluice-boot.service";

pub async fn run(config_path: &Path) -> Result<Diagnosis> {
    let config = Config::load_what_is_left(config_path)?;
    let (status, journal) = (status(&config).await, Journal::open(&config.state_dir));
    let is_enabled =
        config.root.join("etc/systemd/system/multi-user.target.wants").join(BOOT_UNIT).is_symlink();
    let mut checks = vec![
        Check::of(
            "agent.connection",
            connection(&status),
            "Install the agent and start it; `sluice status` shows it.",
        ),
        Check::of(
            "agent.journal",
            journal.as_ref().map(|it| format!("the last order was number {}", it.read().generation())),
            "Run as root. If the journal is damaged, put it back or run `sluice uninstall`.",
        ),
        Check::unless(
            "agent.boot-unit",
            (!is_enabled).then(|| {
                format!("{BOOT_UNIT} is not enabled, so a reboot would drop a clamp or a PID limit")
            }),
            &format!("{BOOT_UNIT} is enabled"),
            &format!("Run `systemctl enable {BOOT_UNIT}`."),
        ),
        fips(&config.root, status.as_ref().ok()),
    ];
    let journal = journal.unwrap_or_else(|_| Journal::empty(&config.state_dir));
    checks.extend(config.executors(Arc::new(journal)).diagnose().await);
    // Only the running agent knows how its last try went.
    checks.extend(status.iter().map(|status| {
        let (failure, way_out) =
            (status.facts.pids.failure.clone(), "The agent keeps trying; its log has the cause.");
        Check::unless("pids.setting", failure, "any limit that Sluice has set is in force", way_out)
    }));
    checks.sort_by_key(|check| check.name.split('.').next().map(String::from));
    let cluster = status.as_ref().ok().map(|status| status.cluster.clone());
    let nodes =
        status.into_iter().map(|it| DiagnosedNode { name: it.node, facts: it.facts.into() }).collect();
    Ok(Diagnosis { sluice_version: env!("CARGO_PKG_VERSION").into(), cluster, checks, nodes })
}

/// The agent that is running may be another build than this program.
fn fips(root: &Path, status: Option<&AgentStatus>) -> Check {
    let library = status.map_or(TLS_LIBRARY, |it| it.facts.tls.as_deref().unwrap_or("ring"));
    let is_on = document::read_if_present(&root.join("proc/sys/crypto/fips_enabled"));
    let found = is_on.and_then(|is_on| match is_on.as_deref().map(str::trim) {
        Some("1") if library != "openssl" => {
            bail!("the node is in FIPS mode, and the agent's TLS is {library}")
        }
        Some("1") => Ok("the node is in FIPS mode, and the agent's TLS is the host's OpenSSL".into()),
        _ => Ok(format!("the node is not in FIPS mode; the agent's TLS is {library}")),
    });
    Check::of("agent.fips", found, "Install the build that uses OpenSSL; see docs/how-to/install.md.")
}

/// Asking the socket would start an agent that somebody has stopped. A host with no systemd has no such socket.
async fn status(config: &Config) -> Result<AgentStatus> {
    let unit =
        async { Systemd::connect(&config.root).await?.state_and_restarts("sluice-agent.service").await };
    if config.socket == Path::new(AGENT_SOCKET) && unit.await.is_ok_and(|(state, _)| state == "dead") {
        bail!("sluice-agent.service is stopped");
    }
    sluice_client::agent_status(&config.socket).await
}

fn connection(status: &Result<AgentStatus>) -> Result<String, String> {
    match status.as_ref().map_err(ToString::to_string)? {
        AgentStatus { connection_problem: Some(problem), .. } => Err(problem.clone()),
        AgentStatus { connected: false, .. } => Err("the agent has yet to reach the coordinator".into()),
        status => Ok(format!("agent {} is connected", status.facts.agent_version)),
    }
}

/// Answers the coordinator's request. The checks block and take memory, so they run in a process of their own.
pub(crate) async fn send(client: Arc<Client>, config_path: PathBuf) {
    let checks = in_child(&config_path).await.unwrap_or_else(|error| {
        vec![Check::fail("agent.checks", &format!("{error:#}"), "Run `sluice doctor` on the node.")]
    });
    client
        .send_checks(&checks)
        .await
        .unwrap_or_else(|error| tracing::warn!("cannot send the checks: {error:#}"));
}

async fn in_child(config_path: &Path) -> Result<Vec<Check>> {
    #[derive(Deserialize)]
    struct Printed {
        checks: Vec<Check>,
    }
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("sluice").args(["doctor", "--output", "json", "--config"]).arg(config_path);
    let running = command.env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(CHECKS_TIMEOUT, running).await.context("the checks did not end")??;
    match serde_json::from_slice::<Printed>(&output.stdout) {
        Ok(printed) => Ok(printed.checks),
        Err(_) => bail!("{}", sluice_host::program::failure_message(&output)),
    }
}

#[test]
fn a_fips_node_fails_unless_its_tls_is_openssl() {
    use sluice_api::diagnosis::Outcome::{Fail, Pass};
    let root = tempfile::tempdir().unwrap();
    assert_eq!(fips(root.path(), None).outcome, Pass);
    std::fs::create_dir_all(root.path().join("proc/sys/crypto")).unwrap();
    std::fs::write(root.path().join("proc/sys/crypto/fips_enabled"), "1\n").unwrap();
    for (library, outcome) in [(None, Fail), (Some("ring"), Fail), (Some("openssl"), Pass)] {
        let status = serde_json::json!({
            "cluster": "a", "node": "b", "fingerprint": "0".repeat(64), "enrolled": true, "connected": true,
            "generation": 0, "tls": library,
        });
        assert_eq!(fips(root.path(), Some(&serde_json::from_value(status).unwrap())).outcome, outcome);
    }
}
