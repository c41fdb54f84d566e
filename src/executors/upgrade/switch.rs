//! This module carries out the two stages that reboot: start, and a rollback that is asked for.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use sluice_api::kinds::upgrade::{UpgradeAction, UpgradeState, Verb};
use sluice_api::refusal::Refusal;
use sluice_host::systemd::{Reboot, Systemd};
use sluice_host::{certificate, mounts};
use sluice_openshift::objects::Objects;
use sluice_os::document;

use super::backups::Backups;
use super::coordinators::Coordinators;
use super::handoff::Handoff;
use super::machine::Machine;
use super::seed::info::SeedInfo;
use super::session::UpgradeSession;
use super::site::Site;
use super::tree::Tree;
use super::{carry, extra_manifests, fallback, health, homes, precache, prep, settle, volumes};
use crate::journal::upgrade::{Trial, UpgradeJournal, UpgradeRecord};

/// A node that is still up this long after a request to reboot is not going to reboot.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_mins(20);
/// The old system needs this long to boot and renew a certificate.
const RENEWAL_MARGIN: Duration = Duration::from_mins(30);

/// Says whether the node now has to reboot.
pub async fn start(
    session: &mut UpgradeSession<'_>,
    action: &UpgradeAction,
    order: Option<u64>,
) -> Result<bool> {
    if session.is_switched() {
        return Ok(false);
    }
    // A seed's first boot cannot be run twice, so the stateroot is built again.
    if session.record.state == UpgradeState::FellBack {
        prep::prepare(session, &UpgradeAction { target: None, ..action.clone() }).await?;
    }
    if session.record.state != UpgradeState::OnTrial {
        let handed = hand_over(session, action, order).await;
        handed.map_err(|error| session.fail(UpgradeState::StartFailed, error))?;
    }
    let armed = session.begin("arming the trial").and_then(|()| fallback::arm(session));
    armed.map(|()| true).map_err(|error| cancel_trial(session, error))
}

async fn hand_over(
    session: &mut UpgradeSession<'_>,
    action: &UpgradeAction,
    order: Option<u64>,
) -> Result<()> {
    let (root, machine, target) = (session.root, session.machine, session.target()?);
    let resumed = session.record.trial.as_ref().filter(|_| session.record.state == UpgradeState::Starting);
    let deployments = session.ostree.entries()?.into_iter().map(|entry| entry.deployment);
    session.record.trial = Some(Trial {
        order,
        begun_at: resumed.map_or_else(Timestamp::now, |trial| trial.begun_at),
        terms: action.terms,
        old: session.booted.clone(),
        old_deployments: deployments.filter(|it| it.stateroot == session.booted.stateroot).collect(),
        rollback_expires_at: rollback_expiry(root),
        cluster_id: String::new(),
        has_agent: machine.agent.is_some(),
        armed_in: sluice_os::boot_id(root)?,
        boots: Vec::new(),
        further_trials: 0,
        awaits_coordinator: false,
        finalize_after: Some(action.soak).filter(|_| action.verb == Verb::Run),
    });
    session.record.reason = None;
    session.enter(UpgradeState::Starting)?;

    // Prep's checks are repeated, since days may have passed.
    let hint = |error| anyhow!("{error:#}\n  Run `upgrade abort`, and prepare it again.");
    session.ostree.check_whole(&target.stateroot()).map_err(hint)?;
    let api = Objects::connect(root).await?;
    let site = Site::read(&api).await?;
    let info: SeedInfo = document::read_json(&session.journal.dir().join(prep::INFO))?;
    prep::check_seed(session, &info, &site)?;
    prep::check_nothing_pending(session.root, &session.booted)?;
    volumes::check_none_is_left_behind(session.root, &session.booted, &api).await?;
    health::check_programs(root)?;
    if !action.force {
        health::require(root).await?;
    }
    precache::replace_lost(session)?;
    session.trial()?.cluster_id = site.cluster_id.clone();
    let extra = extra_manifests::read(&api, &target.extra_manifests).await?;
    let backups = Backups::read(&api, &target.oadp_content).await?;
    let handoff = Handoff::gather(root, &api, &site, &extra, !backups.is_empty()).await?;
    backups.take(session, &api).await?;

    session.begin("carrying the home folders")?;
    let new = session.ostree.first_in(&target.stateroot())?.deployment;
    homes::copy_to(session, &new)?;

    session.begin("handing over")?;
    // These two checks are repeated, since the backups and the copy may have taken long.
    prep::check_nothing_pending(session.root, &session.booted)?;
    volumes::check_none_is_left_behind(session.root, &session.booted, &api).await?;
    Coordinators::record(session)?;
    let tree = Tree::of(&session.ostree, &new);
    let binary = std::fs::read("/proc/self/exe").context("cannot read Sluice's own binary")?;
    mounts::writable(root, || {
        handoff.write(&tree)?;
        fallback::install(&tree, &binary, &action.terms)?;
        carry::install(machine, &tree, &binary)?;
        mounts::flush(&tree.stateroot)
    })?;
    session.record.is_built = false;
    session.enter(UpgradeState::OnTrial)
}

/// The old kubelet cannot join its cluster again once its certificates have expired.
fn rollback_expiry(root: &Path) -> Option<Timestamp> {
    let expiry = |side| {
        let text = document::read_text(&root.join(format!("var/lib/kubelet/pki/kubelet-{side}-current.pem")))
            .ok()?;
        certificate::read(&text).ok()?.expires_at.checked_sub(RENEWAL_MARGIN).ok()
    };
    ["client", "server"].into_iter().filter_map(expiry).min()
}

/// A trial that was armed and not rebooted into must not begin on some later boot.
fn cancel_trial(session: &mut UpgradeSession, error: anyhow::Error) -> anyhow::Error {
    match session.record.state {
        UpgradeState::OnTrial => match fallback::return_to_old(session) {
            Ok(()) => session.fail(UpgradeState::StartFailed, error),
            Err(also) => anyhow!("{error:#}; the trial may still be armed: {also:#}"),
        },
        _ => error,
    }
}

/// Says whether the node now has to reboot.
pub async fn roll_back(session: &mut UpgradeSession<'_>, force: bool) -> Result<bool> {
    let (trial, machine) = (session.trial()?.clone(), session.machine);
    let is_begun = session.record.state == UpgradeState::RollingBack;
    if let Some(at) = trial.rollback_expires_at.filter(|at| *at < Timestamp::now() && !force && !is_begun) {
        return Err(Refusal::conflict(
            format!("the old stateroot's certificates made a rollback expire at {at:.0}"),
            "With --force it goes back anyway, and its certificate requests then have to be approved by hand.",
        )
        .into());
    }
    if let Err(error) = fallback::check_way_back(session) {
        if is_begun {
            session.enter(UpgradeState::Upgraded)?;
        }
        let error = format!("{error:#}");
        return Err(
            Refusal::conflict(error, "There is nothing to go back to. Run `upgrade finalize`.").into()
        );
    }
    if session.is_switched() {
        mounts::writable(session.root, || {
            carry::copy_state(machine, &Tree::of(&session.ostree, &trial.old))
        })?;
    }
    let before = session.record.state;
    session.enter(UpgradeState::RollingBack)?;
    session.begin("making the old stateroot the default")?;
    fallback::return_to_old(session).map_err(|error| session.fail(before, error))?;
    settle::settle(session)?;
    Ok(session.is_switched())
}

pub async fn reboot(session: &mut UpgradeSession<'_>) -> Result<Reboot> {
    let by_kexec = fallback::load_kexec(session).map_err(|error| cancel_trial(session, error))?;
    session.show(if by_kexec { "rebooting by kexec" } else { "rebooting" }.into());
    super::session::fail_point("rebooting");
    let asked = async {
        let systemd = Systemd::connect(session.root).await?;
        if by_kexec { systemd.kexec().await } else { systemd.reboot().await }
    };
    asked.await.map_err(|error| cancel_trial(session, error))
}

/// Waits for the trial's verdict, unless the reboot ends this process first.
pub async fn await_result(machine: &Machine) -> Result<UpgradeRecord> {
    let mut started = Instant::now();
    loop {
        let record = UpgradeJournal(&machine.root).read()?;
        if !matches!(record.state, UpgradeState::OnTrial | UpgradeState::RollingBack) {
            return Ok(record);
        }
        if started.elapsed() > SHUTDOWN_TIMEOUT {
            let mut session = settle::open_session(machine)?;
            if session.record.state == UpgradeState::RollingBack || !session.is_switched() {
                return Err(cancel_trial(&mut session, anyhow!("the node was asked to reboot, and has not")));
            }
            // A trial can last for days, and its supervisor needs the lock.
            started = Instant::now();
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
