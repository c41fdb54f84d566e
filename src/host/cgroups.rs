//! Reads pods' cgroups, as the kubelet's systemd driver lays them out on cgroup v1 and v2.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures_util::{FutureExt, StreamExt};
use inotify::{EventMask, EventStream, Inotify, WatchDescriptor, WatchMask};
use sluice_api::kinds::pids::PidsMax;

const QOS_SLICES: [&str; 3] = ["", "kubepods-burstable.slice", "kubepods-besteffort.slice"];

/// This is the folder where the pids controller is mounted.
pub struct Hierarchy(PathBuf);

/// A cgroup can vanish at any moment, and then every reading is `None`.
pub struct Cgroup(pub PathBuf);

impl Hierarchy {
    pub fn of(root: &Path) -> Self {
        let top = root.join("sys/fs/cgroup");
        Self(if top.join("cgroup.controllers").exists() { top } else { top.join("pids") })
    }

    pub fn all_pods(&self) -> Cgroup {
        Cgroup(self.0.join("kubepods.slice"))
    }

    /// The kubelet's cgroupfs driver keeps pods where systemd, and so Sluice, does not look.
    pub fn is_under_cgroupfs_driver(&self) -> bool {
        self.0.join("kubepods").exists()
    }

    fn parents(&self) -> [PathBuf; 3] {
        QOS_SLICES.map(|slice| self.all_pods().0.join(slice))
    }

    pub fn pods(&self) -> Vec<Cgroup> {
        let entries = self
            .parents()
            .into_iter()
            .flat_map(|parent| fs::read_dir(parent).into_iter().flatten().flatten());
        entries.map(|entry| Cgroup(entry.path())).filter(|cgroup| cgroup.pod_uid().is_some()).collect()
    }
}

impl Cgroup {
    pub fn unit(&self) -> &str {
        self.0.file_name().and_then(OsStr::to_str).unwrap_or_default()
    }

    pub fn pod_uid(&self) -> Option<String> {
        Some(
            self.unit()
                .strip_prefix("kubepods")?
                .strip_suffix(".slice")?
                .split_once("-pod")?
                .1
                .replace('_', "-"),
        )
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.0.join(file)).ok()
    }

    pub fn limit(&self) -> Option<PidsMax> {
        Some(self.read("pids.max")?.trim().parse().map_or(PidsMax::Unlimited, PidsMax::At))
    }

    pub fn current(&self) -> Option<u64> {
        self.read("pids.current")?.trim().parse().ok()
    }

    pub fn refused_forks(&self) -> Option<u64> {
        self.read("pids.events")?.lines().find_map(|line| line.strip_prefix("max ")?.parse().ok())
    }

    pub fn descendants(&self) -> impl Iterator<Item = Self> + use<> {
        let below = walkdir::WalkDir::new(&self.0).min_depth(1).into_iter().flatten();
        below.filter(|entry| entry.file_type().is_dir()).map(|entry| Self(entry.into_path()))
    }
}

/// Watches for new pods and for writes to a pod's limit, which the kubelet sets a moment after it makes the cgroup.
pub struct PodWatch {
    events: EventStream<Vec<u8>>,
    watched: BTreeMap<PathBuf, WatchDescriptor>,
}

impl PodWatch {
    pub fn open() -> Result<Self> {
        let events = Inotify::init().and_then(|inotify| inotify.into_event_stream(vec![0; 16 << 10]));
        Ok(Self { events: events.context("cannot watch for new pods")?, watched: BTreeMap::new() })
    }

    /// Watches the cgroups that exist now. Call it before reading them, so that no write can fall in between.
    pub fn renew(&mut self, hierarchy: &Hierarchy) -> Result<()> {
        let mut old = std::mem::take(&mut self.watched);
        let parents = [hierarchy.0.clone()]
            .into_iter()
            .chain(hierarchy.parents())
            .map(|dir| (dir, WatchMask::CREATE | WatchMask::DELETE));
        // Pods are listed only once their parents are watched.
        let pods = std::iter::once_with(|| hierarchy.pods()).flatten().map(|pod| (pod.0, WatchMask::MODIFY));
        for (dir, mask) in parents.chain(pods) {
            // A static pod comes back under the same name, so a known path may be a new cgroup.
            match self.events.watches().add(&dir, mask) {
                Ok(watch) => {
                    old.extract_if(dir.clone()..=dir.clone(), |_, was| *was == watch).for_each(drop);
                    self.watched.insert(dir, watch);
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => (),
                Err(error) => return Err(error).with_context(|| format!("cannot watch {}", dir.display())),
            }
        }
        // Older kernels keep the watch of a deleted cgroup, and newer ones have dropped it already.
        old.into_values().for_each(|watch| drop(self.events.watches().remove(watch)));
        Ok(())
    }

    pub async fn changed(&mut self) -> Result<()> {
        while let Some(event) = self.events.next().await {
            let event = event.context("cannot watch for new pods")?;
            if event.mask.intersects(EventMask::ISDIR | EventMask::Q_OVERFLOW)
                || event.name.is_some_and(|name| name == "pids.max")
            {
                while self.events.next().now_or_never().flatten().is_some_and(|event| event.is_ok()) {}
                break;
            }
        }
        Ok(())
    }
}
