//! Carries out the step that the journal holds, and undoes it if the coordinator never acknowledges it.

use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use sluice_api::kinds::Action;
use sluice_api::protocol::{Order, StepState};
use sluice_executors::journal::{Entry, StepRecord};
use tokio::time::{Instant, timeout_at};

use crate::{Agent, upgrades};

/// An agent that was down, or still in the step, when its timer ran out may yet find the coordinator there.
const GRACE: Duration = Duration::from_secs(5);

pub async fn run(agent: &Agent) -> Result<()> {
    let mut journal = agent.journal.watch();
    upgrades::settle(&agent.config_path, &agent.root).await;
    loop {
        let is_open =
            |entry: &Entry| matches!(entry.step_state(), Some(StepState::Running | StepState::Armed));
        let step = journal.wait_for(is_open).await?.step.clone();
        let Some(StepRecord { order, state, revert_at, reverting, .. }) = step else { continue };
        let revert_at =
            revert_at.zip(order.revert_after).map(|(at, whole)| Instant::now() + time_left(at, whole));

        if state == StepState::Running && !reverting {
            tracing::info!("rollout {}: starting step \"{}\"", order.rollout, order.step);
            let outcome = tokio::select! {
                biased;
                // A rollback or an abort has taken its place.
                _ = journal.wait_for(|entry| entry.generation() != order.generation) => continue,
                outcome = perform(agent, &order) => outcome,
            };
            let outcome = match outcome {
                StepState::Done if revert_at.is_some() => StepState::Armed,
                // No acknowledgement will come for a failure, and half of the step may be enough to cut the node off.
                StepState::Failed { reason } if revert_at.is_some() => {
                    StepState::Failed { reason: format!("{reason}; {}", revert(agent, &order).await) }
                }
                outcome => outcome,
            };
            finish(agent, &order, outcome);
        }

        let Some(revert_at) = revert_at else { continue };
        let is_armed = |entry: &Entry| {
            entry.generation() == order.generation && entry.step_state() == Some(&StepState::Armed)
        };
        drop(
            timeout_at(
                revert_at.max(Instant::now() + GRACE.min(order.revert_after.unwrap_or(GRACE))),
                journal.wait_for(|entry| !is_armed(entry)),
            )
            .await,
        );
        // There is no await between this look and the write, so an acknowledgement is wholly before or wholly after.
        if is_armed(&agent.journal.read()) {
            agent.journal.update_regardless(Entry::begin_revert);
        }
        if agent.journal.read().is_reverting() {
            let reason = format!(
                "it lost the coordinator right after step \"{}\"; {}",
                order.step,
                revert(agent, &order).await
            );
            finish(agent, &order, StepState::Rejected { reason });
        }
    }
}

/// Bounded on both sides, since the clock may have been set across a reboot.
fn time_left(revert_at: Timestamp, whole: Duration) -> Duration {
    let left: Duration = Timestamp::now().duration_until(revert_at).try_into().unwrap_or_default();
    left.max(GRACE).min(whole)
}

async fn perform(agent: &Agent, order: &Order) -> StepState {
    match &order.action {
        Action::Mtu(action) => agent.network.run(order, action).await,
        Action::Pids(action) => agent.pids.run(&agent.node, order, action).await,
        Action::Upgrade(action) => {
            match upgrades::run(&agent.config_path, action, Some(order.generation)).await {
                Ok(()) => StepState::Done,
                Err(error) => StepState::Failed { reason: format!("{error:#}") },
            }
        }
        Action::Unknown(unknown) => StepState::Rejected {
            reason: format!("agent {} cannot read {unknown}; upgrade it", env!("CARGO_PKG_VERSION")),
        },
    }
}

/// Says how it went.
async fn revert(agent: &Agent, order: &Order) -> String {
    let result = match &order.action {
        Action::Mtu(action) => agent.network.restore(order, action).await,
        _ => Err(anyhow!("only the coordinator can take back this kind")),
    };
    match result {
        Ok(()) => "the node undid the step by itself".into(),
        Err(error) => format!("the node could not undo the step: {error:#}"),
    }
}

/// If the result cannot be written, a restart finds the step unfinished and repeats it.
fn finish(agent: &Agent, order: &Order, state: StepState) {
    match &state {
        StepState::Failed { reason } | StepState::Rejected { reason } => {
            tracing::warn!("rollout {}: step \"{}\" failed: {reason}", order.rollout, order.step);
        }
        _ => tracing::info!("rollout {}: carried out step \"{}\"", order.rollout, order.step),
    }
    agent.journal.update_regardless(|entry| entry.set_step_state(state.clone()));
}
