//! `sluice dashboard` serves the dashboard until it is interrupted.

use anyhow::Result;
use clap::Args;
use serde_json::json;
use sluice_node::output::note;
use sluice_node::{Exit, Global};
use sluice_os::signal;

#[derive(Args)]
pub struct Dashboard {
    /// The port on 127.0.0.1 [default: any that is free]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

impl Dashboard {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let dashboard = sluice_dashboard::Dashboard::open(global.client()?, self.port.unwrap_or(0)).await?;
        let stop = signal::stop_requested()?;
        note("Open this link. It works in one tab, until Ctrl-C.");
        global.output.print(&json!({"url": dashboard.url}), |_| dashboard.url.clone())?;
        tokio::select! {
            served = dashboard.serve() => served.map(|()| Exit::Done),
            () = stop => Ok(Exit::Done),
        }
    }
}
