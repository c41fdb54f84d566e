//! This module decides whether a stage may begin, and hands it to the module that carries it out.

use anyhow::{Result, ensure};
use sluice_api::kinds::upgrade::{Transition, UpgradeAction, UpgradeFacts, UpgradeState, Verb};
use sluice_api::refusal::Refusal;
use sluice_host::systemd::Reboot;

use super::machine::Machine;
use super::settle::open_session;
use super::{cleanup, prep, switch, trial};
use crate::journal::upgrade::UpgradeRecord;

/// Says whether the action has anything to do, and refuses one that the node's state does not allow.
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

/// A trial that fails with no old stateroot to go back to leaves the node in the new one.
fn has_failed_in_place(record: &UpgradeRecord) -> bool {
    record.state == UpgradeState::Upgraded && record.reason.is_some()
}

impl Machine {
    /// Carries out a stage, or the rest of one that was cut short. With a coordinator's `order`, a stage that reboots
    /// lasts until its result is known; without one, it ends when the reboot has been asked for.
    /// An error that is a `Refusal` has changed nothing.
    pub async fn perform(&self, action: &UpgradeAction, order: Option<u64>) -> Result<()> {
        action.check()?;
        let mut session = open_session(self)?;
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
            // This order has begun a trial before, and must not begin a second.
            Verb::Start
                if is_resumed
                    && (session.record.state.is_failed() || has_failed_in_place(&session.record)) =>
            {
                false
            }
            _ if !admit(&session.facts(), action)? => return Ok(()),
            Verb::Prep => return prep::prepare(&mut session, action).await,
            Verb::Start => switch::start(&mut session, action, order).await?,
            Verb::Run => {
                if admit(&session.facts(), &UpgradeAction { verb: Verb::Prep, ..action.clone() })? {
                    prep::prepare(&mut session, action).await?;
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
            ensure!(
                ended.state == asked_for && !has_failed_in_place(&ended),
                "{}",
                ended.reason.unwrap_or(state)
            );
        }
        Ok(())
    }
}
