//! `sluice daemonset` is what the DaemonSet's pods run. A pod that ends leaves the host service as it is.

use std::env;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use sluice_host::install::{
    BINARY, CA, CONFIG, INSTALL_UNIT, JOIN_TOKEN, PACKAGED_BINARY, SCRIPT, SETTINGS, STATE_DIR, UNITS,
};
use sluice_host::program;
use sluice_host::service::systemctl;
use sluice_node::output::note;
use sluice_node::{Exit, block_on};
use sluice_os::{document, file, signal};

use super::files::{AgentInstall, HostFile, units};

pub const HOST: &str = "/host";
pub const INSTALL_VARIABLE: &str = "SLUICE_INSTALL";
pub const TOKEN_VARIABLE: &str = "SLUICE_JOIN_TOKEN";

/// This file is written first and removed last, so a pod that was killed half way knows the rest to be its own.
const MARKER: &str = "/etc/sluice/installed-by-daemonset";
/// The installer takes the program from this copy, so the node itself needs no access to the registry.
const TREE: &str = "/var/lib/sluice-install/image";
const FROM_IMAGE: [&str; 2] = ["usr/bin/sluice", "usr/share/sluice/sluice.sha256"];
const UNIT_DIR: &str = "/etc/systemd/system";

#[derive(Args)]
pub struct DaemonSet {
    job: Job,
}

#[derive(Clone, Copy, ValueEnum)]
enum Job {
    /// Install the host service on the node that is mounted at /host
    Install,
    /// Uninstall it
    Remove,
    /// Do nothing until the pod is stopped
    Idle,
}

impl DaemonSet {
    pub fn run(self) -> Result<Exit> {
        match self.job {
            Job::Install => install()?,
            Job::Remove => remove()?,
            Job::Idle => {
                return block_on(async {
                    signal::stop_requested()?.await;
                    Ok(Exit::Done)
                });
            }
        }
        Ok(Exit::Done)
    }
}

/// Returns whether the DaemonSet has installed anything here. What a MachineConfig or a package owns is refused.
fn enter_host() -> Result<bool> {
    let entered = std::os::unix::fs::chroot(HOST).and_then(|()| env::set_current_dir("/"));
    entered.context(
        "cannot enter /host\n  This command is for the pods of `sluice machineconfig --daemonset`.",
    )?;
    let is_own = Path::new(MARKER).exists();
    let settings = document::read_if_present(Path::new(SETTINGS))?;
    ensure!(
        settings.is_none_or(|text| text.contains(TREE))
            && !Path::new(PACKAGED_BINARY).exists()
            && (is_own || !Path::new(CONFIG).exists()),
        "a MachineConfig, a package or a person has installed Sluice on this node\n  Remove that first, or do without the DaemonSet."
    );
    Ok(is_own)
}

fn write(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    if fs::read(path).is_ok_and(|old| old == contents) {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    file::replace(path, contents, mode)
}

fn unit_path(name: &str) -> PathBuf {
    Path::new(UNIT_DIR).join(name)
}

fn install() -> Result<()> {
    let spec = env::var(INSTALL_VARIABLE).with_context(|| format!("{INSTALL_VARIABLE} is not set"))?;
    let spec = serde_json::from_str(&spec).context("the DaemonSet was not made by this release of Sluice")?;
    let spec = AgentInstall { join_token: env::var(TOKEN_VARIABLE).ok(), ..spec };
    let open = |path: &str| {
        File::open(Path::new("/").join(path)).with_context(|| format!("the image has no /{path}"))
    };
    let sources = FROM_IMAGE.into_iter().map(open).collect::<Result<Vec<File>>>()?;
    enter_host()?;

    write(Path::new(MARKER), b"", file::PUBLIC)?;
    let _lock = file::lock_dir(Path::new(STATE_DIR))?;
    for (path, mut source) in FROM_IMAGE.into_iter().zip(sources) {
        let mut contents = Vec::new();
        io::copy(&mut source, &mut contents).with_context(|| format!("cannot read /{path} of the image"))?;
        write(&Path::new(TREE).join(path), &contents, file::PUBLIC)?;
    }
    if spec.join_token.is_none() {
        file::remove(Path::new(JOIN_TOKEN))?;
    }
    for HostFile { path, mode, text } in
        spec.files("A DaemonSet rewrites this file.", &format!("TREE={TREE}\n"))?
    {
        write(Path::new(path), text.as_bytes(), mode)?;
    }
    for (name, text) in units() {
        write(&unit_path(name), text.as_bytes(), file::PUBLIC)?;
    }
    // Enabling reloads systemd too. The installer restarts the agent only if something has changed.
    systemctl(&[&["enable"], &UNITS.map(|(name, _)| name)[..]].concat())?;
    systemctl(&["restart", INSTALL_UNIT])?;
    wait_for_installer()?;
    note(format_args!("{} is installed", spec.image));
    Ok(())
}

fn wait_for_installer() -> Result<()> {
    loop {
        let state = program::run(Command::new("systemctl").args([
            "show",
            "--value",
            "--property",
            "SubState",
            INSTALL_UNIT,
        ]))?;
        match state.trim() {
            "exited" => return Ok(()),
            "running" | "start" => std::thread::sleep(Duration::from_secs(1)),
            _ => {
                let log = program::run(Command::new("journalctl").args([
                    "--lines=3",
                    "--output=cat",
                    "--identifier=sluice-install",
                ]));
                bail!("the installer has failed: {}", log?.trim());
            }
        }
    }
}

fn remove() -> Result<()> {
    if !enter_host()? {
        note("nothing is installed");
        return Ok(());
    }
    // `uninstall` refuses while this file could bring the agent back. If it refuses for another reason, such as a
    // rollout, the agent goes on running and the kubelet tries this again.
    file::remove(Path::new(SETTINGS))?;
    if Path::new(BINARY).exists() {
        note(program::run(Command::new(BINARY).args(["uninstall", "--yes"]))?);
    }
    for (name, _) in UNITS.into_iter().filter(|(name, _)| unit_path(name).exists()) {
        systemctl(&["disable", "--now", name])?;
        file::remove(&unit_path(name))?;
    }
    systemctl(&["daemon-reload"])?;
    [STATE_DIR, SCRIPT, JOIN_TOKEN, CA, CONFIG, MARKER]
        .into_iter()
        .try_for_each(|path| file::remove(Path::new(path)))?;
    match Path::new(MARKER).parent().filter(|folder| file::list(folder).is_ok_and(|left| left.is_empty())) {
        Some(folder) => file::remove(folder),
        None => Ok(()),
    }
}
