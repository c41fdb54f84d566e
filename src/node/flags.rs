//! These flags are shared by several commands of both programs.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sluice_client::Client;
use sluice_client::context::Context;

use crate::output::Format;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// How to reach the coordinator [default: ~/.config/sluice/context.toml]
    #[arg(long, global = true, env = "SLUICE_CONTEXT", value_name = "FILE")]
    pub context: Option<PathBuf>,
    /// How to print results
    #[arg(short, long, global = true, value_enum, default_value_t = Format::Table, value_name = "FORMAT")]
    pub output: Format,
}

impl Global {
    pub fn client(&self) -> Result<Client> {
        self.context()?.client()
    }

    pub fn context(&self) -> Result<Context> {
        Context::find(self.context.clone())
    }
}

#[derive(Args)]
pub struct StartFlags {
    /// Show the plan, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
    /// Show progress until the rollout ends or halts
    #[arg(long)]
    pub wait: bool,
}
