//! This module pulls the images that the new release needs into the storage that both stateroots share.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, mpsc};

use anyhow::{Result, anyhow, ensure};
use indicatif::HumanBytes;
use sluice_api::kinds::upgrade::ImageRef;
use sluice_host::images::{self, Images, STORAGE};
use sluice_host::{kubelet, mounts};
use sluice_os::document;

use super::download::{self, DownloadSize};
use super::seed::info::SeedInfo;
use super::session::UpgradeSession;
use super::site::Site;

/// This file is kept beside the journal.
pub const LIST: &str = "containers.list";
const PULLERS: usize = 10;
/// After this many failures the registry is taken to be down, and the rest are not tried.
const MAX_FAILURES: usize = 10;

/// Points the seed's images at this cluster's release registry, in just the cases where its first boot will.
pub fn rewrite_registry(list: &str, seed: &SeedInfo, site: &Site) -> String {
    let mirrored = site.mirrored_registries();
    let moves = match mirrored.is_empty() {
        true => seed.mirror_registry_configured,
        false => !mirrored.contains(&seed.release_registry.as_str()),
    };
    let line = |line: &str| match line.trim().split_once('/') {
        Some((registry, rest)) if moves && registry == seed.release_registry => {
            format!("{}/{rest}\n", site.release_registry)
        }
        _ => format!("{line}\n"),
    };
    list.lines().map(line).collect()
}

pub fn parse(list: &str) -> Result<BTreeSet<ImageRef>> {
    let lines = list.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    lines
        .map(|(at, line)| line.parse().map_err(|error| anyhow!("containers.list, line {}: {error}", at + 1)))
        .collect()
}

fn listed(session: &UpgradeSession) -> Result<BTreeSet<ImageRef>> {
    parse(&document::read_text_up_to(&session.journal.dir().join(LIST), 16)?)
}

/// An image that is already in storage is not pulled, so a second run resumes the first.
pub fn run(session: &mut UpgradeSession) -> Result<()> {
    session.begin("precaching images")?;
    pull(session, &listed(session)?)
}

/// The kubelet deletes unused images when it needs room, and a trial that has to download them may run out of time.
pub fn replace_lost(session: &mut UpgradeSession) -> Result<()> {
    let mut lost = listed(session)?;
    if images::are_all_here(&lost) {
        return Ok(());
    }
    session.begin("precaching the images that have been deleted since the prep")?;
    lost.retain(|image| !images::is_here(image));
    pull(session, &lost)
}

fn pull(session: &mut UpgradeSession, images: &BTreeSet<ImageRef>) -> Result<()> {
    if images.is_empty() {
        return Ok(());
    }
    let (root, registry) = (session.root, Images::for_downloads(session.root, session.record.download_rate)?);
    let layers =
        in_parallel(images.iter(), |image| (!images::is_here(image)).then(|| registry.layers(image)));
    let size = DownloadSize::of(root, layers.iter().flatten())?;
    check_room(root, size.unpacked)?;

    // Two pulls of one image at once can corrupt it, so all names of a digest go to one puller.
    let mut groups: BTreeMap<String, Vec<&ImageRef>> = BTreeMap::new();
    for image in images {
        groups.entry(image.digest().map_or_else(|| image.to_string(), Into::into)).or_default().push(image);
    }
    let (done, failed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let pull_group = |names: Vec<&ImageRef>| {
        // The estimate is a low one, so the room is checked again as it fills.
        if failed.load(Relaxed) >= MAX_FAILURES || check_room(root, 0).is_err() {
            return None;
        }
        let error = names.iter().try_for_each(|image| registry.fetch(image)).err();
        (if error.is_some() { &failed } else { &done }).fetch_add(names.len(), Relaxed);
        error
    };
    let describe = || format!("precached {} of {} images", done.load(Relaxed), images.len());
    download::with_progress(session, &registry, &size, describe, || {
        let failures = in_parallel(groups.into_values(), pull_group);
        check_room(root, 0)?;
        let missing = images.len() - done.load(Relaxed);
        let summary = format!("{missing} of {} images could not be precached", images.len());
        match failures.into_iter().next() {
            Some(first) => Err(first.context(summary)),
            None if missing > 0 => Err(anyhow!("{summary}, since the container storage was too full")),
            None => Ok(()),
        }
    })
}

/// Returns what `work` has returned for the items, in no order.
fn in_parallel<T, R: Send>(
    items: impl Iterator<Item = T> + Send,
    work: impl Fn(T) -> Option<R> + Sync,
) -> Vec<R> {
    let (queue, (results, received)) = (Mutex::new(items), mpsc::channel());
    let next = || queue.lock().ok()?.next();
    std::thread::scope(|scope| {
        for results in std::iter::repeat_n(results, PULLERS) {
            let mut worked = std::iter::from_fn(&next).filter_map(&work);
            scope.spawn(move || worked.try_for_each(|result| results.send(result)).is_ok());
        }
    });
    received.into_iter().collect()
}

/// No pod uses a precached image yet, so it is the first that the kubelet's garbage collection takes.
pub fn check_room(root: &Path, needed: u64) -> Result<()> {
    let ((free, size), threshold) = (mounts::space(&root.join(STORAGE))?, kubelet::image_gc_threshold(root)?);
    let (used, limit) = (size - free, size / 100 * threshold.min(100));
    let [needs, room] = [needed, limit.saturating_sub(used)].map(HumanBytes);
    let shortfall = match used < limit {
        true => format!("the images to download need at least {needs}, and /{STORAGE} has {room} left below"),
        false => format!("/{STORAGE} has reached"),
    };
    ensure!(
        used.saturating_add(needed) < limit,
        "{shortfall} the {threshold}% at which the kubelet deletes unused images\n  \
         `crictl rmi --prune` makes room. Or raise the kubelet's imageGCHighThresholdPercent."
    );
    Ok(())
}
