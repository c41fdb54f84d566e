//! Takes the agent off a node. It deletes files by name, and none that a MachineConfig or a package owns.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;
use sluice_executors::journal::{self, Journal};
use sluice_executors::{Executors, MID_ROLLOUT, UninstallPlan};
use sluice_host::install;
use sluice_host::service::systemctl;
use sluice_os::file;

use crate::config::{Config, DEFAULT_PATH};

#[derive(Debug, Default, Serialize)]
pub struct UninstallSummary {
    pub undone: Vec<String>,
    pub removed: Vec<PathBuf>,
    pub left: Vec<String>,
    pub failures: Vec<String>,
}

pub struct Uninstall {
    config: Config,
    force: bool,
}

impl Uninstall {
    /// Unless forced, this refuses if a MachineConfig would bring the agent back, or if a rollout or a pod would be
    /// harmed.
    pub async fn prepare(config_path: &Path, force: bool) -> Result<Self> {
        let this = Self { config: Config::load_what_is_left(config_path)?, force };
        ensure!(
            !this.is_the_service() || nix::unistd::geteuid().is_root(),
            "only root can uninstall the agent\n  Run it with sudo."
        );
        ensure!(
            force || !this.has_machineconfig(),
            "a MachineConfig still installs the agent here, or else a DaemonSet, and would bring it back with a new key\n  \
             Delete the MachineConfig first, and wait for its pool to update; or apply `--daemonset removal`. Or add --force."
        );
        this.check_harmless().await?;
        Ok(this)
    }

    /// An agent with another configuration was started by hand, and the units and the binary are not its own.
    fn is_the_service(&self) -> bool {
        self.config.path == Path::new(DEFAULT_PATH)
    }

    fn has_machineconfig(&self) -> bool {
        self.is_the_service() && Path::new(install::SETTINGS).exists()
    }

    /// The installer comes first, since it starts the agent.
    fn units(&self) -> impl Iterator<Item = &'static str> {
        let has_units = self.is_the_service() && Path::new("/run/systemd/system").is_dir();
        install::UNITS.into_iter().filter(move |_| has_units).map(|(name, _)| name)
    }

    /// Also says whether the journal could be read. The journal is read afresh, as the agent may still be writing it.
    fn executors(&self) -> (Executors, bool) {
        let journal = Journal::open(&self.config.state_dir).ok();
        let is_readable = journal.is_some();
        let journal = journal.unwrap_or_else(|| Journal::empty(&self.config.state_dir));
        (self.config.executors(Arc::new(journal)), is_readable)
    }

    async fn check_harmless(&self) -> Result<()> {
        if self.force {
            return Ok(());
        }
        let journal = Journal::open(&self.config.state_dir).map_err(|error| {
            anyhow!("{error:#}\n  To uninstall without knowing what there is to undo, add --force.")
        })?;
        ensure!(!journal.read().is_in_step(), MID_ROLLOUT);
        self.config.executors(Arc::new(journal)).check_uninstall().await
    }

    /// Says what `run` would do.
    pub fn plan(&self) -> UninstallSummary {
        let (executors, is_readable) = self.executors();
        let UninstallPlan { undone, left } = executors.plan_uninstall();
        let mut plan = UninstallSummary { undone, removed: self.files(), left, failures: Vec::new() };
        if !is_readable {
            plan.left.push(journal::LEFT_IF_UNREADABLE.into());
        }
        plan.left.push("This node's enrolment. Revoke it with `sluice node remove`.".into());
        if self.has_machineconfig() {
            plan.left.push(
                "The MachineConfig's files and units, which install the agent again at the next boot.".into(),
            );
        } else if self.config.path.exists() {
            plan.left.push(format!("{}, and the files that it names.", self.config.path.display()));
        }
        if self.is_the_service() && Path::new(install::PACKAGED_BINARY).exists() {
            plan.left.push(format!("{} and its units. Remove their package.", install::PACKAGED_BINARY));
        }
        plan
    }

    fn files(&self) -> Vec<PathBuf> {
        let Config { state_dir, socket, .. } = &self.config;
        // If the folder cannot be listed, it cannot be removed either, and the summary says so.
        let records = journal::kind_record_names(state_dir).unwrap_or_default();
        let names =
            [journal::FILE, journal::IDENTITY_FILE].into_iter().chain(records.iter().map(String::as_str));
        let paths = names.map(|name| state_dir.join(name));
        let mut files: Vec<PathBuf> =
            paths.flat_map(|path| [path.clone(), path.with_added_extension("new")]).collect();
        if socket.symlink_metadata().is_ok_and(|found| found.file_type().is_socket()) {
            files.push(socket.clone());
        }
        // With no sign of the installer, someone else put the binary there.
        if self.is_the_service() && Path::new(install::STATE_DIR).exists() {
            files.extend(install::CREATED.map(PathBuf::from));
        }
        files.retain(|path| path.symlink_metadata().is_ok());
        files
    }

    /// An error means that nothing has changed. Failures after the agent has stopped are collected in the summary.
    pub async fn run(self) -> Result<UninstallSummary> {
        let were_active: Vec<&str> =
            self.units().filter(|unit| systemctl(&["is-active", unit]).is_ok()).collect();
        let _lock = match self.stop_agent().await {
            Ok(lock) => lock,
            Err(refusal) => {
                were_active.iter().rev().try_for_each(|unit| systemctl(&["start", "--no-block", unit]))?;
                return Err(refusal);
            }
        };
        let mut summary = self.plan();
        let (executors, _) = self.executors();
        summary.failures = executors.uninstall().await.iter().map(|error| format!("{error:#}")).collect();
        if !summary.failures.is_empty() {
            summary.undone.clear();
            if !self.force {
                let rest = "Every file, with the agent stopped. Run this again, or add --force to leave what failed.";
                return Ok(UninstallSummary { removed: Vec::new(), left: vec![rest.into()], ..summary });
            }
        }
        // A MachineConfig's units are the Machine Config Operator's to disable.
        if !self.has_machineconfig() {
            let enabled = self.units().filter(|unit| systemctl(&["is-enabled", unit]).is_ok());
            let errors = enabled.filter_map(|unit| systemctl(&["disable", unit]).err());
            summary.failures.extend(errors.map(|error| format!("{error:#}")));
        }
        self.remove_files(&mut summary);
        Ok(summary)
    }

    /// Stops the agent, and returns the lock that it held.
    async fn stop_agent(&self) -> Result<Option<fs::File>> {
        // Units are given as patterns, since naming one that is not installed is an error.
        self.units().try_for_each(|unit| systemctl(&["stop", &format!("{unit}*")]))?;
        let dir = &self.config.state_dir;
        let lock = dir.exists().then(|| file::lock_dir(dir)).transpose()?;
        // An order may have arrived since `prepare` checked.
        self.check_harmless().await?;
        Ok(lock)
    }

    fn remove_files(&self, summary: &mut UninstallSummary) {
        summary.removed.retain(|path| {
            let result = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
            result
                .map_err(|error| summary.failures.push(format!("cannot remove {}: {error}", path.display())))
                .is_ok()
        });
        // /etc/sluice is the package's or the administrator's while it holds anything.
        let usual =
            ["/run/sluice", "/etc/sluice"].map(Path::new).into_iter().filter(|_| self.is_the_service());
        for folder in usual.chain([self.config.state_dir.as_path()]).filter(|folder| folder.exists()) {
            match fs::remove_dir(folder) {
                Ok(()) => summary.removed.push(folder.into()),
                Err(error) => summary.left.push(format!("{}: {error}.", folder.display())),
            }
        }
    }
}
