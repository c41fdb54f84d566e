//! This module makes a seed image from the running cluster. It works on a snapshot of etcd and on copies of the
//! files, so the cluster is never stopped or changed, however the work ends.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sluice_api::kinds::upgrade::ImageRef;
use sluice_host::images::{self, Images};
use sluice_host::install_domain::InstallDomain;
use sluice_host::machine_config::MachineConfig;
use sluice_host::ostree::Ostree;
use sluice_host::{archive, program};
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::addons::{CatalogSource, ClusterServiceVersion};
use sluice_openshift::resources::kubernetes::Secret;
use sluice_os::{document, file};

use super::credentials::Credentials;
use super::files::Selection;
use super::info::{SeedInfo, TrustBundle};
use super::recert::{self, Recert};
use super::{layout, prerequisites};
use crate::journal::upgrade::UpgradeJournal;
use crate::upgrade::session::fail_point;
use crate::upgrade::site::Site;
use crate::upgrade::tree::Tree;
use crate::upgrade::{Machine, handoff, health, precache};

const WORK: &str = "var/tmp/sluice-seed";
/// The lifecycle agent's image has the program and the units of a seed's first boot at these paths.
const LCA_CLI: &str = "usr/local/bin/lca-cli";
const LCA_UNITS: &str = "usr/local/installation_configuration_files/services";
/// Operators list these images for platforms that no single-node cluster of this kind runs on.
const CLOUD_IMAGES: [&str; 3] = ["-for-microsoft-azure", "-for-gcp", "-for-csi"];

pub struct SeedRequest {
    pub image: ImageRef,
    pub lca_image: ImageRef,
    pub recert_image: ImageRef,
    pub auth_file: Option<PathBuf>,
}

pub struct SeedMaker {
    machine: Machine,
    request: SeedRequest,
    pub info: SeedInfo,
    precached: BTreeSet<ImageRef>,
    credentials: Credentials,
    has_kubeadmin: bool,
}

fn begin(step: &str) {
    tracing::info!("seed: {step}");
    fail_point(step);
}

/// Removes what a run has left, even one that was killed.
pub fn clean_up(root: &Path) -> Result<()> {
    if root.join(WORK).exists() {
        recert::remove_containers()?;
    }
    file::remove(&root.join(WORK))
}

/// Lists the node's images and those that its operators will need. A catalog is pulled anew at each start anyway.
async fn images_to_precache(api: &Objects, request: &SeedRequest) -> Result<BTreeSet<ImageRef>> {
    let catalogs = api.all::<CatalogSource>().list().await?;
    let mut names = images::names()?;
    names.retain(|name| {
        !(name.starts_with("localhost/")
            || name.contains("-index:")
            || *name == images::reference(&request.lca_image)
            || catalogs.iter().any(|it| it.spec.image == *name))
    });
    let operators = api.all::<ClusterServiceVersion>().list_labelled("!olm.copiedFrom").await?;
    let related = operators.into_iter().flat_map(|it| it.spec.related_images).map(|it| it.image);
    names.extend(related.filter(|name| !CLOUD_IMAGES.iter().any(|it| name.contains(it))));
    Ok(names.iter().filter_map(|name| name.parse().ok()).chain([request.recert_image.clone()]).collect())
}

async fn describe(root: &Path, api: &Objects, site: &Site, request: &SeedRequest) -> Result<SeedInfo> {
    let (facts, network) = (site.facts(root, "")?, &site.network.spec);
    Ok(SeedInfo {
        version: site.version.to_string(),
        cluster_name: site.install.metadata.name.clone(),
        base_domain: site.install.base_domain.clone(),
        sno_hostname: site.host_name().context("the node has not reported its host name")?,
        node_ip: site.addresses.first().cloned(),
        node_ips: Some(facts.addresses),
        machine_networks: Some(site.machine_networks.iter().map(ToString::to_string).collect()),
        cluster_network_cidr: Some(network.cluster_network.iter().map(|it| it.cidr.clone()).collect()),
        service_network_cidr: Some(network.service_network.clone()),
        release_registry: site.release_registry.clone(),
        mirror_registry_configured: !site.mirrored_registries().is_empty(),
        recert_image_pull_spec: images::reference(&request.recert_image),
        ingress_certificate_cn: handoff::ingress_ca_name(api).await?,
        has_proxy: facts.has_proxy,
        has_fips: facts.has_fips,
        trust: Some(TrustBundle {
            has_user_ca_bundle: facts.has_user_ca_bundle,
            proxy_configmap_name: facts.proxy_ca,
        }),
        container_storage: prerequisites::container_storage()?,
        cpu_layout: Some(facts.cpu_layout),
        pod_mtu: facts.pod_mtu,
        precached_images: None,
    })
}

impl SeedMaker {
    /// Checks the prerequisites and reads the cluster. This changes nothing.
    pub async fn new(machine: Machine, request: SeedRequest) -> Result<Self> {
        ensure!(
            request.image.digest().is_none(),
            "an image has no digest before it is made\n  Name it by a tag."
        );
        let root = &machine.root;
        let api = Objects::connect(root).await?;
        let site = Site::read(&api).await?;
        prerequisites::check(root, &api).await?;
        let precached = images_to_precache(&api, &request).await?;
        let info = describe(root, &api, &site, &request).await?;
        Ok(Self {
            info: SeedInfo { precached_images: Some(precached.len()), ..info },
            credentials: Credentials::read(&api, request.auth_file.as_deref()).await?,
            has_kubeadmin: api.namespaced::<Secret>("kube-system").find("kubeadmin").await?.is_some(),
            precached,
            request,
            machine,
        })
    }

    /// The lock keeps out an upgrade and another run, and has to be held for `run` and `clean_up`.
    pub fn lock(&self) -> Result<File> {
        UpgradeJournal(&self.machine.root).lock()
    }

    /// Makes and pushes the seed, and returns its name by digest. This blocks, and needs a runtime on another thread.
    pub fn run(&self) -> Result<ImageRef> {
        let root = &self.machine.root;
        clean_up(root)?;
        let work = root.join(WORK);
        DirBuilder::new().mode(0o700).create(&work).with_context(|| format!("cannot make /{WORK}"))?;
        let made = self.make(&work);
        clean_up(root).unwrap_or_else(|error| tracing::warn!("{error:#}"));
        made
    }

    fn make(&self, work: &Path) -> Result<ImageRef> {
        let (root, request) = (&self.machine.root, &self.request);
        let [system, contents] = ["system", "contents"].map(|name| work.join(name));
        [&system, &contents].into_iter().try_for_each(fs::create_dir)?;
        let mut registry = Images::of(root)?;
        begin("pulling recert and the lifecycle agent");
        [&request.recert_image, &request.lca_image]
            .into_iter()
            .try_for_each(|image| registry.fetch(image))?;

        begin("copying etcd, /etc and /var");
        let selection = Selection::read(&self.machine)?;
        selection.check_room(work)?;
        let recert = Recert::take_snapshot(root, work, &system, &self.info)?;
        selection.copy_to(&system)?;
        // An operator that rolled something out meanwhile would have left the files and the snapshot at odds.
        let health = tokio::runtime::Handle::current().block_on(health::cluster(root));
        health.context("the cluster did not stay settled while it was copied")?;
        self.add_first_boot(&system, &contents)?;

        begin("expiring the certificates in the copy");
        recert.run(self.has_kubeadmin)?;
        begin("removing the pull secret from the copy");
        self.credentials.erase_in(&system)?;
        recert.drop_log()?;

        begin("packing");
        self.pack(&system, &contents, &selection)?;
        let layout = work.join("layout");
        layout::write(&contents, &self.info, &layout)?;
        begin("pushing");
        request.auth_file.iter().try_for_each(|path| registry.log_in_with(&document::read_text(path)?))?;
        let digest = registry.push(&layout, &request.image)?;
        request.image.pinned_to(&digest).map_err(anyhow::Error::msg)
    }

    fn add_first_boot(&self, system: &Path, contents: &Path) -> Result<()> {
        let (tree, image) =
            (Tree { deployment: system.into(), stateroot: system.into() }, &self.request.lca_image);
        let copy = |from: &Path| {
            let units = file::list(&from.join(LCA_UNITS))?;
            let has_unit = units.iter().any(|it| it.ends_with(handoff::FIRST_BOOT_UNIT));
            ensure!(has_unit && from.join(LCA_CLI).is_file(), "{image} is not the lifecycle agent's image");
            tree.put(LCA_CLI, &fs::read(from.join(LCA_CLI))?, 0o755)?;
            fs::copy(from.join(LCA_CLI), contents.join("lca-cli"))?;
            for unit in units {
                let name = unit.file_name().unwrap_or_default().to_string_lossy();
                tree.put(format!("etc/systemd/system/{name}"), &fs::read(&unit)?, file::PUBLIC)?;
                tree.enable(&name, "multi-user.target")?;
            }
            Ok(())
        };
        copy(&images::mount(image)?).and(images::unmount(image))?;
        tree.put("var/seed_data/manifest.json", &serde_json::to_vec(&self.info)?, file::SECRET)
    }

    fn pack(&self, system: &Path, contents: &Path, selection: &Selection) -> Result<()> {
        let (root, put) =
            (&self.machine.root, |name: &str, text: String| fs::write(contents.join(name), text));
        let ostree = Ostree(root);
        let booted = ostree.booted()?.deployment;
        fs::copy(ostree.origin(&booted), contents.join(format!("ostree-{}.origin", booted.id)))?;
        fs::copy(system.join(MachineConfig::PATH), contents.join("mco-currentconfig.json"))?;
        put("rpm-ostree.json", program::run(Command::new("rpm-ostree").args(["status", "-v", "--json"]))?)?;
        put("manifest.json", serde_json::to_string(&self.info)?)?;
        put("etc.deletions", selection.deletions())?;
        put(precache::LIST, Vec::from_iter(self.precached.iter().map(ToString::to_string)).join("\n"))?;

        let domain = InstallDomain::open(root)?;
        let pack = |dir: &Path, entries: &[&str], name: &str| {
            archive::pack(&|tar| domain.output(tar), dir, entries, &contents.join(name))
        };
        pack(system, &["etc"], "etc.tgz")?;
        pack(system, &["var"], "var.tgz")?;
        file::remove(system)?;
        pack(&ostree.repo(), &["./config", "./refs", "./objects"], "ostree.tgz")
    }
}
