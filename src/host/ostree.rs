//! Reads ostree's deployments from the boot entries, and changes them with the host's own `ostree`.

use std::fmt;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sluice_os::{document, file};

use crate::{kernel, mounts, program};

/// A deployment is remembered by stateroot and ID, since ostree's indexes shift with every change.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Deployment {
    pub stateroot: String,
    /// The ID has the form `COMMIT.SERIAL`.
    pub id: String,
}

impl fmt::Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:.12}", self.stateroot, self.id)
    }
}

pub struct BootEntry {
    pub deployment: Deployment,
    pub title: String,
    pub arguments: Vec<String>,
    /// These files are the kernel and its initramfs images.
    pub files: Vec<PathBuf>,
}

pub struct Ostree<'a>(pub &'a Path);

impl Ostree<'_> {
    pub fn repo(&self) -> PathBuf {
        self.0.join("sysroot/ostree/repo")
    }

    pub fn stateroot_dir(&self, stateroot: &str) -> PathBuf {
        self.0.join("sysroot/ostree/deploy").join(stateroot)
    }

    pub fn dir(&self, deployment: &Deployment) -> PathBuf {
        self.stateroot_dir(&deployment.stateroot).join("deploy").join(&deployment.id)
    }

    pub fn origin(&self, deployment: &Deployment) -> PathBuf {
        self.dir(deployment).with_added_extension("origin")
    }

    /// The entries are in ostree's order, so the default is first.
    pub fn entries(&self) -> Result<Vec<BootEntry>> {
        let dir = self.0.join("boot/loader/entries");
        let mut entries = Vec::new();
        for path in file::list(&dir)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if name.starts_with("ostree-") && name.ends_with(".conf") {
                entries.push(self.entry(&path).with_context(|| format!("cannot use {}", path.display()))?);
            }
        }
        entries.sort_by_key(|(version, _)| std::cmp::Reverse(*version));
        Ok(entries.into_iter().map(|(_, entry)| entry).collect())
    }

    fn entry(&self, path: &Path) -> Result<(u32, BootEntry)> {
        let text = document::read_text(path)?;
        let values =
            |key: &'static str| text.lines().filter_map(move |line| line.strip_prefix(key)).map(str::trim);
        let arguments: Vec<String> =
            values("options ").flat_map(kernel::split_arguments).map(Into::into).collect();
        let link =
            arguments.iter().find_map(|it| it.strip_prefix("ostree=/")).context("it names no deployment")?;
        let dir = self.0.join("sysroot").join(link).canonicalize()?;
        let name = |up: usize| Some(dir.iter().nth_back(up)?.to_str()?.to_owned());
        let (stateroot, id) = name(2).zip(name(0)).context("it names no deployment")?;
        let files = values("linux ").chain(values("initrd ")).flat_map(str::split_whitespace);
        let entry = BootEntry {
            deployment: Deployment { stateroot, id },
            title: values("title ").next().unwrap_or_default().into(),
            files: files
                .map(|it| self.0.join("boot").join(it.trim_start_matches("/boot/").trim_start_matches('/')))
                .collect(),
            arguments,
        };
        Ok((values("version ").next().context("it has no version")?.parse()?, entry))
    }

    /// The kernel's `ostree=` link is renamed by every change, but /etc stays the booted deployment's own.
    pub fn booted(&self) -> Result<BootEntry> {
        let identity = |dir: &Path| fs::metadata(dir.join("etc")).ok().map(|it| (it.dev(), it.ino()));
        let own = identity(self.0);
        let mut entries = self.entries()?.into_iter();
        let booted = entries.find(|entry| own.is_some() && identity(&self.dir(&entry.deployment)) == own);
        booted.context("this node is not running an ostree deployment")
    }

    /// Returns the entry of this stateroot that would boot first.
    pub fn first_in(&self, stateroot: &str) -> Result<BootEntry> {
        let found = self.entries()?.into_iter().find(|entry| entry.deployment.stateroot == stateroot);
        found.with_context(|| format!("the stateroot {stateroot} has no deployment"))
    }

    /// Checks that the stateroot can still be booted. From 4.20 the lifecycle agent deletes every other stateroot,
    /// pinned or not, when it is installed.
    pub fn check_whole(&self, stateroot: &str) -> Result<()> {
        let entry = self.first_in(stateroot)?;
        let folders = [self.dir(&entry.deployment).join("usr"), self.stateroot_dir(stateroot).join("var")];
        match entry.files.iter().chain(&folders).find(|path| !path.exists()) {
            Some(lost) => anyhow::bail!("the stateroot {stateroot} has lost {}", lost.display()),
            None => Ok(()),
        }
    }

    pub fn is_default(&self, deployment: &Deployment) -> Result<bool> {
        Ok(self.entries()?.first().is_some_and(|entry| entry.deployment == *deployment))
    }

    /// A staged deployment has no boot entry yet, and becomes the default at the next clean shutdown.
    pub fn has_staged(&self) -> bool {
        self.0.join("run/ostree/staged-deployment").exists()
    }

    pub fn is_pinned(&self, deployment: &Deployment) -> Result<bool> {
        let origin = document::read_if_present(&self.origin(deployment))?.unwrap_or_default();
        Ok(origin.lines().any(|line| matches!(line.replace(' ', "").as_str(), "pinned=true" | "pinned=1")))
    }

    pub fn can_set_default(&self) -> Result<bool> {
        Ok(program::run(Command::new("ostree").args(["admin", "--help"]))?.contains("set-default"))
    }

    pub fn admin_command(&self) -> Command {
        let mut command = Command::new("ostree");
        command.arg("admin").arg(format!("--sysroot={}", self.0.display()));
        command
    }

    pub fn repo_command(&self) -> Command {
        let mut command = Command::new("ostree");
        command.arg(format!("--repo={}", self.repo().display()));
        command
    }

    fn admin(&self, arguments: &[&str]) -> Result<()> {
        mounts::writable(self.0, || program::run(self.admin_command().args(arguments))).map(drop)
    }

    fn index(&self, deployment: &Deployment) -> Result<String> {
        let at = self.entries()?.iter().position(|entry| entry.deployment == *deployment);
        let at = at.with_context(|| format!("the deployment {deployment} is gone"))?;
        Ok((at + usize::from(self.has_staged())).to_string())
    }

    pub fn set_default(&self, deployment: &Deployment) -> Result<()> {
        if self.has_staged() {
            self.admin(&["undeploy", "0"])?;
        }
        if !self.is_default(deployment)? {
            self.admin(&["set-default", &self.index(deployment)?])?;
        }
        ensure!(self.is_default(deployment)?, "ostree did not make {deployment} the default");
        Ok(())
    }

    pub fn undeploy(&self, deployment: &Deployment) -> Result<()> {
        self.admin(&["undeploy", &self.index(deployment)?])
    }

    /// Refs are left to rpm-ostree where it exists, since it knows whether the running system has come to need one.
    pub fn delete_refs(&self, refs: &[String]) -> Result<()> {
        if !refs.is_empty() && !self.has_rpm_ostree() {
            mounts::writable(self.0, || {
                program::run(self.repo_command().args(["refs", "--delete"]).args(refs))
            })?;
        }
        Ok(())
    }

    fn has_rpm_ostree(&self) -> bool {
        self.0.join("usr/bin/rpm-ostree").exists()
    }

    /// The stateroot must have no deployment left.
    pub fn delete_stateroot(&self, stateroot: &str) -> Result<()> {
        // The cleanup removes the stateroot's objects, and any deployment that a crash left with no boot entry.
        self.admin(&["cleanup"])?;
        // The cleanup leaves the stateroot's copy of a kernel that another has too, and /boot has room for only three.
        let mut paths = file::list(&self.0.join("boot/ostree"))?;
        paths.retain(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.rsplit_once('-').is_some_and(|(owner, _)| owner == stateroot)
        });
        paths.push(self.stateroot_dir(stateroot));
        mounts::writable(self.0, || paths.iter().try_for_each(|path| file::remove(path)))
    }

    /// Has rpm-ostree name the commits beneath layered deployments again, so that no pruning takes them.
    pub fn refresh_base_refs(&self) -> Result<()> {
        if self.has_rpm_ostree() {
            program::run(Command::new("rpm-ostree").args(["cleanup", "--base"]))?;
        }
        Ok(())
    }
}
