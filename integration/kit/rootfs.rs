//! A node's root file system is a scratch overlay on a system that `packages.sh` has built. The caller must be root,
//! and in the lab's sandbox.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use tempfile::TempDir;

use crate::lab::{self, COORDINATOR, Lab};
use crate::paths::{cache, sluice_node, source};

pub const AGENT: &str = "sluice-agent.service";

pub struct RootFs {
    pub root: PathBuf,
    /// This folder holds the overlay's layers, and the rig's own files such as the console log.
    pub dir: TempDir,
}

/// Checks that the named system can be used. Call it before entering the sandbox, inside which every user is root.
pub fn available(system: &str) -> Result<(), String> {
    if !nix::unistd::geteuid().is_root() {
        return Err(format!("the {system} rig needs root"));
    }
    match cache(system).join("complete").exists() {
        true => Ok(()),
        false => Err(format!("the {system} rig's system is missing; integration/run builds it")),
    }
}

/// Enters the lab's sandbox if the named system can be used. The result is meant for `harness::run`.
pub fn sandbox(system: &str) -> Result<(), String> {
    available(system).and_then(|()| lab::sandbox())
}

/// Replaces the file, and makes the folders above it.
pub fn put(path: &Path, contents: impl AsRef<[u8]>, mode: u32) {
    let staged = path.with_added_extension("staged");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&staged, contents).unwrap();
    fs::set_permissions(&staged, fs::Permissions::from_mode(mode)).unwrap();
    fs::rename(staged, path).unwrap();
}

pub fn add_unit(root: &Path, name: &str, text: impl AsRef<[u8]>, wanted_by: Option<&str>) {
    let units = root.join("etc/systemd/system");
    put(&units.join(name), text, 0o644);
    if let Some(target) = wanted_by {
        let wants = units.join(format!("{target}.wants"));
        fs::create_dir_all(&wants).unwrap();
        symlink(format!("../{name}"), wants.join(name)).unwrap();
    }
}

impl RootFs {
    pub fn over(system: &str) -> Self {
        available(system).unwrap();
        let dir = tempfile::Builder::new().prefix(&format!("sluice-{system}-")).tempdir().unwrap();
        let [root, upper, work] = ["root", "upper", "work"].map(|name| dir.path().join(name));
        [&root, &upper, &work].iter().for_each(|dir| fs::create_dir(dir).unwrap());
        let lower = cache(system).join("root");
        let layers =
            format!("lowerdir={},upperdir={},workdir={}", lower.display(), upper.display(), work.display());
        mount(Some("overlay"), &root, Some("overlay"), MsFlags::empty(), Some(layers.as_str())).unwrap();
        let rootfs = Self { root, dir };
        // The lab has no name server, and with the host's resolv.conf every look-up would wait to time out.
        rootfs.write("/etc/resolv.conf", "", 0o644);
        rootfs.write("/etc/hostname", "n1\n", 0o644);
        rootfs
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>, mode: u32) {
        put(&self.root.join(path.trim_start_matches('/')), contents, mode);
    }

    pub fn add_unit(&self, name: &str, text: impl AsRef<[u8]>, wanted_by: Option<&str>) {
        add_unit(&self.root, name, text, wanted_by);
    }

    /// Leaves the node as it would be after installing the RPM and enabling the agent.
    pub fn install_agent(&self, lab: &Lab) {
        self.write("/usr/bin/sluice", fs::read(sluice_node()).unwrap(), 0o755);
        self.write("/etc/sluice/ca.crt", fs::read(lab.dir.join("coordinator/ca.crt")).unwrap(), 0o644);
        let config = format!("coordinators = [\"https://{COORDINATOR}\"]\nlabels.pool = \"a\"\n");
        self.write("/etc/sluice/agent.toml", config, 0o644);
        for (unit, target) in [
            (AGENT, Some("multi-user.target")),
            ("sluice-agent.socket", Some("sockets.target")),
            ("sluice-boot.service", Some("multi-user.target")),
            ("sluice-coordinator.service", None),
        ] {
            self.add_unit(unit, source(&format!("systemd/{unit}")), target);
        }
    }
}

impl Drop for RootFs {
    fn drop(&mut self) {
        // If the unmount fails, removing the folder only hides files in the scratch layer, and the cached system is
        // safe.
        umount2(&self.root, MntFlags::MNT_DETACH).ok();
    }
}
