//! This module gathers what the seed's first boot needs to become this cluster. That is full of secrets, so it goes
//! only into the new stateroot, and no error here may quote it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sluice_host::certificate;
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::addons::{
    CatalogSource, Certificate, DataProtectionApplication, LocalVolume,
};
use sluice_openshift::resources::config::{ImageTagMirrorSet, Infrastructure};
use sluice_openshift::resources::kubernetes::{Secret, StorageClass};
use sluice_openshift::resources::{Manifest, Resource, WithJson, parse};
use sluice_os::{document, file};

use super::site::{self, Site};
use super::tree::Tree;
use super::{backups, extra_manifests};

pub const FIRST_BOOT_UNIT: &str = "installation-configuration.service";
/// The first boot waits for this folder, and deletes it when it has finished.
pub const CLUSTER: &str = "var/opt/openshift/cluster-configuration";
const MANIFESTS: &str = "var/opt/openshift/cluster-configuration/manifests";
const NETWORK: &str = "var/opt/openshift/network-configuration";
const LVM: &str = "var/opt/openshift/lvm-configuration";
/// This folder holds the credentials of the object store.
pub const OADP: &str = "var/opt/OADP";
/// With these files the seed's own monitor would roll back a healthy node, and its operator would join in.
const LIFECYCLE_AGENT_FILES: [&str; 2] = ["var/lib/lca/autorollback_config.json", "var/lib/lca/ibu.json"];

#[derive(Default)]
pub struct Handoff {
    files: BTreeMap<PathBuf, Vec<u8>>,
    /// The objects in `manifests/` need these namespaces, which the seed may not have.
    namespaces: BTreeSet<String>,
}

impl Handoff {
    pub async fn gather(
        root: &Path,
        api: &Objects,
        site: &Site,
        extra: &[Value],
        with_oadp: bool,
    ) -> Result<Self> {
        let mut this = Self::default();
        this.add(format!("{CLUSTER}/manifest.json"), &reconfiguration(root, api, site).await?);
        this.add_sources(api, site).await?;
        this.add_local_volumes(api).await?;
        this.add_certificates(api).await?;
        if with_oadp {
            this.add_oadp(api).await?;
        }
        // Files are applied in order of name, so namespaces sort first. One that exists is merged, to keep its labels.
        for namespace in std::mem::take(&mut this.namespaces) {
            let metadata =
                json!({"name": namespace, "annotations": {"lca.openshift.io/apply-type": "merge"}});
            let object = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata});
            this.add(format!("{MANIFESTS}/0_Namespace_{namespace}.json"), &object);
        }
        this.add(extra_manifests::PENDING.into(), &extra.into());
        let profiles = file::list(&root.join("etc/NetworkManager/system-connections"))?;
        let profiles = profiles.into_iter().map(|path| (path, Path::new(NETWORK).join("system-connections")));
        for (path, dir) in profiles.chain([(root.join("etc/lvm/devices/system.devices"), LVM.into())]) {
            if let Some(name) = path.file_name().filter(|_| path.is_file()) {
                this.files.insert(
                    dir.join(name),
                    fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?,
                );
            }
        }
        Ok(this)
    }

    pub fn write(&self, tree: &Tree) -> Result<()> {
        [CLUSTER, NETWORK, LVM, OADP]
            .iter()
            .chain(&LIFECYCLE_AGENT_FILES)
            .try_for_each(|path| tree.remove(path))?;
        tree.make_dir("var/opt", file::PUBLIC)?;
        tree.make_dir(MANIFESTS, file::SECRET)?;
        self.files.iter().try_for_each(|(path, contents)| tree.put(path, contents, file::SECRET))
    }

    fn add(&mut self, path: String, value: &Value) {
        self.files.insert(path.into(), value.to_string().into());
    }

    fn add_manifest(&mut self, object: &Value) {
        let Manifest { kind, metadata, .. } = parse(object);
        self.add(
            format!("{MANIFESTS}/{kind}_{}_{}.json", metadata.name, metadata.namespace),
            &portable(object),
        );
        self.namespaces.extend(Some(metadata.namespace).filter(|it| !it.is_empty()));
    }

    /// The first boot deletes the seed's mirrors and catalogs, so those that are not handed over are gone.
    async fn add_sources(&mut self, api: &Objects, site: &Site) -> Result<()> {
        let tags = api.all::<WithJson<ImageTagMirrorSet>>().list().await?;
        let mut catalogs = api.all::<WithJson<CatalogSource>>().list().await?;
        // The marketplace operator makes its own catalogs again, for the new release.
        catalogs.retain(|it| {
            it.fields.metadata.annotation("operatorframework.io/managed-by") != Some("marketplace-operator")
        });
        site.digest_mirrors.iter().for_each(|it| self.add_manifest(&it.json));
        site.source_policies.iter().for_each(|it| self.add_manifest(&it.json));
        tags.iter().for_each(|it| self.add_manifest(&it.json));
        catalogs.iter().for_each(|it| self.add_manifest(&it.json));
        Ok(())
    }

    async fn add_local_volumes(&mut self, api: &Objects) -> Result<()> {
        for volume in api.all::<WithJson<LocalVolume>>().list().await? {
            self.add_manifest(&volume.json);
            for devices in volume.fields.spec.storage_class_devices {
                let Some(name) = devices.storage_class_name else { continue };
                let class = api.all::<WithJson<StorageClass>>().find(&name).await?;
                class.iter().for_each(|class| self.add_manifest(&class.json));
            }
        }
        Ok(())
    }

    /// The certificates that cert-manager has issued keep their keys.
    async fn add_certificates(&mut self, api: &Objects) -> Result<()> {
        for issued in api.all::<Certificate>().list().await? {
            let (namespace, name) = (&issued.metadata.namespace, &issued.spec.secret_name);
            let Some(secret) = api.namespaced::<WithJson<Secret>>(namespace).find(name).await? else {
                continue;
            };
            self.add_manifest(&secret.json);
            let subject = certificate::read(&secret.fields.text("tls.crt")?).map(|it| it.common_name);
            if let Some(subject) = subject.ok().filter(|it| !it.is_empty() && !it.contains('/')) {
                let path = format!("{CLUSTER}/certmanager-crypto/CN={subject}__{namespace}_{name}.key");
                self.files.insert(path.into(), secret.fields.text("tls.key")?.into());
            }
        }
        Ok(())
    }

    async fn add_oadp(&mut self, api: &Objects) -> Result<()> {
        let applications = api.namespaced::<WithJson<DataProtectionApplication>>(backups::NAMESPACE);
        for application in applications.list().await? {
            self.add(format!("{OADP}/dpa/{}.yaml", application.name()), &portable(&application.json));
            for location in application.fields.spec.backup_locations {
                let name = location.velero.credential.name.unwrap_or("cloud-credentials".into());
                if let Some(secret) =
                    api.namespaced::<WithJson<Secret>>(backups::NAMESPACE).find(&name).await?
                {
                    self.add(format!("{OADP}/secret/{name}.yaml"), &portable(&secret.json));
                }
            }
        }
        Ok(())
    }
}

/// Removes what ties an object to this cluster's etcd. An object whose owner is missing would be deleted.
fn portable(object: &Value) -> Value {
    let mut object = object.clone();
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|key, _| ["name", "namespace", "labels", "annotations"].contains(&key.as_str()));
    }
    object.as_object_mut().map(|fields| fields.remove("status"));
    object
}

async fn required_secret(api: &Objects, namespace: &str, name: &str, key: &str) -> Result<String> {
    let value = api.namespaced::<Secret>(namespace).get(name).await?.text(key)?;
    ensure!(!value.is_empty(), "the Secret {namespace}/{name} has no {key}");
    Ok(value)
}

pub async fn ingress_ca_name(api: &Objects) -> Result<String> {
    let text = required_secret(api, "openshift-ingress-operator", "router-ca", "tls.crt").await?;
    Ok(certificate::read(&text).context("cannot use the Secret router-ca")?.common_name)
}

/// The lifecycle agent defines these field names, and it does spell `IngresssCrypto` so.
async fn crypto(api: &Objects) -> Result<Value> {
    let signer =
        async |name| required_secret(api, "openshift-kube-apiserver-operator", name, "tls.key").await;
    let router_key = required_secret(api, "openshift-ingress-operator", "router-ca", "tls.key").await?;
    let admin_ca = site::ca_bundle(api, "admin-kubeconfig-client-ca").await?;
    ensure!(
        !admin_ca.is_empty(),
        "the ConfigMap openshift-config/admin-kubeconfig-client-ca has no ca-bundle.crt"
    );
    Ok(json!({
        "KubeAPICrypto": {
            "ServingCrypto": {
                "localhost_signer_private_key": signer("localhost-serving-signer").await?,
                "service_network_signer_private_key": signer("service-network-serving-signer").await?,
                "loadbalancer_external_signer_private_key": signer("loadbalancer-serving-signer").await?,
            },
            "ClientAuthCrypto": {"admin_ca_certificate": admin_ca},
        },
        "IngresssCrypto": {"ingress_ca": router_key, "ingress_certificate_cn": ingress_ca_name(api).await?},
    }))
}

async fn reconfiguration(root: &Path, api: &Objects, site: &Site) -> Result<Value> {
    let Site { install, install_text, .. } = site;
    let networks = Vec::from_iter(site.machine_networks.iter().map(ToString::to_string));
    let infrastructure: Infrastructure = api.all().get("cluster").await?;
    let kubeadmin: Secret = api.namespaced("kube-system").find("kubeadmin").await?.unwrap_or_default();
    let host_file = |path: &str| document::read_if_present(&root.join(path)).map(Option::unwrap_or_default);
    let mut host_keys = Vec::new();
    for path in file::list(&root.join("etc/ssh"))? {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with("ssh_host_") && name.contains("_key") {
            host_keys.push(json!({"file_name": name, "file_content": document::read_text(&path)?}));
        }
    }

    // Seeds up to 4.19 read the singular address fields, and later ones the plural.
    let mut file = json!({
        "api_version": 1,
        "cluster_name": install.metadata.name,
        "base_domain": install.base_domain,
        "install_config": install_text,
        "cluster_id": site.cluster_id,
        "infra_id": infrastructure.status.infrastructure_name,
        "node_ip": site.addresses.first(),
        "node_ips": site.addresses,
        "machine_network": networks.first(),
        "machine_networks": networks,
        "hostname": site.host_name(),
        "node_labels": Some(&site.node.metadata.labels).filter(|it| !it.is_empty()),
        "release_registry": site.release_registry,
        "pull_secret": required_secret(api, "openshift-config", "pull-secret", ".dockerconfigjson").await?,
        "ssh_key": host_file("home/core/.ssh/authorized_keys.d/ignition")?,
        "server_ssh_keys": host_keys,
        "kubeadmin_password_hash": kubeadmin.text("kubeadmin")?,
        "chrony_config": host_file("etc/chrony.conf")?,
        "additionalTrustBundle": {
            "userCaBundle": site.user_ca_bundle,
            "proxyConfigmapName": site.proxy_ca.0,
            "proxyConfigmapBundle": site.proxy_ca.1,
        },
        "KubeconfigCryptoRetention": crypto(api).await?,
    });
    if site.has_proxy() {
        for (key, it) in [("proxy", &site.proxy.spec), ("status_proxy", &site.proxy.status)] {
            file[key] =
                json!({"httpProxy": it.http_proxy, "httpsProxy": it.https_proxy, "noProxy": it.no_proxy});
        }
    }
    for key in ["cluster_name", "base_domain", "cluster_id", "infra_id", "node_ip", "hostname"] {
        ensure!(
            file[key].as_str().is_some_and(|it| !it.is_empty()),
            "the cluster does not give its {key}, which the seed's first boot needs"
        );
    }
    Ok(file)
}
