//! Both programs have these commands. They are two groups because `sluice --help` lists them in two places.

use anyhow::Result;
use clap::Subcommand;

use crate::exit::{Exit, block_on};
use crate::flags::Global;
use crate::{services, status, uninstall};

#[derive(Subcommand)]
pub enum AgentCommand {
    /// Run this node's agent
    #[command(after_help = "Example:\n  sluice agent --config /etc/sluice/agent.toml")]
    Agent(services::Agent),
    /// Show this node, from its agent's socket
    #[command(after_help = "Example:\n  sluice status -o json")]
    Status(status::Status),
}

#[derive(Subcommand)]
pub enum LifecycleCommand {
    /// Remove what the agent created on this node
    #[command(after_help = "Example:\n  sluice uninstall --dry-run")]
    Uninstall(uninstall::Uninstall),
    /// Restore what this node had in place before it booted; systemd runs this before the kubelet
    #[command(after_help = "Example:\n  sluice early-boot")]
    EarlyBoot(services::Agent),
    /// Judge a new stateroot, and make it the default or roll back; systemd runs this during an upgrade
    #[command(after_help = "Example:\n  sluice trial")]
    Trial(services::Trial),
    /// The agent runs each stage of an upgrade in this
    #[command(hide = true, after_help = "Example:\n  sluice upgrade-step")]
    UpgradeStep(services::Agent),
}

impl AgentCommand {
    pub fn run(self, global: &Global) -> Result<Exit> {
        match self {
            Self::Agent(agent) => block_on(agent.run()),
            Self::Status(status) => block_on(status.run(global)),
        }
    }
}

impl LifecycleCommand {
    pub fn run(self, global: &Global) -> Result<Exit> {
        match self {
            Self::Uninstall(uninstall) => block_on(uninstall.run(global)),
            Self::EarlyBoot(agent) => block_on(agent.early_boot()),
            Self::Trial(trial) => block_on(trial.run()),
            Self::UpgradeStep(agent) => block_on(agent.upgrade_step()),
        }
    }
}
