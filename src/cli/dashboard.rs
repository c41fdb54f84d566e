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
    /// Print a link to the dashboard that the coordinator serves, and exit
    #[arg(long, conflicts_with = "port")]
    shared: bool,
}

impl Dashboard {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        if self.shared {
            let link = global.client()?.dashboard_link().await?;
            note("Open this link within ten minutes. It lets one browser in.");
            return global.output.print(&link, |link| link.url.clone()).map(|()| Exit::Done);
        }
        let dashboard = sluice_dashboard::Dashboard::open(global.client()?, self.port.unwrap_or(0)).await?;
        let stop = signal::stop_requested()?;
        note("Open this link. It lets one browser in, until Ctrl-C.");
        global.output.print(&json!({"url": dashboard.url}), |_| dashboard.url.clone())?;
        tokio::select! {
            served = dashboard.serve() => served.map(|()| Exit::Done),
            () = stop => Ok(Exit::Done),
        }
    }
}
