//! This module reads the configuration of the running cluster that both prep and the hand-off need.

use std::net::IpAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use semver::Version;
use sluice_api::kinds::upgrade::site::SiteFacts;
use sluice_host::machine_config::MachineConfig;
use sluice_host::{images, mounts};
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::config::{
    ClusterVersion, ImageContentSourcePolicy, ImageDigestMirrorSet, InstallConfig, Proxy,
};
use sluice_openshift::resources::kubernetes::{ConfigMap, Deployment, Node};
use sluice_openshift::resources::network::Network;
use sluice_openshift::resources::{WithJson, parse};
use sluice_os::{document, file};

pub struct Site {
    pub version: Version,
    pub cluster_id: String,
    pub node: Node,
    /// The node's primary address comes first.
    pub addresses: Vec<String>,
    /// Each of the node's addresses is in the machine network at the same position.
    pub machine_networks: Vec<IpNet>,
    pub install: InstallConfig,
    pub install_text: String,
    pub network: Network,
    pub proxy: Proxy,
    pub user_ca_bundle: String,
    /// These are the name of the ConfigMap that the proxy trusts, and its bundle. Both are empty, or neither is.
    pub proxy_ca: (String, String),
    pub release_registry: String,
    pub digest_mirrors: Vec<WithJson<ImageDigestMirrorSet>>,
    pub source_policies: Vec<WithJson<ImageContentSourcePolicy>>,
}

#[derive(Debug)]
pub struct NotSingleNode(usize);

impl fmt::Display for NotSingleNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the cluster has {} nodes, and an image-based upgrade is for a single node", self.0)
    }
}

impl std::error::Error for NotSingleNode {}

/// Lists the paths that lead to what is mounted as the container storage. `also` is a further one to try.
fn storage_names(root: &Path, also: &str) -> Result<Vec<String>> {
    let dir = root.join(images::STORAGE);
    if !mounts::is_mount_point(&dir)? {
        return Ok(Vec::new());
    }
    let own = fs::metadata(&dir)?;
    let is_own = |it: fs::Metadata| match it.file_type().is_block_device() {
        true => it.rdev() == own.dev(),
        false => (it.dev(), it.ino()) == (own.dev(), own.ino()),
    };
    let mut paths = vec![root.join("sysroot/containers"), root.join(also.trim_start_matches('/'))];
    for folder in ["disk/by-partlabel", "disk/by-label", "disk/by-path", "mapper", ""] {
        paths.extend(file::list(&root.join("dev").join(folder))?);
    }
    paths.retain(|path| fs::metadata(path).is_ok_and(is_own));
    let names = paths.iter().filter_map(|path| Some(format!("/{}", path.strip_prefix(root).ok()?.display())));
    Ok(names.chain([format!("/{}", images::STORAGE)]).collect())
}

/// Reads the bundle in a ConfigMap of openshift-config. A missing ConfigMap gives an empty bundle.
pub async fn ca_bundle(api: &Objects, name: &str) -> Result<String> {
    if name.is_empty() {
        return Ok(String::new());
    }
    let found = api.namespaced::<ConfigMap>("openshift-config").find(name).await?;
    Ok(found.unwrap_or_default().text("ca-bundle.crt").into())
}

fn registry_of(image: &str) -> &str {
    image.split('/').next().unwrap_or_default()
}

/// The first boot picks the kubelet's addresses by these networks, and wants exactly one for each.
fn machine_networks(install: &InstallConfig, addresses: &[String]) -> Result<Vec<IpNet>> {
    let stated = install.networking.machine_network.iter().filter_map(|it| it.cidr.as_ref()?.parse().ok());
    let stated: Vec<IpNet> = stated.collect();
    let holding = |address: &String| {
        let ip: IpAddr =
            address.parse().with_context(|| format!("the node's address {address} is not valid"))?;
        stated.iter().find(|network| network.contains(&ip)).copied().with_context(|| {
            format!(
                "no machine network of the install-config holds the node's address {ip}\n  \
                 Correct `machineNetwork` in the ConfigMap kube-system/cluster-config-v1."
            )
        })
    };
    addresses.iter().map(holding).collect()
}

impl Site {
    pub async fn read(api: &Objects) -> Result<Self> {
        let nodes = api.all::<Node>().list().await?;
        ensure!(!nodes.is_empty(), "the node has not registered");
        let [node] = <[Node; 1]>::try_from(nodes).map_err(|nodes| NotSingleNode(nodes.len()))?;
        let version: ClusterVersion = api.all().get("version").await?;
        let proxy: Proxy = api.all().get("cluster").await?;
        let trusted = proxy.spec.trusted_ca.name.clone().unwrap_or_default();
        let bundle = ca_bundle(api, &trusted).await?;
        let operator: Deployment =
            api.namespaced("openshift-cluster-version").get("cluster-version-operator").await?;
        let install: ConfigMap = api.namespaced("kube-system").get("cluster-config-v1").await?;
        let install_text = install.text("install-config").to_owned();
        let install =
            serde_saphyr::from_str(&install_text).ok().context("the cluster's install-config is not YAML")?;
        let (install, addresses) = (parse(&install), node.addresses("InternalIP"));
        let site = Self {
            machine_networks: machine_networks(&install, &addresses)?,
            install,
            install_text,
            version: version.status.desired.version.parse().context("the cluster has no version")?,
            cluster_id: version.spec.cluster_id.unwrap_or_default(),
            addresses,
            user_ca_bundle: ca_bundle(api, "user-ca-bundle").await?,
            proxy_ca: if bundle.is_empty() { Default::default() } else { (trusted, bundle) },
            release_registry: registry_of(operator.spec.first_image().unwrap_or_default()).into(),
            digest_mirrors: api.all().list().await?,
            source_policies: api.all().list().await?,
            network: api.all().find("cluster").await?.unwrap_or_default(),
            node,
            proxy,
        };
        ensure!(!site.cluster_id.is_empty(), "the cluster has no id");
        ensure!(!site.addresses.is_empty(), "the node has not reported its address");
        ensure!(!site.release_registry.is_empty(), "the cluster version operator names no image");
        Ok(site)
    }

    /// `storage` is the name that a seed has for the container storage, if there is a seed to ask.
    pub fn facts(&self, root: &Path, storage: &str) -> Result<SiteFacts> {
        let config = MachineConfig::current(root)?;
        let cpus = |name: &str| {
            let list = document::read_text(&root.join("sys/devices/system/cpu").join(name))?;
            list.parse().map_err(anyhow::Error::msg)
        };
        Ok(SiteFacts {
            version: self.version.clone(),
            architecture: images::architecture().into(),
            has_proxy: self.has_proxy(),
            has_fips: config.has_fips(),
            has_user_ca_bundle: !self.user_ca_bundle.is_empty(),
            proxy_ca: self.proxy_ca.0.clone(),
            addresses: self.addresses.clone(),
            container_storage: storage_names(root, storage)?,
            pod_mtu: self.network.spec.default_network.ovn_kubernetes_config.mtu,
            present_cpus: cpus("present")?,
            online_cpus: cpus("online")?,
            cpu_layout: config.cpu_layout(),
        })
    }

    pub fn host_name(&self) -> Option<String> {
        self.node.addresses("Hostname").into_iter().find(|name| name != "localhost")
    }

    pub fn has_proxy(&self) -> bool {
        let spec = &self.proxy.spec;
        [&spec.http_proxy, &spec.https_proxy, &spec.no_proxy].iter().any(|it| !it.is_empty())
    }

    pub fn mirrored_registries(&self) -> Vec<&str> {
        let sets = self.digest_mirrors.iter().flat_map(|it| &it.fields.spec.image_digest_mirrors);
        let policies = self.source_policies.iter().flat_map(|it| &it.fields.spec.repository_digest_mirrors);
        sets.chain(policies).map(|mirror| registry_of(&mirror.source)).collect()
    }
}
