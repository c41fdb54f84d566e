//! This module checks that a cluster can be made into a seed.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sluice_api::kinds::upgrade::UpgradeState;
use sluice_api::refusal::some_of;
use sluice_host::ostree::Ostree;
use sluice_host::{images, install, program};
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::Resource;
use sluice_openshift::resources::addons::{DataProtectionApplication, Klusterlet, LocalVolume, LvmCluster};
use sluice_openshift::resources::config::ApiServer;
use sluice_openshift::resources::kubernetes::{Namespace, PersistentVolume};

use super::recert;
use crate::upgrade::{backups, facts, health, prep};

/// The first boot gives the node its name through dnsmasq, which the assisted installer sets up.
const DNSMASQ: &str = "usr/local/bin/dnsmasq_config.sh";

/// Fails with every prerequisite that is not met.
pub async fn check(root: &Path, api: &Objects) -> Result<()> {
    let has = |path: &str, what: &str| {
        ensure!(root.join(path).exists(), "the node has no /{path}, {what}");
        Ok(())
    };
    let outcomes = [
        ostree(root),
        container_storage().map(drop),
        has(DNSMASQ, "with which a first boot changes the cluster's name"),
        has(recert::BACKUP_SCRIPT, "which takes a snapshot of etcd"),
        recert::etcd_image(root).map(drop),
        health::cluster(root).await.context("the cluster is not healthy"),
        has_no_join_token(root),
        is_detached(api).await,
        is_not_encrypted(api).await,
        backups::check_version(api).await.map(drop),
        has_none::<PersistentVolume>(api).await,
        has_none::<LocalVolume>(api).await,
        has_none::<LvmCluster>(api).await,
        has_none::<DataProtectionApplication>(api).await,
    ];
    let failures = outcomes.into_iter().filter_map(Result::err);
    let failures: String =
        failures.map(|error| format!("\n  - {}", format!("{error:#}").replace("\n  ", ". "))).collect();
    ensure!(failures.is_empty(), "this cluster cannot be made into a seed{failures}");
    Ok(())
}

fn ostree(root: &Path) -> Result<()> {
    prep::check_ostree(root, &Ostree(root).booted()?.deployment)?;
    let state = facts(root).state;
    ensure!(state == UpgradeState::Idle, "its upgrade is {}; finalize or abort that", state.in_words());
    Ok(())
}

/// Returns what the mount unit names, since that is what a node will mount. systemd's own property has it resolved.
pub fn container_storage() -> Result<String> {
    let unit =
        program::run(Command::new("systemctl").args(["cat", "var-lib-containers.mount"])).unwrap_or_default();
    let what = unit.lines().filter_map(|line| line.trim().strip_prefix("What=")).next_back();
    what.map(Into::into).with_context(|| format!("/{} is not a mount of its own", images::STORAGE))
}

async fn has_none<T: Resource>(api: &Objects) -> Result<()> {
    let objects = api.all::<T>().list().await?;
    let names = some_of(objects.iter().map(T::name));
    ensure!(objects.is_empty(), "it has {}, which would reach every node; delete {names}", T::PLURAL);
    Ok(())
}

/// What a MachineConfig holds is in etcd too, and cannot be left out of the seed.
fn has_no_join_token(root: &Path) -> Result<()> {
    ensure!(
        !root.join(install::JOIN_TOKEN.trim_start_matches('/')).exists(),
        "its MachineConfig holds a join token, which would reach every node; apply one made without --join-token-file"
    );
    Ok(())
}

/// Every node would otherwise join the hub as the seed cluster.
async fn is_detached(api: &Objects) -> Result<()> {
    let namespaces = api.all::<Namespace>().list().await?;
    let has_agent = namespaces.iter().any(|it| it.name().starts_with("open-cluster-management-a"));
    let has_klusterlet = !api.all::<Klusterlet>().list().await?.is_empty();
    ensure!(
        !has_agent && !has_klusterlet,
        "it has ACM's agents; detach it from its hub, and delete their open-cluster-management namespaces"
    );
    Ok(())
}

/// recert refuses even the type `identity`.
async fn is_not_encrypted(api: &Objects) -> Result<()> {
    let config: ApiServer = api.all().find("cluster").await?.unwrap_or_default();
    ensure!(
        config.spec.encryption.r#type.is_empty(),
        "its APIServer sets an encryption type, so the copies of its pull secret cannot be found and removed"
    );
    Ok(())
}
