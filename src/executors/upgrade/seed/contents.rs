//! This module reads the files of a seed image.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use sluice_host::machine_config::MachineConfig;
use sluice_os::{document, file};

use super::info::SeedInfo;

/// A rendered MachineConfig can come near etcd's limit for an object.
const MAX_FILE_MIB: u64 = 16;

/// A seed is read from its image, which is mounted at `dir`.
pub struct Seed {
    pub dir: PathBuf,
    pub info: SeedInfo,
    pub config: MachineConfig,
    pub commit: String,
    pub origin: String,
    /// These paths are relative to the deployment.
    pub deletions: Vec<PathBuf>,
    pub images: String,
}

impl Seed {
    pub fn open(dir: PathBuf) -> Result<Self> {
        #[derive(Deserialize)]
        struct RpmOstreeStatus {
            deployments: Vec<ListedDeployment>,
        }
        #[derive(Deserialize)]
        struct ListedDeployment {
            id: String,
            booted: bool,
        }
        let path = |name: &str| {
            let path = dir.join(name);
            ensure!(path.symlink_metadata().is_ok_and(|it| it.is_file()), "the seed image has no {name}");
            Ok(path)
        };
        let text = |name: &str| document::read_text_up_to(&path(name)?, MAX_FILE_MIB);
        ["ostree.tgz", "var.tgz", "etc.tgz"].into_iter().try_for_each(|name| path(name).map(drop))?;

        let status: RpmOstreeStatus = document::read_json(&path("rpm-ostree.json")?)?;
        // A stateroot's name may have dashes of its own.
        let id = status.deployments.iter().find(|it| it.booted).and_then(|it| it.id.rsplit('-').next());
        let is_id = |(commit, serial): &(&str, &str)| is_checksum(commit) && serial.parse::<u32>().is_ok();
        let (commit, serial) = id
            .and_then(|id| id.split_once('.'))
            .filter(is_id)
            .context("rpm-ostree.json names no booted deployment")?;

        let deletion = |line: &str| {
            let path = file::safe_relative(Path::new(line.trim_start_matches('/')))?;
            ensure!(
                path.parent().is_some_and(|it| it.starts_with("etc")),
                "the path {line:?} is not in /etc"
            );
            Ok(path)
        };
        let deletions = text("etc.deletions")?;
        let deletions = deletions.lines().map(str::trim).filter(|line| !line.is_empty()).map(deletion);
        let config: MachineConfig = document::read_json(&path("mco-currentconfig.json")?)?;
        Ok(Self {
            info: SeedInfo {
                cpu_layout: Some(config.cpu_layout()),
                ..document::read_json(&path("manifest.json")?)?
            },
            config,
            origin: text(&format!("ostree-{commit}.{serial}.origin"))?,
            commit: commit.into(),
            deletions: deletions.collect::<Result<_>>().context("cannot use etc.deletions")?,
            images: text("containers.list")?,
            dir,
        })
    }
}

pub fn is_checksum(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|it| it.is_ascii_hexdigit())
}
