//! This module carries home folders from one stateroot to the other. Either side can be written to after a copy, so
//! each copy is a three-way merge against what the last one left. It deletes nothing.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use sluice_api::refusal::some_of;
use sluice_host::folder::{Folder, STAGED};
use sluice_host::machine_config::MachineConfig;
use sluice_host::mounts;
use sluice_host::ostree::Deployment;
use sluice_os::file;
use walkdir::{DirEntry, WalkDir};

use super::session::UpgradeSession;
use super::tree::own_path;

/// These paths are relative to a stateroot.
const HOMES: [&str; 2] = ["var/home", "var/roothome"];
/// The Machine Config Operator writes this file in each system, from that system's own configuration.
const MANAGED_KEYS: &str = "var/home/core/.ssh/authorized_keys.d/ignition";
/// This file is kept beside the journal.
const BASE: &str = "homes.json";

/// A stamp is a file's mode, user, group, size and time, which a copy shares. A folder has only the first three.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Stamp(u32, u32, u32, u64, (i64, i64));

impl Stamp {
    fn of(found: &Metadata) -> Self {
        let (size, time) =
            if found.is_dir() { (0, (0, 0)) } else { (found.len(), (found.mtime(), found.mtime_nsec())) };
        Self(found.mode(), found.uid(), found.gid(), size, time)
    }
}

/// The merge base holds each path as it was when it was last carried, or else as the seed had it.
type MergeBase = BTreeMap<String, Stamp>;

fn key(path: &Path) -> String {
    path.as_os_str().as_bytes().escape_ascii().to_string()
}

#[derive(Clone, Copy, PartialEq)]
enum MergeKind {
    /// The new stateroot has only the seed's files, and the node's take their place.
    FirstCopy,
    LaterCopy,
    /// The source is about to be deleted, so its files are linked. That works on a full disk too.
    Deletion,
}

/// The start stage calls this to give the new stateroot the home folders.
pub fn copy_to(session: &mut UpgradeSession, new: &Deployment) -> Result<()> {
    let (kind, base) = match read_base(session)? {
        Some(base) => (MergeKind::LaterCopy, base),
        None => {
            let seeds = scan(&session.ostree.stateroot_dir(&new.stateroot))?;
            (MergeKind::FirstCopy, seeds.iter().map(|(path, stamp)| (key(path), *stamp)).collect())
        }
    };
    merge(session, &session.booted.stateroot.clone(), new, kind, base)
}

/// Copies what was written in the stateroot that the node has `left`, after a switch in either direction.
/// A failure must hold up neither a trial nor a rollback, and loses nothing while that stateroot is there.
pub fn catch_up(session: &mut UpgradeSession, left: &str) {
    let merged = read_base(session).and_then(|base| match base {
        Some(base) => merge(session, left, &session.booted.clone(), MergeKind::LaterCopy, base),
        None => Ok(()),
    });
    if let Err(error) = merged {
        session.warn(format!("{error:#}; the rest is carried before {left} is deleted"));
    }
}

/// Carries over the files that only `stateroot` has, before it is deleted.
pub fn carry_before_deletion(session: &mut UpgradeSession, stateroot: &str) -> Result<()> {
    let base = read_base(session)?;
    // A new stateroot that was never given the home folders has only the seed's.
    if base.is_none() && !session.record.keeps_new {
        return Ok(());
    }
    merge(session, stateroot, &session.booted.clone(), MergeKind::Deletion, base.unwrap_or_default())?;
    // The next stateroot that is built starts from its own seed.
    let spent = Some(session.journal.dir().join(BASE)).filter(|_| !session.record.keeps_new);
    mounts::writable(session.root, || spent.iter().try_for_each(|path| file::remove(path)))
}

fn read_base(session: &UpgradeSession) -> Result<Option<MergeBase>> {
    let path = session.journal.dir().join(BASE);
    let read =
        || anyhow::Ok(unless_gone(fs::read(&path))?.map(|it| serde_json::from_slice(&it)).transpose()?);
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Lists the home folders, parents first. What is on another file system is no part of the stateroot.
fn scan(stateroot: &Path) -> Result<Vec<(PathBuf, Stamp)>> {
    let Some(own) = unless_gone(stateroot.metadata())? else { return Ok(Vec::new()) };
    let walk = |home| WalkDir::new(stateroot.join(home)).follow_root_links(false).same_file_system(true);
    let mut stamps = Vec::new();
    for entry in HOMES.into_iter().flat_map(walk) {
        let path = entry.map(DirEntry::into_path).map_err(io::Error::from);
        let read = path.and_then(|path| Ok((path.symlink_metadata()?, path)));
        let read = unless_gone(read).context("cannot read the home folders")?;
        let Some((found, path)) = read else { continue };
        if found.dev() == own.dev() && !found.file_type().is_socket() && !path.ends_with(STAGED) {
            stamps.push((path.strip_prefix(stateroot)?.into(), Stamp::of(&found)));
        }
    }
    Ok(stamps)
}

fn merge(
    session: &mut UpgradeSession,
    from: &str,
    to: &Deployment,
    kind: MergeKind,
    base: MergeBase,
) -> Result<()> {
    let owned = MachineConfig::current(&session.ostree.dir(to))?.owned_paths();
    let mut managed: Vec<PathBuf> = owned.iter().filter_map(|path| own_path(path).ok()).collect();
    managed.extend((kind != MergeKind::FirstCopy).then(|| MANAGED_KEYS.into()));
    let mut merge = Merge {
        from: session.ostree.stateroot_dir(from),
        to: session.ostree.stateroot_dir(&to.stateroot),
        suffix: format!(".{from}"),
        kind,
        base,
        conflicts: Vec::new(),
    };
    let mut changed = scan(&merge.from)?;
    changed.retain(|(path, stamp)| {
        !managed.contains(path) && (kind == MergeKind::FirstCopy || merge.base.get(&key(path)) != Some(stamp))
    });
    if changed.is_empty() && kind != MergeKind::FirstCopy {
        return Ok(());
    }
    mounts::writable(session.root, || {
        for (path, _) in &changed {
            let carried = merge.carry(path);
            // The file's owner may have deleted it meanwhile.
            if carried.is_err() && unless_gone(merge.from.join(path).symlink_metadata())?.is_none() {
                continue;
            }
            carried.with_context(|| format!("cannot carry /{} to {}", path.display(), to.stateroot))?;
        }
        mounts::flush(&merge.to)
    })?;
    if !merge.conflicts.is_empty() {
        let paths = some_of(merge.conflicts.iter().map(|path| format!("/{}", path.display())));
        session.warn(format!("both stateroots changed {paths}; the other version's name ends in .{from}"));
    }
    match kind {
        MergeKind::Deletion => Ok(()),
        _ => session.journal.put(BASE, &serde_json::to_vec(&merge.base)?),
    }
}

struct Merge {
    from: PathBuf,
    to: PathBuf,
    /// This is added to the name of a file that the other side has changed too.
    suffix: String,
    kind: MergeKind,
    base: MergeBase,
    conflicts: Vec<PathBuf>,
}

impl Merge {
    fn carry(&mut self, path: &Path) -> io::Result<()> {
        let found = self.from.join(path).symlink_metadata()?;
        let (stamp, base) = (Stamp::of(&found), self.base.get(&key(path)).copied());
        let is_untouched = |there: &Metadata| Some(Stamp::of(there)) == base;
        if found.is_dir() {
            let (from, to) = self.open(path)?;
            if is_untouched(&to.entry(".").metadata()?) {
                to.take_attributes_of(&from)?;
            }
        } else if let Some((parent, name)) = path.parent().zip(path.file_name()) {
            let (from, to) = self.open(parent)?;
            let may_go =
                |there: &Metadata| Stamp::of(there) == stamp || is_untouched(there) && !there.is_dir();
            let (place, there) = self.free_name(&to, name, may_go)?;
            if there.is_none_or(|there| Stamp::of(&there) != stamp) {
                // Only a regular file can be written to, so the two sides may share any other.
                match found.is_file() && self.kind != MergeKind::Deletion {
                    true => to.add_copy(&place, &from.entry(name))?,
                    false => to.add_hard_link(&place, &from.entry(name))?,
                }
                self.conflicts.extend((place != name).then(|| path.into()));
            }
        }
        self.base.insert(key(path), stamp);
        Ok(())
    }

    /// Opens the folder on both sides. It is made where it is missing, as are those above it.
    fn open(&self, folder: &Path) -> io::Result<(Folder, Folder)> {
        let (mut from, mut to) = (Folder::open(&self.from)?, Folder::open(&self.to)?);
        for name in folder {
            from = Folder::open(&from.entry(name))?;
            let (place, there) = self.free_name(&to, name, Metadata::is_dir)?;
            if there.is_none() {
                to.add_folder(&place, &from)?;
            }
            to = Folder::open(&to.entry(place))?;
        }
        Ok((from, to))
    }

    /// Returns the first name that is free or holds something that `fits`, and what it holds.
    fn free_name(
        &self,
        folder: &Folder,
        name: &OsStr,
        fits: impl Fn(&Metadata) -> bool,
    ) -> io::Result<(OsString, Option<Metadata>)> {
        let mut name = name.to_owned();
        loop {
            match unless_gone(folder.entry(&name).symlink_metadata())? {
                Some(there) if !fits(&there) => name.push(&self.suffix),
                there => return Ok((name, there)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_where_the_other_side_has_a_folder_is_kept_and_not_followed() {
        let top = tempfile::tempdir().unwrap();
        let at = |path: &str| top.path().join(path);
        for folder in ["old/var/home/work", "new/var/home", "elsewhere"] {
            fs::create_dir_all(at(folder)).unwrap();
        }
        fs::write(at("old/var/home/work/notes"), "kept").unwrap();
        std::os::unix::fs::symlink(at("elsewhere"), at("new/var/home/work")).unwrap();
        let mut merge = Merge {
            from: at("old"),
            to: at("new"),
            suffix: ".old".into(),
            kind: MergeKind::Deletion,
            base: MergeBase::new(),
            conflicts: Vec::new(),
        };
        // The second pass repeats the merge, as a restart after a crash would.
        for _ in 0..2 {
            scan(&at("old")).unwrap().iter().for_each(|(path, _)| merge.carry(path).unwrap());
        }
        assert_eq!(fs::read_to_string(at("new/var/home/work.old/notes")).unwrap(), "kept");
        assert_eq!(file::list(&at("new/var/home/work.old")).unwrap().len(), 1);
        assert!(at("new/var/home/work").is_symlink() && file::list(&at("elsewhere")).unwrap().is_empty());
    }
}
