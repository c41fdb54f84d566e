//! Runs work inside a network namespace.

use std::os::fd::AsFd;

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, setns};

/// Runs `work` on a thread of its own inside `namespace`, so that no other code can find itself there.
/// Sockets made by `work` stay in that namespace.
pub fn within<T: Send>(namespace: impl AsFd + Send, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let enter = move || {
            setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter a network namespace")?;
            work()
        };
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, enter).context("cannot start a thread")?;
        thread.join().map_err(|_| anyhow!("a thread panicked inside a network namespace"))?
    })
}
