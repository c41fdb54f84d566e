//! This module pulls the images that the new release needs into the storage that both stateroots share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, mpsc};

use anyhow::{Result, anyhow};
use sluice_api::kinds::upgrade::ImageRef;
use sluice_host::images::Images;

use super::seed::SeedInfo;
use super::session::UpgradeSession;
use super::site::Site;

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

/// An image that is already in storage is not pulled, so a second run resumes the first.
pub fn run(session: &mut UpgradeSession, images: &BTreeSet<ImageRef>) -> Result<()> {
    // Two pulls of one image at once can corrupt it, so all names of a digest go to one puller.
    let mut groups: BTreeMap<String, Vec<&ImageRef>> = BTreeMap::new();
    for image in images {
        groups.entry(image.digest().map_or_else(|| image.to_string(), Into::into)).or_default().push(image);
    }
    let (registry, queue) = (Images::of(session.root)?, Mutex::new(groups.into_values()));
    let (results, received) = mpsc::channel();
    let mut failures = Vec::new();
    std::thread::scope(|scope| {
        for results in std::iter::repeat_n(results, PULLERS) {
            let (registry, queue) = (&registry, &queue);
            let next = move || queue.lock().ok()?.next();
            let pulls = std::iter::from_fn(next).flatten().map(move |image| registry.fetch(image));
            scope.spawn(move || { pulls }.try_for_each(|result| results.send(result)).is_ok());
        }
        for (at, result) in received.into_iter().enumerate() {
            failures.extend(result.err());
            session.show(format!("precached {} of {} images", at + 1 - failures.len(), images.len()));
            if failures.len() == MAX_FAILURES {
                break;
            }
        }
    });
    let count = failures.len();
    failures.into_iter().next().map_or(Ok(()), |first| {
        Err(first.context(format!("{count} of {} images could not be precached", images.len())))
    })
}
