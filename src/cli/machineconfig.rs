//! `sluice machineconfig` prints the objects that install the agent.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde_json::Value;
use sluice_api::name::Labels;
use sluice_client::Endpoint;
use sluice_os::document;

use crate::install::input::{self, Checksum, Image, PoolRole};
use crate::install::machineconfig::{self, AgentInstall};
use crate::install::policy;
use sluice_node::output::{Format, note};
use sluice_node::{Exit, Global};

pub const EXAMPLES: &str = "Examples:
  sluice machineconfig --node-disruption-policy
  sluice machineconfig --role worker --coordinator https://sluice.example.com:7443 --ca-file ca.crt \
--image registry.example.com/sluice@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

const POLICY: &str = "node_disruption_policy";

#[derive(Args)]
pub struct MachineConfig {
    /// The MachineConfigPool's role: worker, or master for control-plane and single nodes
    #[arg(long, required_unless_present = POLICY)]
    role: Option<PoolRole>,
    /// The image to take the binary from
    #[arg(long, required_unless_present = POLICY, value_name = "IMAGE@DIGEST")]
    image: Option<Image>,
    /// The coordinator's address; may be repeated
    #[arg(long, required_unless_present = POLICY, value_name = "URL", value_parser = input::coordinator)]
    coordinator: Vec<Endpoint>,
    /// The coordinator's ca.crt
    #[arg(long, required_unless_present = POLICY, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Install only a binary with this checksum
    #[arg(long, value_name = "HEX")]
    sha256: Option<Checksum>,
    /// Labels that each node asks for when it enrols
    #[arg(long, value_name = "KEY=VALUE,...")]
    labels: Option<Labels>,
    /// Print instead the policy that lets OpenShift 4.17 and later do without a reboot
    #[arg(long, value_name = "FOR", num_args = 0..=1, default_missing_value = "install")]
    node_disruption_policy: Option<Purpose>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Purpose {
    /// Installing and upgrading the agent
    Install,
    /// Deleting the MachineConfig
    Removal,
}

impl MachineConfig {
    pub fn run(self, global: &Global) -> Result<Exit> {
        let format = if global.output == Format::Json { Format::Json } else { Format::Yaml };
        let apply = "oc apply --server-side --field-manager sluice -f -";
        let (object, advice) = match self.node_disruption_policy {
            Some(purpose) => (
                match purpose {
                    Purpose::Install => policy::for_install(),
                    Purpose::Removal => policy::for_removal(),
                },
                format!("To keep the cluster's other policies, apply this with: {apply}"),
            ),
            None => (
                self.render()?,
                format!(
                    "Before OpenShift 4.17, applying or changing this reboots each node once. From 4.17 it need \
                     not, if you first run:\n  sluice machineconfig --node-disruption-policy | {apply}"
                ),
            ),
        };
        format.print(&object, |_| String::new())?;
        note(advice);
        Ok(Exit::Done)
    }

    fn render(self) -> Result<Value> {
        let ca_file = self.ca_file.context("--ca-file is missing")?;
        let ca = input::ca_certificates(&document::read_text(&ca_file)?)
            .with_context(|| format!("cannot use {} as the CA", ca_file.display()))?;
        machineconfig::render(&AgentInstall {
            role: self.role.context("--role is missing")?,
            image: self.image.context("--image is missing")?,
            sha256: self.sha256,
            coordinators: self.coordinator,
            ca,
            labels: self.labels.unwrap_or_default(),
        })
    }
}
