//! The agent: it dials the coordinator, carries out one order at a time, and serves its status.

mod boot;
mod config;
mod identity;
mod pids_metrics;
mod status;
mod supervision;
pub mod uninstall;
pub mod upgrades;
mod uplink;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use sluice_api::host::HostFacts;
use sluice_api::kinds::Facts;
use sluice_api::kinds::mtu::NetworkFacts;
use sluice_api::name::NodeId;
use sluice_api::trust::Fingerprint;
use sluice_executors::journal::Journal;
use sluice_executors::mtu::steps::NodeNetwork;
use sluice_executors::pids::steps::NodePids;
use sluice_host::monitor::Monitor;
use sluice_host::{origin, service};
use sluice_os::{file, signal};
use tokio::sync::watch;

pub use self::boot::early_boot;
use self::config::Config;
pub use self::config::DEFAULT_PATH as DEFAULT_CONFIG;
use self::identity::Identity;
use self::uplink::{Connection, Uplink};

/// What the agent's tasks share.
struct Agent {
    config_path: PathBuf,
    root: PathBuf,
    node: NodeId,
    fingerprint: Fingerprint,
    boot_id: String,
    host: HostFacts,
    journal: Arc<Journal>,
    network: NodeNetwork,
    pids: NodePids,
    connection: watch::Sender<Connection>,
}

impl Agent {
    async fn facts(&self, network: NetworkFacts) -> Facts {
        let pids = self.pids.facts().await;
        Facts {
            agent_version: env!("CARGO_PKG_VERSION").into(),
            boot_id: self.boot_id.clone(),
            host: self.host.clone(),
            network,
            pids,
            upgrade: sluice_executors::upgrade::facts(&self.root),
        }
    }
}

/// Stopping at any moment is safe: the journal says what the next start has to finish.
pub async fn run(config_path: &Path) -> Result<()> {
    let passed_socket = service::passed_socket()?;
    let stop = signal::stop_requested()?;
    let config = Config::load(config_path)?;
    let _lock = file::lock_dir(&config.state_dir)?;
    let journal = Arc::new(Journal::open(&config.state_dir)?);
    let identity = Identity::open(&config)?;
    let monitor = Monitor::open()?;
    let agent = Arc::new(Agent {
        config_path: config_path.into(),
        root: config.root.clone(),
        node: identity.node().clone(),
        fingerprint: identity.fingerprint(),
        boot_id: sluice_os::boot_id(Path::new("/"))?,
        host: origin::facts(&config.root),
        network: NodeNetwork::new(identity.node().clone(), config.network.clone(), journal.clone())?,
        pids: NodePids::new(config.root.clone(), journal.clone()),
        journal,
        connection: watch::Sender::default(),
    });
    let uplink = Uplink::new(&agent, &config, identity)?;
    let socket = passed_socket.map_or_else(|| status::bind(&config.socket), Ok)?;
    tracing::info!("this is node {}, with key {}", agent.node, agent.fingerprint);

    tokio::select! {
        biased;
        () = stop => Ok(()),
        result = agent.network.follow(monitor) => result,
        result = agent.pids.follow() => result,
        result = worker::run(&agent) => result,
        result = uplink.run() => result,
        result = status::serve(socket, agent.clone()) => result,
        result = supervision::run(&agent) => result,
    }
}
