//! Writes files so that they survive a power cut, and handles folders.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

pub const SECRET: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// After a crash the file holds the old bytes or the new, never a mix. The caller holds the folder's lock.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let write = || -> io::Result<()> {
        // The staged file has a fixed name, so that crashes leave one stray file at most.
        let staged = path.with_added_extension("new");
        let mut file = OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&staged)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&staged, path)?;
        File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a private state folder, and keeps other processes out of it while the result lives.
pub fn lock_dir(dir: &Path) -> Result<File> {
    let open = || DirBuilder::new().recursive(true).mode(0o700).create(dir).and_then(|()| File::open(dir));
    let folder = open().with_context(|| format!("cannot open the state folder {}", dir.display()))?;
    match folder.try_lock() {
        Ok(()) => Ok(folder),
        Err(TryLockError::WouldBlock) => {
            bail!(
                "another sluice process is using {}\n  Stop it, or choose another state folder.",
                dir.display()
            )
        }
        Err(TryLockError::Error(error)) => {
            Err(error).with_context(|| format!("cannot lock {}", dir.display()))
        }
    }
}

/// Lists a folder, sorted by name. A folder that does not exist is empty.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let paths = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    let mut paths: Vec<PathBuf> = paths.with_context(|| format!("cannot read {}", dir.display()))?;
    paths.sort();
    Ok(paths)
}

/// Removes a file, a link or a whole folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let removed = match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        _ => fs::remove_file(path),
    };
    removed.with_context(|| format!("cannot remove {}", path.display()))
}

/// Returns a path from a seed image as plain names, and refuses one that starts at the root or climbs with `..`.
pub fn safe_relative(path: &Path) -> Result<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    ensure!(
        parts.clone().all(|it| matches!(it, Component::Normal(_))),
        "the path {path:?} escapes the stateroot"
    );
    Ok(parts.collect())
}
