//! `sluice completions` and `sluice man` make their text from the command line's own definition.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;
use sluice_node::Exit;
use sluice_node::output::Format;

#[derive(Args)]
pub struct Completions {
    shell: Shell,
}

#[derive(Args)]
pub struct Man {
    /// Made if it is missing
    dir: PathBuf,
}

impl Completions {
    pub fn run(self, mut cli: Command) -> Result<Exit> {
        // The generator panics if it cannot write, so it does not get the pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "sluice", &mut script);
        Format::Table.print(&String::from_utf8(script)?, Clone::clone).map(|()| Exit::Done)
    }
}

impl Man {
    pub fn run(self, cli: Command) -> Result<Exit> {
        std::fs::create_dir_all(&self.dir)
            .and_then(|()| clap_mangen::generate_to(cli, &self.dir))
            .with_context(|| format!("cannot write man pages into {}", self.dir.display()))?;
        Ok(Exit::Done)
    }
}
