//! Reads the agent's status from its socket.

use std::path::Path;

use anyhow::{Result, anyhow};
use sluice_api::status::AgentStatus;

/// The agent's socket unit listens at this path.
pub const AGENT_SOCKET: &str = "/run/sluice/agent.sock";

pub async fn agent_status(socket: &Path) -> Result<AgentStatus> {
    let http =
        crate::http(rustls::RootCertStore::empty(), None, crate::TLS_13)?.unix_socket(socket).build()?;
    let ask = async { http.get("http://agent/v1/status").send().await?.error_for_status()?.json().await };
    ask.await.map_err(|error| {
        anyhow!("no answer from an agent at {}: {}", socket.display(), anyhow!(error).root_cause())
    })
}
