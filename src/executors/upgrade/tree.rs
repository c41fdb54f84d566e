//! This module writes into a system that is not running, by the paths that it will have. It follows no link there,
//! since a link would lead into the system that is running.

use std::fs::{self, DirBuilder, Permissions};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sluice_host::ostree::{Deployment, Ostree};
use sluice_os::file;

const PIECE: usize = 1 << 20;

pub struct Tree {
    pub deployment: PathBuf,
    pub stateroot: PathBuf,
}

/// Rewrites a path to start at /etc or /var, which are all that a stateroot has of its own.
pub fn own_path(path: &Path) -> Result<PathBuf> {
    let path = file::safe_relative(path.strip_prefix("/").unwrap_or(path))?;
    for (link, place) in [
        ("etc", "etc"),
        ("var", "var"),
        ("usr/local", "var/usrlocal"),
        ("opt", "var/opt"),
        ("home", "var/home"),
        ("root", "var/roothome"),
    ] {
        if let Ok(rest) = path.strip_prefix(link) {
            return Ok(Path::new(place).join(rest));
        }
    }
    bail!("/{} is in neither /etc nor /var", path.display())
}

impl Tree {
    pub fn of(ostree: &Ostree, deployment: &Deployment) -> Self {
        Self { deployment: ostree.dir(deployment), stateroot: ostree.stateroot_dir(&deployment.stateroot) }
    }

    pub fn locate(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = own_path(path.as_ref())?;
        let base = if path.starts_with("etc") { &self.deployment } else { &self.stateroot };
        if let Some(link) = path.ancestors().skip(1).find(|dir| base.join(dir).is_symlink()) {
            bail!("the path {path:?} escapes the stateroot through the link {link:?}");
        }
        Ok(base.join(path))
    }

    pub fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        file::remove(&self.locate(path)?)
    }

    /// Missing folders are made as private as a file of this `mode`.
    pub fn make_dir(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        let dir = self.locate(&path)?;
        ensure!(!dir.is_symlink(), "the path {:?} escapes the stateroot through a link", path.as_ref());
        let mode = if mode & 0o044 == 0 { 0o700 } else { 0o755 };
        DirBuilder::new()
            .recursive(true)
            .mode(mode)
            .create(&dir)
            .with_context(|| format!("cannot make {}", dir.display()))
    }

    fn clear(&self, path: &Path, mode: u32) -> Result<PathBuf> {
        self.make_dir(path.parent().unwrap_or(path), mode)?;
        self.remove(path).and_then(|()| self.locate(path))
    }

    /// Writes the file and reads it back. It gets its folder's SELinux type, and is durable after a flush.
    pub fn put(&self, path: impl AsRef<Path>, contents: &[u8], mode: u32) -> Result<()> {
        let place = self.clear(path.as_ref(), mode)?;
        let write = || {
            fs::File::create_new(&place)?.set_permissions(Permissions::from_mode(mode))?;
            fs::write(&place, contents)?;
            // The file is read back in pieces, since one of the files is Sluice's own binary.
            let (mut file, mut piece) = (fs::File::open(&place)?, Vec::new());
            for written in contents.chunks(PIECE).chain([&[][..]]) {
                piece.clear();
                (&mut file).take(PIECE as u64).read_to_end(&mut piece)?;
                ensure!(piece == written, "it reads back differently");
            }
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", place.display()))
    }

    /// Enables a unit as `systemctl enable` would. An instance is linked to its template.
    pub fn enable(&self, unit: &str, target: &str) -> Result<()> {
        let (link, file) = wants_link(unit, target);
        symlink(file, self.clear(&link, file::PUBLIC)?).with_context(|| format!("cannot enable {unit}"))
    }
}

/// Returns the path and the contents of the link that makes `target` want `unit`.
pub fn wants_link(unit: &str, target: &str) -> (PathBuf, String) {
    let template =
        unit.split_once('@').and_then(|(name, rest)| Some(format!("{name}@.{}", rest.rsplit_once('.')?.1)));
    (
        format!("etc/systemd/system/{target}.wants/{unit}").into(),
        format!("../{}", template.as_deref().unwrap_or(unit)),
    )
}
