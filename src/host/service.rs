//! Lets Sluice run as a systemd service. A process that is run by hand needs none of this.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use listenfd::ListenFd;
use sd_notify::NotifyState;
use tokio::net::UnixListener;

/// Adopts the socket of a `.socket` unit. This edits the environment, so call it before any thread starts.
pub fn passed_socket() -> Result<Option<UnixListener>> {
    let adopt = |socket: std::os::unix::net::UnixListener| {
        socket.set_nonblocking(true)?;
        UnixListener::from_std(socket)
    };
    let socket = ListenFd::from_env().take_unix_listener(0).and_then(|socket| socket.map(adopt).transpose());
    socket.context("cannot use the socket that systemd passed")
}

/// A child of a service inherits `JOURNAL_STREAM`, so it counts only if it names this process's standard error.
pub fn logs_to_journald() -> bool {
    let own = nix::sys::stat::fstat(std::io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    std::env::var("JOURNAL_STREAM").is_ok_and(|stream| own == Ok(stream))
}

/// Returns how long systemd's watchdog waits for a sign of life.
pub fn watchdog() -> Option<Duration> {
    sd_notify::watchdog_enabled()
}

/// Says that the service is ready and alive, with a line for `systemctl status`.
pub fn report(status: &str) -> Result<()> {
    // A line break would start a new assignment, and the text may come from a peer.
    let words: Vec<&str> = status.split(char::is_control).flat_map(str::split_whitespace).collect();
    let line: String = words.join(" ").chars().take(500).collect();
    sd_notify::notify(&[NotifyState::Ready, NotifyState::Watchdog, NotifyState::Status(&line)])
        .context("cannot report to systemd")
}

/// Unlike a call on the bus, systemctl waits for the job, and reloads after disabling a unit.
pub fn systemctl(arguments: &[&str]) -> Result<()> {
    let failed = || format!("`systemctl {}` failed", arguments.join(" "));
    crate::program::run(Command::new("systemctl").args(arguments)).map(drop).with_context(failed)
}
