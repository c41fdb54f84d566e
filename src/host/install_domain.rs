//! Runs programs in SELinux's `install_t` domain, which alone may read and write labels that the running policy lacks.
//!
//! A service cannot enter that domain, and systemd can. So systemd starts a labelled copy of nsenter, which runs the
//! program in the caller's mount namespace. No descriptor is handed over, since the policy keeps the bus from that.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result};
use sluice_os::file;
use tempfile::NamedTempFile;

use crate::{program, service};

/// The copy is in /var, which unlike /run and /sysroot is sure to let a program change its domain.
const LAUNCHER: &str = "var/lib/sluice-nsenter";
const UNIT_PREFIX: &str = "sluice-install-domain-";

pub struct InstallDomain<'a>(&'a Path);

/// Returns a path by which another process can open one of this process's files.
pub fn path_to(file: &impl AsRawFd) -> String {
    let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
    // Until the kernel has looked the path up, opening it for output logs a denial to create it, though it succeeds.
    fs::metadata(&path).ok();
    path
}

impl<'a> InstallDomain<'a> {
    /// The caller holds the upgrade's lock.
    pub fn open(root: &'a Path) -> Result<Self> {
        Self::clear(root)?;
        let (this, launcher) = (Self(root), root.join(LAUNCHER));
        fs::copy(root.join("usr/bin/nsenter"), &launcher).context("cannot copy nsenter")?;
        if root.join("sys/fs/selinux/enforce").exists() {
            program::run(Command::new("chcon").arg("--type=install_exec_t").arg(&launcher))?;
        }
        Ok(this)
    }

    /// Ends the programs of a caller that was killed, since they are systemd's children and outlive it.
    pub fn clear(root: &Path) -> Result<()> {
        if root.join(LAUNCHER).exists() {
            service::systemctl(&["stop", &format!("{UNIT_PREFIX}*")])?;
        }
        file::remove(&root.join(LAUNCHER))
    }

    /// Only the command's program and arguments count. All that it prints comes back as its standard error.
    pub fn output(&self, command: &Command) -> Result<Output> {
        let printed = NamedTempFile::with_prefix_in(UNIT_PREFIX, self.0.join("run"))?;
        let namespace = Path::new("/proc").join(fs::read_link("/proc/thread-self")?).join("ns/mnt");
        // systemd would expand variables.
        let literal = |word: &OsStr| word.to_string_lossy().replace('$', "$$");
        let mut run = Command::new("systemd-run");
        run.args(["--quiet", "--wait", "--collect", "--service-type=exec"])
            .arg(format!("--unit={UNIT_PREFIX}{}", fastrand::u64(..)))
            .arg(format!("--property=StandardOutput=append:{}", printed.path().display()))
            .arg(self.0.join(LAUNCHER))
            .args([&format!("--mount={}", namespace.display()), "--"])
            .arg(command.get_program())
            .args(command.get_args().map(literal));
        let mut output = run.output().context("cannot run systemd-run")?;
        output.stderr.extend(fs::read(printed.path())?);
        Ok(output)
    }

    pub fn run(&self, command: &Command) -> Result<()> {
        program::result_of(command, &self.output(command)?).map(drop)
    }
}

impl Drop for InstallDomain<'_> {
    fn drop(&mut self) {
        file::remove(&self.0.join(LAUNCHER)).unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }
}
