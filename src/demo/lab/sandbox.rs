//! The lab has namespaces and mounts of its own, which vanish with the process.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{getegid, geteuid};

/// Moves the process off the machine's network and mounts. The process must have only one thread.
pub fn enter_sandbox() -> Result<()> {
    let (user, group) = (geteuid(), getegid());
    let own = CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS;
    let enter = || -> Result<()> {
        if unshare(own).is_err() {
            unshare(own | CloneFlags::CLONE_NEWUSER)?;
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
            fs::write("/proc/self/gid_map", format!("0 {group} 1"))?;
        }
        Ok(mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?)
    };
    enter().map_err(|error| {
        anyhow!(
            "this system does not let you make user and network namespaces: {error}\n  \
             Run it with sudo, or in a privileged container. It changes nothing outside its own namespaces."
        )
    })
}

/// Makes a network namespace that forwards, and whose IPv6 addresses work at once.
pub fn new_namespace() -> Result<File> {
    let make = || -> Result<File> {
        unshare(CloneFlags::CLONE_NEWNET)?;
        for (key, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv4/conf/all/rp_filter", "0"),
            ("ipv4/conf/default/rp_filter", "0"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv6/conf/default/accept_dad", "0"),
        ] {
            fs::write(format!("/proc/sys/net/{key}"), value)
                .with_context(|| format!("cannot set net/{key}"))?;
        }
        Ok(File::open("/proc/thread-self/ns/net")?)
    };
    std::thread::spawn(make)
        .join()
        .map_err(|_| anyhow!("a thread panicked"))?
        .context("cannot make a network namespace")
}

/// Gives a namespace a name, as a container runtime does.
pub fn pin(namespace: &File, path: &Path) -> Result<()> {
    use std::os::fd::AsRawFd;
    File::create(path)?;
    let source = format!("/proc/self/fd/{}", namespace.as_raw_fd());
    Ok(mount(Some(source.as_str()), path, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

/// This folder is in memory, and only the sandbox sees it.
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn mount(path: PathBuf) -> Result<Self> {
        fs::create_dir_all(&path)?;
        mount(Some("tmpfs"), &path, Some("tmpfs"), MsFlags::empty(), None::<&str>)
            .with_context(|| format!("cannot mount a tmpfs on {}", path.display()))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // The mount has already gone if its parent was unmounted first.
        umount2(&self.0, MntFlags::MNT_DETACH).ok();
    }
}
