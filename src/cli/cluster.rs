//! `sluice cluster` connects the coordinator to clusters' APIs.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Subcommand};
use sluice_api::admin::{ClusterRequest, ClusterView};
use sluice_api::cluster::{Access, NodePoolSource};
use sluice_api::name::ClusterName;
use sluice_node::output::{joined, table, warn_of};
use sluice_node::{Exit, Global};
use sluice_openshift::access;

use crate::node_pool;

#[derive(Subcommand)]
pub enum Command {
    /// Let the coordinator use a cluster's API, or give it new credentials
    #[command(
        after_help = "Example:\n  sluice cluster add edge-7.example.com --kubeconfig edge-7.kubeconfig"
    )]
    Add(Add),
    /// List the clusters that have been added
    #[command(after_help = "Example:\n  sluice cluster list")]
    List,
    /// Forget a cluster's credentials and pools. Its nodes stay enrolled
    #[command(after_help = "Example:\n  sluice cluster remove edge-7.example.com")]
    Remove { name: ClusterName },
    /// List, create, update and delete the node pools of a Cluster API cluster
    #[command(subcommand, after_help = "Example:\n  sluice cluster node-pool list shop")]
    NodePool(node_pool::Command),
}

#[derive(Args)]
pub struct Add {
    /// The name that its agents give it: by default the API's host, less "api."
    name: ClusterName,
    /// Its current context is sent to the coordinator and kept there
    #[arg(long, value_name = "FILE", required_unless_present = "in_cluster")]
    kubeconfig: Option<PathBuf>,
    /// Use the service account of the coordinator's own pod
    #[arg(long, conflicts_with = "kubeconfig")]
    in_cluster: bool,
    /// Take pools from Cluster API node pools, through this kubeconfig of the management cluster
    #[arg(long, value_name = "FILE")]
    management_kubeconfig: Option<PathBuf>,
    /// Take pools from the NodePool labels of a hosted cluster's nodes
    #[arg(long, conflicts_with = "management_kubeconfig")]
    hypershift: bool,
    /// The namespace of the Cluster object there
    #[arg(long, default_value = "default", requires = "management_kubeconfig", value_name = "NAMESPACE")]
    management_namespace: String,
    /// The name of the Cluster object there [default: NAME]
    #[arg(long, requires = "management_kubeconfig", value_name = "NAME")]
    management_name: Option<ClusterName>,
}

impl Add {
    fn request(&self) -> Result<ClusterRequest> {
        let management = self.management_kubeconfig.as_deref().map(access::from_file).transpose()?;
        Ok(ClusterRequest {
            access: self.kubeconfig.as_deref().map_or(Ok(Access::InCluster), access::from_file)?,
            hypershift: self.hypershift,
            node_pools: management.map(|access| NodePoolSource {
                access,
                namespace: self.management_namespace.clone(),
                cluster: self.management_name.as_ref().unwrap_or(&self.name).to_string(),
            }),
        })
    }
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let output = global.output;
        match self {
            Self::Add(add) => {
                let view = global.client()?.add_cluster(&add.name, &add.request()?).await?;
                warn_of(&view.warnings);
                output.print(&view, |view| list(std::slice::from_ref(view)))?;
            }
            Self::NodePool(command) => return command.run(global).await,
            Self::List => output.print(&global.client()?.clusters().await?, |views| list(views))?,
            Self::Remove { name } => {
                output.print(&global.client()?.remove_cluster(&name).await?, |view| {
                    format!("cluster {} is removed", view.name)
                })?;
            }
        }
        Ok(Exit::Done)
    }
}

fn list(clusters: &[ClusterView]) -> String {
    let row = |view: &ClusterView| {
        vec![
            view.name.to_string(),
            view.nodes.to_string(),
            view.without_agent.len().to_string(),
            joined(&view.pools),
            view.problem.clone().unwrap_or("connected".into()),
        ]
    };
    table(["name", "nodes", "without agent", "pools", "api"], clusters.iter().map(row))
}
