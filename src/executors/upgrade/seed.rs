//! This module reads a seed image, and checks that it suits this node.

use std::fs;
use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use sluice_api::kinds::upgrade::Target;
use sluice_host::images::RemoteImage;
use sluice_host::machine_config::MachineConfig;
use sluice_os::{document, file};

use super::site::Site;

const FORMAT_LABEL: &str = "com.openshift.lifecycle-agent.seed_format_version";
const INFO_LABEL: &str = "com.openshift.lifecycle-agent.seed_cluster_info";
const FORMAT: &str = "4";
/// A rendered MachineConfig can come near etcd's limit for an object.
const MAX_FILE_MIB: u64 = 16;

/// A seed describes its cluster in `manifest.json`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SeedInfo {
    seed_cluster_ocp_version: String,
    node_ip: Option<String>,
    node_ips: Option<Vec<String>>,
    pub release_registry: String,
    pub mirror_registry_configured: bool,
    has_proxy: bool,
    has_fips: bool,
    #[serde(rename = "additionalTrustBundle")]
    trust: Option<TrustBundle>,
    container_storage_mountpoint_target: String,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TrustBundle {
    has_user_ca_bundle: bool,
    proxy_configmap_name: String,
}

/// Checks what is known before the download, and returns the seed's description if a label has it.
pub fn check_labels(remote: &RemoteImage) -> Result<Option<SeedInfo>> {
    let label = |name| remote.labels.as_ref()?.get(name);
    match label(FORMAT_LABEL) {
        Some(format) => {
            ensure!(format == FORMAT, "the seed has format {format:?}, and Sluice takes format {FORMAT}")
        }
        None => bail!("this is not a seed image: it has no label {FORMAT_LABEL}"),
    }
    let own = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    ensure!(remote.architecture == own, "the seed is for {:?}, and this node is {own}", remote.architecture);
    label(INFO_LABEL)
        .map(|text| serde_json::from_str(text))
        .transpose()
        .context("the seed's description is damaged")
}

impl SeedInfo {
    pub fn check(&self, target: &Target, site: &Site, root: &Path) -> Result<()> {
        let (found, wanted) = (&self.seed_cluster_ocp_version, &target.version);
        ensure!(*found == wanted.to_string(), "the seed holds version {found:?}, not {wanted}");
        ensure!(*wanted > site.version, "{wanted} is no upgrade: the cluster is at {}", site.version);
        let mismatch = |what: &str, seed: bool, own: bool| {
            let (has, lacks) = if seed { ("the seed", "this cluster") } else { ("this cluster", "the seed") };
            ensure!(
                seed == own,
                "{has} has {what}, and {lacks} does not\n  Use a seed from a cluster that is set up alike."
            );
            Ok(())
        };
        mismatch("a proxy", self.has_proxy, site.has_proxy())?;
        mismatch("FIPS mode", self.has_fips, MachineConfig::current(root)?.has_fips())?;
        if let Some(trust) = &self.trust {
            mismatch("a user CA bundle", trust.has_user_ca_bundle, !site.user_ca_bundle.is_empty())?;
            let (seed, own) = (&trust.proxy_configmap_name, &site.proxy_ca.0);
            ensure!(
                seed == own,
                "the seed's proxy trusts the ConfigMap {seed:?}, and this cluster's {own:?}"
            );
        }
        let listed = self.node_ips.as_deref().filter(|ips| !ips.is_empty());
        let (seed, own) = (families(listed.unwrap_or(self.node_ip.as_slice()))?, families(&site.addresses)?);
        ensure!(seed == own, "the seed's IP families are [{seed}], and this node's are [{own}]");
        check_storage(root, &self.container_storage_mountpoint_target)
    }
}

fn families(addresses: &[String]) -> Result<String> {
    let family = |text: &String| {
        let address: IpAddr = text.parse().with_context(|| format!("{text:?} is not an address"))?;
        Ok(if address.is_ipv4() { "IPv4" } else { "IPv6" })
    };
    Ok(addresses.iter().map(family).collect::<Result<Vec<_>>>()?.join(", "))
}

/// The new stateroot mounts what the seed mounted, and must find the precached images there.
fn check_storage(root: &Path, seeds: &str) -> Result<()> {
    let dir = root.join("var/lib/containers");
    let mounts = document::read_text_up_to(Path::new("/proc/self/mountinfo"), MAX_FILE_MIB)?;
    ensure!(
        mounts.lines().any(|line| line.split(' ').nth(4).is_some_and(|point| Path::new(point) == dir)),
        "/var/lib/containers is not a mount of its own, so stateroots cannot share their images\n  \
         An image-based upgrade needs a partition for it, which is made when the node is installed."
    );
    let own = fs::metadata(&dir)?;
    let is_own = |it: fs::Metadata| match it.file_type().is_block_device() {
        true => it.rdev() == own.dev(),
        false => (it.dev(), it.ino()) == (own.dev(), own.ino()),
    };
    ensure!(
        seeds.is_empty() || fs::metadata(root.join(seeds.trim_start_matches('/'))).is_ok_and(is_own),
        "the seed keeps its containers on {seeds:?}, and this node does not"
    );
    Ok(())
}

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
        Ok(Self {
            info: document::read_json(&path("manifest.json")?)?,
            config: document::read_json(&path("mco-currentconfig.json")?)?,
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
