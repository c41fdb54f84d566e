//! This module arms the way back that needs no working system. GRUB boots the new stateroot once, and whatever goes
//! wrong there ends in a reboot.

use std::io::Cursor;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use cpio::NewcBuilder;
use sluice_api::kinds::upgrade::{TrialTerms, UpgradeState};
use sluice_host::grub::Grub;
use sluice_host::kexec;
use sluice_os::file;

use super::session::UpgradeSession;
use super::tree::{Tree, wants_link};

/// Once this file exists, none of the trial's units reboots the node.
pub const PASSED: &str = "run/sluice-trial-passed";
/// While this file exists, the supervisor alone ends the trial. systemd removes it if the supervisor dies.
pub const WAITING: &str = "run/sluice-trial/waiting";
const SUPERVISOR: &str = "usr/local/bin/sluice-trial";
const UNIT_DIR: &str = "etc/systemd/system";
const REBOOT: &str = "sluice-trial-reboot.service";
/// The first two units also go into the initramfs.
const UNITS: [(&str, &str); 4] = [
    (REBOOT, include_str!("../../../systemd/trial/sluice-trial-reboot.service")),
    ("sluice-trial-deadline@.timer", include_str!("../../../systemd/trial/sluice-trial-deadline@.timer")),
    ("sluice-trial.service", include_str!("../../../systemd/trial/sluice-trial.service")),
    ("sluice-trial-again.service", include_str!("../../../systemd/trial/sluice-trial-again.service")),
];
const INITRD_DEADLINE: Duration = Duration::from_mins(10);

/// The timer fires a little after the supervisor's own deadline, because only the supervisor can record a reason.
fn deadline(terms: &TrialTerms) -> Duration {
    terms.timeout + (terms.timeout / 10).max(Duration::from_secs(20))
}

/// Returns each unit that reboots the node, with the target that wants it.
fn reboot_links(deadline: Duration) -> [(String, &'static str); 3] {
    let timer = format!("sluice-trial-deadline@{}.timer", deadline.as_secs());
    [(timer, "sysinit.target"), (REBOOT.into(), "emergency.target"), (REBOOT.into(), "rescue.target")]
}

/// The initramfs' units have names of their own, so that their shorter timer cannot fire in the real root.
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

/// Makes the next boot a trial of the new stateroot. The boot after that starts the old system.
pub fn arm(session: &mut UpgradeSession) -> Result<()> {
    let (stateroot, trial) = (session.target()?.stateroot(), session.trial()?.clone());
    session.ostree.check_whole(&stateroot)?;
    if !session.record.has_fallback {
        return session.ostree.set_default(&session.ostree.first_in(&stateroot)?.deployment);
    }
    // Moving the default renumbers the titles, so the default is set before any title is read.
    session.ostree.set_default(&trial.old)?;
    // An update made during the trial becomes the first entry, and the old deployment then has this title.
    let old = session.ostree.first_in(&trial.old.stateroot)?.title;
    let displaced = old.strip_suffix(":0)").map(|head| format!("{head}:1)")).unwrap_or_default();
    Grub(session.root).arm(
        &session.ostree.first_in(&stateroot)?.title,
        &kernel_arguments(&trial.terms),
        &displaced,
    )
}

/// Both spellings of the crash action are given, and a systemd ignores the one that it does not know.
fn kernel_arguments(terms: &TrialTerms) -> String {
    format!(
        "sluice.trial panic=10 rd.shell=0 rd.emergency=reboot rd.systemd.wants=sluice-initrd-deadline@{}.timer \
         systemd.crash_reboot systemd.crash_action=reboot systemd.watchdog_sec=300",
        deadline(terms).as_secs()
    )
}

/// Moves an armed trial from GRUB to kexec if its terms ask for that, and says whether the kernel has taken it.
pub fn load_kexec(session: &mut UpgradeSession) -> Result<bool> {
    let (terms, has_fallback) = (session.trial()?.terms, session.record.has_fallback);
    if !terms.kexec || session.record.state != UpgradeState::OnTrial {
        return Ok(false);
    }
    let entry = session.ostree.first_in(&session.target()?.stateroot())?;
    let arguments = if has_fallback { kernel_arguments(&terms) } else { String::new() };
    if let Err(error) = kexec::load(session.root, &entry, &arguments) {
        session.warn(format!("kexec was refused, so the node reboots as usual: {error:#}"));
        return Ok(false);
    }
    // Otherwise the boot after a failed trial would be a second one.
    if has_fallback {
        Grub(session.root).forget_entry()?;
    }
    Ok(true)
}

pub fn disarm(session: &UpgradeSession) -> Result<()> {
    if session.record.has_fallback { Grub(session.root).disarm() } else { Ok(()) }
}

pub fn check_way_back(session: &mut UpgradeSession) -> Result<()> {
    let old = session.trial()?.old.clone();
    ensure!(
        session.ostree.entries()?.iter().any(|it| it.deployment == old),
        "the old deployment {old} is gone"
    );
    session.ostree.check_whole(&old.stateroot)
}

/// Makes every later boot start the old system.
pub fn return_to_old(session: &mut UpgradeSession) -> Result<()> {
    disarm(session)?;
    // Any later reboot could start a kernel that is left loaded.
    if session.trial()?.terms.kexec && !session.is_switched() {
        kexec::unload(session.root)?;
    }
    let old = session.trial()?.old.clone();
    // If the old stateroot is running, someone may have made another of its deployments the default, and that stands.
    let default = session.ostree.entries()?.into_iter().next().map(|entry| entry.deployment.stateroot);
    if session.is_switched() || default.as_ref() != Some(&old.stateroot) {
        session.ostree.set_default(&old)?;
    }
    Ok(())
}
