//! `sluice demo` runs a part of the demo, and prints its figures.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use serde_json::{Value, json};
use sluice_demo::{fleet, mtu, must_gathers};
use sluice_node::output::{Format, note, table};
use sluice_node::{Exit, Global};

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Stop a bad image at the canaries of a simulated fleet
    Fleet,
    /// Find what an updated cluster keeps from its birth, in two made-up must-gathers
    Skew,
}

#[derive(Args)]
pub struct Demo {
    /// The part to show [default: a live MTU change, beside the naive way]
    part: Option<Part>,
    /// How many nodes to make [default: 6, or 3500 for the fleet]
    #[arg(long, value_name = "N")]
    nodes: Option<u16>,
    /// Leave the nodes up until Ctrl-C, or the must-gathers on disk, to be tried by hand
    #[arg(long)]
    keep: bool,
}

impl Demo {
    pub fn run(self, global: &Global) -> Result<Exit> {
        let format = global.output;
        let nodes = |least, usual, most| {
            let nodes = self.nodes.unwrap_or(usual);
            ensure!((least..=most).contains(&nodes), "this demo takes --nodes from {least} to {most}");
            Ok(nodes)
        };
        let as_promised = match self.part {
            None => {
                let show = move |results: &mtu::Results| format.print(results, losses);
                mtu::run(nodes(3, 6, 60)?.try_into()?, self.keep, |line| note(line), show)?
            }
            Some(Part::Fleet) => {
                let show = move |results: &fleet::Results| format.print(results, reboots);
                fleet::run(nodes(14, 3500, 9999)?.into(), self.keep, |line| note(line), show)?
            }
            Some(Part::Skew) => {
                ensure!(self.nodes.is_none(), "this demo has no nodes\n  Leave out --nodes.");
                skew(self.keep, format)?
            }
        };
        Ok(Exit::done_if(as_promised))
    }
}

fn losses(results: &mtu::Results) -> String {
    let row = |name: &str, figures: &mtu::Figures, note: &str| {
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

fn reboots(results: &fleet::Results) -> String {
    let counts = [results.sites, results.booted_bad_image, results.fell_back, results.never_rebooted];
    table(
        ["simulated sites", "booted the bad image", "fell back", "never rebooted"],
        [Vec::from_iter(counts.map(|it| it.to_string()))],
    )
}

/// Runs the real commands, and returns whether both found the skew that is there.
fn skew(keep: bool, format: Format) -> Result<bool> {
    let dir = sluice_demo::temporary_folder()?;
    must_gathers::write(dir.path())?;
    note("Two made-up clusters run OpenShift 4.14.5. One was installed with it, and the other with 4.7.");
    let (mut reports, mut has_found) = (json!({}), true);
    for (arguments, story) in [
        (
            &["diff", "fresh", "updated"][..],
            "1. Names, ids and times differ too, but these differences matter:",
        ),
        (
            &["check", "updated"],
            "2. With no second cluster, Sluice still knows which of them would break an update:",
        ),
    ] {
        note(format_args!("\n{story}\n   sluice skew {}\n", arguments.join(" ")));
        let mut command = Command::new(std::env::current_exe()?);
        command.current_dir(dir.path()).arg("skew").args(arguments);
        let output = command.args(["-o", if format == Format::Table { "table" } else { "json" }]).output()?;
        has_found &= output.status.code() == Some(1);
        let text = String::from_utf8(output.stdout)?;
        match format {
            Format::Table => format.print(&text, Clone::clone)?,
            _ => {
                reports[arguments[0]] = serde_json::from_str::<Value>(&text).context("there is no report")?
            }
        }
    }
    if format != Format::Table {
        format.print(&reports, |_| String::new())?;
    }
    if keep {
        note(format_args!("\nThe must-gathers are in {}.", dir.keep().display()));
    }
    Ok(has_found)
}
