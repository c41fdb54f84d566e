//! The node's durable record: the last order, how far it got, and what undoes it.

pub mod upgrade;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::host::file;
use crate::model::mtu::{Interface, Mtu, PerNetwork};
use crate::model::pids::{Cap, PidLimit};
use crate::model::protocol::{Order, StepState};
use crate::model::rollout::RolloutId;

const VERSION: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    version: u32,
    pub step: Option<StepRecord>,
    /// The last MTU change. It outlives its release, because an abort may still come.
    pub mtu: Option<MtuRecord>,
    /// The overlay MTU that a finished change left, for pods born after it.
    pub pod_mtu: Option<u32>,
    /// Kept until the kubelet and every pod are back at the platform's limit.
    pub pids: Option<PidsRecord>,
    /// The generation of the last order to reboot, and the boot in which it was carried out.
    pub reboot: Option<(u64, String)>,
}

impl Entry {
    pub fn generation(&self) -> u64 {
        self.step.as_ref().map_or(0, |step| step.order.generation)
    }

    pub fn step_state(&self) -> Option<&StepState> {
        self.step.as_ref().map(|step| &step.state)
    }

    pub fn is_reverting(&self) -> bool {
        self.step.as_ref().is_some_and(|step| step.reverting && step.state == StepState::Running)
    }

    /// From here on no acknowledgement counts, and a crash resumes the undo.
    pub fn begin_revert(&mut self) {
        if let Some(step) = &mut self.step {
            (step.state, step.reverting) = (StepState::Running, true);
        }
    }

    /// Any state but these two stops the undo timer.
    pub fn set_step_state(&mut self, state: StepState) {
        if let Some(step) = &mut self.step {
            step.revert_at.take_if(|_| !matches!(state, StepState::Running | StepState::Armed));
            step.state = state;
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    pub order: Order,
    pub state: StepState,
    pub revert_at: Option<Timestamp>,
    /// The timer has fired, and what is running is the step's undo.
    pub reverting: bool,
}

/// The state that the network is to be in, written before anything is touched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MtuRecord {
    pub rollout: RolloutId,
    pub to: PerNetwork<Mtu>,
    pub clamp: PerNetwork<u32>,
    pub stage: Stage,
    pub links: Links,
    pub original: Original,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Clamped,
    Releasing,
    Released,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Links {
    Untouched,
    Resized,
    Restored,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Original {
    pub interfaces: Vec<Interface>,
    /// What most pods had.
    pub pods: Option<u32>,
    /// The others, by the name of their veth on the host.
    pub odd_pods: BTreeMap<String, u32>,
    /// The entry's `pod_mtu` before this change.
    pub pod_mtu: Option<u32>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PidsRecord {
    /// Absent for the platform's own.
    pub limit: Option<PidLimit>,
    /// What the kubelet's files are to say. It differs from `limit` if the kubelet would not start with that.
    pub for_kubelet: Option<PidLimit>,
    /// The last limit that the kubelet did start with.
    pub proven: Option<PidLimit>,
    pub run: Option<KubeletRun>,
    /// The limit that all pods were set to after the kubelet had loaded it.
    pub swept: Option<Cap>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KubeletRun {
    pub boot_id: String,
    pub started_at: u64,
    pub loaded: Cap,
}

pub struct Journal {
    path: PathBuf,
    entry: watch::Sender<Entry>,
}

impl Journal {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("journal.json");
        let entry = file::read_versioned(&path, VERSION)?.unwrap_or_default();
        Ok(Self { path, entry: watch::Sender::new(entry) })
    }

    pub fn read(&self) -> Entry {
        self.entry.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Entry> {
        self.entry.subscribe()
    }

    /// The change is on disk before anyone can see it. On an error nothing has changed.
    pub fn update(&self, change: impl FnOnce(&mut Entry)) -> Result<()> {
        let mut entry = self.read();
        change(&mut entry);
        if entry != *self.entry.borrow() {
            entry.version = VERSION;
            file::replace(&self.path, &serde_json::to_vec_pretty(&entry)?, file::SECRET)?;
            self.entry.send_replace(entry);
        }
        Ok(())
    }

    /// For a change that a full disk must not stop, and that a restart would arrive at again.
    pub fn update_regardless(&self, change: impl Fn(&mut Entry)) {
        if let Err(error) = self.update(&change) {
            tracing::error!("{error:#}; going on from memory");
            self.entry.send_modify(change);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_survives_reopening() {
        let dir = tempfile::tempdir().unwrap();
        Journal::open(dir.path()).unwrap().update(|entry| entry.pod_mtu = Some(8900)).unwrap();
        assert_eq!(Journal::open(dir.path()).unwrap().read().pod_mtu, Some(8900));
    }

    #[test]
    fn a_failed_write_changes_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let journal = Journal::open(&dir.path().join("missing")).unwrap();
        assert!(journal.update(|entry| entry.pod_mtu = Some(8900)).is_err());
        assert_eq!(journal.read().pod_mtu, None);
    }

    #[test]
    fn a_newer_format_is_refused_and_left_untouched() {
        let dir = tempfile::tempdir().unwrap();
        let (path, newer) = (dir.path().join("journal.json"), r#"{"version": 2, "step": "unheard of"}"#);
        std::fs::write(&path, newer).unwrap();
        assert!(Journal::open(dir.path()).err().unwrap().to_string().contains("format 2"));
        assert_eq!(std::fs::read_to_string(path).unwrap(), newer);
    }
}
