//! Takes the agent off a node. It deletes files by name, and none that a MachineConfig or a package owns.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use serde::Serialize;
use sluice_api::kinds::pids::check::pods_over;
use sluice_api::protocol::StepState;
use sluice_api::refusal::some_of;
use sluice_executors::journal::Journal;
use sluice_executors::mtu;
use sluice_executors::pids::steps::NodePids;
use sluice_host::install;
use sluice_host::service::systemctl;
use sluice_os::file;

use crate::config::{Config, DEFAULT_PATH};

const STATE_FILES: [&str; 4] = ["journal.json", "journal.json.new", "identity.json", "identity.json.new"];

#[derive(Debug, Default, Serialize)]
pub struct Summary {
    pub undone: Vec<String>,
    pub removed: Vec<PathBuf>,
    pub left: Vec<String>,
    pub failures: Vec<String>,
}

pub struct Uninstall {
    config_path: PathBuf,
    config: Config,
    force: bool,
}

impl Uninstall {
    /// Refuses, unless forced, what would come back by itself, or harm a rollout or a pod.
    pub async fn prepare(config_path: &Path, force: bool) -> Result<Self> {
        let this =
            Self { config_path: config_path.into(), config: Config::load_what_is_left(config_path)?, force };
        ensure!(
            !this.is_the_service() || nix::unistd::geteuid().is_root(),
            "only root can uninstall the agent\n  Run it with sudo."
        );
        ensure!(
            force || !this.has_machineconfig(),
            "a MachineConfig still installs the agent here, and would bring it back with a new key\n  \
             Delete the MachineConfig first, and wait for its pool to update. Or add --force."
        );
        this.check_harmless().await?;
        Ok(this)
    }

    /// An agent with another configuration was started by hand, and the units and the binary are not its own.
    fn is_the_service(&self) -> bool {
        self.config_path == Path::new(DEFAULT_PATH)
    }

    fn has_machineconfig(&self) -> bool {
        self.is_the_service() && Path::new(install::SETTINGS).exists()
    }

    /// The installer comes first, since it starts the agent.
    fn units(&self) -> impl Iterator<Item = &'static str> {
        let has_units = self.is_the_service() && Path::new("/run/systemd/system").is_dir();
        install::UNITS.into_iter().filter(move |_| has_units).map(|(name, _)| name)
    }

    fn journal(&self) -> Result<Arc<Journal>> {
        Journal::open(&self.config.state_dir).map(Arc::new)
    }

    async fn check_harmless(&self) -> Result<()> {
        if self.force {
            return Ok(());
        }
        let journal = self.journal().map_err(|error| {
            anyhow!("{error:#}\n  To uninstall without knowing what there is to undo, add --force.")
        })?;
        let entry = journal.read();
        let in_step = matches!(entry.step_state(), Some(StepState::Running | StepState::Armed));
        ensure!(
            !in_step && !mtu::offline::is_mid_change(&entry),
            "this node is in the middle of a rollout\n  Let it finish, or abort it: `sluice rollout list` shows which. \
             --force removes any clamp now, and the node can then lose packets."
        );
        let upgrade = sluice_executors::upgrade::facts(&self.config.root).state;
        ensure!(
            upgrade == sluice_api::kinds::upgrade::UpgradeState::Idle,
            "this node's upgrade is {}\n  End it with `sluice upgrade finalize` or `abort`, or add --force.",
            upgrade.in_words()
        );
        if entry.pids.is_some() {
            let facts = NodePids::new(self.config.root.clone(), journal).facts().await;
            let over = facts.platform.map(|limit| pods_over(&facts, limit)).unwrap_or_default();
            ensure!(
                over.is_empty(),
                "pods use more PIDs than the platform's limit, to which they would return: {}\n  \
                 They could then start no process or thread. Move them first, or add --force.",
                some_of(over)
            );
        }
        Ok(())
    }

    /// What `run` would do.
    pub fn plan(&self) -> Summary {
        let mut plan = Summary { removed: self.files(), ..Summary::default() };
        match self.journal().map(|journal| journal.read()) {
            Ok(entry) => {
                if mtu::offline::is_mid_change(&entry) {
                    plan.undone.push("The clamp of an unfinished MTU change.".into());
                }
                if entry.mtu.is_some() {
                    plan.left.push("Links' MTUs, as they are now.".into());
                }
                if entry.pids.is_some() {
                    plan.undone.push("The pod PID limit, in the kubelet's files and on running pods.".into());
                    plan.left.push(
                        "The PID limit that the running kubelet has loaded. New pods get it until the kubelet restarts."
                            .into(),
                    );
                }
            }
            Err(_) => plan.left.push(
                "Whatever the unreadable journal recorded: a clamp, until a reboot, and the kubelet's drop-in \
                 zz-sluice-pids.conf."
                    .into(),
            ),
        }
        plan.left.push("This node's enrolment. Revoke it with `sluice node remove`.".into());
        if self.has_machineconfig() {
            plan.left.push(
                "The MachineConfig's files and units, which install the agent again at the next boot.".into(),
            );
        } else if self.config_path.exists() {
            plan.left.push(format!("{}, and the files that it names.", self.config_path.display()));
        }
        if self.is_the_service() && Path::new(install::PACKAGED_BINARY).exists() {
            plan.left.push(format!("{} and its units. Remove their package.", install::PACKAGED_BINARY));
        }
        plan
    }

    fn files(&self) -> Vec<PathBuf> {
        let Config { state_dir, socket, .. } = &self.config;
        let mut files: Vec<PathBuf> = STATE_FILES.iter().map(|name| state_dir.join(name)).collect();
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

    /// An error means that nothing has changed. Later failures are collected.
    pub async fn run(self) -> Result<Summary> {
        let were_active: Vec<&str> =
            self.units().filter(|unit| systemctl(&["is-active", unit]).is_ok()).collect();
        let _lock = match self.take_over().await {
            Ok(lock) => lock,
            Err(refusal) => {
                were_active.iter().rev().try_for_each(|unit| systemctl(&["start", "--no-block", unit]))?;
                return Err(refusal);
            }
        };
        let mut summary = self.plan();
        summary.failures = self.undo().await;
        if !summary.failures.is_empty() {
            summary.undone.clear();
            if !self.force {
                let rest = "Every file, with the agent stopped. Run this again, or add --force to leave what failed.";
                return Ok(Summary { removed: Vec::new(), left: vec![rest.into()], ..summary });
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
    async fn take_over(&self) -> Result<Option<fs::File>> {
        // As patterns, since naming a unit that is not installed is an error.
        self.units().try_for_each(|unit| systemctl(&["stop", &format!("{unit}*")]))?;
        let dir = &self.config.state_dir;
        let lock = dir.exists().then(|| file::lock_dir(dir)).transpose()?;
        // An order may have arrived since the first look.
        self.check_harmless().await?;
        Ok(lock)
    }

    /// Takes away what only a running agent would ever have taken away, and returns the failures.
    async fn undo(&self) -> Vec<String> {
        // The plan has said what an unreadable journal leaves.
        let Ok(journal) = self.journal() else { return Vec::new() };
        // One entry for each kind of change.
        let parts = [
            ("the clamp", mtu::offline::abandon(&self.config.network, &journal).await),
            ("the pod PID limit", NodePids::new(self.config.root.clone(), journal).abandon().await),
        ];
        let failed = parts.into_iter().filter_map(|(part, result)| Some((part, result.err()?)));
        failed.map(|(part, error)| format!("cannot undo {part}: {error:#}")).collect()
    }

    fn remove_files(&self, summary: &mut Summary) {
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
