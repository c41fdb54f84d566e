//! Implements [`Executor`] for the upgrade. Each stage runs in a child process, since a stage blocks for many minutes
//! and is safe to kill at any point.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde::{Deserialize, Serialize};
use sluice_api::diagnosis::Check;
use sluice_api::kinds::upgrade::site::SiteFacts;
use sluice_api::kinds::upgrade::{UpgradeAction, UpgradeFacts, UpgradeState, Verb};
use sluice_api::name::NodeId;
use sluice_api::protocol::{Order, StepState, SyncReply};
use sluice_host::ostree::Ostree;
use sluice_openshift::access::NODE_ADMIN;
use sluice_openshift::objects::Objects;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Notify, watch};

use super::site::{NotSingleNode, Site};
use super::{Machine, diagnosis, facts, is_unsettled};
use crate::environment::Environment;
use crate::executor::{Executor, Freshness, NO_REVERT, UninstallPlan, register_gauge};

/// A shutdown may reach the child before the agent, and that must not be reported as a failure.
const RESTARTS: usize = 3;
const RESTART_PAUSE: Duration = Duration::from_secs(3);
const SITE_INTERVAL: Duration = Duration::from_mins(15);
const FIRST_RETRY: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct ChildInput {
    action: UpgradeAction,
    order: Option<u64>,
}

pub(crate) struct UpgradeExecutor {
    config_path: PathBuf,
    root: PathBuf,
    site: watch::Sender<Option<Box<SiteFacts>>>,
    stage_ended: Notify,
}

impl Executor for UpgradeExecutor {
    type Action = UpgradeAction;
    type Facts = UpgradeFacts;

    fn new(environment: &Environment) -> Self {
        Self {
            config_path: environment.config_path.clone(),
            root: environment.root.clone(),
            site: watch::Sender::default(),
            stage_ended: Notify::new(),
        }
    }

    /// The upgrade's record is read each time, because other processes write it.
    async fn survey(&self, _: Freshness) -> UpgradeFacts {
        UpgradeFacts { site: self.site.borrow().clone(), ..facts(&self.root) }
    }

    async fn diagnose(&self) -> Vec<Check> {
        diagnosis::checks(&self.root).await
    }

    /// A fallback to the old stateroot has to be made final and reported, even if no order is open.
    async fn recover(&self) {
        if is_unsettled(&facts(&self.root))
            && let Err(error) = run_child(&self.config_path, &UpgradeAction::new(Verb::Settle), None).await
        {
            tracing::error!("cannot bring the upgrade's journal up to date: {error:#}");
        }
    }

    /// A unit of its own supervises a trial boot, so that a broken agent cannot prevent a rollback. This only reads.
    fn keep_in_force(&self) -> Result<impl Future<Output = Result<()>>> {
        Ok(self.keep_reading_site())
    }

    async fn run(&self, _: &NodeId, order: &Order, action: &UpgradeAction) -> StepState {
        let result = run_child(&self.config_path, action, Some(order.generation)).await;
        self.stage_ended.notify_one();
        match result {
            Ok(()) => StepState::Done,
            Err(error) => StepState::Failed { reason: format!("{error:#}") },
        }
    }

    async fn revert(&self, _: &Order, _: &UpgradeAction) -> Result<()> {
        bail!(NO_REVERT)
    }

    async fn on_reply(&self, _: &SyncReply) -> Result<()> {
        Ok(())
    }

    fn needs_reconnect(&self) -> bool {
        false
    }

    /// The boot loader has already chosen the stateroot.
    async fn restore_at_boot(&self) -> Result<()> {
        Ok(())
    }

    async fn check_uninstall(&self) -> Result<()> {
        let state = facts(&self.root).state;
        ensure!(
            state == UpgradeState::Idle,
            "this node's upgrade is {}\n  End it with `sluice upgrade finalize` or `abort`, or add --force.",
            state.in_words()
        );
        Ok(())
    }

    fn plan_uninstall(&self, _: &mut UninstallPlan) {}

    /// An upgrade that is under way is left alone, since its trial can finish or roll back with no agent.
    async fn uninstall(&self) -> Result<()> {
        Ok(())
    }

    fn metrics(&self, facts: &UpgradeFacts, registry: &mut Registry) {
        let help = "Whether the last stage of an upgrade failed or fell back";
        register_gauge(registry, "upgrade_failed", help, facts.state.is_failed());
        if let Some(at) = facts.rollback_expires_at {
            let help = "When the old stateroot's certificates make a rollback expire";
            register_gauge(registry, "upgrade_rollback_expiry_timestamp_seconds", help, at.as_second());
        }
        let state = Family::<[(&str, String); 1], Gauge>::default();
        state.get_or_create(&[("state", facts.state.to_string())]).set(1);
        registry.register("upgrade_state", "How far an upgrade has got", state);
    }
}

impl UpgradeExecutor {
    /// This runs beside the reports, so that a slow API holds up none of them.
    async fn keep_reading_site(&self) -> Result<()> {
        let mut pause = FIRST_RETRY;
        while self.root.join(NODE_ADMIN).exists() && Ostree(&self.root).booted().is_ok() {
            let read =
                async { Site::read(&Objects::connect(&self.root).await?).await?.facts(&self.root, "") }.await;
            pause = match &read {
                Ok(_) => SITE_INTERVAL,
                Err(error) if error.is::<NotSingleNode>() => SITE_INTERVAL * 100,
                Err(_) if self.site.borrow().is_some() => FIRST_RETRY,
                Err(_) => (pause * 2).min(SITE_INTERVAL),
            };
            self.site.send_replace(read.ok().map(Box::new));
            tokio::time::timeout(pause, self.stage_ended.notified()).await.ok();
        }
        std::future::pending().await
    }
}

/// Dropping this kills the stage together with its own children.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // An error is ignored, since the group may have ended already.
        self.0.map(|group| killpg(group, Signal::SIGKILL));
    }
}

/// A child that has ended before reading its input is judged by how it ended, since a shutdown may have killed it.
async fn feed_and_wait(mut child: tokio::process::Child, input: &[u8]) -> Result<std::process::Output> {
    let written = child.stdin.take().context("the step has no input")?.write_all(input).await;
    match written {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(child.wait_with_output().await?),
    }
}

/// Dropping the future kills the stage.
async fn run_child(config_path: &Path, action: &UpgradeAction, order: Option<u64>) -> Result<()> {
    let input = serde_json::to_vec(&ChildInput { action: action.clone(), order })?;
    for _ in 0..=RESTARTS {
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0("sluice").args(["upgrade-step", "--config"]).arg(config_path).process_group(0);
        command.env_remove("NOTIFY_SOCKET").stdin(Stdio::piped()).stdout(Stdio::piped());
        let child = command.spawn().context("cannot start the upgrade's step")?;
        let mut group = ProcessGroup(child.id().map(|id| Pid::from_raw(id.cast_signed())));
        let output = feed_and_wait(child, &input).await?;
        if output.status.signal().is_none() {
            group.0 = None;
            return match String::from_utf8_lossy(&output.stdout).trim() {
                _ if output.status.success() => Ok(()),
                "" => bail!("the step ended with {}; see the agent's log", output.status),
                reason => bail!("{reason}"),
            };
        }
        drop(group);
        tokio::time::sleep(RESTART_PAUSE).await;
    }
    bail!("the step was killed each time that it was started; see the node's log")
}

/// Runs in the child process. It writes a failure's reason to standard output, where the agent reads it.
pub async fn child_main(machine: impl FnOnce() -> Result<Machine>) -> Result<bool> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    // Only the agent itself has to outlive memory pressure, and podman would inherit its protection.
    std::fs::write("/proc/self/oom_score_adj", "0").ok();
    let mut input = Vec::new();
    std::io::stdin().read_to_end(&mut input)?;
    let ChildInput { action, order } =
        serde_json::from_slice(&input).context("only the agent runs this command")?;
    let result = async { machine()?.perform(&action, order).await }.await;
    if let Err(error) = &result {
        write!(std::io::stdout(), "{error:#}")?;
    }
    Ok(result.is_ok())
}

#[cfg(test)]
#[tokio::test]
async fn a_step_that_is_killed_before_it_reads_counts_as_killed() {
    let child = tokio::process::Command::new("sh").args(["-c", "kill -9 $$"]).stdin(Stdio::piped()).spawn();
    // The input is more than a pipe holds, so the write is sure to find the child gone.
    let output = feed_and_wait(child.unwrap(), &vec![0; 1 << 20]).await.unwrap();
    assert_eq!(output.status.signal(), Some(9));
}
