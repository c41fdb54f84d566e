//! Retries until the host reaches a state.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

/// Gives the last error if `patience` runs out.
pub async fn keep_trying<T>(
    patience: Duration,
    pause: Duration,
    attempt: impl AsyncFn() -> Result<T>,
) -> Result<T> {
    let give_up_at = Instant::now() + patience;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < give_up_at => sleep(pause).await,
            result => return result,
        }
    }
}
