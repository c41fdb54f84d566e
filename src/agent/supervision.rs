//! Tells systemd that the agent is alive, and what it is doing.

use std::time::Duration;

use anyhow::Result;
use sluice_api::protocol::StepState;
use sluice_executors::journal::Entry;
use sluice_host::service;
use tokio::time::sleep;

use crate::Agent;
use crate::uplink::Connection;

/// It shares a thread with the agent's work, so work that blocks also starves the watchdog.
/// The agent is ready without a coordinator: it has undo timers to run.
pub async fn run(agent: &Agent) -> Result<()> {
    let interval = service::watchdog().map_or(Duration::MAX, |limit| limit / 3);
    let (mut connection, mut journal) = (agent.connection.subscribe(), agent.journal.watch());
    loop {
        let doing = describe(&connection.borrow_and_update(), &journal.borrow_and_update());
        if let Err(error) = service::report(&format!("{}: {doing}", agent.node)) {
            tracing::warn!("{error:#}");
        }
        tokio::select! {
            changed = connection.changed() => changed?,
            changed = journal.changed() => changed?,
            () = sleep(interval) => (),
        }
    }
}

fn describe(connection: &Connection, entry: &Entry) -> String {
    let uplink = match &connection.problem {
        Some(problem) => problem,
        None if connection.connected => "connected",
        None => "connecting",
    };
    match entry.step.as_ref().filter(|step| matches!(step.state, StepState::Running | StepState::Armed)) {
        Some(step) => format!("in step \"{}\" of rollout {}; {uplink}", step.order.step, step.order.rollout),
        None => uplink.into(),
    }
}
