//! `sluice backup` and `sluice restore`. They work on the store itself, since no route gives out the CA's key.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::output::note;
use super::{Global, Outcome};
use crate::coordinator::backup::{self, Contents};

#[derive(Args)]
pub struct Place {
    /// The backup. It holds the CA's key and clusters' credentials
    file: PathBuf,
    /// As the coordinator is given it
    #[arg(long, value_name = "DIR")]
    state_dir: PathBuf,
    /// The coordinator's configuration, if its store is etcd
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn counts(contents: &Contents) -> String {
    let count = |kind| contents.records.get(kind).copied().unwrap_or_default();
    format!("{} nodes, {} pools and {} rollouts", count("node"), count("pool"), count("rollout"))
}

impl Place {
    pub fn back_up(self, global: &Global) -> Result<Outcome> {
        let contents = backup::back_up(&self.state_dir, self.config.as_deref(), &self.file)?;
        global.output.print(&contents, |it| format!("{} holds {}", self.file.display(), counts(it)))?;
        Ok(Outcome::Done)
    }

    pub fn restore(self, global: &Global) -> Result<Outcome> {
        let contents = backup::restore(&self.state_dir, self.config.as_deref(), &self.file)?;
        global.output.print(&contents, |it| format!("restored {}, as of {:.0}", counts(it), it.made_at))?;
        note(
            "Make sure that the old coordinator is stopped, and start the new. It gives no order until every node \
             has reported; for one that will not, see `sluice node confirm`.",
        );
        Ok(Outcome::Done)
    }
}
