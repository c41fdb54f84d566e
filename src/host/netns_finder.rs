//! Finds the network namespace at the far end of a veth.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use crate::netlink::Netlink;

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
