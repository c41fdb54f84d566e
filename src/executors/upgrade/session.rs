//! This module holds the upgrade's record open under its lock, and saves each change of state.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use sluice_api::kinds::upgrade::{Target, UpgradeFacts, UpgradeState};
use sluice_api::refusal::Refusal;
use sluice_host::ostree::{Deployment, Ostree};

use super::machine::Machine;
use super::report;
use crate::journal::upgrade::{Trial, UpgradeJournal, UpgradeRecord};

pub struct UpgradeSession<'a> {
    pub machine: &'a Machine,
    pub root: &'a Path,
    pub ostree: Ostree<'a>,
    pub journal: UpgradeJournal<'a>,
    pub record: UpgradeRecord,
    pub booted: Deployment,
    _lock: File,
}

impl<'a> UpgradeSession<'a> {
    /// The record may not match what has booted since, so stages must use `settle::open_session`.
    pub fn open_unsettled(machine: &'a Machine) -> Result<Self> {
        let root = machine.root.as_path();
        let (ostree, journal) = (Ostree(root), UpgradeJournal(root));
        let refuse = |error: anyhow::Error, hint: &str| Refusal::conflict(format!("{error:#}"), hint);
        let booted = ostree.booted().map_err(|it| refuse(it, "Image-based upgrades need RHCOS."))?.deployment;
        let lock = journal.lock().map_err(|it| refuse(it, "Nothing was changed."))?;
        Ok(Self { machine, root, record: journal.read()?, ostree, journal, booted, _lock: lock })
    }

    pub fn facts(&self) -> UpgradeFacts {
        report::facts_of(self.root, self.record.clone())
    }

    pub fn target(&self) -> Result<Target> {
        self.record.target.clone().context("the upgrade's journal names no target")
    }

    pub fn trial(&mut self) -> Result<&mut Trial> {
        self.record.trial.as_mut().context("the upgrade's journal holds no trial")
    }

    /// Says whether the new stateroot is the one that is running.
    pub fn is_switched(&self) -> bool {
        self.record.made.stateroot.as_ref() == Some(&self.booted.stateroot)
    }

    pub fn save(&self) -> Result<()> {
        self.journal.write(&self.record)
    }

    pub fn enter(&mut self, state: UpgradeState) -> Result<()> {
        if self.record.state != state {
            (self.record.state, self.record.since) = (state, Some(Timestamp::now()));
        }
        self.record.progress = None;
        self.save()?;
        tracing::info!("upgrade: {}", state.in_words());
        fail_point(&state.in_words());
        Ok(())
    }

    /// Saves the record, and with it the intent of the step that follows.
    pub fn begin(&mut self, step: &str) -> Result<()> {
        self.record.progress = Some(step.into());
        self.save()?;
        tracing::info!("upgrade: {step}");
        fail_point(step);
        Ok(())
    }

    /// Progress only informs, so a disk that is too full to save it does not stop the work.
    pub fn show(&mut self, progress: String) {
        if self.record.progress.as_ref() != Some(&progress) {
            tracing::info!("upgrade: {progress}");
            self.record.progress = Some(progress);
            self.save().unwrap_or_else(|error| tracing::warn!("{error:#}"));
        }
    }

    pub fn warn(&mut self, warning: String) {
        if !self.record.warnings.contains(&warning) {
            tracing::warn!("{warning}");
            self.record.warnings.push(warning);
        }
    }

    /// Records the failure, and hands it back.
    pub fn fail(&mut self, state: UpgradeState, error: anyhow::Error) -> anyhow::Error {
        let reason = format!("{error:#}");
        self.record.reason = Some(reason.clone());
        self.enter(state).unwrap_or_else(|error| tracing::error!("{error:#}"));
        anyhow::Error::msg(reason)
    }
}

/// A build for tests stops once at each step that is armed, until the test kills it or deletes `stopped`.
pub fn fail_point(step: &str) {
    let Some(dir) = std::env::var_os("SLUICE_FAIL_POINTS").filter(|_| cfg!(feature = "rig")) else { return };
    let (dir, step) = (Path::new(&dir), step.replace([' ', '/'], "-"));
    let is_armed = ["all", &step].iter().any(|name| dir.join(name).exists());
    if is_armed && File::create_new(dir.join(format!("{step}.hit"))).is_ok() {
        std::fs::write(dir.join("stopped"), step).ok();
        while dir.join("stopped").exists() {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }
}
