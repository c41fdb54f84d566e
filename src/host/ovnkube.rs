//! Finds and stops this node's ovnkube. It reads its MTUs only when it starts, and the kubelet starts it again.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use ipnet::IpNet;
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
    command_line: String,
}

impl Ovnkube {
    pub fn find() -> Option<Self> {
        processes::daemons("ovnkube").find_map(|(pid, dir)| {
            let line = fs::read_to_string(dir.join("cmdline")).ok()?;
            let config = line.split('\0').find_map(|argument| argument.strip_prefix("--config-file=/"))?;
            let is_the_nodes = line.split('\0').any(|argument| argument.starts_with("--init-node"));
            let config = dir.join("root").join(config);
            is_the_nodes.then_some(Self { pid, config, dir, command_line: line })
        })
    }

    /// Reads the configuration as the kubelet last wrote it, which the process may not have read.
    pub fn config(&self) -> Result<OvnkubeConfig> {
        OvnkubeConfig::parse(&document::read_text(&self.config)?)
            .context("ovnkube's configuration states no MTU")
    }

    /// Returns the join and masquerade subnets, whose addresses exist only inside OVN.
    pub fn internal_subnets(&self) -> Vec<IpNet> {
        internal_subnets(&self.command_line)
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

fn internal_subnets(command_line: &str) -> Vec<IpNet> {
    let defaults = [
        ("--gateway-v4-join-subnet", "100.64.0.0/16"),
        ("--gateway-v6-join-subnet", "fd98::/64"),
        ("--gateway-v4-masquerade-subnet", "169.254.169.0/29"),
        ("--gateway-v6-masquerade-subnet", "fd69::/125"),
    ];
    let stated = |flag| command_line.split(['\0', '=']).skip_while(|word| *word != flag).nth(1);
    defaults.into_iter().filter_map(|(flag, default)| stated(flag).unwrap_or(default).parse().ok()).collect()
}

#[test]
fn a_subnet_on_the_command_line_replaces_its_default() {
    let found = internal_subnets(
        &"ovnkube --gateway-v4-join-subnet 100.70.0.0/16 --gateway-v6-masquerade-subnet=fd69::/112"
            .replace(' ', "\0"),
    );
    let found = Vec::from_iter(found.iter().map(IpNet::to_string));
    assert_eq!(found, ["100.70.0.0/16", "fd98::/64", "169.254.169.0/29", "fd69::/112"]);
}
