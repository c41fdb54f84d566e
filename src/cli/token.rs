//! `sluice token`.

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;

use super::{Global, Outcome};
use crate::model::api::TokenRequest;

#[derive(Subcommand)]
pub enum Command {
    /// Print a token with which agents can enrol
    #[command(after_help = "Example:\n  sluice token create --ttl 30m --uses 12")]
    Create {
        /// How long it works
        #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// How many nodes it can enrol [default: any number]
        #[arg(long, value_name = "N")]
        uses: Option<u32>,
    },
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Outcome> {
        let Self::Create { ttl, uses } = self;
        let token = global.client()?.create_token(&TokenRequest { ttl, uses }).await?;
        global.output.print(&token, |token| token.token.clone()).map(|()| Outcome::Done)
    }
}
