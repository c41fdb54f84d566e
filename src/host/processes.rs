//! Finds the node's own daemons among its processes.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Returns the id and the /proc folder of each process with this name. A process must be root's and on the host's
/// network, so that no ordinary pod can pose as a daemon.
pub fn daemons(name: &str) -> impl Iterator<Item = (i32, PathBuf)> {
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    let own = network(Path::new("/proc/self"));
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let (pid, dir) = (entry.file_name().to_str()?.parse().ok()?, entry.path());
        fs::read_to_string(dir.join("comm")).ok().filter(|found| found.trim_end() == name)?;
        (dir.metadata().ok()?.uid() == 0 && Some(network(&dir)?) == own).then_some((pid, dir))
    })
}
