//! `sluice machineconfig` prints the objects that install the agent.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use serde_json::Value;
use sluice_api::name::{ClusterName, Labels};
use sluice_client::Endpoint;
use sluice_os::document;

use crate::install::files::AgentInstall;
use crate::install::input::{self, Checksum, Image, PoolRole};
use crate::install::{daemonset, machineconfig, policy};
use sluice_node::output::{Format, note};
use sluice_node::{Exit, Global};

pub const EXAMPLES: &str = "Examples:
  sluice machineconfig --node-disruption-policy
  sluice machineconfig --role worker --coordinator https://sluice.example.com:7443 --ca-file ca.crt \
--image registry.example.com/sluice@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

const POLICY: &str = "node_disruption_policy";

#[derive(Args)]
pub struct MachineConfig {
    /// The MachineConfigPool's role: worker, or master for control-plane and single nodes [default on a hosted cluster: worker]
    #[arg(long, required_unless_present_any = [POLICY, "hypershift", "daemonset"])]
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
    /// Install only a binary with this checksum; repeat it for each architecture
    #[arg(long, value_name = "HEX")]
    sha256: Vec<Checksum>,
    /// Labels that each node asks for when it enrols
    #[arg(long, value_name = "KEY=VALUE,...")]
    labels: Option<Labels>,
    /// The cluster's name [default: each node takes it from its API's address]
    #[arg(long, value_name = "NAME")]
    cluster: Option<ClusterName>,
    /// A file from `sluice token create`, with which nodes enrol where the coordinator cannot reach their API
    #[arg(long, value_name = "FILE")]
    join_token_file: Option<PathBuf>,
    /// Wrap it in the ConfigMap that a HyperShift NodePool takes
    #[arg(long, requires = "cluster", conflicts_with_all = [POLICY, "daemonset"])]
    hypershift: bool,
    /// Print instead a DaemonSet that installs or removes the same host service, with no reboot
    #[arg(long, value_name = "FOR", num_args = 0..=1, default_missing_value = "install", requires = "cluster", conflicts_with = POLICY)]
    daemonset: Option<Purpose>,
    /// Print instead the policy that lets OpenShift 4.17 and later do without a reboot
    #[arg(long, value_name = "FOR", num_args = 0..=1, default_missing_value = "install")]
    node_disruption_policy: Option<Purpose>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Purpose {
    /// Installing and upgrading the agent
    Install,
    /// Removing it
    Removal,
}

impl MachineConfig {
    pub fn run(self, global: &Global) -> Result<Exit> {
        let format = if global.output == Format::Json { Format::Json } else { Format::Yaml };
        let (object, advice) = self.render()?;
        format.print(&object, |_| String::new())?;
        note(advice);
        if self.join_token_file.is_some() && self.daemonset.is_none() {
            note(
                "warning: this holds a join token, which whoever can read the cluster's MachineConfigs or reach its \
                 Ignition server can use. Make the token for one cluster, with --uses and a short --ttl.",
            );
        }
        Ok(Exit::Done)
    }

    /// Returns the object, and advice on applying it.
    fn render(&self) -> Result<(Value, String)> {
        let apply = "oc apply --server-side --field-manager sluice -f -";
        if let Some(purpose) = self.node_disruption_policy {
            let policy =
                if purpose == Purpose::Install { policy::for_install() } else { policy::for_removal() };
            return Ok((policy, format!("To keep the cluster's other policies, apply this with: {apply}")));
        }
        let spec = self.install()?;
        let role = &spec.role;
        Ok(match self.daemonset {
            Some(purpose) => (
                daemonset::render(&spec, purpose == Purpose::Removal)?,
                format!(
                    "Apply this, and follow it with: oc rollout status -n sluice-installer daemonset/sluice-{role}\n\
                     Deleting the DaemonSet leaves the nodes as they are."
                ),
            ),
            None if self.hypershift => (
                machineconfig::for_hypershift(&machineconfig::render(&spec)?)?,
                format!(
                    "Apply this in the NodePool's namespace, and add `- name: 99-{role}-sluice` to its spec.config.\n\
                     HyperShift then replaces or reboots the pool's nodes."
                ),
            ),
            None => (
                machineconfig::render(&spec)?,
                format!(
                    "Before OpenShift 4.17, applying or changing this reboots each node once. From 4.17 it need \
                     not, if you first run:\n  sluice machineconfig --node-disruption-policy | {apply}"
                ),
            ),
        })
    }

    fn install(&self) -> Result<AgentInstall> {
        let read = |path: &PathBuf, what: &str, check: fn(&str) -> Result<String>| {
            check(&document::read_text(path)?)
                .with_context(|| format!("cannot use {} as the {what}", path.display()))
        };
        Ok(AgentInstall {
            role: self.role.clone().map_or("worker".parse(), Ok).map_err(anyhow::Error::msg)?,
            image: self.image.clone().context("--image is missing")?,
            sha256: self.sha256.clone(),
            coordinators: self.coordinator.clone(),
            ca: read(self.ca_file.as_ref().context("--ca-file is missing")?, "CA", input::ca_certificates)?,
            cluster: self.cluster.clone(),
            labels: self.labels.clone().unwrap_or_default(),
            join_token: self
                .join_token_file
                .as_ref()
                .map(|it| read(it, "join token", input::join_token))
                .transpose()?,
        })
    }
}
