//! The commands that systemd runs: `coordinator`, `agent`, `early-boot` and `trial`.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sluice_executors::upgrade::{Machine, trial};
use sluice_host::service;
use tracing::Level;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::Outcome;

#[derive(Args)]
pub struct Coordinator {
    /// Where the CA, the store and admin.toml are kept
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// The address to serve on
    #[arg(long, default_value = "0.0.0.0:7443", value_name = "ADDR:PORT")]
    listen: SocketAddr,
    /// A name or address by which agents and the CLI reach it; may be repeated
    #[arg(long, value_name = "HOST")]
    advertise: Vec<String>,
    /// Also serve /metrics here, over plain HTTP and to anyone
    #[arg(long, value_name = "ADDR:PORT")]
    metrics_listen: Option<SocketAddr>,
    /// A TOML file of timeouts and limits, and of where etcd is
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    logging: Logging,
}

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

#[derive(Args)]
struct Logging {
    /// error, warn, info or debug
    #[arg(long, env = "SLUICE_LOG", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

impl Logging {
    fn start(&self) {
        let own = Targets::new().with_target("sluice", self.log_level);
        // If journald's own socket is out of reach, standard error still leads there.
        let journald = service::logs_to_journald().then(tracing_journald::layer).and_then(Result::ok);
        let journald = journald.map(|layer| layer.with_priority_mappings(priorities()));
        let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
        let lines = journald.is_none().then(|| lines.log_internal_errors(false));
        tracing_subscriber::registry().with(journald).with(lines).with(own).init();
    }
}

/// For a command that does a daemon's work at a terminal.
pub fn log_progress() {
    Logging { log_level: Level::INFO }.start();
}

/// The crate's own mapping would log every line as a notice, in bold.
fn priorities() -> PriorityMappings {
    PriorityMappings { info: Priority::Informational, debug: Priority::Debug, ..PriorityMappings::new() }
}

impl Coordinator {
    pub fn run(self) -> Result<Outcome> {
        let Self { state_dir, listen, advertise, metrics_listen, config, logging } = self;
        logging.start();
        let options = sluice_coordinator::Options { state_dir, listen, advertise, metrics_listen, config };
        sluice_coordinator::run(options).map(|()| Outcome::Done)
    }
}

impl Agent {
    pub async fn run(self) -> Result<Outcome> {
        self.logging.start();
        sluice_agent::run(&self.config).await.map(|()| Outcome::Done)
    }

    pub async fn upgrade_step(self) -> Result<Outcome> {
        self.logging.start();
        Ok(if sluice_agent::upgrades::step(&self.config).await? { Outcome::Done } else { Outcome::Failed })
    }

    pub async fn early_boot(self) -> Result<Outcome> {
        self.logging.start();
        Ok(if sluice_agent::early_boot(&self.config).await? { Outcome::Done } else { Outcome::Failed })
    }
}

impl Trial {
    /// It reads no configuration, so that none can keep it from rolling back.
    pub async fn run(self) -> Result<Outcome> {
        self.logging.start();
        let machine = Machine { root: "/".into(), agent: None };
        let result = if self.shutting_down {
            trial::shutting_down(&machine)
        } else {
            trial::supervise(&machine).await
        };
        result.map(|()| Outcome::Done)
    }
}
