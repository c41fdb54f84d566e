//! This module reads a seed's description of its cluster, and says why a node does not fit it.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use semver::Version;
use serde::{Deserialize, Serialize};
use sluice_api::kinds::upgrade::cpus::CpuLayout;
use sluice_api::kinds::upgrade::site::SiteFacts;
use sluice_host::images::{self, RemoteImage};

pub(super) const FORMAT_LABEL: &str = "com.openshift.lifecycle-agent.seed_format_version";
pub(super) const INFO_LABEL: &str = "com.openshift.lifecycle-agent.seed_cluster_info";
pub const FORMAT: &str = "4";

/// A seed has this description in `manifest.json` and in a label. The lifecycle agent defines the names, apart from
/// those that begin with `sluice_`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SeedInfo {
    #[serde(rename = "seed_cluster_ocp_version")]
    pub version: String,
    pub cluster_name: String,
    pub base_domain: String,
    pub sno_hostname: String,
    pub node_ip: Option<String>,
    pub node_ips: Option<Vec<String>>,
    pub machine_networks: Option<Vec<String>>,
    pub cluster_network_cidr: Option<Vec<String>>,
    pub service_network_cidr: Option<Vec<String>>,
    pub release_registry: String,
    pub mirror_registry_configured: bool,
    pub recert_image_pull_spec: String,
    pub ingress_certificate_cn: String,
    pub has_proxy: bool,
    pub has_fips: bool,
    #[serde(rename = "additionalTrustBundle")]
    pub trust: Option<TrustBundle>,
    #[serde(rename = "container_storage_mountpoint_target")]
    pub container_storage: String,
    #[serde(rename = "sluice_cpu_layout")]
    pub cpu_layout: Option<CpuLayout>,
    #[serde(rename = "sluice_pod_mtu")]
    pub pod_mtu: Option<u32>,
    #[serde(rename = "sluice_precached_images")]
    pub precached_images: Option<usize>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TrustBundle {
    pub has_user_ca_bundle: bool,
    pub proxy_configmap_name: String,
}

/// Checks the format, and returns the seed's description if a label has it.
pub fn from_labels(remote: &RemoteImage) -> Result<Option<SeedInfo>> {
    let label = |name| remote.labels.as_ref()?.get(name);
    match label(FORMAT_LABEL) {
        Some(format) => {
            ensure!(format == FORMAT, "the seed has format {format:?}, and Sluice takes format {FORMAT}")
        }
        None => bail!("this is not a seed image: it has no label {FORMAT_LABEL}"),
    }
    label(INFO_LABEL)
        .map(|text| serde_json::from_str(text))
        .transpose()
        .context("the seed's description is damaged")
}

pub fn architecture_mismatch(seed: &str, node: &str) -> Option<String> {
    (seed != node).then(|| format!("the seed is for {seed:?}, and this node is {node}"))
}

pub fn ip_families(addresses: &[String]) -> Vec<&'static str> {
    let family = |text: &String| match text.parse() {
        Ok(IpAddr::V4(_)) => "IPv4",
        Ok(IpAddr::V6(_)) => "IPv6",
        Err(_) => "unknown",
    };
    addresses.iter().map(family).collect()
}

impl SeedInfo {
    /// Seeds up to 4.19 have one address, and later ones a list.
    pub fn addresses(&self) -> &[String] {
        self.node_ips.as_deref().filter(|ips| !ips.is_empty()).unwrap_or(self.node_ip.as_slice())
    }

    /// Gives every reason why the node cannot be upgraded from this seed.
    pub fn mismatches(&self, site: &SiteFacts) -> Vec<String> {
        let mut found = Vec::new();
        match self.version.parse::<Version>() {
            Ok(version) if version > site.version => (),
            Ok(version) => found.push(format!("{version} is no upgrade: the cluster is at {}", site.version)),
            Err(_) => found.push(format!("the seed holds version {:?}, which is not one", self.version)),
        }
        let trust = self.trust.as_ref();
        for (what, seed, own) in [
            ("a proxy", Some(self.has_proxy), site.has_proxy),
            ("FIPS mode", Some(self.has_fips), site.has_fips),
            ("a user CA bundle", trust.map(|it| it.has_user_ca_bundle), site.has_user_ca_bundle),
        ] {
            let (has, lacks) = if own { ("this cluster", "the seed") } else { ("the seed", "this cluster") };
            found.extend((seed == Some(!own)).then(|| format!("{has} has {what}, and {lacks} does not")));
        }
        if let Some(seed) = trust.map(|it| &it.proxy_configmap_name).filter(|it| **it != site.proxy_ca) {
            let own = &site.proxy_ca;
            found.push(format!("the seed's proxy trusts the ConfigMap {seed:?}, and this cluster's {own:?}"));
        }
        let [seed, own] = [self.addresses(), &site.addresses].map(|it| ip_families(it).join(", "));
        if seed != own {
            found.push(format!("the seed's IP families are [{seed}], and this node's are [{own}]"));
        }
        if let Some((seed, own)) = self.pod_mtu.zip(site.pod_mtu).filter(|(seed, own)| seed != own) {
            found.push(format!("the seed's pod network has an MTU of {seed}, and this cluster's has {own}"));
        }
        found.extend(self.storage_mismatch(site));
        found.extend(self.cpu_mismatch(site));
        found
    }

    /// The new stateroot mounts what the seed mounted, and must find the precached images there.
    fn storage_mismatch(&self, site: &SiteFacts) -> Option<String> {
        let seeds = &self.container_storage;
        if site.container_storage.is_empty() {
            let dir = images::STORAGE;
            return Some(format!(
                "/{dir} has no partition of its own, so stateroots cannot share their images"
            ));
        }
        (!seeds.is_empty() && !site.container_storage.contains(seeds))
            .then(|| format!("the seed keeps its containers on {seeds:?}, and this node does not"))
    }

    /// The kubelet does not start without its reserved CPUs, and would give pods a CPU that nothing has isolated.
    fn cpu_mismatch(&self, site: &SiteFacts) -> Option<String> {
        let layout = self.cpu_layout.as_ref()?;
        let named = layout.reserved.with(&layout.isolated);
        let (absent, left_out) = (named.without(&site.present_cpus), site.online_cpus.without(&named));
        if !absent.is_empty() {
            return Some(format!(
                "the seed's CPU layout ({layout}) names CPUs {absent}, which this node lacks"
            ));
        }
        (!layout.reserved.is_empty() && !layout.isolated.is_empty() && !left_out.is_empty())
            .then(|| format!("the seed's CPU layout ({layout}) leaves out this node's CPUs {left_out}"))
    }

    /// A change of layout may be intended, so it is only warned of.
    pub fn cpu_change(&self, site: &SiteFacts) -> Option<String> {
        let (seed, own) = (self.cpu_layout.as_ref()?, &site.cpu_layout);
        (seed != own).then(|| format!("the CPU layout changes from ({own}) to the seed's ({seed})"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_seeds_cpu_layout_must_name_the_nodes_cpus_and_no_others() {
        let site: SiteFacts = serde_json::from_value(json!({
            "version": "4.18.5", "architecture": "amd64", "has_proxy": false, "has_fips": false,
            "has_user_ca_bundle": false, "proxy_ca": "", "addresses": [], "container_storage": ["/dev/sda5"],
            "present_cpus": "0-63", "online_cpus": "0-31", "cpu_layout": {},
        }))
        .unwrap();
        for (arguments, words) in [
            ("", ""),
            ("nohz_full=2-9", ""),
            ("systemd.cpu_affinity=0,1 isolcpus=managed_irq,2-31", ""),
            ("systemd.cpu_affinity=0,1,32,33 isolcpus=managed_irq,2-31,34-63", ""),
            ("systemd.cpu_affinity=0,1 isolcpus=managed_irq,2-15", "leaves out this node's CPUs 16-31"),
            (
                "systemd.cpu_affinity=0,1 isolcpus=managed_irq,2-103",
                "names CPUs 64-103, which this node lacks",
            ),
        ] {
            let cpu_layout = Some(CpuLayout::of(&Vec::from_iter(arguments.split(' '))));
            let found =
                SeedInfo { version: "4.19.0".into(), cpu_layout, ..SeedInfo::default() }.mismatches(&site);
            assert!(found.concat().ends_with(words) && found.is_empty() == words.is_empty(), "{found:?}");
        }
    }
}
