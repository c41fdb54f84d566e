//! `sluice token` makes join tokens.

use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Subcommand;
use sluice_api::admin::TokenRequest;
use sluice_api::name::ClusterPattern;
use sluice_node::{Exit, Global};

#[derive(Subcommand)]
pub enum Command {
    /// Print a token with which agents can enrol
    #[command(
        after_help = "Examples:\n  sluice token create --cluster edge-7 --label pool=apps --ttl 30m --uses 12\n  \
                      sluice token create --label node-role.kubernetes.io/master=    # new single-node clusters"
    )]
    Create {
        /// How long it works
        #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// How many nodes it can enrol [default: any number]
        #[arg(long, value_name = "N")]
        uses: Option<u32>,
        /// The cluster that it may join; * stands for any characters [default: only new clusters, with one node each]
        #[arg(long, value_name = "NAME")]
        cluster: Option<ClusterPattern>,
        /// A label that its nodes get; may be repeated. A node that asks for any other is refused
        #[arg(long, alias = "labels", value_name = "KEY=VALUE")]
        label: Vec<String>,
    },
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let Self::Create { ttl, uses, cluster, label } = self;
        let labels = label.join(",").parse().map_err(|error| anyhow!("--label: {error}"))?;
        let token = global.client()?.create_token(&TokenRequest { ttl, uses, cluster, labels }).await?;
        global.output.print(&token, |token| token.token.clone()).map(|()| Exit::Done)
    }
}
