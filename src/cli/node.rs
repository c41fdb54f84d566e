//! `sluice node` lists, approves, labels and removes nodes.

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Subcommand};
use sluice_api::admin::{ApproveRequest, InventoryReply, LabelRequest, NodeFilter, NodeState, NodeView};
use sluice_api::kinds::mtu::Network;
use sluice_api::name::{ClusterName, Labels, NodeRef, PoolName};
use sluice_api::node::PastRun;
use sluice_api::refusal::some_of;
use sluice_api::trust::Fingerprint;
use sluice_node::facts;
use sluice_node::output::{fields, joined, note, or_dash, table};
use sluice_node::{Exit, Global};

use crate::inventory;

#[derive(Subcommand)]
pub enum Command {
    /// List nodes, with those that wait for approval
    #[command(after_help = "Example:\n  sluice node list --cluster edge-7")]
    List {
        /// Only this cluster's
        #[arg(long)]
        cluster: Option<ClusterName>,
        /// Only this pool's
        #[arg(long)]
        pool: Option<PoolName>,
    },
    /// Show a node and its interfaces
    #[command(after_help = "Example:\n  sluice node show edge-7/worker-0")]
    Show(NodeFlags),
    /// Enrol a node that has no join token, or all those of an inventory
    #[command(
        after_help = "Examples:\n  sluice node approve edge-7/worker-0 --labels pool=a\n  sluice node approve -f inventory.csv"
    )]
    Approve {
        /// CLUSTER/NAME, or NAME alone if no other cluster has one
        #[arg(required_unless_present = "file")]
        node: Option<NodeRef>,
        /// Another way to give the cluster
        #[arg(long)]
        cluster: Option<ClusterName>,
        /// A CSV file with the columns cluster, node, fingerprint and labels
        #[arg(short, long, conflicts_with_all = ["node", "cluster", "fingerprint", "labels"])]
        file: Option<PathBuf>,
        /// Only this key, as `sluice status` prints it on the node. With it, the node need not have asked yet
        #[arg(long)]
        fingerprint: Option<Fingerprint>,
        /// Labels to set over the node's own
        #[arg(long, value_name = "KEY=VALUE,...")]
        labels: Option<Labels>,
    },
    /// Set or remove a node's labels
    #[command(after_help = "Example:\n  sluice node label worker-0 pool=b canary-")]
    Label {
        #[command(flatten)]
        target: NodeFlags,
        /// KEY=VALUE sets a label, and KEY- removes one
        #[arg(required = true)]
        changes: Vec<String>,
    },
    /// After a restore, go on without hearing from nodes that you know are in no step
    #[command(after_help = "Examples:\n  sluice node confirm edge-7/sno\n  sluice node confirm --all")]
    Confirm {
        /// Each as CLUSTER/NAME or NAME
        #[arg(required_unless_present = "all")]
        nodes: Vec<NodeRef>,
        /// All that have not reported yet
        #[arg(long, conflicts_with = "nodes")]
        all: bool,
    },
    /// Revoke a node's key, and free its name for a replacement
    #[command(after_help = "Example:\n  sluice node remove edge-7/worker-0")]
    Remove(NodeFlags),
}

#[derive(Args)]
pub struct NodeFlags {
    /// CLUSTER/NAME, or NAME alone if no other cluster has one
    node: NodeRef,
    /// Another way to give the cluster
    #[arg(long)]
    cluster: Option<ClusterName>,
}

impl NodeFlags {
    fn name(self) -> Result<NodeRef> {
        let Self { node, cluster } = self;
        let agree = node.cluster.is_none() || cluster.is_none() || node.cluster == cluster;
        ensure!(agree, "node {node} is not in the cluster that --cluster names");
        Ok(NodeRef { cluster: node.cluster.or(cluster), name: node.name })
    }
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let (client, output) = (global.client()?, global.output);
        match self {
            Self::List { cluster, pool } => {
                let mut nodes = client.nodes(&NodeFilter { cluster: cluster.clone(), pool: pool.clone(), brief: false }).await?;
                // An older coordinator ignores the filter.
                nodes.retain(|node| {
                    cluster.iter().all(|it| *it == node.cluster) && (pool.is_none() || pool == node.pool)
                });
                output.print(&nodes, |nodes| list(nodes))?;
                for node in &nodes {
                    node.problems
                        .iter()
                        .for_each(|problem| note(format_args!("warning: {}: {problem}", node.id())));
                }
            }
            Self::Show(target) => output.print(&client.node(&target.name()?).await?, show)?,
            Self::Approve { file: Some(file), .. } => output.print(&client.approve_all(&inventory::read(&file)?).await?, |reply| {
                let InventoryReply { enrolled, approved, already_enrolled } = reply;
                format!("{enrolled} enrolled now, {approved} approved for when they ask, {already_enrolled} already enrolled")
            })?,
            Self::Approve { node, cluster, fingerprint, labels, file: None } => {
                let target = NodeFlags { node: node.context("name a node, or give --file")?, cluster };
                let request = ApproveRequest { fingerprint, labels: labels.unwrap_or_default() };
                output.print(&client.approve_node(&target.name()?, &request).await?, |node| {
                    match node.state {
                        NodeState::Approved => {
                            format!("node {} will be enrolled when key {} asks", node.id(), node.fingerprint)
                        }
                        _ => format!("node {} is enrolled with key {}", node.id(), node.fingerprint),
                    }
                })?;
            }
            Self::Label { target, changes } => {
                output.print(
                    &client.label_node(&target.name()?, &label_request(&changes)?).await?,
                    |node| {
                        format!(
                            "node {} has labels {{{}}}, and is in pool {}",
                            node.id(),
                            node.labels,
                            or_dash(node.pool.as_ref())
                        )
                    },
                )?;
            }
            Self::Confirm { nodes, all: _ } => output.print(&client.confirm_nodes(nodes).await?, |nodes| {
                if nodes.is_empty() { "none was waited for".into() } else { format!("no longer waiting for {}", some_of(nodes)) }
            })?,
            Self::Remove(target) => {
                output.print(&client.remove_node(&target.name()?).await?, |node| {
                    format!("node {} is removed", node.id())
                })?;
            }
        }
        Ok(Exit::Done)
    }
}

fn label_request(changes: &[String]) -> Result<LabelRequest> {
    let (removals, pairs): (Vec<&str>, Vec<&str>) =
        changes.iter().map(String::as_str).partition(|change| change.ends_with('-') && !change.contains('='));
    Ok(LabelRequest {
        set: pairs.join(",").parse().map_err(|error: String| anyhow!(error))?,
        remove: removals.iter().filter_map(|key| key.strip_suffix('-')).map(String::from).collect(),
    })
}

fn list(nodes: &[NodeView]) -> String {
    let row = |node: &NodeView| {
        let mtu = |network| or_dash(node.facts.as_ref().and_then(|facts| facts.network.mtu(network)));
        vec![
            node.cluster.to_string(),
            node.name.to_string(),
            node.state.to_string(),
            or_dash(node.pool.as_ref()),
            mtu(Network::Machine),
            mtu(Network::Overlay),
            or_dash(node.step.as_ref()),
        ]
    };
    table(["cluster", "name", "state", "pool", "machine mtu", "overlay mtu", "step"], nodes.iter().map(row))
}

fn show(node: &NodeView) -> String {
    let head = [
        ("Node", node.id().to_string()),
        ("State", node.state.to_string()),
        ("Key", node.fingerprint.to_string()),
        ("Pool", or_dash(node.pool.as_ref())),
        ("Labels", node.labels.to_string()),
        ("Rollouts", joined(&node.rollouts)),
        ("Step", node.step.clone().unwrap_or_default()),
    ];
    let problems = node.problems.iter().map(|problem| ("Problem", problem.clone()));
    let history = node.history.iter().map(|PastRun { rollout, change, outcome, failure, ended_at }| {
        let failure =
            failure.as_ref().map(|reason| format!("; it failed with: {reason}")).unwrap_or_default();
        ("History", format!("{ended_at:.0} rollout {rollout} ({change}) {outcome}{failure}"))
    });
    fields(head.into_iter().chain(problems).chain(history))
        + &node.facts.as_deref().map(facts::describe).unwrap_or_default()
}
