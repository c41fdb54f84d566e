//! Catches the signals that ask a process to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Catches the signals from now on. The future ends when one arrives.
pub fn stop_requested() -> Result<impl Future<Output = ()> + use<>> {
    let listen = |kind| signal(kind).context("cannot listen for signals");
    let mut interrupt = listen(SignalKind::interrupt())?;
    let mut terminate = listen(SignalKind::terminate())?;
    let mut hangup = listen(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => (),
            _ = terminate.recv() => (),
            _ = hangup.recv() => (),
        }
    })
}
