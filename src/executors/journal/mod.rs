//! The node's durable record: the last order, how far it got, and what undoes it.

pub mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sluice_api::kinds::mtu::{Interface, Mtu, Network, PerNetwork};
use sluice_api::kinds::pids::{PidLimit, PidsMax};
use sluice_api::name::RolloutId;
use sluice_api::protocol::{Order, StepState};
use sluice_os::{document, file};
use tokio::sync::watch;

/// Format 1 is valid as it is. The number keeps out an agent that would move a whole stack as one link.
const VERSION: u32 = 2;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    version: u32,
    pub step: Option<StepRecord>,
    /// The last MTU change. It outlives its release, because an abort may still come.
    pub mtu: Option<MtuRecord>,
    /// The one before it that left the machine MTU, until another leaves one.
    #[serde(default)]
    pub earlier_mtu: Option<MtuRecord>,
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

    /// The finished change whose machine MTU the node is to keep.
    pub fn kept_mtu(&self) -> Option<&MtuRecord> {
        self.mtu.iter().chain(&self.earlier_mtu).find(|change| change.left().contains_key(&Network::Machine))
    }

    /// What finished changes have left. Nothing is, while one is under way.
    pub fn mtu_left(&self) -> PerNetwork<Mtu> {
        let Some(last) = self.mtu.as_ref().filter(|it| it.stage == Stage::Released) else {
            return PerNetwork::new();
        };
        let machine = self.kept_mtu().and_then(|it| it.left().remove_entry(&Network::Machine));
        last.left().into_iter().chain(machine).collect()
    }

    pub fn forget_mtu(&mut self) {
        self.earlier_mtu = None;
        self.mtu.iter_mut().for_each(|change| change.is_forgotten = true);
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
    #[serde(default)]
    pub note: Option<String>,
}

/// The state that the network is to be in, written before anything is touched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MtuRecord {
    pub rollout: RolloutId,
    pub to: PerNetwork<Mtu>,
    pub clamp: PerNetwork<u32>,
    pub stage: Stage,
    pub links: Links,
    /// Set once the overlay has moved apart from the machine's links.
    #[serde(default)]
    pub overlay_links: Option<Links>,
    pub original: Original,
    /// The change is over, and its sizes are no longer the cluster's setting.
    #[serde(default)]
    pub is_forgotten: bool,
}

impl MtuRecord {
    pub fn links_of(&self, network: Network) -> Links {
        self.overlay_links.filter(|_| network == Network::Overlay).unwrap_or(self.links)
    }

    pub fn set_links(&mut self, network: Network, links: Links) {
        self.overlay_links = Some(self.links_of(Network::Overlay));
        match network {
            Network::Machine => self.links = links,
            Network::Overlay => self.overlay_links = Some(links),
        }
    }

    /// What a finished change has left for the node to keep.
    pub fn left(&self) -> PerNetwork<Mtu> {
        let mut left = self.to.clone();
        left.retain(|on, _| {
            self.stage == Stage::Released && !self.is_forgotten && self.links_of(*on) == Links::Resized
        });
        left
    }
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
    /// The host's other links that sit on those of the change.
    #[serde(default)]
    pub siblings: BTreeMap<String, u32>,
    /// NetworkManager's profiles for all of these, by UUID. An MTU of 0 is none.
    #[serde(default)]
    pub profiles: BTreeMap<String, u32>,
    /// The NICs that had a carrier.
    #[serde(default)]
    pub live: BTreeSet<String>,
    #[serde(default)]
    pub is_ovn: bool,
    /// The machine MTUs from before earlier changes. A host that was told of none of them boots with the first.
    #[serde(default)]
    pub older_sizes: BTreeSet<u32>,
}

impl Original {
    /// The link with the node's address.
    pub fn top(&self) -> Option<&Interface> {
        self.interfaces.iter().rfind(|link| link.layer.network() == Network::Machine)
    }

    pub fn past_sizes(&self) -> BTreeSet<u32> {
        self.older_sizes.iter().copied().chain(self.top().map(|link| link.mtu)).collect()
    }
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
    pub swept: Option<PidsMax>,
    /// Set from the order until `limit` has been read back from the kubelet's unit and from the pods.
    #[serde(default)]
    pub pending: Option<PendingLimit>,
}

impl PidsRecord {
    /// The last limit that was read back.
    pub fn applied(&self) -> Option<PidLimit> {
        self.pending.map_or(self.limit, |pending| pending.previous)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PendingLimit {
    pub previous: Option<PidLimit>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KubeletRun {
    pub boot_id: String,
    pub started_at: u64,
    pub loaded: PidsMax,
}

pub struct Journal {
    path: PathBuf,
    entry: watch::Sender<Entry>,
}

impl Journal {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("journal.json");
        let entry = document::read_versioned(&path, VERSION)?.unwrap_or_default();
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
    fn every_released_format_opens_whole_and_a_newer_one_is_left_untouched() {
        use sluice_formats::assert_opens;
        assert_opens("journal", "journal.json", |dir| Ok(Journal::open(dir)?.read()));
        assert_opens("upgrade", "sysroot/ostree/sluice/upgrade.json", |root| {
            upgrade::UpgradeJournal(root).read()
        });
    }
}
