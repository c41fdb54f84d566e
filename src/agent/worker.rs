//! Carries out the step that the journal holds, and undoes it if the coordinator never acknowledges it.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use sluice_api::protocol::{Order, StepState};
use sluice_executors::journal::{Entry, StepRecord};
use tokio::time::{Instant, timeout_at};

use crate::state::Agent;

/// An agent that was down or busy when its undo timer ran out gets this long to reach the coordinator.
const GRACE: Duration = Duration::from_secs(5);

pub async fn run(agent: &Agent) -> Result<()> {
    let mut journal = agent.journal.watch();
    agent.executors.recover().await;
    loop {
        let step = journal.wait_for(Entry::is_in_step).await?.step.clone();
        let Some(StepRecord { order, state, revert_at, reverting, .. }) = step else { continue };
        let revert_at =
            revert_at.zip(order.revert_after).map(|(at, whole)| Instant::now() + time_left(at, whole));

        if state == StepState::Running && !reverting {
            tracing::info!("rollout {}: starting step \"{}\"", order.rollout, order.step);
            let outcome = tokio::select! {
                biased;
                // A rollback or an abort has replaced this order.
                _ = journal.wait_for(|entry| entry.generation() != order.generation) => continue,
                outcome = agent.executors.run(&agent.node, &order) => outcome,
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
        // No `await` separates this check from the write, so an acknowledgement cannot come between them.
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

/// The result is bounded on both sides, since the clock may have been set across a reboot.
fn time_left(revert_at: Timestamp, whole: Duration) -> Duration {
    let left: Duration = Timestamp::now().duration_until(revert_at).try_into().unwrap_or_default();
    left.max(GRACE).min(whole)
}

/// Undoes the step, and describes the outcome for the report.
async fn revert(agent: &Agent, order: &Order) -> String {
    match agent.executors.revert(order).await {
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
