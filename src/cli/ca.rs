//! `sluice ca` shows and rotates the coordinator's CA.

use anyhow::Result;
use clap::Subcommand;
use sluice_api::ca::{CaStatus, Lag};
use sluice_node::output::{confirm, fields, note, table};
use sluice_node::{Exit, Global};

#[derive(Subcommand)]
pub enum Command {
    /// Show the CA, and the nodes and contexts that have yet to take it up
    #[command(after_help = "Example:\n  sluice ca status")]
    Status,
    /// Print the current CA's certificate
    #[command(after_help = "Example:\n  sluice ca show > ca.crt")]
    Show,
    /// Make a new CA, which agents learn by themselves; then retire the old one with --finish
    #[command(after_help = "Examples:\n  sluice ca rotate\n  sluice ca rotate --finish")]
    Rotate {
        /// Refuse the old CA's certificates, and tell agents to stop trusting it
        #[arg(long)]
        finish: bool,
        /// Go ahead even though nodes or contexts have yet to take up the current CA
        #[arg(long)]
        force: bool,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let client = global.client()?;
        let status = match self {
            Self::Status => client.ca_status().await?,
            Self::Show => {
                let status = client.ca_status().await?;
                return global.output.print(&status, |it| it.certificate.trim().into()).map(|()| Exit::Done);
            }
            Self::Rotate { finish: true, force, yes } => {
                if !yes {
                    confirm(
                        "Agents will refuse a coordinator restored from before `ca rotate`. Retire the old CA?",
                    )?;
                }
                client.finish_rotation(force).await?
            }
            Self::Rotate { force, yes, .. } => {
                if !yes {
                    confirm("Make a new CA?")?;
                }
                let status = client.rotate_ca(force).await?;
                note(
                    "Take a backup now. When `sluice ca status` lists nobody, run `sluice ca rotate --finish`.",
                );
                status
            }
        };
        global.output.print(&status, describe).map(|()| Exit::Done)
    }
}

fn describe(status: &CaStatus) -> String {
    let head = fields([
        ("CA", status.fingerprint.to_string()),
        ("Rotated", status.rotated_at.map(|at| format!("{at:.0}")).unwrap_or_default()),
        ("Previous", status.previous.map(|it| it.to_string()).unwrap_or_default()),
    ]);
    let nodes = status.nodes.iter().map(|it| {
        let why = match it.why {
            Lag::Learning => "it hears at its next report",
            Lag::Offline => "it is offline, and hears when it returns",
            Lag::AgentTooOld => "its agent cannot be told, and lasts for three rotations; update the agent",
        };
        vec![format!("node {}", it.node), why.into()]
    });
    let way = if status.previous.is_some() {
        "run `sluice context renew` with it"
    } else {
        "it is refused; revoke it, and issue another"
    };
    let rows = Vec::from_iter(
        nodes.chain(status.contexts.iter().map(|it| vec![format!("context {it}"), way.into()])),
    );
    if rows.is_empty() {
        head.trim_end().into()
    } else {
        format!("{head}\n{}", table(["behind", "why"], rows.into_iter()))
    }
}
