//! Gives the agent's configuration to the upgrade commands that run outside the agent's process.

use std::path::Path;

use anyhow::Result;
use sluice_executors::upgrade::{AgentFiles, Machine, executor};

use crate::config::Config;
use crate::trust::Trust;

/// Describes the node from its agent's configuration. A node with no agent can be upgraded too.
pub fn machine(config_path: &Path) -> Result<Machine> {
    let config = Config::load_what_is_left(config_path)?;
    let trusted = Trust::open(&config).ok().map(|trust| trust.bundle);
    let Config { coordinators, root, ca_file, join_token_file, state_dir, .. } = config;
    let agent =
        AgentFiles { coordinators, config: config_path.into(), ca_file, trusted, join_token_file, state_dir };
    Ok(Machine { root, agent: Some(agent).filter(|agent| !agent.coordinators.is_empty()) })
}

/// Runs the hidden command `upgrade-step`, and says whether the stage succeeded.
pub async fn step(config_path: &Path) -> Result<bool> {
    executor::child_main(|| machine(config_path)).await
}
