//! `sluice status` shows this node, as its agent's socket describes it.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use sluice_api::protocol::StepState;
use sluice_api::status::{AgentStatus, StepView};

use crate::exit::Exit;
use crate::facts;
use crate::flags::Global;
use crate::output::fields;

#[derive(Args)]
pub struct Status {
    /// The agent's socket
    #[arg(long, default_value = sluice_client::AGENT_SOCKET, value_name = "PATH")]
    socket: PathBuf,
}

impl Status {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let hint = "Start the agent, run this as root, or name its socket with --socket.";
        let status =
            sluice_client::agent_status(&self.socket).await.map_err(|error| anyhow!("{error}\n  {hint}"))?;
        global.output.print(&status, describe).map(|()| Exit::Done)
    }
}

fn describe(status: &AgentStatus) -> String {
    let connection = match &status.connection_problem {
        Some(problem) => problem,
        None if status.connected => "connected",
        None => "connecting",
    };
    fields([
        ("Node", format!("{}/{}", status.cluster, status.node)),
        ("Key", status.fingerprint.to_string()),
        ("Coordinator", connection.into()),
        ("Last step", status.last_step.as_ref().map(describe_step).unwrap_or_default()),
        ("Problem", status.facts.network.problem.clone().unwrap_or_default()),
    ]) + &facts::describe(&status.facts)
}

fn describe_step(step: &StepView) -> String {
    let state = match &step.state {
        StepState::Running => "running".into(),
        StepState::Armed => "carried out, and to be undone unless the coordinator answers".into(),
        StepState::Done => "done".into(),
        StepState::Failed { reason } | StepState::Rejected { reason } => format!("failed: {reason}"),
    };
    format!("\"{}\" of rollout {}, {state}", step.name, step.rollout)
}
