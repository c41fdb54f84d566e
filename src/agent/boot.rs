//! What must be back in place before the kubelet starts. It needs only the journal: no coordinator, and no name.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use sluice_executors::journal::Journal;
use sluice_executors::mtu;
use sluice_executors::pids::steps::NodePids;
use sluice_os::file;

use crate::config::Config;

/// Whether everything was restored. One part that fails does not stop the next, and the agent tries each again.
pub async fn early_boot(config_path: &Path) -> Result<bool> {
    let config = Config::load(config_path)?;
    let _lock = file::lock_dir(&config.state_dir)?;
    let journal = Arc::new(Journal::open(&config.state_dir)?);

    // One entry for each kind of change.
    let parts = [
        ("the network", mtu::offline::restore_after_boot(&config.network, &journal).await),
        ("the pod PID limit", NodePids::new(config.root, journal).restore().await),
    ];

    for (part, result) in &parts {
        if let Err(error) = result {
            tracing::error!("cannot restore {part}: {error:#}");
        }
    }
    Ok(parts.iter().all(|(_, result)| result.is_ok()))
}
