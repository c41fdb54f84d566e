//! This module carries out finalize and abort. Both delete what the journal names, and never what is booted
//! or pinned.

use anyhow::{Result, ensure};
use sluice_api::kinds::upgrade::UpgradeState;
use sluice_api::refusal::Refusal;
use sluice_host::install_domain::InstallDomain;
use sluice_host::ostree::Deployment;
use sluice_host::{images, layers, mounts};
use sluice_os::file;

use super::session::UpgradeSession;
use super::tree::Tree;
use super::{backups, fallback, health, homes, stateroot};
use crate::journal::upgrade::UpgradeRecord;

/// Keeps the stateroot that the node has ended up in, and returns to idle.
pub async fn finish(session: &mut UpgradeSession<'_>, force: bool) -> Result<()> {
    if session.record.state == UpgradeState::Upgraded {
        if !session.is_switched() {
            let hint = "Reboot to return to the new one, or run `upgrade rollback` to stay.";
            return Err(Refusal::conflict("the old stateroot has been booted by hand", hint).into());
        }
        if !force {
            let hint =
                "Finalizing deletes the way back. Put that right, run `upgrade rollback`, or add --force.";
            let refuse = |error| Refusal::conflict(format!("the cluster is not healthy: {error:#}"), hint);
            health::everything(session.root).await.map_err(refuse)?;
        }
        session.record.keeps_new = true;
    }
    if session.record.state != UpgradeState::Cleaning {
        if !session.record.keeps_new && session.record.trial.is_some() {
            fallback::return_to_old(session)?;
        }
        (session.record.reason, session.record.warnings) = Default::default();
        // An abort goes on if the disk is too full to record this, because deleting the new stateroot frees the space.
        session
            .enter(UpgradeState::Cleaning)
            .or_else(|error| if session.record.keeps_new { Err(error) } else { Ok(()) })?;
    }
    let cleaned =
        if session.record.keeps_new { discard_old(session).await } else { discard_new(session).await };
    cleaned.map_err(|error| session.fail(UpgradeState::Cleaning, error))?;

    discard_layers(session);
    let (root, dir) = (session.root, session.journal.dir());
    let mut beside = file::list(&dir)?.into_iter().filter(|path| !path.ends_with("upgrade.json"));
    mounts::writable(root, || beside.try_for_each(|path| file::remove(&path)))?;
    session.record = UpgradeRecord {
        state: UpgradeState::Cleaning,
        warnings: std::mem::take(&mut session.record.warnings),
        ..UpgradeRecord::default()
    };
    session.enter(UpgradeState::Idle)
}

async fn discard_old(session: &mut UpgradeSession<'_>) -> Result<()> {
    session.begin("deleting the old stateroot")?;
    let trial = session.trial()?.clone();
    delete(session, &trial.old.stateroot, |it| trial.old_deployments.contains(it))?;
    discard_backups(session).await;
    fallback::disarm(session)?;
    mounts::writable(session.root, || fallback::remove(&Tree::of(&session.ostree, &session.booted)))
}

/// The record is written only afterwards, since the disk may be too full for it until then.
pub async fn discard_new(session: &mut UpgradeSession<'_>) -> Result<()> {
    discard_stateroot(session).await.and(discard_seed(session))
}

pub async fn discard_stateroot(session: &mut UpgradeSession<'_>) -> Result<()> {
    session.record.is_built = false;
    InstallDomain::clear(session.root)?;
    let work = session.journal.dir().join(stateroot::WORK);
    mounts::writable(session.root, || file::remove(&work))?;
    if let Some(name) = session.record.made.stateroot.clone() {
        super::session::fail_point("deleting the new stateroot");
        delete(session, &name, |_| true)?;
        (session.record.made.stateroot, session.record.made.refs) = Default::default();
    }
    discard_backups(session).await;
    Ok(())
}

pub fn discard_seed(session: &mut UpgradeSession) -> Result<()> {
    if let Some(image) = session.record.made.seed_image.as_ref().filter(|image| images::is_here(image)) {
        images::unmount(image)?;
        images::remove(image)?;
    }
    session.record.made.seed_image = None;
    Ok(())
}

/// Layers that are left only waste room, so they fail nothing.
pub fn discard_layers(session: &mut UpgradeSession) {
    if let Err(error) = layers::discard(session.root, &std::mem::take(&mut session.record.made.seed_layers)) {
        session.warn(format!(
            "the layers of an unfinished download are left in the container storage: {error:#}"
        ));
    }
}

/// A cluster that is down must not keep a node from becoming idle.
async fn discard_backups(session: &mut UpgradeSession<'_>) {
    if !session.record.made.backups.is_empty() {
        if let Err(error) = backups::discard(session).await {
            let names = sluice_api::refusal::some_of(&session.record.made.backups);
            session.warn(format!(
                "the backups {names} are left, and volumes may still be set to Retain: {error:#}"
            ));
        }
        (session.record.made.backups, session.record.made.labelled) = Default::default();
    }
}

fn delete(
    session: &mut UpgradeSession,
    stateroot: &str,
    is_recorded: impl Fn(&Deployment) -> bool,
) -> Result<()> {
    ensure!(
        stateroot != session.booted.stateroot,
        "the stateroot {stateroot} is running, and cannot be deleted"
    );
    homes::carry_before_deletion(session, stateroot)?;
    session.ostree.refresh_base_refs()?;
    let mut is_needed = false;
    for deployment in
        session.ostree.entries()?.into_iter().map(|it| it.deployment).filter(|it| it.stateroot == stateroot)
    {
        let why = match session.ostree.is_pinned(&deployment)? {
            true => "is pinned",
            false if !is_recorded(&deployment) => "was made by someone else",
            false => {
                session.ostree.undeploy(&deployment)?;
                continue;
            }
        };
        session.warn(format!(
            "the stateroot {stateroot} is kept, since its deployment {:.12} {why}",
            deployment.id
        ));
        is_needed = true;
    }
    if !is_needed {
        if session.record.made.stateroot.as_deref() == Some(stateroot) {
            session.ostree.delete_refs(&session.record.made.refs)?;
        }
        session.ostree.delete_stateroot(stateroot)?;
    }
    session.ostree.refresh_base_refs()
}
