//! Runs an upgrade's stages in a process of their own. They block for many minutes, and are safe to kill at any point.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use sluice_api::kinds::upgrade::{UpgradeAction, Verb};
use sluice_executors::upgrade::{self, AgentFiles, Machine};
use tokio::io::AsyncWriteExt;

use crate::config::Config;

/// A shutdown may reach the child before the agent, and that must not be reported as a failure.
const RESTARTS: usize = 3;
const RESTART_PAUSE: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Task {
    action: UpgradeAction,
    order: Option<u64>,
}

/// The node as its agent's configuration describes it. It need not have one.
pub fn machine(config_path: &Path) -> Result<Machine> {
    let Config { coordinators, root, ca_file, state_dir, .. } = Config::load_what_is_left(config_path)?;
    let agent = AgentFiles { coordinators, config: config_path.into(), ca_file, state_dir };
    Ok(Machine { root, agent: Some(agent).filter(|agent| !agent.coordinators.is_empty()) })
}

/// Takes the stage's own children with it.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        // It may have ended already.
        self.0.map(|group| killpg(group, Signal::SIGKILL));
    }
}

/// Dropping the future kills the stage.
pub(super) async fn run(config_path: &Path, action: &UpgradeAction, order: Option<u64>) -> Result<()> {
    let task = serde_json::to_vec(&Task { action: action.clone(), order })?;
    for _ in 0..=RESTARTS {
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command.arg0("sluice").args(["upgrade-step", "--config"]).arg(config_path).process_group(0);
        command.env_remove("NOTIFY_SOCKET").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().context("cannot start the upgrade's step")?;
        let mut group = Group(child.id().map(|id| Pid::from_raw(id.cast_signed())));
        child.stdin.take().context("the step has no input")?.write_all(&task).await?;
        let output = child.wait_with_output().await?;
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

/// A fallback has to be made final and reported even if no order is open.
pub(super) async fn settle(config_path: &Path, root: &Path) {
    if upgrade::is_unsettled(&upgrade::facts(root))
        && let Err(error) = run(config_path, &UpgradeAction::new(Verb::Settle), None).await
    {
        tracing::error!("cannot bring the upgrade's journal up to date: {error:#}");
    }
}

/// The child's side. A failure's reason goes to standard output.
pub async fn step(config_path: &Path) -> Result<bool> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    // Only the agent itself has to outlive memory pressure, and podman would inherit its protection.
    std::fs::write("/proc/self/oom_score_adj", "0").ok();
    let mut task = Vec::new();
    std::io::stdin().read_to_end(&mut task)?;
    let Task { action, order } = serde_json::from_slice(&task).context("only the agent runs this command")?;
    let result = async { machine(config_path)?.perform(&action, order).await }.await;
    if let Err(error) = &result {
        write!(std::io::stdout(), "{error:#}")?;
    }
    Ok(result.is_ok())
}
