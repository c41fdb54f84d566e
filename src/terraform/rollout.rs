//! Finds a resource's open rollout, and waits for it.

use std::time::Duration;

use anyhow::{Result, bail};
use sluice_api::admin::{RolloutState, RolloutView};
use sluice_api::kinds::Change;
use sluice_client::Client;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// Finds the rollout of such a change that has not ended and is not being undone. A catch-up is no resource's.
pub async fn find_open(client: &Client, is_wanted: impl Fn(&Change) -> bool) -> Result<Option<RolloutView>> {
    let mut open =
        client.recent_rollouts().await?.into_iter().filter(|it| it.ended_at.is_none() && it.undo.is_none());
    Ok(open.find(|it| it.started_by != sluice_api::rollout::CATCH_UP && is_wanted(&it.change)))
}

/// Fails unless the rollout succeeds in time. It outlasts a coordinator that is away for a while.
pub async fn wait(
    client: &Client,
    mut view: RolloutView,
    timeout: Duration,
    stop: &watch::Sender<bool>,
) -> Result<()> {
    let (id, began) = (view.id, Instant::now());
    loop {
        let failure = view.progress.failures.first().map(|it| format!("{}: {}", it.node, it.reason));
        let wait = view.waiting_for.first().map(|it| it.reason.clone());
        let cause = failure
            .or(wait)
            .or(view.undo.as_ref().map(|it| it.reason.clone()))
            .map_or(String::new(), |it| format!(": {it}"));
        match view.state {
            RolloutState::Succeeded => return Ok(()),
            RolloutState::Running | RolloutState::Undoing if began.elapsed() >= timeout || *stop.borrow() => {
                bail!(
                    "rollout {id} has not ended yet{cause}\n  It goes on. Apply again to wait for it, or run `sluice rollout abort {id}`."
                )
            }
            RolloutState::Running | RolloutState::Undoing => (),
            state => bail!("rollout {id} {}{cause}\n  See `sluice rollout show {id}`.", state.in_words()),
        }
        sleep((began.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(2))).await;
        match client.rollout(id).await {
            Ok(now) => view = now,
            Err(error) if sluice_client::is_permanent(&error) || began.elapsed() >= timeout => {
                return Err(error);
            }
            Err(_) => (),
        }
    }
}
