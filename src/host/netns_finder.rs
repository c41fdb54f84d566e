//! Finds the network namespace at the far end of a veth.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::netlink::Netlink;
use crate::processes;

/// Maps the ids that links carry to namespace files. It keeps paths and no open files,
/// since an open file or socket would keep a deleted pod's network alive.
pub struct NamespaceFinder {
    dirs: Vec<PathBuf>,
    known: BTreeMap<i32, PathBuf>,
}

impl NamespaceFinder {
    pub fn new(dirs: Vec<PathBuf>) -> Self {
        Self { dirs, known: BTreeMap::new() }
    }

    /// A namespace with no name and no process, such as that of a pod being deleted, cannot be opened.
    pub async fn open(&mut self, host: &Netlink, id: i32) -> Option<File> {
        // Both ids and paths get reused, so a remembered pair is only a hint.
        if let Some(path) = self.known.remove(&id)
            && let Some(file) = self.try_path(host, path, id).await
        {
            return Some(file);
        }
        let own_view = self.dirs.clone();
        if let Some(file) = self.try_dirs(host, own_view, id).await {
            return Some(file);
        }
        // With `kubens.service` or the RAN profile, the mounts exist only in CRI-O's own mount namespace.
        let crios_view = processes::daemons("crio").flat_map(|(_, crio)| {
            self.dirs.iter().filter_map(move |dir| Some(crio.join("root").join(dir.strip_prefix("/").ok()?)))
        });
        let crios_view = crios_view.collect();
        if let Some(file) = self.try_dirs(host, crios_view, id).await {
            return Some(file);
        }
        for process in entries(Path::new("/proc")) {
            if let Some(file) = self.try_path(host, process.join("ns/net"), id).await {
                return Some(file);
            }
        }
        None
    }

    /// Files that are known to be other pods' are tried last.
    async fn try_dirs(&mut self, host: &Netlink, dirs: Vec<PathBuf>, id: i32) -> Option<File> {
        let known: BTreeSet<&PathBuf> = self.known.values().collect();
        let (old, new): (Vec<_>, Vec<_>) =
            dirs.iter().flat_map(|dir| entries(dir)).partition(|path| known.contains(path));
        for path in new.into_iter().chain(old) {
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
