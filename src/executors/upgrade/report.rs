//! This module builds what the node reports about its upgrade.

use std::path::Path;

use anyhow::Result;
use sluice_api::kinds::upgrade::{UpgradeFacts, UpgradeState};
use sluice_host::ostree::Ostree;
use sluice_rules::{Masks, Rules};

use crate::journal::upgrade::{UpgradeJournal, UpgradeRecord};

/// An error in reading the journal becomes the reason, since a report must go out regardless.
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

pub fn facts_of(root: &Path, record: UpgradeRecord) -> UpgradeFacts {
    let can_roll_back = matches!(record.state, UpgradeState::OnTrial | UpgradeState::Upgraded);
    let booted = Ostree(root).booted().ok().map(|entry| entry.deployment.stateroot);
    let needed = match record.state {
        UpgradeState::Prepared | UpgradeState::StartFailed => record.target.as_ref().map(|it| it.stateroot()),
        _ => record.trial.as_ref().filter(|_| can_roll_back).map(|trial| trial.old.stateroot.clone()),
    };
    let lost = needed.and_then(|stateroot| Ostree(root).check_whole(&stateroot).err());
    let lost = lost.map(|error| format!("{error:#}, so the node cannot boot it"));
    UpgradeFacts {
        stage: record.state.stage(),
        state: record.state,
        since: record.since,
        booted,
        old: record.trial.as_ref().map(|trial| trial.old.stateroot.clone()),
        target: record.target,
        pinned_image: record.pinned_image,
        progress: record.progress,
        reason: record.reason,
        failed_boot_log: record.failed_boot_log,
        rollback_expires_at: record.trial.filter(|_| can_roll_back).and_then(|it| it.rollback_expires_at),
        warnings: record.warnings.into_iter().chain(lost).collect(),
        site: None,
    }
}

/// Says whether the last boot may have ended a stage that the record still shows as under way.
pub fn is_unsettled(facts: &UpgradeFacts) -> bool {
    matches!(facts.state, UpgradeState::OnTrial | UpgradeState::Upgraded | UpgradeState::RollingBack)
        && facts.booted != facts.target.as_ref().map(|target| target.stateroot())
}

/// Masks the secrets in another program's output, so that it can be logged and reported.
pub fn masked(text: &str) -> Result<String> {
    Ok(Masks::new(&Rules::load(&[])?).text(text))
}
