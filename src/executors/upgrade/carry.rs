//! This module copies the agent into another stateroot, where nothing arrives by itself. The agent's journal holds
//! the node's settings, and its early-boot unit puts them in place before the kubelet starts.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sluice_host::install::{BINARY, CONFIG, PACKAGED_BINARY, SETTINGS, UNITS};
use sluice_host::machine_config::MachineConfig;
use sluice_os::file;

use super::machine::{AgentFiles, Machine};
use super::session::UpgradeSession;
use super::tree::{Tree, own_path};
use crate::journal::state_files;

pub const AGENT_UNIT: &str = "sluice-agent.service";
const CONFIG_DIR: &str = "etc/sluice";
/// This name sorts before any drop-in of the user's, so those still win.
const DISPLACED_CONFIG: &str = "etc/sluice/agent.toml.d/00-before-upgrade.toml";
const ENABLED: [(&str, &str); 3] = [
    (AGENT_UNIT, "multi-user.target"),
    ("sluice-boot.service", "multi-user.target"),
    ("sluice-agent.socket", "sockets.target"),
];
/// Finalizing removes this unit with the trial's others.
const BEFORE_KUBELET: (&str, &str) =
    ("sluice-trial-boot.service", include_str!("../../../systemd/trial/sluice-trial-boot.service"));

fn stateroot_path(root: &Path, path: &Path) -> Result<PathBuf> {
    let found = path.strip_prefix(root).map_err(Into::into).and_then(own_path);
    found.with_context(|| format!("the agent's {} cannot be carried into a new stateroot", path.display()))
}

pub fn check_paths(machine: &Machine) -> Result<()> {
    let Some(agent) = &machine.agent else { return Ok(()) };
    ensure!(
        stateroot_path(&machine.root, &agent.config)? == own_path(Path::new(CONFIG))?,
        "the agent would not find {} in a new stateroot\n  Move it to {CONFIG}.",
        agent.config.display()
    );
    [&agent.ca_file, &agent.state_dir]
        .into_iter()
        .try_for_each(|path| stateroot_path(&machine.root, path).map(drop))
}

struct CarriedFile {
    path: PathBuf,
    contents: Vec<u8>,
    mode: u32,
}

fn load(root: &Path, path: &Path) -> Result<CarriedFile> {
    let read = || anyhow::Ok((fs::read(path)?, fs::metadata(path)?.permissions().mode() & 0o777));
    let (contents, mode) = read().with_context(|| format!("cannot read {}", path.display()))?;
    Ok(CarriedFile { path: stateroot_path(root, path)?, contents, mode })
}

/// Reads the agent's configuration, check programs and units. A file that the seed's MachineConfig owns is left out.
fn configuration(machine: &Machine, tree: &Tree) -> Result<Vec<CarriedFile>> {
    let root = &machine.root;
    let mut dirs = vec![root.join(CONFIG_DIR)];
    let mut files = Vec::new();
    if let Some(agent) = &machine.agent {
        for (name, text) in UNITS.iter().filter(|(name, _)| ENABLED.iter().any(|(unit, _)| unit == name)) {
            let path = Path::new("etc/systemd/system").join(name);
            dirs.push(root.join(&path).with_added_extension("d"));
            files.push(CarriedFile {
                path,
                contents: text.replace(PACKAGED_BINARY, BINARY).into(),
                mode: file::PUBLIC,
            });
        }
        files.push(load(root, &agent.ca_file)?);
    }
    for found in
        dirs.iter().filter(|dir| dir.exists()).flat_map(|dir| walkdir::WalkDir::new(dir).follow_links(true))
    {
        let found = found?;
        if found.file_type().is_file() && !found.path().ends_with(SETTINGS.trim_start_matches('/')) {
            files.push(load(root, found.path())?);
        }
    }

    let owned = MachineConfig::current(&tree.deployment)?.owned_paths();
    let ca = machine.agent.as_ref().map(|agent| stateroot_path(root, &agent.ca_file)).transpose()?;
    let (clashing, mut free): (Vec<_>, Vec<_>) = files.into_iter().partition(|it| owned.contains(&it.path));
    for file in clashing {
        let is_same = fs::read(tree.locate(&file.path)?).is_ok_and(|seeds| seeds == file.contents);
        ensure!(
            is_same || Some(&file.path) != ca.as_ref(),
            "the seed's MachineConfig makes the agent trust another coordinator\n  \
             Make the seed with this fleet's MachineConfig for Sluice, or with none."
        );
        if !is_same && file.path == own_path(Path::new(CONFIG))? {
            free.push(CarriedFile { path: DISPLACED_CONFIG.into(), ..file });
        }
    }
    Ok(free)
}

/// Prep calls this, so that a problem shows before the start stage.
pub fn check(session: &UpgradeSession) -> Result<()> {
    let new = session.ostree.first_in(&session.target()?.stateroot())?.deployment;
    configuration(session.machine, &Tree::of(&session.ostree, &new)).map(drop)
}

pub fn install(machine: &Machine, tree: &Tree, binary: &[u8]) -> Result<()> {
    // A seed made on a managed node has that node's key, name and labels.
    let owned = MachineConfig::current(&tree.deployment)?.owned_paths();
    let drop_ins = Path::new(CONFIG_DIR).join("agent.toml.d");
    let stale = file::list(&tree.locate(&drop_ins)?)?
        .into_iter()
        .filter_map(|it| Some(drop_ins.join(it.file_name()?)));
    let state_dir = Path::new("var/lib/sluice");
    let stale = stale.chain(state_files(&tree.locate(state_dir)?)?.map(|name| state_dir.join(name)));
    stale.filter(|path| !owned.contains(path)).try_for_each(|path| tree.remove(path))?;

    for CarriedFile { path, contents, mode } in configuration(machine, tree)? {
        tree.make_dir(path.parent().unwrap_or(&path), file::PUBLIC)?;
        tree.put(path, &contents, mode)?;
    }
    if machine.agent.is_some() {
        tree.put(BINARY, binary, 0o755)?;
        ENABLED.iter().try_for_each(|(unit, target)| tree.enable(unit, target))?;
        let (unit, text) = BEFORE_KUBELET;
        tree.put(Path::new("etc/systemd/system").join(unit), text.as_bytes(), file::PUBLIC)?;
        tree.enable(unit, "kubelet.service")?;
    }
    copy_state(machine, tree)
}

/// Copies the key and the journal, so that the agent in the other stateroot can go on with the order in flight.
pub fn copy_state(machine: &Machine, tree: &Tree) -> Result<()> {
    let Some(AgentFiles { state_dir, .. }) = &machine.agent else { return Ok(()) };
    for path in state_files(state_dir)?.map(|name| state_dir.join(name)).filter(|it| it.exists()) {
        let CarriedFile { path, contents, .. } = load(&machine.root, &path)?;
        tree.make_dir(path.parent().unwrap_or(&path), file::SECRET)?;
        // The write is atomic, since a power cut may boot this stateroot.
        file::replace(&tree.locate(path)?, &contents, file::SECRET)?;
    }
    Ok(())
}
