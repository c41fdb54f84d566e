//! Files that must survive a power cut, and files that people write.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;

pub const SECRET: u32 = 0o600;
pub const PUBLIC: u32 = 0o644;

/// After a crash the file holds the old bytes or the new, never a mix. The caller holds the folder's lock.
pub fn replace(path: &Path, contents: &[u8], mode: u32) -> Result<()> {
    let write = || -> io::Result<()> {
        // A fixed name, so that crashes leave one stray file at most.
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

/// Reads UTF-8 text of at most 1 MiB, less any byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_up_to(path, 1)
}

pub fn read_text_up_to(path: &Path, mib: u64) -> Result<String> {
    read_up_to(File::open(path).with_context(|| format!("cannot read {}", path.display()))?, path, mib)
}

pub fn read_up_to(source: impl Read, path: &Path, mib: u64) -> Result<String> {
    let mut text = String::new();
    let size = source.take((mib << 20) + 1).read_to_string(&mut text);
    let size = size.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size as u64 <= mib << 20, "{} is larger than the limit of {mib} MiB", path.display());
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read_if_present(path: &Path) -> Result<Option<String>> {
    let present = path.try_exists().with_context(|| format!("cannot look for {}", path.display()))?;
    present.then(|| read_text(path)).transpose()
}

/// An error names the file and line, but does not quote the line: it may hold a key.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_toml(path, &read_text(path)?)
}

pub fn parse_toml<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("{}, line {}: {}", path.display(), before.matches('\n').count() + 1, error.message())
    })
}

/// Each document that is not empty. An error names the line, and does not quote it.
pub fn parse_yaml<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    serde_saphyr::from_multiple_with_options(text, serde_saphyr::options! { with_snippet: false })
        .map_err(|error| anyhow!("{}", error.render_with_formatter(&serde_saphyr::UserMessageFormatter)))
}

/// Reads JSON that Sluice wrote with a `version` field. A newer version is refused and left untouched.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, supported: u32) -> Result<Option<T>> {
    read_if_present(path)?.map(|text| parse_versioned(path, &text, supported)).transpose()
}

pub fn parse_versioned<T: DeserializeOwned>(path: &Path, text: &str, supported: u32) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }
    let damaged = || format!("{} is damaged", path.display());
    let Versioned { version } = serde_json::from_str(text).with_context(damaged)?;
    check_version(path, version, supported)?;
    serde_json::from_str(text).with_context(damaged)
}

pub fn check_version(path: &Path, found: u32, supported: u32) -> Result<()> {
    ensure!(
        found <= supported,
        "{} has format {found}, and this sluice reads formats up to {supported}\n  Run the newer sluice that wrote it.",
        path.display()
    );
    Ok(())
}

/// What is in a folder, by name. One that does not exist is empty.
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

/// A path from a seed image as plain names, unless it starts at the root or climbs.
pub fn plain(path: &Path) -> Result<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    ensure!(
        parts.clone().all(|it| matches!(it, Component::Normal(_))),
        "the path {path:?} escapes the stateroot"
    );
    Ok(parts.collect())
}
