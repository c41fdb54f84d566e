//! This module finds out, back in the old stateroot, how a trial or a rollback ended.

use std::process::Command;

use anyhow::Result;
use sluice_api::kinds::upgrade::UpgradeState;
use sluice_host::grub::Grub;
use sluice_host::program;

use super::fallback::return_to_old;
use super::homes;
use super::machine::Machine;
use super::report::masked;
use super::session::UpgradeSession;

/// This file is kept beside the journal.
const LOG: &str = "failed-boot.log";
const LOG_LINES_REPORTED: usize = 20;

/// Locks the record, and brings it into line with what has really booted.
pub fn open_session(machine: &Machine) -> Result<UpgradeSession<'_>> {
    let mut session = UpgradeSession::open_unsettled(machine)?;
    settle(&mut session)?;
    Ok(session)
}

/// Records a return to the old stateroot, however it came about.
pub fn settle(session: &mut UpgradeSession) -> Result<()> {
    let Some(trial) = session.record.trial.clone().filter(|_| !session.is_switched()) else { return Ok(()) };
    match session.record.state {
        UpgradeState::OnTrial if sluice_os::boot_id(session.root)? != trial.armed_in => {
            let was_ignored = session.record.has_fallback && Grub(session.root).is_armed()?;
            return_to_old(session)?;
            let reason = match (session.record.reason.take(), &session.record.progress) {
                (Some(verdict), _) => verdict,
                _ if was_ignored => {
                    "GRUB did not take the trial: it cannot write /boot, or did not read user.cfg".into()
                }
                _ if trial.boots.len() <= trial.further_trials.into() => {
                    let advice =
                        if trial.terms.kexec { "; some hardware needs a start without --kexec" } else { "" };
                    format!(
                        "the new system never got as far as Sluice's supervisor: its kernel panicked, its boot hung or \
                         ended in emergency mode, or the power was cut{advice}"
                    )
                }
                (None, last) => format!(
                    "the trial was ended by its deadline, a crash or a power cut; the last news was: {}",
                    last.as_deref().unwrap_or("none")
                ),
            };
            session.record.reason = Some(format!("rolled back: {reason}"));
            match keep_log(session) {
                Ok(lines) => session.record.failed_boot_log = lines,
                Err(error) => session.warn(format!("the failed boot left no log: {error:#}")),
            }
            carry_homes_back(session)?;
            // A trial may have filled the disk, and the abort that frees it has to get past here.
            session.enter(UpgradeState::FellBack).unwrap_or_else(|error| tracing::error!("{error:#}"));
            Ok(())
        }
        UpgradeState::RollingBack => {
            return_to_old(session)?;
            carry_homes_back(session)?;
            session.enter(UpgradeState::RolledBack)
        }
        // Someone has gone back by hand.
        UpgradeState::Upgraded if session.ostree.is_default(&session.booted)? => {
            carry_homes_back(session)?;
            session.enter(UpgradeState::RolledBack)
        }
        _ => Ok(()),
    }
}

fn carry_homes_back(session: &mut UpgradeSession) -> Result<()> {
    session.target().map(|target| homes::catch_up(session, &target.stateroot()))
}

/// Copies the end of the failed boot's log beside the journal, and returns the part that may leave the node.
fn keep_log(session: &UpgradeSession) -> Result<Vec<String>> {
    let dir = session.ostree.stateroot_dir(&session.target()?.stateroot()).join("var/log/journal");
    let read = |options: &[&str]| {
        let mut command = Command::new("journalctl");
        program::run(
            command.args(["--quiet", "--no-pager", "--no-hostname", "--directory"]).arg(&dir).args(options),
        )
    };
    let whole = read(&["--lines=5000"])?;
    anyhow::ensure!(!whole.is_empty(), "its journal is empty");
    session.journal.put(LOG, whole.as_bytes())?;
    let worst = masked(&read(&["--priority=warning", &format!("--lines={LOG_LINES_REPORTED}")])?)?;
    Ok(worst.lines().take(LOG_LINES_REPORTED).map(|line| line.chars().take(300).collect()).collect())
}
