//! What the running cluster says about itself, as far as both prep and the hand-off need it.

use anyhow::{Context, Result, anyhow, ensure};
use semver::Version;
use serde_json::Value;
use sluice_openshift::objects::{Objects, items, text};

pub const CONFIG: &str = "/apis/config.openshift.io/v1";
pub const NODES: &str = "/api/v1/nodes";
const DIGEST_MIRRORS: &str = "/apis/config.openshift.io/v1/imagedigestmirrorsets";
const SOURCE_POLICIES: &str = "/apis/operator.openshift.io/v1alpha1/imagecontentsourcepolicies";

pub struct Site {
    pub version: Version,
    pub cluster_id: String,
    pub node: Value,
    /// The primary one first.
    pub addresses: Vec<String>,
    pub proxy: Value,
    pub user_ca_bundle: String,
    /// The name of the ConfigMap that the proxy trusts, and its bundle. Both are empty, or neither.
    pub proxy_ca: (String, String),
    pub release_registry: String,
    pub digest_mirrors: Vec<Value>,
    pub source_policies: Vec<Value>,
}

/// The path of a namespace's objects of a core kind.
pub fn core(namespace: &str, plural: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/{plural}")
}

pub async fn cluster_version(api: &Objects) -> Result<Value> {
    api.get(&format!("{CONFIG}/clusterversions"), "version").await
}

pub fn addresses_of<'a>(node: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a str> {
    items(&node["status"]["addresses"]).filter(move |it| it["type"] == kind).map(|it| text(&it["address"]))
}

/// Of a ConfigMap in openshift-config. One that is missing is empty.
pub async fn ca_bundle(api: &Objects, name: &str) -> Result<String> {
    if name.is_empty() {
        return Ok(String::new());
    }
    let found = api.find(&core("openshift-config", "configmaps"), name).await?.unwrap_or_default();
    Ok(text(&found["data"]["ca-bundle.crt"]).into())
}

fn registry_of(image: &Value) -> &str {
    text(image).split('/').next().unwrap_or_default()
}

impl Site {
    pub async fn read(api: &Objects) -> Result<Self> {
        let [node] = <[Value; 1]>::try_from(api.list(NODES).await?).map_err(|nodes| {
            anyhow!("the cluster has {} nodes, and an image-based upgrade is for a single node", nodes.len())
        })?;
        let version = cluster_version(api).await?;
        let proxy = api.get(&format!("{CONFIG}/proxies"), "cluster").await?;
        let trusted = text(&proxy["spec"]["trustedCA"]["name"]);
        let bundle = ca_bundle(api, trusted).await?;
        let operators = "/apis/apps/v1/namespaces/openshift-cluster-version/deployments";
        let operator = api.get(operators, "cluster-version-operator").await?;
        let site = Self {
            version: text(&version["status"]["desired"]["version"])
                .parse()
                .context("the cluster has no version")?,
            cluster_id: text(&version["spec"]["clusterID"]).into(),
            addresses: addresses_of(&node, "InternalIP").map(Into::into).collect(),
            user_ca_bundle: ca_bundle(api, "user-ca-bundle").await?,
            proxy_ca: if bundle.is_empty() { Default::default() } else { (trusted.into(), bundle) },
            release_registry: registry_of(&operator["spec"]["template"]["spec"]["containers"][0]["image"])
                .into(),
            digest_mirrors: api.list(DIGEST_MIRRORS).await?,
            source_policies: api.list(SOURCE_POLICIES).await?,
            node,
            proxy,
        };
        ensure!(!site.cluster_id.is_empty(), "the cluster has no id");
        ensure!(!site.addresses.is_empty(), "the node has not reported its address");
        ensure!(!site.release_registry.is_empty(), "the cluster version operator names no image");
        Ok(site)
    }

    pub fn has_proxy(&self) -> bool {
        ["httpProxy", "httpsProxy", "noProxy"].iter().any(|key| !text(&self.proxy["spec"][key]).is_empty())
    }

    /// The registries that have a mirror.
    pub fn mirrored(&self) -> Vec<&str> {
        let sets = self.digest_mirrors.iter().map(|it| &it["spec"]["imageDigestMirrors"]);
        let policies = self.source_policies.iter().map(|it| &it["spec"]["repositoryDigestMirrors"]);
        sets.chain(policies).flat_map(items).map(|rule| registry_of(&rule["source"])).collect()
    }
}
