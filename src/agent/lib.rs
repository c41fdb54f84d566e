//! The agent dials the coordinator, carries out one order at a time, and serves its status.

mod config;
pub mod diagnosis;
mod identity;
mod state;
mod status;
mod supervision;
mod trust;
pub mod uninstall;
pub mod upgrades;
mod uplink;
mod worker;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use sluice_executors::journal::Journal;
use sluice_host::{host_facts, service};
use sluice_os::{file, signal};
use tokio::sync::watch;

use self::config::Config;
pub use self::config::DEFAULT_PATH as DEFAULT_CONFIG;
use self::identity::Identity;
use self::state::Agent;
use self::uplink::Uplink;

/// Stopping at any moment is safe: the journal says what the next start has to finish.
pub async fn run(config_path: &Path) -> Result<()> {
    let passed_socket = service::passed_socket()?;
    let stop = signal::stop_requested()?;
    let config = Config::load(config_path)?;
    let _lock = file::lock_dir(&config.state_dir)?;
    let journal = Arc::new(Journal::open(&config.state_dir)?);
    let identity = Identity::open(&config)?;
    let agent = Arc::new(Agent {
        node: identity.node().clone(),
        fingerprint: identity.fingerprint(),
        boot_id: sluice_os::boot_id(Path::new("/"))?,
        host: host_facts::read(&config.root),
        executors: config.executors(journal.clone()),
        journal,
        trusted_cas: watch::Sender::default(),
        connection: watch::Sender::default(),
    });
    let keep_in_force = agent.executors.keep_in_force()?;
    let uplink = Uplink::new(&agent, &config, identity)?;
    let socket = passed_socket.map_or_else(|| status::bind(&config.socket), Ok)?;
    tracing::info!("this is node {}, with key {}", agent.node, agent.fingerprint);

    tokio::select! {
        biased;
        () = stop => Ok(()),
        result = keep_in_force => result,
        result = worker::run(&agent) => result,
        result = uplink.run() => result,
        result = status::serve(socket, agent.clone()) => result,
        result = supervision::run(&agent) => result,
    }
}

/// Puts back what must be in place before the kubelet starts, and says whether all of it is. It needs no coordinator
/// and no identity. The agent later retries whatever fails here.
pub async fn early_boot(config_path: &Path) -> Result<bool> {
    let config = Config::load(config_path)?;
    let _lock = file::lock_dir(&config.state_dir)?;
    let journal = Arc::new(Journal::open(&config.state_dir)?);
    let errors = config.executors(journal).restore_at_boot().await;
    errors.iter().for_each(|error| tracing::error!("{error:#}"));
    Ok(errors.is_empty())
}
