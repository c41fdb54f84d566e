//! `sluice backup` and `sluice restore` work on the store itself, since no route gives out the CA's key.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sluice_coordinator::backup::{self, Contents};
use sluice_node::output::note;
use sluice_node::{Exit, Global};

#[derive(Args)]
pub struct Backup {
    /// The backup. Its secrets are encrypted with the coordinator's secrets.key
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

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    backup: Backup,
    /// The coordinator has not run since the backup, so keep its contexts and tokens, and pause no pool
    #[arg(long)]
    up_to_date: bool,
}

impl Backup {
    pub fn run(self, global: &Global) -> Result<Exit> {
        let contents = backup::back_up(&self.state_dir, self.config.as_deref(), &self.file)?;
        global.output.print(&contents, |it| format!("{} holds {}", self.file.display(), counts(it)))?;
        note(format!(
            "Keep a copy of {} too, in another place. The backup cannot be restored without that key.",
            contents.secrets_key.display()
        ));
        Ok(Exit::Done)
    }
}

impl Restore {
    pub fn run(self, global: &Global) -> Result<Exit> {
        let Backup { file, state_dir, config } = &self.backup;
        let contents = backup::restore(state_dir, config.as_deref(), file, self.up_to_date)?;
        global.output.print(&contents, |it| format!("restored {}, as of {:.0}", counts(it), it.made_at))?;
        note(
            "Make sure that the old coordinator is stopped, and start the new. It gives no order until every node \
             has reported; for one that will not, see `sluice node confirm`.",
        );
        if !self.up_to_date {
            note(
                "Every context, token and approval is revoked, so use the new admin.toml. Every pool is paused. Remove \
                 the nodes and pause the pools that were removed or paused since the backup, and then run \
                 `sluice pool resume --after-restore`.",
            );
        }
        Ok(Exit::Done)
    }
}
