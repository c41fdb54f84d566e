//! This module supervises the trial in the new stateroot. Rolling back needs neither the agent nor the network, and
//! if the supervisor itself fails, systemd reboots into the old stateroot.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use humantime::format_duration;
use jiff::Timestamp;
use sluice_api::kinds::upgrade::UpgradeState;
use sluice_host::kernel;
use sluice_host::systemd::{Reboot, Systemd};
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::config::ClusterVersion;
use sluice_os::{document, file};
use tokio::time::{Instant, sleep, timeout_at};

use super::backups::{self, PollOutcome};
use super::carry::AGENT_UNIT;
use super::coordinators::Coordinators;
use super::extra_manifests::Pending;
use super::handoff::FIRST_BOOT_UNIT;
use super::machine::Machine;
use super::manifests::Waves;
use super::session::UpgradeSession;
use super::settle::open_session;
use super::{cleanup, fallback, handoff, health, homes};
use crate::journal::upgrade::{Trial, UpgradeJournal};

const RECERT_DONE: &str = "var/opt/openshift/recert.done";
/// systemd would restart the first boot's unit and the agent for ever.
const MAX_RESTARTS: u32 = 3;
/// An operator that is briefly progressing does not fail a soak.
const SOAK_TOLERANCE: Duration = Duration::from_mins(5);

fn poll_interval(span: Duration) -> Duration {
    (span / 10).clamp(Duration::from_secs(1), Duration::from_secs(20))
}

/// Opens a session only if this boot is a trial.
fn on_trial(machine: &Machine) -> Result<Option<UpgradeSession<'_>>> {
    if UpgradeJournal(&machine.root).read()?.state != UpgradeState::OnTrial {
        return Ok(None);
    }
    Ok(Some(open_session(machine)?).filter(|it| it.record.state == UpgradeState::OnTrial && it.is_switched()))
}

pub async fn supervise(machine: &Machine) -> Result<()> {
    if let Some(mut session) = on_trial(machine)? {
        let (boot, verdict) = (sluice_os::boot_id(session.root)?, session.record.reason.clone());
        let trial = session.trial()?;
        if !trial.boots.contains(&boot) {
            trial.boots.push(boot);
        }
        trial.awaits_coordinator = false;
        let trial = trial.clone();
        homes::catch_up(&mut session, &trial.old.stateroot);
        session.begin("supervising the trial")?;
        drop(session);
        let verdict = match verdict {
            Some(earlier) => Err(anyhow!(earlier)),
            // Where the new stateroot is the default, a crash boots it again too, so boots are counted.
            None if trial.boots.len() > usize::from(trial.terms.reboots) + 1 => Err(too_many_reboots(&trial)),
            None => await_health(machine, &trial).await,
        };
        // A rollback may have been ordered meanwhile.
        let Some(mut session) = on_trial(machine)? else { return Ok(()) };
        match (verdict, fallback::check_way_back(&mut session)) {
            (Ok(()), _) => file::remove(&session.root.join(handoff::OADP))?,
            // A reboot would only bring this system back, for ever, and nobody could mend it meanwhile.
            (Err(error), Err(lost)) => {
                session.record.reason = Some(format!("{error:#}; it was not rolled back, since {lost:#}"));
                session.trial()?.finalize_after = None;
            }
            (Err(error), Ok(())) => {
                fail_trial(&mut session, &error)?;
                // If this unit fails, another reboots the node without logind.
                let asked = Systemd::connect(session.root).await?.reboot().await?;
                ensure!(asked == Reboot::Accepted, "the reboot may not have begun");
                return Ok(());
            }
        }
        session.begin("making the new stateroot the default")?;
        fallback::disarm(&session)?;
        session.ostree.set_default(&session.booted)?;
        session.enter(UpgradeState::Upgraded)?;
    }
    let record = UpgradeJournal(&machine.root).read()?;
    if matches!(record.state, UpgradeState::Upgraded | UpgradeState::Idle) {
        file::replace(&machine.root.join(fallback::PASSED), b"", file::PUBLIC)?;
    }
    match record.trial.and_then(|trial| trial.finalize_after) {
        Some(span) if matches!(record.state, UpgradeState::Upgraded | UpgradeState::Cleaning) => {
            soak_and_finalize(machine, span).await
        }
        _ => Ok(()),
    }
}

fn too_many_reboots(trial: &Trial) -> anyhow::Error {
    anyhow!("the new system rebooted more often than the {} times that it may", trial.terms.reboots)
}

/// The reason is saved first, because it also keeps the shutdown from arming a further trial.
fn fail_trial(session: &mut UpgradeSession, reason: &anyhow::Error) -> Result<()> {
    tracing::error!("the trial has failed: {reason:#}");
    session.record.reason = Some(format!("{reason:#}"));
    session.begin("going back to the old stateroot")?;
    fallback::return_to_old(session)
}

/// This runs at a clean shutdown, which a first boot may well ask for.
pub fn shutting_down(machine: &Machine) -> Result<()> {
    let Some(mut session) = on_trial(machine)?.filter(|it| it.record.reason.is_none()) else { return Ok(()) };
    let trial = session.trial()?;
    if std::mem::take(&mut trial.awaits_coordinator) {
        // This boot had passed its checks, so it does not count against the reboots that a first boot may ask for.
        trial.boots.pop();
    } else if trial.further_trials >= trial.terms.reboots {
        let reason = too_many_reboots(trial);
        return fail_trial(&mut session, &reason);
    } else {
        trial.further_trials += 1;
    }
    session.begin("rebooting into a further trial")?;
    fallback::arm(&mut session)
}

async fn await_health(machine: &Machine, trial: &Trial) -> Result<()> {
    let restores: Waves = document::read_json(&UpgradeJournal(&machine.root).dir().join(backups::RESTORES))?;
    // The deadline counts from the boot, as the fallback timer does. Otherwise the timer could fire first after a
    // slow start, and the reason would be lost.
    let left = trial.terms.timeout.saturating_sub(kernel::boot_age(&machine.root)?);
    let (terms, mut deadline) = (&trial.terms, Instant::now() + left);
    let mut extra = Pending::read(&machine.root)?;
    let (mut healthy_since, mut agent, mut last) =
        (None, AgentHealth::default(), "nothing had answered".to_owned());
    while let Ok(outcome) =
        timeout_at(deadline, check_once(machine, trial, &mut extra, &restores, &mut agent)).await
    {
        last = match outcome.unwrap_or_else(|error| PollOutcome::Waiting(format!("{error:#}"))) {
            PollOutcome::Failed(reason) => bail!(reason),
            PollOutcome::Done
                if healthy_since.get_or_insert_with(Instant::now).elapsed() >= terms.healthy_for =>
            {
                let Some(problem) = &agent.problem else { return Ok(()) };
                match Coordinators::read(&machine.root)?.local_fault().await? {
                    Some(fault) => format!("{fault}: {problem}"),
                    None => {
                        // Whatever goes wrong from here on has a whole timeout to come right.
                        deadline = Instant::now() + terms.timeout;
                        await_coordinator(machine).unwrap_or_else(|error| tracing::warn!("{error:#}"));
                        format!(
                            "healthy, and waiting for the coordinator before it becomes the default: {problem}"
                        )
                    }
                }
            }
            PollOutcome::Done => format!("healthy, but not yet for {}", format_duration(terms.healthy_for)),
            PollOutcome::Waiting(what) => {
                healthy_since = None;
                what
            }
        };
        match on_trial(machine) {
            Ok(Some(mut session)) => session.show(last.clone()),
            Ok(None) => bail!("the trial was called off"),
            Err(error) => tracing::warn!("{error:#}"),
        }
        if timeout_at(deadline, sleep(poll_interval(terms.healthy_for))).await.is_err() {
            break;
        }
    }
    bail!("the deadline of {} passed: {last}", format_duration(terms.timeout))
}

/// Keeps the deadline's timer and a clean reboot from ending the trial. The old stateroot stays the default.
fn await_coordinator(machine: &Machine) -> Result<()> {
    file::replace(&machine.root.join(fallback::WAITING), b"", file::PUBLIC)?;
    let Some(mut session) = on_trial(machine)? else { return Ok(()) };
    if std::mem::replace(&mut session.trial()?.awaits_coordinator, true) { Ok(()) } else { session.save() }
}

#[derive(Default)]
struct AgentHealth {
    restarts: u32,
    has_connected: bool,
    /// This says why the agent has yet to reach the coordinator, if the trial needs it to.
    problem: Option<String>,
}

/// Checks the new system once. An error only means that it is not healthy yet.
async fn check_once(
    machine: &Machine,
    trial: &Trial,
    extra: &mut Pending,
    restores: &Waves,
    agent: &mut AgentHealth,
) -> Result<PollOutcome> {
    let root = &machine.root;
    let systemd = Systemd::connect(root).await?;
    let is_configuring = root.join(handoff::CLUSTER).exists();
    let (state, restarts) = systemd.state_and_restarts(FIRST_BOOT_UNIT).await?;
    // Once the certificates are made, the unit routinely fails and restarts until operators' webhooks are up.
    let is_stuck = restarts >= MAX_RESTARTS && !root.join(RECERT_DONE).exists();
    if is_configuring && (state == "failed" || is_stuck) {
        return Ok(PollOutcome::Failed(format!(
            "the first boot's configuration failed; see the log of {FIRST_BOOT_UNIT}"
        )));
    }
    ensure!(!is_configuring, "the first boot's configuration has not finished");
    if trial.has_agent {
        let (state, restarts) = systemd.state_and_restarts(AGENT_UNIT).await?;
        let has_crashed = std::mem::replace(&mut agent.restarts, restarts) != restarts;
        if (has_crashed || state != "running") && restarts >= MAX_RESTARTS || state == "failed" {
            return Ok(PollOutcome::Failed("the agent keeps crashing".into()));
        }
        ensure!(state == "running" && !has_crashed, "the agent is not running");
    }
    // A system that looks healthy and cannot be reached is as stranded as one that does not boot.
    if trial.order.is_some() && !trial.terms.allow_offline && !agent.has_connected {
        let status = sluice_client::agent_status(Path::new(sluice_client::AGENT_SOCKET)).await?;
        agent.has_connected = status.connected;
        agent.problem =
            (!status.connected).then(|| status.connection_problem.unwrap_or("it is connecting".into()));
    }

    let api = Objects::connect(root).await?;
    let cluster_id = api.all::<ClusterVersion>().get("version").await?.spec.cluster_id;
    ensure!(cluster_id.as_ref() == Some(&trial.cluster_id), "the cluster does not have its own id back");
    health::platform(&api).await?;
    match extra.advance(root, &api).await? {
        PollOutcome::Done => health::sriov(&api).await?,
        other => return Ok(other),
    }
    if !restores.is_empty() {
        backups::check_ready(&api).await?;
        match backups::advance(&api, restores).await? {
            PollOutcome::Done => backups::retain_volumes(&api, false).await?,
            other => return Ok(other),
        }
    }
    health::workloads(&api).await?;
    health::programs(root).await?;
    ensure!(!sluice_host::ostree::Ostree(root).has_staged(), "a deployment is staged, and awaits its reboot");
    Ok(PollOutcome::Done)
}

/// Waits until the upgrade is `span` old and the cluster is healthy. A failure rolls nothing back.
pub async fn soak(machine: &Machine, span: Duration) -> Result<()> {
    let mut healthy_at = Instant::now();
    loop {
        let health = health::everything(&machine.root).await;
        let mut session = open_session(machine)?;
        let state = session.record.state;
        ensure!(state == UpgradeState::Upgraded, "the soak was ended: the node is {}", state.in_words());
        let ends_at = session.record.since.context("the journal has no time")?.checked_add(span)?;
        match health {
            Ok(()) if Timestamp::now() >= ends_at => {
                session.record.reason = None;
                return session.enter(state);
            }
            Ok(()) => {
                healthy_at = Instant::now();
                session.show(format!("soaking until {ends_at:.0}"));
            }
            Err(error) if healthy_at.elapsed() > SOAK_TOLERANCE.min(span) => {
                return Err(session.fail(state, error.context("the soak failed")));
            }
            Err(error) => session.show(format!("soaking: {error:#}")),
        }
        drop(session);
        sleep(poll_interval(span)).await;
    }
}

pub async fn soak_and_finalize(machine: &Machine, span: Duration) -> Result<()> {
    if UpgradeJournal(&machine.root).read()?.state == UpgradeState::Upgraded {
        soak(machine, span).await?;
    }
    let mut session = open_session(machine)?;
    ensure!(
        matches!(session.record.state, UpgradeState::Upgraded | UpgradeState::Cleaning),
        "the upgrade was rolled back"
    );
    cleanup::finish(&mut session, false).await
}
