//! This module finds PersistentVolumes whose data is in the running stateroot. The new stateroot would not have
//! that data, and finalize would delete it.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sluice_host::mounts::Location;
use sluice_host::ostree::{Deployment, Ostree};
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::kubernetes::PersistentVolume;

/// No real path has nearly this many folders and links.
const MAX_STEPS: usize = 256;

pub async fn check_none_is_left_behind(root: &Path, booted: &Deployment, api: &Objects) -> Result<()> {
    let stateroot = Location::of(&Ostree(root).stateroot_dir(&booted.stateroot))?;
    // /usr is read-only, and the new system has its own.
    let usr = Location::of(&Ostree(root).dir(booted).join("usr"))?;
    let volumes = api.all::<PersistentVolume>().list_if_served("").await?;
    let mut left = Vec::new();
    for volume in volumes.context("the cluster does not list its PersistentVolumes")? {
        let name = volume.metadata.name;
        let Some(path) = volume.spec.host_path.or(volume.spec.local).map(|it| it.path) else { continue };
        let is_left = || {
            let real = nearest_existing(&root.join(path.trim_start_matches('/')))?;
            let place = Location::of(&real)?;
            let is_device = real.metadata()?.file_type().is_block_device();
            anyhow::Ok(!is_device && place.is_within(&stateroot) && !place.is_within(&usr))
        };
        if is_left()
            .with_context(|| format!("cannot tell where the PersistentVolume {name} keeps its data"))?
        {
            left.push(format!("{name} ({path})"));
        }
    }
    ensure!(
        left.is_empty(),
        "the data of these PersistentVolumes would be left behind in the old stateroot: {}\n  \
         Move it to a partition or a disk that the seed mounts too, or delete the volumes that are not needed.",
        left.join(", ")
    );
    Ok(())
}

/// Resolves the links in a path. A path that does not exist yet would be made in the nearest folder that does.
fn nearest_existing(path: &Path) -> Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_STEPS {
        if let Ok(real) = path.canonicalize() {
            return Ok(real);
        }
        let target = fs::read_link(&path);
        path.pop();
        path.extend(target);
    }
    bail!("{} has too many links", path.display())
}
