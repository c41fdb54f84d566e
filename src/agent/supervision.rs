//! Tells systemd that the agent is alive, and what it is doing.

use std::time::Duration;

use anyhow::Result;
use sluice_executors::journal::Entry;
use sluice_host::service;
use tokio::time::sleep;

use crate::state::{Agent, ConnectionStatus};

/// This task shares a thread with the agent's work, so work that blocks also starves the watchdog. It reports readiness
/// without waiting for a coordinator, because the agent has undo timers to run.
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

fn describe(connection: &ConnectionStatus, entry: &Entry) -> String {
    let uplink = match &connection.problem {
        Some(problem) => problem,
        None if connection.connected => "connected",
        None => "connecting",
    };
    match entry.step.as_ref().filter(|_| entry.is_in_step()) {
        Some(step) => format!("in step \"{}\" of rollout {}; {uplink}", step.order.step, step.order.rollout),
        None => uplink.into(),
    }
}
