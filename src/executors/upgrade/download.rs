//! This module shows how far a prep's downloads have got.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use indicatif::HumanBytes;
use sluice_host::images::{ImageLayer, Images};
use sluice_host::layers;

use super::session::UpgradeSession;

/// Each showing is a write to the journal and a report to the coordinator.
const INTERVAL: Duration = Duration::from_secs(5);

/// These sizes, in bytes, are of the layers that the node does not have yet.
pub struct DownloadSize {
    pub compressed: u64,
    /// This is a low estimate. OpenShift's layers grow by a factor between two and three.
    pub unpacked: u64,
}

impl DownloadSize {
    pub fn of<'a>(root: &Path, layers: impl IntoIterator<Item = &'a ImageLayer>) -> Result<Self> {
        let stored = layers::stored(root)?;
        let missing =
            layers.into_iter().filter(|it| !stored.contains_key(&it.digest)).map(|it| (&it.digest, it));
        let mut size = Self { compressed: 0, unpacked: 0 };
        for layer in BTreeMap::from_iter(missing).into_values() {
            let growth = if layer.media_type.ends_with("tar") { 1 } else { 2 };
            size.compressed = size.compressed.saturating_add(layer.size);
            size.unpacked = size.unpacked.saturating_add(layer.size.saturating_mul(growth));
        }
        Ok(size)
    }
}

/// Runs `work`, and meanwhile shows what `describe` says, with the bytes that have arrived.
pub fn with_progress<T: Send>(
    session: &mut UpgradeSession,
    registry: &Images,
    size: &DownloadSize,
    describe: impl Fn() -> String,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let (before, (working, ended)) = (registry.received().unwrap_or_default(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let worker = scope.spawn(move || (work(), drop(working)).0);
        while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let bytes = |now: u64| match now - before {
                bytes if bytes > size.compressed => format!(": {}, with repeats", HumanBytes(bytes)),
                bytes => format!(": {} of {}", HumanBytes(bytes), HumanBytes(size.compressed)),
            };
            session.show(describe() + &registry.received().map(bytes).unwrap_or_default());
        }
        worker.join().map_err(|_| anyhow!("a thread panicked"))?
    })
}
