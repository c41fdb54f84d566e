//! Services run these commands: `agent`, `early-boot`, `trial` and `upgrade-step`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sluice_executors::upgrade::{Machine, trial};

use crate::exit::Exit;
use crate::logging::Logging;

#[derive(Args)]
pub struct Agent {
    /// Drop-ins are read from the folder FILE.d
    #[arg(long, default_value = sluice_agent::DEFAULT_CONFIG, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    logging: Logging,
}

#[derive(Args)]
pub struct Trial {
    /// Arm a further trial, if the new system may still reboot
    #[arg(long)]
    shutting_down: bool,
    #[command(flatten)]
    logging: Logging,
}

impl Agent {
    pub async fn run(self) -> Result<Exit> {
        self.logging.start();
        sluice_agent::run(&self.config).await.map(|()| Exit::Done)
    }

    pub async fn upgrade_step(self) -> Result<Exit> {
        self.logging.start();
        sluice_agent::upgrades::step(&self.config).await.map(Exit::done_if)
    }

    pub async fn early_boot(self) -> Result<Exit> {
        self.logging.start();
        sluice_agent::early_boot(&self.config).await.map(Exit::done_if)
    }
}

impl Trial {
    /// The supervisor reads no configuration, so that none can keep it from rolling back.
    pub async fn run(self) -> Result<Exit> {
        self.logging.start();
        let machine = Machine { root: "/".into(), agent: None };
        let result = if self.shutting_down {
            trial::shutting_down(&machine)
        } else {
            trial::supervise(&machine).await
        };
        result.map(|()| Exit::Done)
    }
}
