//! Image-based upgrades: a second ostree stateroot is built from a seed image, and booted on trial.

mod backups;
mod carry;
mod cleanup;
mod coordinators;
pub mod executor;
mod fallback;
mod handoff;
mod health;
mod homes;
mod manifests;
mod precache;
mod prep;
mod seed;
mod session;
mod site;
mod stateroot;
mod switch;
mod tree;
pub mod trial;
mod volumes;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use sluice_api::kinds::upgrade::{Transition, UpgradeAction, UpgradeFacts, UpgradeState, Verb};
use sluice_api::refusal::Refusal;
use sluice_host::ostree::Ostree;
use sluice_host::systemd::Reboot;
use sluice_rules::{Masks, Rules};

pub use self::carry::AgentFiles;
use self::session::Session;
use crate::journal::upgrade::{Record, UpgradeJournal};

/// The machine that is being upgraded. Its stages block, so they get a process of their own.
pub struct Machine {
    pub root: PathBuf,
    /// Absent where no agent is configured.
    pub agent: Option<AgentFiles>,
}

/// What cannot be read is given as the reason, since a report must go out regardless.
pub fn facts(root: &Path) -> UpgradeFacts {
    match UpgradeJournal(root).read() {
        Ok(record) => facts_of(root, record),
        Err(error) => UpgradeFacts {
            state: UpgradeState::Unknown,
            reason: Some(format!("{error:#}")),
            ..Default::default()
        },
    }
}

fn facts_of(root: &Path, record: Record) -> UpgradeFacts {
    let can_roll_back = matches!(record.state, UpgradeState::OnTrial | UpgradeState::Upgraded);
    UpgradeFacts {
        stage: record.state.stage(),
        state: record.state,
        since: record.since,
        booted: Ostree(root).booted().ok().map(|entry| entry.deployment.stateroot),
        old: record.trial.as_ref().map(|trial| trial.old.stateroot.clone()),
        target: record.target,
        pinned_image: record.pinned_image,
        progress: record.progress,
        reason: record.reason,
        failed_boot_log: record.failed_boot_log,
        rollback_expires_at: record.trial.filter(|_| can_roll_back).and_then(|it| it.rollback_expires_at),
        warnings: record.warnings,
    }
}

/// Whether the last boot may have ended a stage that the record still shows as under way.
pub fn is_unsettled(facts: &UpgradeFacts) -> bool {
    matches!(facts.state, UpgradeState::OnTrial | UpgradeState::Upgraded | UpgradeState::RollingBack)
        && facts.booted != facts.target.as_ref().map(|target| target.stateroot())
}

/// `Ok(false)` when the node is there already.
pub fn admit(facts: &UpgradeFacts, action: &UpgradeAction) -> Result<bool, Refusal> {
    match facts.transition(action.verb, action.target.as_ref()) {
        Transition::Allowed => Ok(true),
        Transition::AlreadyThere => Ok(false),
        Transition::Refused(way_out) => Err(Refusal::conflict(
            format!("cannot {} a node that is {}", action.verb, facts.state.in_words()),
            format!("Instead, {way_out}."),
        )),
    }
}

impl Machine {
    /// Carries out a stage, or the rest of one that was cut short. With a coordinator's `order`, a stage that reboots
    /// lasts until its result is known; without, it ends when the reboot has been asked for.
    /// An error that is a `Refusal` has changed nothing.
    pub async fn perform(&self, action: &UpgradeAction, order: Option<u64>) -> Result<()> {
        action.check()?;
        let mut session = Session::open(self)?;
        let is_expected = matches!(
            session.record.state,
            UpgradeState::OnTrial | UpgradeState::Upgraded | UpgradeState::RollingBack
        );
        if session.is_switched()
            && !is_expected
            && !session.record.keeps_new
            && !matches!(action.verb, Verb::Rollback | Verb::Settle)
        {
            let hint = "Sluice will neither delete nor replace a system that is running. Boot the old stateroot first.";
            return Err(Refusal::conflict("the new stateroot has been booted by hand", hint).into());
        }
        let is_resumed = order.is_some() && session.record.trial.as_ref().is_some_and(|it| it.order == order);
        let needs_reboot = match action.verb {
            // It was begun, and has ended.
            Verb::Start if is_resumed && session.record.state.is_failed() => false,
            _ if !admit(&session.facts(), action)? => return Ok(()),
            Verb::Prep => return prep::prepare(&mut session, action.target.as_ref()).await,
            Verb::Start => switch::start(&mut session, action, order).await?,
            Verb::Run => {
                if admit(&session.facts(), &UpgradeAction { verb: Verb::Prep, ..action.clone() })? {
                    prep::prepare(&mut session, action.target.as_ref()).await?;
                }
                if session.record.state == UpgradeState::Upgraded {
                    drop(session);
                    return trial::soak_and_finalize(self, action.soak).await;
                }
                switch::start(&mut session, action, order).await?
            }
            Verb::Soak => {
                drop(session);
                return trial::soak(self, action.soak).await;
            }
            Verb::Rollback => switch::roll_back(&mut session, action.force).await?,
            Verb::Finalize | Verb::Abort | Verb::Withdraw => {
                return cleanup::finish(&mut session, action.force).await;
            }
            Verb::Settle | Verb::Unknown => return Ok(()),
        };
        let is_in_doubt = needs_reboot && switch::reboot(&mut session).await? == Reboot::InDoubt;
        drop(session);
        if order.is_some() || is_in_doubt {
            let ended = switch::await_result(self).await?;
            let asked_for =
                if action.verb == Verb::Rollback { UpgradeState::RolledBack } else { UpgradeState::Upgraded };
            let state = format!("the node is {}", ended.state.in_words());
            ensure!(ended.state == asked_for, "{}", ended.reason.unwrap_or(state));
        }
        Ok(())
    }
}

/// Other programs' words, fit to be logged and reported.
fn masked(text: &str) -> Result<String> {
    Ok(Masks::new(&Rules::load(&[])?).text(text))
}
