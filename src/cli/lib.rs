//! The command line: one file a noun. Each parses, calls and prints.

mod apply;
mod audit;
mod backup;
mod cluster;
mod context;
mod daemon;
mod dashboard;
mod demo;
mod install;
mod inventory;
mod kubeletconfig;
mod machineconfig;
mod manual;
mod mtu;
mod node;
mod node_pool;
mod output;
mod pool;
mod progress;
mod report;
mod rollout;
mod skew;
mod status;
mod token;
mod uninstall;
mod upgrade;
mod upgrade_status;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context as _, Result, ensure};
use clap::{Args, Parser, Subcommand};
use sluice_client::Client;
use sluice_client::context::Context;

use self::output::Format;

/// Changes running OpenShift nodes one pool at a time, with no reboot
#[derive(Parser)]
#[command(name = "sluice", version, after_help = "Example:\n  sluice demo")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// How to reach the coordinator [default: ~/.config/sluice/context.toml]
    #[arg(long, global = true, env = "SLUICE_CONTEXT", value_name = "FILE")]
    context: Option<PathBuf>,
    /// How to print results
    #[arg(short, long, global = true, value_enum, default_value_t = Format::Table, value_name = "FORMAT")]
    output: Format,
}

#[derive(Subcommand)]
enum Command {
    /// Show a live MTU change on a throwaway cluster, beside the naive way
    #[command(after_help = "Example:\n  sluice demo --nodes 9 --keep")]
    Demo(demo::Demo),
    /// Run the coordinator
    #[command(
        after_help = "Example:\n  sluice coordinator --state-dir /var/lib/sluice-coordinator --advertise sluice.example.com"
    )]
    Coordinator(daemon::Coordinator),
    /// Copy a coordinator's store and CA into one file, even while it runs
    #[command(after_help = "Example:\n  sluice backup fleet.backup --state-dir /var/lib/sluice-coordinator")]
    Backup(backup::Place),
    /// Fill an empty store, SQLite or etcd, from a backup
    #[command(
        after_help = "Example:\n  sluice restore fleet.backup --state-dir /var/lib/sluice-coordinator --config /etc/sluice/coordinator.toml"
    )]
    Restore(backup::Restore),
    /// Run this node's agent
    #[command(after_help = "Example:\n  sluice agent --config /etc/sluice/agent.toml")]
    Agent(daemon::Agent),
    /// Show this node, from its agent's socket
    #[command(after_help = "Example:\n  sluice status -o json")]
    Status(status::Status),
    /// Make join tokens
    #[command(subcommand, after_help = "Example:\n  sluice token create --cluster edge-7 --ttl 1h")]
    Token(token::Command),
    /// Issue and revoke read-only and admin contexts
    #[command(subcommand, after_help = "Example:\n  sluice context create noc --role read-only")]
    Context(context::Command),
    /// Show who did what
    #[command(after_help = "Example:\n  sluice audit --since 24h")]
    Audit(audit::Audit),
    /// List, approve, label and remove nodes
    #[command(subcommand, after_help = "Example:\n  sluice node list")]
    Node(node::Command),
    /// Group nodes into pools, and pause or resume them
    #[command(subcommand, after_help = "Example:\n  sluice pool set gateways --selector role=gateway")]
    Pool(pool::Command),
    /// Connect the coordinator to clusters' APIs
    #[command(subcommand, after_help = "Example:\n  sluice cluster list")]
    Cluster(cluster::Command),
    /// Change a cluster's MTU
    #[command(
        subcommand,
        after_help = "Example:\n  sluice mtu set --cluster edge-7 --machine 9100 --dry-run"
    )]
    Mtu(mtu::Command),
    /// Set the pod PID limit, on running pods too
    #[command(subcommand, aliases = ["kubelet-config", "kubeletconfigs"], after_help = "Example:\n  sluice kubeletconfig list")]
    Kubeletconfig(kubeletconfig::Command),
    /// Upgrade single-node clusters from a seed image, with automatic rollback
    #[command(subcommand, after_help = "Example:\n  sluice upgrade status")]
    Upgrade(upgrade::Command),
    /// Bring pools, kubelet configs and rollouts to what TOML or YAML files say
    #[command(
        after_help = "Examples:\n  sluice apply -f fleet/ --dry-run\n  sluice apply -f upgrade.yaml --yes --wait"
    )]
    Apply(apply::Apply),
    /// Follow and steer rollouts
    #[command(subcommand, after_help = "Example:\n  sluice rollout watch 1")]
    Rollout(rollout::Command),
    /// Watch and steer the fleet in a browser
    #[command(after_help = "Example:\n  sluice dashboard --port 7080")]
    Dashboard(dashboard::Dashboard),
    /// Find what a cluster keeps from the release that it was installed with
    #[command(subcommand, after_help = "Example:\n  sluice skew diff fresh/ updated/")]
    Skew(skew::Command),
    /// Print the MachineConfig that installs the agent
    #[command(after_help = machineconfig::EXAMPLES)]
    Machineconfig(machineconfig::MachineConfig),
    /// Remove what the agent created on this node
    #[command(after_help = "Example:\n  sluice uninstall --dry-run")]
    Uninstall(uninstall::Uninstall),
    /// Restore what this node had in place before it booted; systemd runs this before the kubelet
    #[command(after_help = "Example:\n  sluice early-boot")]
    EarlyBoot(daemon::Agent),
    /// Judge a new stateroot, and make it the default or roll back; systemd runs this during an upgrade
    #[command(after_help = "Example:\n  sluice trial")]
    Trial(daemon::Trial),
    /// The agent runs each stage of an upgrade in this
    #[command(hide = true, after_help = "Example:\n  sluice upgrade-step")]
    UpgradeStep(daemon::Agent),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  sluice completions bash")]
    Completions(manual::Completions),
    /// Write the man pages into a folder
    #[command(after_help = "Example:\n  sluice man /usr/local/share/man/man1")]
    Man(manual::Man),
}

/// How a command that ran came out. One that could not run returns an error, which is exit status 2.
enum Outcome {
    Done,
    Failed,
}

impl Global {
    fn client(&self) -> Result<Client> {
        self.context()?.client()
    }

    fn context(&self) -> Result<Context> {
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

/// Runs the `sluice` command on the process's arguments.
pub fn main() -> ExitCode {
    let Cli { command, global } = Cli::parse();
    match run(command, &global) {
        Ok(Outcome::Done) => ExitCode::SUCCESS,
        Ok(Outcome::Failed) => ExitCode::from(1),
        Err(error) => {
            output::note(format_args!("error: {}", output::with_way_out(&error)));
            ExitCode::from(2)
        }
    }
}

fn run(command: Command, global: &Global) -> Result<Outcome> {
    let has_rows = matches!(command, Command::Audit(_) | Command::Rollout(rollout::Command::Report { .. }));
    ensure!(has_rows || global.output != Format::Csv, "{}", output::NO_CSV);
    match command {
        Command::Backup(place) => place.back_up(global),
        Command::Restore(restore) => restore.run(global),
        Command::Context(context) => block_on(context.run(global)),
        Command::Audit(audit) => block_on(audit.run(global)),
        Command::Apply(apply) => block_on(apply.run(global)),
        Command::Dashboard(dashboard) => block_on(dashboard.run(global)),
        Command::Demo(demo) => demo.run(global),
        Command::Coordinator(coordinator) => coordinator.run(),
        Command::Agent(agent) => block_on(agent.run()),
        Command::Status(status) => block_on(status.run(global)),
        Command::Token(token) => block_on(token.run(global)),
        Command::Node(node) => block_on(node.run(global)),
        Command::Pool(pool) => block_on(pool.run(global)),
        Command::Cluster(cluster) => block_on(cluster.run(global)),
        Command::Mtu(mtu) => block_on(mtu.run(global)),
        Command::Kubeletconfig(config) => block_on(config.run(global)),
        Command::Upgrade(upgrade) => block_on(upgrade.run(global)),
        Command::Trial(trial) => block_on(trial.run()),
        Command::UpgradeStep(agent) => block_on(agent.upgrade_step()),
        Command::Rollout(rollout) => block_on(rollout.run(global)),
        Command::Skew(skew) => skew.run(global),
        Command::Machineconfig(machineconfig) => machineconfig.run(global),
        Command::Uninstall(uninstall) => block_on(uninstall.run(global)),
        Command::EarlyBoot(agent) => block_on(agent.early_boot()),
        Command::Completions(completions) => completions.run(),
        Command::Man(man) => man.run(),
    }
}

fn block_on(command: impl Future<Output = Result<Outcome>>) -> Result<Outcome> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(Box::pin(command));
    // A probe that is still waiting for an answer must not delay the exit.
    runtime.shutdown_background();
    outcome
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[track_caller]
    fn assert_parses(line: &str) {
        let words = line.split('\'').enumerate().flat_map(|(at, part)| match at % 2 {
            0 => part.split_whitespace().collect(),
            _ => vec![part],
        });
        let words = words.take_while(|word| !["|", ">", ">>", "&", "#"].contains(word));
        assert_eq!(Cli::try_parse_from(words).err().map(|error| error.to_string()), None, "{line}");
    }

    #[test]
    fn every_command_shows_an_example_that_parses() {
        let mut commands = vec![Cli::command()];
        while let Some(command) = commands.pop() {
            let help =
                command.get_after_help().unwrap_or_else(|| panic!("{command} has no example")).to_string();
            help.lines().filter(|line| line.starts_with("  sluice ")).for_each(assert_parses);
            commands.extend(command.get_subcommands().cloned());
        }
    }

    #[test]
    fn every_command_in_the_manual_parses() {
        let (mut pages, digest) =
            (sluice_os::file::list("docs".as_ref()).unwrap(), format!("sha256:{:064}", 0));
        pages.retain(|page| page.extension().is_some_and(|it| it == "md"));
        for page in pages.into_iter().chain(["README.md".into()]) {
            let text = std::fs::read_to_string(page).unwrap().replace("\\\n", "");
            let text = text.replace("sha256:...", &digest).replace("sha256:DIGEST", &digest);
            let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
            blocks.flat_map(str::lines).filter(|line| line.starts_with("sluice ")).for_each(assert_parses);
        }
    }
}
