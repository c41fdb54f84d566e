//! The way back that needs no working system: GRUB boots the new stateroot once, and whatever goes wrong there
//! ends in a reboot. Back in the old one, this finds out what happened.

use std::io::Cursor;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use cpio::NewcBuilder;
use sluice_api::kinds::upgrade::{TrialTerms, UpgradeState};
use sluice_host::grub::Grub;
use sluice_host::program;
use sluice_os::file;

use super::homes;
use super::session::Session;
use super::tree::{Tree, wants_link};

/// Under the root. Once it exists, no unit here reboots the node.
pub const PASSED: &str = "run/sluice-trial-passed";
/// Under the root. While it exists, the supervisor alone ends the trial. systemd removes it if the supervisor dies.
pub const WAITING: &str = "run/sluice-trial/waiting";
/// Beside the journal.
pub const LOG: &str = "failed-boot.log";
const SUPERVISOR: &str = "usr/local/bin/sluice-trial";
const UNIT_DIR: &str = "etc/systemd/system";
const REBOOT: &str = "sluice-trial-reboot.service";
/// The first two also go into the initramfs.
const UNITS: [(&str, &str); 4] = [
    (REBOOT, include_str!("../../../systemd/trial/sluice-trial-reboot.service")),
    ("sluice-trial-deadline@.timer", include_str!("../../../systemd/trial/sluice-trial-deadline@.timer")),
    ("sluice-trial.service", include_str!("../../../systemd/trial/sluice-trial.service")),
    ("sluice-trial-again.service", include_str!("../../../systemd/trial/sluice-trial-again.service")),
];
const INITRD_DEADLINE: Duration = Duration::from_mins(10);
const LOG_LINES_REPORTED: usize = 20;

/// The timer is a little later than the supervisor, which can say why.
fn deadline(terms: &TrialTerms) -> Duration {
    terms.timeout + (terms.timeout / 10).max(Duration::from_secs(20))
}

/// Each unit, and the target that wants it.
fn reboot_links(deadline: Duration) -> [(String, &'static str); 3] {
    let timer = format!("sluice-trial-deadline@{}.timer", deadline.as_secs());
    [(timer, "sysinit.target"), (REBOOT.into(), "emergency.target"), (REBOOT.into(), "rescue.target")]
}

/// Its units have names of their own, so that its shorter timer cannot fire in the real root.
pub fn initrd_overlay() -> Result<Vec<u8>> {
    let own = |text: &str| text.replace("sluice-trial-", "sluice-initrd-");
    let mut members =
        Vec::from(["etc", "etc/systemd", UNIT_DIR].map(|dir| (dir.to_owned(), 0o040755, String::new())));
    members.extend(
        UNITS[..2].iter().map(|(name, text)| (format!("{UNIT_DIR}/{}", own(name)), 0o100644, own(text))),
    );
    for (unit, target) in reboot_links(INITRD_DEADLINE) {
        let (link, file) = wants_link(&own(&unit), target);
        members.push((format!("{UNIT_DIR}/{target}.wants"), 0o040755, String::new()));
        members.push((link.display().to_string(), 0o120777, file));
    }
    let members =
        members.into_iter().map(|(name, mode, text)| (NewcBuilder::new(&name).mode(mode), Cursor::new(text)));
    Ok(cpio::write_cpio(members, Vec::new())?)
}

pub fn install(tree: &Tree, binary: &[u8], terms: &TrialTerms) -> Result<()> {
    remove(tree)?;
    tree.put(SUPERVISOR, binary, 0o755)?;
    UNITS.iter().try_for_each(|(name, text)| {
        tree.put(Path::new(UNIT_DIR).join(name), text.as_bytes(), file::PUBLIC)
    })?;
    UNITS[2..].iter().try_for_each(|(name, _)| tree.enable(name, "multi-user.target"))?;
    reboot_links(deadline(terms)).iter().try_for_each(|(unit, target)| tree.enable(unit, target))
}

pub fn remove(tree: &Tree) -> Result<()> {
    let units = walkdir::WalkDir::new(tree.locate(UNIT_DIR)?).max_depth(2).into_iter().flatten();
    let is_own = |it: &walkdir::DirEntry| it.file_name().to_string_lossy().starts_with("sluice-trial");
    units.filter(is_own).collect::<Vec<_>>().iter().try_for_each(|it| file::remove(it.path()))?;
    tree.remove(SUPERVISOR)
}

/// The next boot is a trial of the new stateroot, and the one after it is the old system.
pub fn arm(session: &mut Session) -> Result<()> {
    let (stateroot, trial) = (session.target()?.stateroot(), session.trial()?.clone());
    if !session.record.has_fallback {
        return session.ostree.set_default(&session.ostree.first_in(&stateroot)?.deployment);
    }
    // Moving the default renumbers the titles, so it comes first.
    session.ostree.set_default(&trial.old)?;
    // Each systemd ignores the arguments that are newer than it is.
    let arguments = format!(
        "sluice.trial panic=10 rd.shell=0 rd.emergency=reboot rd.systemd.wants=sluice-initrd-deadline@{}.timer \
         systemd.crash_reboot systemd.crash_action=reboot systemd.watchdog_sec=300",
        deadline(&trial.terms).as_secs()
    );
    // An update made during the trial becomes the first entry, and the old deployment then has this title.
    let old = session.ostree.first_in(&trial.old.stateroot)?.title;
    let displaced = old.strip_suffix(":0)").map(|head| format!("{head}:1)")).unwrap_or_default();
    Grub(session.root).arm(&session.ostree.first_in(&stateroot)?.title, &arguments, &displaced)
}

pub fn disarm(session: &Session) -> Result<()> {
    if session.record.has_fallback { Grub(session.root).disarm() } else { Ok(()) }
}

/// Every boot from now on is the old system.
pub fn return_to_old(session: &mut Session) -> Result<()> {
    disarm(session)?;
    let old = session.trial()?.old.clone();
    // Back in the old stateroot, its default may have moved on, and that is not Sluice's to undo.
    let default = session.ostree.entries()?.into_iter().next().map(|entry| entry.deployment.stateroot);
    if session.is_switched() || default.as_ref() != Some(&old.stateroot) {
        session.ostree.set_default(&old)?;
    }
    Ok(())
}

/// Notes a return to the old stateroot, however it came about.
pub fn settle(session: &mut Session) -> Result<()> {
    let Some(trial) = session.record.trial.clone().filter(|_| !session.is_switched()) else { return Ok(()) };
    match session.record.state {
        UpgradeState::OnTrial if sluice_os::boot_id(session.root)? != trial.armed_in => {
            let was_ignored = session.record.has_fallback && Grub(session.root).is_armed()?;
            return_to_old(session)?;
            let reason = match (session.record.reason.take(), &session.record.progress) {
                (Some(verdict), _) => verdict,
                _ if was_ignored => "GRUB did not take the trial: it cannot write /boot, or did not read user.cfg".into(),
                _ if trial.boots.len() <= trial.further_trials.into() => {
                    "the new system never got as far as Sluice's supervisor: its kernel panicked, its boot hung or \
                     ended in emergency mode, or the power was cut"
                        .into()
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
            fetch_homes(session)?;
            // A trial may have filled the disk, and the abort that mends that has to get past here.
            session.enter(UpgradeState::FellBack).unwrap_or_else(|error| tracing::error!("{error:#}"));
            Ok(())
        }
        UpgradeState::RollingBack => {
            return_to_old(session)?;
            fetch_homes(session)?;
            session.enter(UpgradeState::RolledBack)
        }
        // Someone has gone back by hand.
        UpgradeState::Upgraded if session.ostree.is_default(&session.booted)? => {
            fetch_homes(session)?;
            session.enter(UpgradeState::RolledBack)
        }
        _ => Ok(()),
    }
}

fn fetch_homes(session: &mut Session) -> Result<()> {
    session.target().map(|target| homes::catch_up(session, &target.stateroot()))
}

/// Copies the end of the failed boot's log beside the journal, and returns the part that may leave the node.
fn keep_log(session: &Session) -> Result<Vec<String>> {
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
    let worst = super::masked(&read(&["--priority=warning", &format!("--lines={LOG_LINES_REPORTED}")])?)?;
    Ok(worst.lines().take(LOG_LINES_REPORTED).map(|line| line.chars().take(300).collect()).collect())
}
