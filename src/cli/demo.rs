//! `sluice demo` runs the demo, and prints its figures.

use anyhow::Result;
use clap::Args;
use sluice_demo::{Figures, Results};
use sluice_node::output::{note, table};
use sluice_node::{Exit, Global};

#[derive(Args)]
pub struct Demo {
    /// How many nodes to build, in three pools
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u8).range(3..=60), value_name = "N")]
    nodes: u8,
    /// Leave the cluster up afterwards, to be driven with the CLI, until Ctrl-C
    #[arg(long)]
    keep: bool,
}

impl Demo {
    pub fn run(self, global: &Global) -> Result<Exit> {
        let format = global.output;
        let show = move |results: &Results| format.print(results, summary);
        let as_promised = sluice_demo::run(self.nodes, self.keep, |line| note(line), show)?;
        Ok(Exit::done_if(as_promised))
    }
}

fn summary(results: &Results) -> String {
    let row = |name: &str, figures: &Figures, note: &str| {
        vec![name.into(), figures.sent.to_string(), figures.lost.to_string(), note.into()]
    };
    let rolled_back = if results.bad_path.rolled_back { "caught and rolled back" } else { "NOT rolled back" };
    let rows = [
        row("naive, up and down", &results.naive, ""),
        row("Sluice, up and down", &results.sluice, ""),
        row("Sluice, bad switch port", &results.bad_path.figures, rolled_back),
    ];
    table(["change", "sent", "lost", ""], rows)
}
