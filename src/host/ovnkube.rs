//! Finds and stops this node's ovnkube. It reads its MTUs only when it starts, and the kubelet starts it again.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sluice_api::kinds::mtu::operator::OvnkubeConfig;
use sluice_os::document;

use crate::{kernel, processes};

const CNI_SOCKET: &str = "run/ovn-kubernetes/cni/ovn-cni-server.sock";
/// A process's start is known to a hundredth of a second, and a file's time is coarser still.
const SLACK: Duration = Duration::from_millis(50);

pub struct Ovnkube {
    pub pid: i32,
    dir: PathBuf,
    config: PathBuf,
}

impl Ovnkube {
    pub fn find() -> Option<Self> {
        processes::daemons("ovnkube").find_map(|(pid, dir)| {
            let line = fs::read_to_string(dir.join("cmdline")).ok()?;
            let config = line.split('\0').find_map(|argument| argument.strip_prefix("--config-file=/"))?;
            let is_the_nodes = line.split('\0').any(|argument| argument.starts_with("--init-node"));
            is_the_nodes.then(|| Self { pid, config: dir.join("root").join(config), dir })
        })
    }

    /// Reads the configuration as the kubelet last wrote it, which the process may not have read.
    pub fn config(&self) -> Result<OvnkubeConfig> {
        OvnkubeConfig::parse(&document::read_text(&self.config)?)
            .context("ovnkube's configuration states no MTU")
    }

    pub fn has_read_its_config(&self) -> Result<bool> {
        let started_at = SystemTime::now() - kernel::age_of(&self.dir)?;
        Ok(self.config.metadata()?.modified()? + SLACK < started_at)
    }

    /// ovnkube begins to serve pods once it has set the node up.
    pub fn is_serving(root: &Path) -> bool {
        UnixStream::connect(root.join(CNI_SOCKET)).is_ok()
    }

    pub fn stop(&self) -> Result<()> {
        kill(Pid::from_raw(self.pid), Signal::SIGTERM).context("cannot stop ovnkube")
    }
}
