//! Writes to file systems that the host keeps read-only, and reads their free space and where a path really is.

use std::fs::{self, File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::fcntl::OFlag;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statvfs::{FsFlags, statvfs};

/// Runs `work` with /sysroot and /boot writable. That holds only for its own thread and what that starts,
/// so the host's mounts stay as they are, however the work ends.
pub fn writable<T: Send>(root: &Path, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let is_read_only = |dir: &PathBuf| statvfs(dir).is_ok_and(|it| it.flags().contains(FsFlags::ST_RDONLY));
    let dirs: Vec<_> = ["sysroot", "boot"].iter().map(|dir| root.join(dir)).filter(is_read_only).collect();
    if dirs.is_empty() {
        return work();
    }
    let change = |dir: &Path, flags| mount(None::<&str>, dir, None::<&str>, flags, None::<&str>);
    let apart = || {
        unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
        change(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_SLAVE)?;
        for dir in &dirs {
            // The mount is remounted first, and its file system only if that is read-only too.
            for flags in [MsFlags::MS_REMOUNT | MsFlags::MS_BIND, MsFlags::MS_REMOUNT] {
                if is_read_only(dir) {
                    change(dir, flags).with_context(|| format!("cannot make {} writable", dir.display()))?;
                }
            }
        }
        work()
    };
    std::thread::scope(|scope| scope.spawn(apart).join()).map_err(|_| anyhow!("a thread panicked"))?
}

/// Makes all that was written to the file system durable, and visible to a boot loader.
pub fn flush(dir: &Path) -> Result<()> {
    let flush = || anyhow::Ok(nix::unistd::syncfs(File::open(dir)?)?);
    flush().with_context(|| format!("cannot flush {}", dir.display()))
}

/// Returns the free bytes and the size of the file system.
pub fn space(dir: &Path) -> Result<(u64, u64)> {
    let found = statvfs(dir).with_context(|| format!("cannot read the free space of {}", dir.display()))?;
    Ok((found.blocks_available() * found.fragment_size(), found.blocks() * found.fragment_size()))
}

pub fn is_mount_point(dir: &Path) -> Result<bool> {
    let mounts = fs::read("/proc/self/mountinfo").context("cannot read the mounts")?;
    let mounts = String::from_utf8_lossy(&mounts);
    Ok(mounts.lines().any(|line| line.split(' ').nth(4).is_some_and(|point| unescape(point) == dir)))
}

/// A location in a file system is the same through every link and bind mount that leads there.
pub struct Location {
    device: String,
    path: PathBuf,
}

impl Location {
    pub fn of(path: &Path) -> Result<Self> {
        let find = || {
            let real = path.canonicalize()?;
            let file = OpenOptions::new().read(true).custom_flags(OFlag::O_PATH.bits()).open(&real)?;
            let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
            let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")).map(str::trim);
            let mounts = fs::read("/proc/self/mountinfo")?;
            let mounts = String::from_utf8_lossy(&mounts);
            let line = mounts.lines().find(|line| line.split(' ').next() == id).unwrap_or_default();
            let [_, _, device, top, point, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
                return Err(anyhow!("the kernel lists none"));
            };
            Ok(Self { device: device.into(), path: unescape(top).join(real.strip_prefix(unescape(point))?) })
        };
        find().with_context(|| format!("cannot find the mount of {}", path.display()))
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.device == other.device && self.path.starts_with(&other.path)
    }
}

/// Decodes a path as mountinfo writes it.
fn unescape(field: &str) -> PathBuf {
    field.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\").into()
}
