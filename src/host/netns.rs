//! Network namespaces: working inside one, and finding the one at the far end of a veth.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::sched::{CloneFlags, setns};

use crate::netlink::Netlink;

/// Runs `work` on a thread of its own inside `namespace`, so that no other code can find itself there.
/// Sockets made by `work` stay in that namespace.
pub fn within<T: Send>(namespace: impl AsFd + Send, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let enter = move || {
            setns(namespace, CloneFlags::CLONE_NEWNET).context("cannot enter a network namespace")?;
            work()
        };
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, enter).context("cannot start a thread")?;
        thread.join().map_err(|_| anyhow!("a thread panicked inside a network namespace"))?
    })
}

/// Maps the ids that links carry to namespace files. It keeps paths and no open files,
/// since an open file or socket would keep a deleted pod's network alive.
pub struct Finder {
    dirs: Vec<PathBuf>,
    known: BTreeMap<i32, PathBuf>,
}

impl Finder {
    pub fn new(dirs: Vec<PathBuf>) -> Self {
        Self { dirs, known: BTreeMap::new() }
    }

    /// `None` for a namespace with no name and no process, such as that of a pod being deleted.
    pub async fn open(&mut self, host: &Netlink, id: i32) -> Option<File> {
        // Both ids and paths get reused, so a remembered pair is only a hint.
        if let Some(path) = self.known.remove(&id)
            && let Some(file) = self.try_path(host, path, id).await
        {
            return Some(file);
        }
        let known: BTreeSet<&PathBuf> = self.known.values().collect();
        let (old, new): (Vec<_>, Vec<_>) =
            self.dirs.iter().flat_map(|dir| entries(dir)).partition(|path| known.contains(path));
        let processes =
            [Path::new("/proc")].into_iter().flat_map(entries).map(|process| process.join("ns/net"));
        for path in new.into_iter().chain(old).chain(processes) {
            if let Some(file) = self.try_path(host, path, id).await {
                return Some(file);
            }
        }
        None
    }

    /// Files that vanish, or that are not yet or no longer namespaces, are ordinary here.
    async fn try_path(&mut self, host: &Netlink, path: PathBuf, wanted: i32) -> Option<File> {
        let file = File::open(&path).ok()?;
        let id = host.namespace_id(&file).await.ok()??;
        self.known.insert(id, path);
        (id == wanted).then_some(file)
    }
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}
