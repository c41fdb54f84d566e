//! PersistentVolumes whose data is in the running stateroot. The new one would not have it, and finalize would
//! delete it.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use sluice_host::mounts::Location;
use sluice_openshift::objects::Objects;

use super::session::Session;

pub const VOLUMES: &str = "/api/v1/persistentvolumes";
/// Far more than the folders and links of any real path.
const MAX_STEPS: usize = 256;

pub async fn check_none_is_left_behind(session: &Session<'_>, api: &Objects) -> Result<()> {
    let stateroot = Location::of(&session.ostree.stateroot_dir(&session.booted.stateroot))?;
    // It is read-only, and the new system has its own.
    let usr = Location::of(&session.ostree.dir(&session.booted).join("usr"))?;
    let volumes = api.scan_if_served(VOLUMES, "", Some).await?;
    let mut left = Vec::new();
    for volume in volumes.context("the cluster does not list its PersistentVolumes")? {
        let mut volume: PersistentVolume = serde_json::from_value(volume)?;
        let (name, spec) = (volume.name_any(), volume.spec.take().unwrap_or_default());
        let Some(path) = spec.host_path.map(|it| it.path).or(spec.local.map(|it| it.path)) else { continue };
        let is_left = || {
            let real = nearest_existing(&session.root.join(path.trim_start_matches('/')))?;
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

/// With links resolved. A path that does not exist yet would be made in the nearest folder that does.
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
