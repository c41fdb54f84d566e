//! These flags are shared by several commands of both programs.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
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
        let config_home =
            std::env::var_os("XDG_CONFIG_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let usual = config_home.or(std::env::home_dir().map(|home| home.join(".config")));
        let usual = usual.map(|dir| dir.join("sluice/context.toml")).filter(|path| path.exists());
        let path = self.context.clone().or(usual).context(
            "no context says where the coordinator is\n  Take admin.toml from its state folder, and give it with \
             --context or SLUICE_CONTEXT, or save it as ~/.config/sluice/context.toml.",
        )?;
        Context::load(&path).map_err(|error| match format!("{error:#}") {
            text if text.contains('\n') => error,
            text => anyhow::anyhow!("{text}\n  --context or SLUICE_CONTEXT must name a context, such as a coordinator's admin.toml."),
        })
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
