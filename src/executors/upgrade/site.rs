//! This module reads the configuration of the running cluster that both prep and the hand-off need.

use std::net::IpAddr;

use anyhow::{Context, Result, anyhow, ensure};
use ipnet::IpNet;
use semver::Version;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::config::{
    ClusterVersion, ImageContentSourcePolicy, ImageDigestMirrorSet, InstallConfig, Proxy,
};
use sluice_openshift::resources::kubernetes::{ConfigMap, Deployment, Node};
use sluice_openshift::resources::{WithJson, parse};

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
    pub proxy: Proxy,
    pub user_ca_bundle: String,
    /// These are the name of the ConfigMap that the proxy trusts, and its bundle. Both are empty, or neither is.
    pub proxy_ca: (String, String),
    pub release_registry: String,
    pub digest_mirrors: Vec<WithJson<ImageDigestMirrorSet>>,
    pub source_policies: Vec<WithJson<ImageContentSourcePolicy>>,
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
        let [node] = <[Node; 1]>::try_from(api.all::<Node>().list().await?).map_err(|nodes| {
            anyhow!("the cluster has {} nodes, and an image-based upgrade is for a single node", nodes.len())
        })?;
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
            node,
            proxy,
        };
        ensure!(!site.cluster_id.is_empty(), "the cluster has no id");
        ensure!(!site.addresses.is_empty(), "the node has not reported its address");
        ensure!(!site.release_registry.is_empty(), "the cluster version operator names no image");
        Ok(site)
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
