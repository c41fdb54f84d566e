//! This module sends a service's log to journald, or else to standard error.

use clap::Args;
use sluice_host::service;
use tracing::Level;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Args)]
pub struct Logging {
    /// error, warn, info or debug
    #[arg(long, env = "SLUICE_LOG", default_value = "info", value_name = "LEVEL")]
    log_level: Level,
}

impl Logging {
    /// A command that does the agent's work at a terminal shows its progress with this.
    pub(crate) const INFO: Self = Self { log_level: Level::INFO };

    pub fn start(&self) {
        let own = Targets::new().with_target("sluice", self.log_level);
        // If journald's own socket is out of reach, standard error still leads there.
        let journald = service::logs_to_journald().then(tracing_journald::layer).and_then(Result::ok);
        let journald = journald.map(|layer| layer.with_priority_mappings(priorities()));
        let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
        let lines = journald.is_none().then(|| lines.log_internal_errors(false));
        tracing_subscriber::registry().with(journald).with(lines).with(own).init();
    }
}

/// The default mapping of tracing-journald would log every line as a notice, in bold.
fn priorities() -> PriorityMappings {
    PriorityMappings { info: Priority::Informational, debug: Priority::Debug, ..PriorityMappings::new() }
}
