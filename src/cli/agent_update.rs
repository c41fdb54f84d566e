//! `sluice agent-update` rolls out a new agent.

use anyhow::{Result, anyhow};
use clap::{ArgGroup, Args};
use sluice_api::kinds::agent_update::{AgentUpdatePlan, AgentUpdateRequest};
use sluice_api::name::{NodeRef, PoolName};
use sluice_api::pacing::Pacing;
use sluice_api::refusal::some_of;
use sluice_node::output::{confirm, joined, note, warn_of};
use sluice_node::{Exit, Global, StartFlags};

use crate::install::input::Image;
use crate::rollout;

pub const EXAMPLE: &str = "Example:
  sluice agent-update --pools canary,rest --wait \
--image registry.example.com/sluice@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

#[derive(Args)]
#[command(group(ArgGroup::new("where").args(["pools", "nodes"]).required(true).multiple(true)))]
pub struct AgentUpdate {
    /// The image to take the node's program from
    #[arg(long, value_name = "IMAGE@DIGEST")]
    image: Image,
    /// These pools, in this order
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pools: Vec<PoolName>,
    /// These nodes, each as CLUSTER/NAME or NAME
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    nodes: Vec<NodeRef>,
    #[command(flatten)]
    pacing: Pacing,
    /// Do not wait for maintenance windows
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    start: StartFlags,
}

impl AgentUpdate {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let (Self { image, pools, nodes, pacing, now, start }, client) = (self, global.client()?);
        let image = image.to_string().parse().map_err(|error: String| anyhow!(error))?;
        let (pacing, dry_run) = (Pacing { now, ..pacing }, start.dry_run || !start.yes);
        let request = AgentUpdateRequest { image, pools, nodes, pacing, dry_run };
        let mut reply = client.change(&request).await?;
        warn_of(&reply.plan.warnings);
        if dry_run && !start.dry_run && !reply.plan.nodes.is_empty() {
            note(describe(&reply.plan));
            confirm("Update these agents?")?;
            reply = client.change(&AgentUpdateRequest { dry_run: false, ..request }).await?;
        }
        rollout::report_change(&client, global, reply, start.wait, describe).await
    }
}

fn describe(plan: &AgentUpdatePlan) -> String {
    match plan.nodes.is_empty() {
        true => "There is nothing to do.".into(),
        false => format!("Nodes: {}\nPools, in this order: {}", some_of(&plan.nodes), joined(&plan.pools)),
    }
}
