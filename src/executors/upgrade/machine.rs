//! This module describes the machine that is being upgraded.

use std::path::PathBuf;

use sluice_client::Endpoint;

/// An upgrade's stages block, so a caller runs them in a process of their own.
pub struct Machine {
    pub root: PathBuf,
    /// This is `None` on a node where no agent is configured.
    pub agent: Option<AgentFiles>,
}

/// These fields say where the running agent has its files, and which coordinators it dials.
pub struct AgentFiles {
    pub coordinators: Vec<Endpoint>,
    pub config: PathBuf,
    pub ca_file: PathBuf,
    /// These are the CAs that the agent trusts now, unless they could not be read.
    pub trusted: Option<String>,
    pub join_token_file: Option<PathBuf>,
    pub state_dir: PathBuf,
}
