//! Holds the parts of the agent's configuration and state that executors need.

use std::path::PathBuf;
use std::sync::Arc;

use sluice_api::kinds::mtu::{Interface, Network};

use crate::journal::Journal;

/// The node's identity is not here, because early boot and uninstalling have none.
pub struct Environment {
    pub config_path: PathBuf,
    /// Host files and daemons' sockets are sought under this folder.
    pub root: PathBuf,
    pub state_dir: PathBuf,
    pub network: NetworkConfig,
    pub journal: Arc<Journal>,
}

/// This is the `[network]` table of `agent.toml`. An interface that is left out is detected.
#[derive(Debug, Clone)]
pub struct NetworkConfig {
    pub root: PathBuf,
    /// New containers wait for the agent at this socket.
    pub socket: PathBuf,
    pub machine_interface: Option<String>,
    pub overlay_interfaces: Option<Vec<String>>,
    /// The container runtime pins pods' network namespaces in these folders.
    pub pod_namespace_dirs: Vec<PathBuf>,
}

impl NetworkConfig {
    /// Keeps to the interfaces that a change began with, however routes move meanwhile.
    pub(crate) fn pinned_to(&self, interfaces: &[Interface]) -> Self {
        let names = |network| {
            interfaces
                .iter()
                .filter(move |link| link.layer.network() == network)
                .map(|link| link.name.clone())
        };
        Self {
            machine_interface: names(Network::Machine).next_back(),
            overlay_interfaces: Some(names(Network::Overlay).collect()),
            ..self.clone()
        }
    }
}
