//! The journal durably records the last order, how far it got, and what undoes it.
//!
//! The MTU and PID records are fields of the journal. A further kind of change keeps a file of its own, which
//! [`RecordFile::of_kind`] opens.

pub(crate) mod mtu;
pub(crate) mod pids;
mod record_file;
pub mod upgrade;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sluice_api::kinds::mtu::{Mtu, Network, PerNetwork};
use sluice_api::protocol::{Order, StepState};

use self::mtu::{ClampState, MtuRecord};
use self::pids::PidsRecord;
pub use self::record_file::{RecordFile, kind_record_names};

pub const FILE: &str = "journal.json";
/// The agent keeps its name and key in this file, beside the journal.
pub const IDENTITY_FILE: &str = "identity.json";
/// Uninstalling says this of a journal that it cannot read.
pub const LEFT_IF_UNREADABLE: &str = "Whatever the unreadable journal recorded: a clamp, until a reboot, and the \
                                      kubelet's drop-in zz-sluice-pids.conf.";

/// This version keeps out older agents, which would move a whole stack as one link.
const VERSION: u32 = 2;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub step: Option<StepRecord>,
    /// The last MTU change stays here after its release, because an abort may still come.
    pub(crate) mtu: Option<MtuRecord>,
    /// An earlier change stays here for as long as it is the last to have set the machine MTU.
    #[serde(default)]
    pub(crate) earlier_mtu: Option<MtuRecord>,
    /// New pods get this overlay MTU, which a finished change left.
    pub(crate) pod_mtu: Option<u32>,
    /// These outside hosts hold connections from before a decrease, so they have to be reminded of the path's MTU.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) outside_hosts: BTreeSet<IpAddr>,
    /// This record is kept until the kubelet and every pod are back at the platform's limit.
    pub(crate) pids: Option<PidsRecord>,
    /// This holds the generation of the last order to reboot, and the ID of the boot that asked for the reboot.
    pub(crate) reboot: Option<(u64, String)>,
}

impl Entry {
    pub fn generation(&self) -> u64 {
        self.step.as_ref().map_or(0, |step| step.order.generation)
    }

    pub fn step_state(&self) -> Option<&StepState> {
        self.step.as_ref().map(|step| &step.state)
    }

    /// Says whether a step is running, or is waiting for the coordinator to acknowledge it.
    pub fn is_in_step(&self) -> bool {
        matches!(self.step_state(), Some(StepState::Running | StepState::Armed))
    }

    /// Returns the MTU change whose clamp has not been released yet.
    pub(crate) fn open_mtu(&self) -> Option<&MtuRecord> {
        self.mtu.as_ref().filter(|change| change.clamp_state != ClampState::Released)
    }

    /// Returns the finished change whose machine MTU the node is to keep.
    pub(crate) fn kept_mtu(&self) -> Option<&MtuRecord> {
        self.mtu.iter().chain(&self.earlier_mtu).find(|change| change.left().contains_key(&Network::Machine))
    }

    /// Returns the MTUs that finished changes have left. There are none while a change is under way.
    pub(crate) fn mtu_left(&self) -> PerNetwork<Mtu> {
        let Some(last) = self.mtu.as_ref().filter(|it| it.clamp_state == ClampState::Released) else {
            return PerNetwork::new();
        };
        let machine = self.kept_mtu().and_then(|it| it.left().remove_entry(&Network::Machine));
        last.left().into_iter().chain(machine).collect()
    }

    pub(crate) fn forget_mtu(&mut self) {
        self.earlier_mtu = None;
        self.mtu.iter_mut().for_each(|change| change.is_forgotten = true);
    }

    pub fn is_reverting(&self) -> bool {
        self.step.as_ref().is_some_and(|step| step.reverting && step.state == StepState::Running)
    }

    /// Once the undo has begun, no acknowledgement counts, and a crash resumes the undo.
    pub fn begin_revert(&mut self) {
        if let Some(step) = &mut self.step {
            (step.state, step.reverting) = (StepState::Running, true);
        }
    }

    /// Any state but `Running` and `Armed` stops the undo timer.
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
    /// The undo timer has fired, so what is running is the step's undo.
    pub reverting: bool,
    #[serde(default)]
    pub note: Option<String>,
}

pub type Journal = RecordFile<Entry>;

impl Journal {
    pub fn open(state_dir: &Path) -> Result<Self> {
        Self::load(state_dir.join(FILE), VERSION)
    }

    /// Stands in for a journal that cannot be read, so that kinds with records of their own can still be uninstalled.
    pub fn empty(state_dir: &Path) -> Self {
        Self::new(state_dir.join(FILE), VERSION, Entry::default())
    }
}

/// Names the files that the agent may keep in its state folder. An upgrade carries them, and uninstalling removes them.
pub fn state_files(state_dir: &Path) -> Result<impl Iterator<Item = String> + use<>> {
    Ok([IDENTITY_FILE, FILE].map(String::from).into_iter().chain(kind_record_names(state_dir)?))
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
    fn every_released_format_opens_whole_and_a_newer_one_is_left_untouched() {
        use sluice_formats::assert_opens;
        use sluice_os::document::read_json;
        assert_opens("journal", "journal.json", |dir| {
            let mut loaded = serde_json::to_value(Journal::open(dir)?.read())?;
            // The version belongs to the file, and is not a field of the entry.
            loaded["version"] = read_json::<serde_json::Value>(&dir.join(FILE))?["version"].take();
            Ok(loaded)
        });
        assert_opens("upgrade", "sysroot/ostree/sluice/upgrade.json", |root| {
            upgrade::UpgradeJournal(root).read()
        });
    }
}
