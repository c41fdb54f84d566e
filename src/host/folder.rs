//! Copies between folders that their users may change meanwhile. No link is followed, so that root cannot be led to
//! read or write anywhere else.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown, lchown, symlink};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use rustix::fs::{
    XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr, fstatvfs, ioctl_ficlone, lgetxattr, lsetxattr,
};
use rustix::io::Errno;

/// An entry has this name until it is complete.
pub const STAGED: &str = ".sluice-staged";
const LABEL: &str = "security.selinux";
/// The kernel limits one extended attribute, and the list of their names, to this size.
const XATTR_MAX: usize = 64 << 10;
/// A copy leaves this much of the disk to the running system.
const SPARE_BYTES: u64 = 100 << 20;

/// An open folder stays the same folder, whatever is renamed above it.
pub struct Folder(File);

fn open(path: &Path, flags: OFlag) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags((flags | OFlag::O_NOFOLLOW).bits()).open(path)
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        open(path, OFlag::O_DIRECTORY).map(Self)
    }

    /// Returns a path to one of the folder's entries, which is valid for as long as the folder is open.
    pub fn entry(&self, name: impl AsRef<OsStr>) -> PathBuf {
        Path::new("/proc/self/fd").join(self.0.as_raw_fd().to_string()).join(name.as_ref())
    }

    pub fn take_attributes_of(&self, source: &Self) -> io::Result<()> {
        copy_attributes(&source.0, &self.0)
    }

    /// Makes an empty folder with the attributes of `source`.
    pub fn add_folder(&self, name: &OsStr, source: &Self) -> io::Result<()> {
        self.add(name, |staged| {
            DirBuilder::new().mode(0o700).create(staged)?;
            Self::open(staged)?.take_attributes_of(source)
        })
    }

    /// Gives `source` a second name, which takes no room.
    pub fn add_hard_link(&self, name: &OsStr, source: &Path) -> io::Result<()> {
        self.add(name, |staged| fs::hard_link(source, staged))
    }

    /// Copies a symbolic link, with its owner and its SELinux label.
    pub fn add_symlink(&self, name: &OsStr, source: &Path) -> io::Result<()> {
        let (found, mut label) = (source.symlink_metadata()?, [0; 1024]);
        self.add(name, |staged| {
            symlink(fs::read_link(source)?, staged)?;
            if let Ok(length) = lgetxattr(source, LABEL, &mut label[..]) {
                lsetxattr(staged, LABEL, &label[..length], XattrFlags::empty())?;
            }
            lchown(staged, Some(found.uid()), Some(found.gid()))
        })
    }

    /// Copies a regular file. Where the file system can, the two share their blocks.
    pub fn add_copy(&self, name: &OsStr, source: &Path) -> io::Result<()> {
        // A named pipe that has taken the file's place must not hold up the opening.
        let mut source = open(source, OFlag::O_NONBLOCK)?;
        // The metadata is read first, so that a write during the copy leaves the two files with different times.
        let found = source.metadata()?;
        self.add(name, |staged| {
            let mut copy = OpenOptions::new().write(true).create_new(true).mode(0o600).open(staged)?;
            if ioctl_ficlone(&copy, &source).is_err() {
                let disk = fstatvfs(&copy)?;
                if disk.f_bavail * disk.f_frsize < found.len().saturating_add(SPARE_BYTES) {
                    return Err(Errno::NOSPC.into());
                }
                io::copy(&mut source, &mut copy)?;
            }
            copy_attributes(&source, &copy)?;
            copy.set_modified(found.modified()?)
        })
    }

    /// The entry appears whole or not at all.
    fn add(&self, name: &OsStr, make: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let staged = self.entry(STAGED);
        // A staged entry is left only by a crash or a failure. If it cannot be removed, making the next one fails.
        let clear = || drop(fs::remove_file(&staged).or_else(|_| fs::remove_dir(&staged)));
        clear();
        make(&staged).and_then(|()| fs::rename(&staged, self.entry(name))).inspect_err(|_| clear())
    }
}

/// Copies the owner, the mode and the extended attributes, which include ACLs and the SELinux label.
fn copy_attributes(from: &File, to: &File) -> io::Result<()> {
    let found = from.metadata()?;
    // The owner is set first, since a change of owner clears capabilities and the set-user-ID bit.
    fchown(to, Some(found.uid()), Some(found.gid()))?;
    for inherited in ["system.posix_acl_access", "system.posix_acl_default"] {
        match fremovexattr(to, inherited) {
            Ok(()) | Err(Errno::NODATA | Errno::NOTSUP) => (),
            Err(error) => return Err(error.into()),
        }
    }
    let (mut names, mut value) = (vec![0; XATTR_MAX], vec![0; XATTR_MAX]);
    let listed = flistxattr(from, &mut names[..])?;
    for name in names[..listed].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let length = fgetxattr(from, name, &mut value[..])?;
        fsetxattr(to, name, &value[..length], XattrFlags::empty())?;
    }
    to.set_permissions(found.permissions())
}
