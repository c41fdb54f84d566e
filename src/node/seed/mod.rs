//! This module declares `sluice seed`.

mod create;
mod inspect;

use anyhow::Result;
use clap::Subcommand;
use sluice_api::admin::NodeView;
use sluice_api::name::PoolName;

use crate::exit::Exit;
use crate::flags::Global;

/// Make seed images, and see which nodes they fit
#[derive(Subcommand)]
#[command(after_help = "Example:\n  sluice seed inspect registry.example.com/seed:4.19.3")]
pub enum Command {
    /// Make a seed from this single-node cluster, as root, and push it. The cluster keeps running
    #[command(
        after_help = "Example:\n  sluice seed create registry.example.com/seed:4.19.3 --authfile push.json \
                      --lca-image registry.example.com/lifecycle-agent:4.19 --recert-image registry.example.com/recert:4.19"
    )]
    Create(create::Create),
    /// Show what a seed holds, without downloading its layers
    #[command(after_help = "Example:\n  sluice seed inspect registry.example.com/seed:4.19.3 --pools wave-1")]
    Inspect(inspect::Inspect),
}

impl Command {
    /// Only the full program can ask a coordinator for the nodes of pools, so the caller supplies that.
    pub async fn run(
        self,
        global: &Global,
        nodes_of: impl AsyncFnOnce(&[PoolName]) -> Result<Vec<NodeView>>,
    ) -> Result<Exit> {
        match self {
            Self::Create(create) => create.run(global).await,
            Self::Inspect(inspect) => inspect.run(global, nodes_of).await,
        }
    }
}
