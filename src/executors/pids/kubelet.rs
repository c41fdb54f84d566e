//! Finds where the kubelet reads podPidsLimit, and keeps Sluice's drop-in there. It never writes kubelet.conf.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use sluice_api::kinds::pids::{PidLimit, PidsMax};
use sluice_host::cgroups::Hierarchy;
use sluice_host::systemd::{ExecStart, Service, Systemd};
use sluice_os::{document, file};

use super::command::{self, FLAG, flag};

pub const UNIT: &str = "kubelet.service";
/// Both kinds of drop-in apply in name order, and the last wins.
const DROP_IN: &str = "zz-sluice-pids.conf";
/// The unit's override is under /run, so that no copy of an old command line outlives a boot.
const OVERRIDES: &str = "run/systemd/system/kubelet.service.d";
/// A kubelet that exits within this many microseconds has failed to start.
const SHORT_LIFE: u64 = 30_000_000;

pub struct Kubelet<'a> {
    root: &'a Path,
    service: Service,
    /// This is the unit's own command, without Sluice's flag.
    command: ExecStart,
    /// The kubelet gets these arguments from that command.
    arguments: Vec<String>,
}

impl<'a> Kubelet<'a> {
    pub async fn inspect(root: &'a Path, systemd: &Systemd) -> Result<Self> {
        let service = systemd.service(UNIT).await?;
        // Sluice's flag is told from the unit's own by its place: it is last, and systemd has read the override.
        let command = match service.drop_ins.iter().any(|path| Path::new(path).ends_with(DROP_IN)) {
            true => command::without_limit(&service.command),
            false => service.command.clone(),
        };
        let unit_file = || document::read_text(&root.join(service.unit_file.trim_start_matches('/')));
        let arguments = command::kubelet_arguments(&command, unit_file)
            .with_context(|| format!("cannot tell how {UNIT} starts the kubelet"))?;
        flag(&arguments, "--config")
            .with_context(|| format!("{UNIT} does not start the kubelet with --config"))?;
        Ok(Self { root, service, command, arguments })
    }

    fn within_root(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    /// A flag beats every file, so a unit that has one of its own needs the override.
    fn drop_in_dir(&self) -> Option<PathBuf> {
        let arguments = &self.arguments;
        flag(arguments, "--config-dir")
            .filter(|dir| dir.starts_with('/') && flag(arguments, FLAG).is_none())
            .map(|dir| self.within_root(dir))
    }

    /// Returns the limit that a kubelet would load if it started now with these arguments.
    fn limit_with(&self, arguments: &[String], counts: impl Fn(&Path) -> bool) -> Result<PidsMax> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct KubeletConfiguration {
            pod_pids_limit: Option<i64>,
        }
        if let Some(value) = flag(arguments, FLAG) {
            return Ok(value
                .parse::<i64>()
                .with_context(|| format!("the kubelet's {FLAG} is {value:?}"))?
                .into());
        }
        let dir =
            flag(arguments, "--config-dir").filter(|dir| !dir.is_empty()).map(|dir| self.within_root(dir));
        let drop_ins =
            dir.into_iter().flat_map(|dir| walkdir::WalkDir::new(dir).sort_by_file_name()).flatten();
        let drop_ins = drop_ins
            .map(walkdir::DirEntry::into_path)
            .filter(|path| path.is_file() && path.extension().is_some_and(|it| it == "conf"));
        let mut limit = PidsMax::Unlimited;
        for path in flag(arguments, "--config")
            .map(|path| self.within_root(path))
            .into_iter()
            .chain(drop_ins)
            .filter(|path| counts(path))
        {
            let config: KubeletConfiguration = serde_saphyr::from_str(&document::read_text(&path)?)
                .map_err(|_| anyhow!("{} is not a kubelet configuration", path.display()))?;
            limit = config.pod_pids_limit.map_or(limit, PidsMax::from);
        }
        Ok(limit)
    }

    pub fn platform_limit(&self) -> Result<PidsMax> {
        self.limit_with(&self.arguments, |path| !path.ends_with(DROP_IN))
    }

    pub fn is_running(&self) -> bool {
        self.service.state == "running"
    }

    /// The time tells one start of the kubelet from another within a boot. A kubelet that is still starting counts,
    /// since it may have read its files.
    pub fn started_at(&self) -> Option<u64> {
        let is_starting = self.service.state.starts_with("start") && self.service.main_pid != 0;
        (self.is_running() || is_starting).then_some(self.service.started_at)
    }

    /// Returns the limit that the running kubelet has loaded, provided that its files have not changed since it
    /// started.
    pub fn loaded_limit(&self) -> Result<PidsMax> {
        let line = document::read_text(&self.root.join(format!("proc/{}/cmdline", self.service.main_pid)))?;
        let arguments: Vec<String> = line.split('\0').map(String::from).collect();
        flag(&arguments, "--config").context("the kubelet's process has not begun yet")?;
        self.limit_with(&arguments, |_| true)
    }

    /// If the kubelet has just failed to start, this returns the time of that start.
    pub fn failed_start(&self) -> Option<u64> {
        let Service { state, started_at, exited_at, .. } = &self.service;
        let was_short = exited_at.checked_sub(*started_at).is_some_and(|life| life < SHORT_LIFE);
        ((state.starts_with("auto-restart") || self.has_failed()) && was_short).then_some(*started_at)
    }

    pub fn has_failed(&self) -> bool {
        self.service.state == "failed"
    }

    /// Writes `limit` into the kubelet's files, or with none removes it, and says whether the kubelet's next start will
    /// follow. It restarts nothing. `is_reloaded` says that systemd has read the override as it is, so that another
    /// reload would not help.
    pub async fn configure(
        &self,
        systemd: &Systemd,
        limit: Option<PidLimit>,
        is_reloaded: &mut bool,
    ) -> Result<bool> {
        let dir = self.drop_in_dir();
        if let Some(dir) = &dir {
            let head =
                "# Written by Sluice.\napiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration";
            put(dir, limit.map(|limit| format!("{head}\npodPidsLimit: {limit}\n")))?;
        }
        let command = limit.filter(|_| dir.is_none()).map(|limit| command::with_limit(&self.command, limit));
        let text = command.as_ref().map(|command| {
            format!(
                "# Written by Sluice at each boot.\n[Service]\nExecStart=\nExecStart={}\n",
                command.to_line()
            )
        });
        *is_reloaded &= !put(&self.root.join(OVERRIDES), text)?;
        let expected = &command.as_ref().unwrap_or(&self.command).arguments;
        if *expected == self.service.command.arguments {
            return Ok(true);
        }
        if !*is_reloaded {
            if !self.may_reload() {
                return Ok(false);
            }
            systemd.reload().await?;
            *is_reloaded = true;
        }
        let found = systemd.service(UNIT).await?.command.arguments;
        anyhow::ensure!(
            command.is_none() || found == *expected,
            "another drop-in of {UNIT} overrides Sluice's command line"
        );
        Ok(true)
    }

    /// A reload takes from running containers the devices that a runtime hook gave them, as a GPU's does. So with pods
    /// running, the override waits for the next boot or reload, unless it may be what keeps the kubelet down.
    fn may_reload(&self) -> bool {
        let has_override = self.command.arguments != self.service.command.arguments;
        Hierarchy::of(self.root).pods().is_empty() || (has_override && self.failed_start().is_some())
    }
}

/// Writes or removes Sluice's drop-in, and says whether that changed it. The write is atomic, since half a file would
/// stop the kubelet.
fn put(dir: &Path, text: Option<String>) -> Result<bool> {
    let path = dir.join(DROP_IN);
    match text {
        Some(text) if document::read_if_present(&path)?.as_ref() == Some(&text) => Ok(false),
        Some(text) => {
            fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
            file::replace(&path, text.as_bytes(), file::PUBLIC).map(|()| true)
        }
        None => match fs::remove_file(&path) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error).with_context(|| format!("cannot remove {}", path.display())),
        },
    }
}
