//! This module renders the files and units of the host service, whichever object delivers them.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sluice_api::name::{ClusterName, Labels};
use sluice_client::Endpoint;
use sluice_host::install::{
    BINARY, CA, CONFIG, INSTALLER, JOIN_TOKEN, PACKAGED_BINARY, SCRIPT, SETTINGS, UNITS,
};
use sluice_os::file::{PUBLIC, SECRET};

use super::input::{Checksum, Image, PoolRole};

#[derive(Serialize, Deserialize)]
pub struct AgentInstall {
    pub role: PoolRole,
    pub image: Image,
    pub sha256: Vec<Checksum>,
    pub coordinators: Vec<Endpoint>,
    pub ca: String,
    pub cluster: Option<ClusterName>,
    pub labels: Labels,
    /// The token is never written with the rest, since a pod gets it from a Secret.
    #[serde(skip)]
    pub join_token: Option<String>,
}

#[derive(Serialize)]
struct AgentConfig<'a> {
    coordinators: &'a [Endpoint],
    ca_file: &'a str,
    join_token_file: Option<&'a str>,
    cluster: Option<&'a ClusterName>,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: &'a Labels,
}

pub struct HostFile {
    pub path: &'static str,
    pub mode: u32,
    pub text: String,
}

impl AgentInstall {
    /// The `warning` heads the agent's configuration, and `more_settings` are further lines for the installer.
    pub fn files(&self, warning: &str, more_settings: &str) -> Result<Vec<HostFile>> {
        // In a cluster that has not been added, nothing else tells the coordinator which nodes are the control plane.
        let role = if self.role.to_string() == "master" { "node-role.kubernetes.io/master=" } else { "" };
        let labels =
            role.parse().and_then(|role| self.labels.edited(&role, &[])).map_err(anyhow::Error::msg)?;
        let config = toml::to_string(&AgentConfig {
            coordinators: &self.coordinators,
            ca_file: CA,
            join_token_file: self.join_token.as_ref().map(|_| JOIN_TOKEN),
            cluster: self.cluster.as_ref(),
            labels: &labels,
        })?;
        let sums = Vec::from_iter(self.sha256.iter().map(ToString::to_string)).join(",");
        let sha256 = if sums.is_empty() { sums } else { format!("SHA256={sums}\n") };
        let files = [
            (CONFIG, PUBLIC, format!("# {warning} Add files to agent.toml.d instead.\n{config}")),
            (CA, PUBLIC, self.ca.clone()),
            (SETTINGS, PUBLIC, format!("IMAGE={}\n{sha256}{more_settings}", self.image)),
            (SCRIPT, 0o755, INSTALLER.into()),
        ];
        let token = self.join_token.as_ref().map(|token| (JOIN_TOKEN, SECRET, format!("{token}\n")));
        Ok(files.into_iter().chain(token).map(|(path, mode, text)| HostFile { path, mode, text }).collect())
    }
}

/// Returns each unit's name and text.
pub fn units() -> [(&'static str, String); 4] {
    UNITS.map(|(name, text)| (name, text.replace(PACKAGED_BINARY, BINARY)))
}
