//! Keeps the upgrade's record on the physical root, where both stateroots see it and no rollback loses it.

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use serde::{Deserialize, Serialize};
use sluice_api::kinds::upgrade::rate::DownloadRate;
use sluice_api::kinds::upgrade::{ImageRef, Target, TrialTerms, UpgradeState};
use sluice_host::mounts;
use sluice_host::ostree::Deployment;
use sluice_os::{document, file};

const VERSION: u32 = 1;
const RESERVE: &str = "reserve";
const LOCK_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UpgradeRecord {
    pub version: u32,
    pub state: UpgradeState,
    pub since: Option<Timestamp>,
    pub target: Option<Target>,
    pub pinned_image: Option<ImageRef>,
    pub download_rate: Option<DownloadRate>,
    pub made: Made,
    /// The new stateroot is whole and on disk, and has never been booted.
    pub is_built: bool,
    pub has_fallback: bool,
    pub trial: Option<Trial>,
    /// If this is set, cleaning deletes the old stateroot and not the new.
    pub keeps_new: bool,
    pub progress: Option<String>,
    pub reason: Option<String>,
    pub failed_boot_log: Vec<String>,
    pub warnings: Vec<String>,
}

/// Each thing is written here before it is made, and nothing else is ever deleted.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Made {
    pub seed_image: Option<ImageRef>,
    /// These are the seed's layers, for as long as a pull that has not finished may have left some.
    pub seed_layers: Vec<String>,
    pub stateroot: Option<String>,
    pub refs: Vec<String>,
    pub backups: Vec<String>,
    /// These objects were labelled for a backup. Each is given as its collection and name.
    pub labelled: Vec<(String, String)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// The order of this generation began the trial, and never begins a second one.
    pub order: Option<u64>,
    pub begun_at: Timestamp,
    pub terms: TrialTerms,
    /// A rollback returns to this deployment.
    pub old: Deployment,
    /// Finalizing deletes all these deployments of the old stateroot.
    pub old_deployments: Vec<Deployment>,
    pub rollback_expires_at: Option<Timestamp>,
    pub cluster_id: String,
    pub has_agent: bool,
    /// The trial was armed in this boot of the old stateroot.
    pub armed_in: String,
    /// The supervisor has started in these boots.
    pub boots: Vec<String>,
    pub further_trials: u8,
    /// This boot has proved healthy, and has been held up only for want of a coordinator.
    #[serde(default)]
    pub awaits_coordinator: bool,
    /// With no coordinator to order it, the node finalizes by itself after soaking for this long.
    #[serde(with = "humantime_serde")]
    pub finalize_after: Option<Duration>,
}

pub struct UpgradeJournal<'a>(pub &'a Path);

impl UpgradeJournal<'_> {
    /// The folder is inside `ostree`, since RHCOS makes the physical root's own folder immutable.
    pub fn dir(&self) -> PathBuf {
        self.0.join("sysroot/ostree/sluice")
    }

    pub fn read(&self) -> Result<UpgradeRecord> {
        Ok(document::read_versioned(&self.dir().join("upgrade.json"), VERSION)?.unwrap_or_default())
    }

    /// On a full disk the write takes the room that was set aside, which also lets the agent take the order to clean
    /// up.
    pub fn write(&self, record: &UpgradeRecord) -> Result<()> {
        let text = serde_json::to_vec_pretty(&UpgradeRecord { version: VERSION, ..record.clone() })?;
        self.put("upgrade.json", &text).or_else(|_| {
            mounts::writable(self.0, || file::remove(&self.dir().join(RESERVE)))?;
            self.put("upgrade.json", &text)
        })
    }

    pub fn set_room_aside(&self) -> Result<()> {
        self.put(RESERVE, &vec![0; 4 << 20])
    }

    pub fn put(&self, name: &str, contents: &[u8]) -> Result<()> {
        mounts::writable(self.0, || file::replace(&self.dir().join(name), contents, file::SECRET))
    }

    /// Child processes inherit the lock, so that a tar or an ostree that outlives its parent keeps the next stage out.
    pub fn lock(&self) -> Result<File> {
        let dir = self.dir();
        if !dir.exists() {
            let make = || Ok(DirBuilder::new().recursive(true).mode(0o700).create(&dir)?);
            mounts::writable(self.0, make).with_context(|| format!("cannot make {}", dir.display()))?;
        }
        let folder = File::open(&dir).with_context(|| format!("cannot open {}", dir.display()))?;
        let started = Instant::now();
        while let Err(error) = folder.try_lock() {
            let TryLockError::WouldBlock = error else { return Err(error.into()) };
            ensure!(
                started.elapsed() < LOCK_PATIENCE,
                "another stage of the upgrade is running on this node\n  `sluice upgrade status --local` shows which."
            );
            std::thread::sleep(Duration::from_millis(50));
        }
        fcntl(&folder, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(folder)
    }
}
