//! This module carries out the prep stage. It checks all that it can before the download, and a failure leaves
//! nothing behind but its reason and the downloads that a retry can use.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use indicatif::HumanBytes;
use sluice_api::kinds::upgrade::{ImageRef, Target, UpgradeAction, UpgradeState};
use sluice_host::grub::{Grub, USER_CFG};
use sluice_host::images::{self, Images, RemoteImage};
use sluice_host::machine_config::MachineConfig;
use sluice_host::mounts;
use sluice_host::ostree::{Deployment, Ostree};
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::kubernetes::Secret;

use super::backups::Backups;
use super::download::{self, DownloadSize};
use super::seed::contents::Seed;
use super::seed::info::{self, SeedInfo};
use super::session::UpgradeSession;
use super::site::Site;
use super::{carry, cleanup, extra_manifests, health, precache, stateroot, volumes};
use crate::journal::upgrade::UpgradeRecord;

/// The seed's description is kept beside the journal, for the start stage to check again.
pub const INFO: &str = "seed.json";
/// A seed's archives grow by about this factor when they are unpacked.
const INFLATION: u64 = 3;

/// With no target, this prepares the last one again, from the same digest.
pub async fn prepare(session: &mut UpgradeSession<'_>, action: &UpgradeAction) -> Result<()> {
    let target = action.target.as_ref();
    let wanted = target.cloned().map_or_else(|| session.target(), Ok)?;
    let old = &session.record;
    let rate = action.download_rate.or(old.download_rate.filter(|_| target.is_none()));
    let is_pinned = target.is_none_or(|target| target.image.digest().is_some());
    let is_resumed = old.state == UpgradeState::Preparing
        || old.state == UpgradeState::PrepFailed && old.is_built && is_pinned;
    if !is_resumed || old.target.as_ref() != Some(&wanted) {
        session.record = UpgradeRecord {
            state: old.state,
            target: Some(wanted.clone()),
            pinned_image: old.pinned_image.clone().filter(|_| target.is_none()),
            made: old.made.clone(),
            ..UpgradeRecord::default()
        };
    }
    (session.record.download_rate, session.record.reason) = (rate, None);
    session.record.is_built &= session.ostree.check_whole(&wanted.stateroot()).is_ok();
    session.enter(UpgradeState::Preparing)?;
    match build_and_precache(session, &wanted, action.force).await {
        Ok(()) => session.enter(UpgradeState::Prepared),
        Err(error) => {
            // A stateroot that lacks only its images is kept, so that a retry need not download the seed again.
            if !session.record.is_built
                && let Err(error) = cleanup::discard_new(session).await
            {
                session.warn(format!("part of the new stateroot is left, until `upgrade abort`: {error:#}"));
            }
            Err(session.fail(UpgradeState::PrepFailed, error))
        }
    }
}

async fn build_and_precache(session: &mut UpgradeSession<'_>, target: &Target, force: bool) -> Result<()> {
    if !session.record.is_built {
        cleanup::discard_stateroot(session).await?;
        build(session, target, force).await?;
    }
    cleanup::discard_seed(session)?;
    precache::run(session)
}

/// Pulls `source`, which has to be `image`. What an earlier try has downloaded of it is used, and the rest is deleted.
fn pull_seed(
    session: &mut UpgradeSession,
    registry: &Images,
    source: &ImageRef,
    image: &ImageRef,
    remote: &RemoteImage,
) -> Result<()> {
    let layers = Vec::from_iter(remote.layers.iter().map(|it| it.digest.clone()));
    if session.record.made.seed_image.as_ref() != Some(image) {
        cleanup::discard_seed(session)?;
        // A copy that was put here by hand is not Sluice's to delete.
        session.record.made.seed_image = Some(image.clone()).filter(|image| !images::is_here(image));
    }
    if session.record.made.seed_layers != layers {
        cleanup::discard_layers(session);
    }
    let size = DownloadSize::of(session.root, &remote.layers)?;
    // The archives in a seed do not grow until they are unpacked on /sysroot.
    precache::check_room(session.root, size.compressed)?;
    session.record.made.seed_layers = layers;
    session.begin("pulling the seed image")?;
    let pull = || registry.fetch_as(source, image);
    let pulled = download::with_progress(session, registry, &size, || "pulling the seed image".into(), pull);
    match &pulled {
        Ok(()) => session.record.made.seed_layers.clear(),
        Err(error) if images::is_final(error) => cleanup::discard_layers(session),
        Err(_) => (),
    }
    pulled
}

async fn build(session: &mut UpgradeSession<'_>, target: &Target, force: bool) -> Result<()> {
    session.begin("checking the node")?;
    let api = Objects::connect(session.root).await?;
    let site = Site::read(&api).await?;
    check_node(session, target)?;
    volumes::check_none_is_left_behind(session.root, &session.booted, &api).await?;
    if !force {
        health::require(session.root).await?;
    }
    extra_manifests::dry_run(session, &api, &target.extra_manifests, force).await?;
    Backups::read(&api, &target.oadp_content).await?;

    session.begin("checking the seed image")?;
    let mut registry = Images::for_downloads(session.root, session.record.download_rate)?;
    if let Some(wanted) = &target.pull_secret {
        let text =
            api.namespaced::<Secret>(&wanted.namespace).get(&wanted.name).await?.text(".dockerconfigjson")?;
        ensure!(!text.is_empty(), "the Secret {wanted} has no .dockerconfigjson");
        registry.log_in_with(&text)?;
    }
    let (source, remote) = registry.resolve(&target.image, session.record.pinned_image.as_ref())?;
    let image = source.pinned_to(source.digest().unwrap_or(&remote.digest)).map_err(anyhow::Error::msg)?;
    session.record.pinned_image = Some(image.clone());
    let info = info::from_labels(&remote)?;
    if let Some(mismatch) = info::architecture_mismatch(&remote.architecture, images::architecture()) {
        bail!(mismatch);
    }
    info.iter().try_for_each(|info| check_seed(session, info, &site))?;
    check_space(session.root, remote.size())?;

    pull_seed(session, &registry, &source, &image, &remote)?;
    drop(registry);
    let built = Seed::open(images::mount(&image)?).and_then(|seed| {
        check_seed(session, &seed.info, &site)?;
        check_fallback(session, target, &seed.config)?;
        let list = precache::rewrite_registry(&seed.images, &seed.info, &site);
        precache::parse(&list)?;
        session.journal.put(precache::LIST, list.as_bytes())?;
        session.journal.put(INFO, &serde_json::to_vec(&seed.info)?)?;
        stateroot::build(session, &seed, target)
    });
    built.and(images::unmount(&image))?;
    carry::check(session)?;
    session.journal.set_room_aside()?;
    session.record.is_built = true;
    session.begin("removing the seed image")
}

pub fn check_seed(session: &mut UpgradeSession, info: &SeedInfo, site: &Site) -> Result<()> {
    let (found, wanted) = (&info.version, session.target()?.version);
    ensure!(*found == wanted.to_string(), "the seed holds version {found:?}, not {wanted}");
    let facts = site.facts(session.root, &info.container_storage)?;
    let mismatches = info.mismatches(&facts);
    ensure!(
        mismatches.is_empty(),
        "{}\n  Use a seed from a cluster that is set up alike. `sluice seed inspect` shows what one holds.",
        mismatches.join("; ")
    );
    info.cpu_change(&facts).into_iter().for_each(|change| session.warn(change));
    Ok(())
}

fn check_node(session: &mut UpgradeSession, target: &Target) -> Result<()> {
    let name = target.stateroot();
    ensure!(name != session.booted.stateroot, "{} is no upgrade: the node runs it already", target.version);
    ensure!(
        !session.ostree.stateroot_dir(&name).exists(),
        "the stateroot {name} exists, and is not Sluice's to replace\n  Undeploy it, and delete /ostree/deploy/{name}."
    );
    check_ostree(session.root, &session.booted)?;
    carry::check_paths(session.machine)?;
    session.record.has_fallback = true;
    check_fallback(session, target, &MachineConfig::current(session.root)?)
}

pub fn check_ostree(root: &Path, booted: &Deployment) -> Result<()> {
    check_nothing_pending(root, booted)?;
    ensure!(
        Ostree(root).can_set_default()?,
        "this ostree has no `admin set-default`, so no switch could be undone"
    );
    Ok(())
}

pub fn can_arm_fallback(root: &Path, config: &MachineConfig) -> Result<()> {
    ensure!(!config.owned_paths().iter().any(|path| path == USER_CFG), "a MachineConfig owns /{USER_CFG}");
    Grub(root).check()
}

fn check_fallback(session: &mut UpgradeSession, target: &Target, config: &MachineConfig) -> Result<()> {
    if let Err(error) = can_arm_fallback(session.root, config) {
        session.record.has_fallback = false;
        let problem = format!("no fallback can be armed, since {error:#}");
        if !target.allow_no_fallback {
            bail!(
                "{problem}\n  A new system that does not boot would strand the node. To accept that, add --allow-no-fallback."
            );
        }
        session.warn(format!("{problem}; a new system that does not boot will strand the node"));
    }
    Ok(())
}

/// GRUB falls back to the default entry, so that has to be the one that is known to work.
pub fn check_nothing_pending(root: &Path, booted: &Deployment) -> Result<()> {
    ensure!(
        !Ostree(root).has_staged() && Ostree(root).is_default(booted)?,
        "the next boot would start another deployment than the one that is running\n  \
         Reboot into it first, or drop it with `rpm-ostree cleanup --pending`."
    );
    Ok(())
}

pub fn check_space(root: &Path, seed: u64) -> Result<()> {
    let kernel = Ostree(root)
        .booted()?
        .files
        .iter()
        .filter_map(|it| it.metadata().ok())
        .map(|it| it.len())
        .sum::<u64>();
    // ostree keeps 3% of its file system free.
    let reserve = mounts::space(&root.join("sysroot"))?.1 / 100 * 3;
    for (dir, needed, way_out) in [
        (
            "sysroot",
            seed.saturating_mul(INFLATION).saturating_add(reserve),
            "Delete logs or old deployments.",
        ),
        ("boot", kernel + kernel / 10, "`rpm-ostree cleanup --rollback` drops the previous kernel."),
        (images::STORAGE, seed, "`crictl rmi --prune` deletes unused images."),
    ] {
        let (free, _) = mounts::space(&root.join(dir))?;
        ensure!(
            free >= needed,
            "/{dir} has {} free, and needs about {}\n  {way_out}",
            HumanBytes(free),
            HumanBytes(needed)
        );
    }
    Ok(())
}
