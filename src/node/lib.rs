//! This crate is the command line of a node's program. The full program reuses its commands, flags and output.

mod commands;
pub mod doctor;
mod exit;
pub mod facts;
mod flags;
mod logging;
pub mod output;
pub mod seed;
mod services;
mod status;
mod uninstall;
pub mod upgrade;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use clap::{Parser, Subcommand};

pub use self::commands::{AgentCommand, LifecycleCommand};
pub use self::exit::{Exit, block_on, exit_code};
pub use self::flags::{Global, StartFlags};
pub use self::logging::Logging;
use self::output::{Format, NO_CSV};

const FULL_PROGRAM: &str =
    "The full program is in the RPM named sluice, and is the entry point of Sluice's image.";

/// Changes running OpenShift nodes one pool at a time. This is the node's program, with only a node's commands
#[derive(Parser)]
#[command(name = "sluice", bin_name = "sluice", version, after_help = "Example:\n  sluice status")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Agent(AgentCommand),
    /// Check what Sluice assumes about this node, and change nothing
    #[command(after_help = "Example:\n  sluice doctor -o json")]
    Doctor(doctor::Doctor),
    #[command(subcommand)]
    Upgrade(Box<upgrade::Command>),
    #[command(subcommand)]
    Seed(seed::Command),
    #[command(flatten)]
    Lifecycle(LifecycleCommand),
    #[command(external_subcommand)]
    Other(Vec<OsString>),
}

/// Runs the node's program on the process's arguments.
pub fn main() -> ExitCode {
    sluice_client::install_crypto();
    exit_code(run(Cli::parse()))
}

fn run(Cli { command, global }: Cli) -> Result<Exit> {
    ensure!(matches!(command, Command::Other(_)) || global.output != Format::Csv, NO_CSV);
    match command {
        Command::Agent(command) => command.run(&global),
        Command::Lifecycle(command) => command.run(&global),
        Command::Upgrade(command) => block_on(command.run(&global, async |_| {
            bail!("this is the node's program, whose `upgrade` needs --local\n  {FULL_PROGRAM}")
        })),
        Command::Seed(command) => block_on(command.run(&global, async |_| {
            bail!("this is the node's program, which cannot ask a coordinator for --pools\n  {FULL_PROGRAM}")
        })),
        Command::Doctor(doctor) => block_on(doctor.run(&global, async |_| {
            bail!("this is the node's program, whose `doctor` checks only this node\n  {FULL_PROGRAM}")
        })),
        Command::Other(words) => bail!(
            "this is the node's program, which has no command `{}`\n  `sluice --help` lists its commands. {FULL_PROGRAM}",
            words.into_iter().next().unwrap_or_default().display()
        ),
    }
}
