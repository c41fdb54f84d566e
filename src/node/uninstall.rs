//! `sluice uninstall` removes what the agent created on this node.

use std::fmt::Display;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sluice_agent::uninstall;

use crate::exit::Exit;
use crate::flags::Global;
use crate::output::{confirm, note};

#[derive(Args)]
pub struct Uninstall {
    /// The agent's configuration. With any but the default, systemd's units and the binary are left alone
    #[arg(long, default_value = sluice_agent::DEFAULT_CONFIG, value_name = "FILE")]
    config: PathBuf,
    /// Say what would be removed, and stop
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(long, short)]
    yes: bool,
    /// Go on despite a rollout, a MachineConfig that installs the agent, busy pods, or an undo that fails
    #[arg(long)]
    force: bool,
}

impl Uninstall {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let uninstall = uninstall::Uninstall::prepare(&self.config, self.force).await?;
        if self.dry_run {
            global.output.print(&uninstall.plan(), |plan| {
                describe(plan, ["Would undo", "Would remove", "Would leave"])
            })?;
            return Ok(Exit::Done);
        }
        if !self.yes {
            note(describe(&uninstall.plan(), ["Will undo", "Will remove", "Will leave"]));
            confirm("Stop the agent and delete this node's key?")?;
        }
        let summary = uninstall.run().await?;
        global.output.print(&summary, |summary| describe(summary, ["Undone", "Removed", "Left"]))?;
        Ok(Exit::done_if(summary.failures.is_empty()))
    }
}

fn describe(summary: &uninstall::UninstallSummary, [undone, removed, left]: [&str; 3]) -> String {
    section(undone, &summary.undone)
        + &section(removed, summary.removed.iter().map(|path| path.display()))
        + &section(left, &summary.left)
        + &section("Failed", &summary.failures)
}

fn section(title: &str, items: impl IntoIterator<Item = impl Display>) -> String {
    let lines: String = items.into_iter().map(|item| format!("  {item}\n")).collect();
    if lines.is_empty() { lines } else { format!("{title}:\n{lines}") }
}
