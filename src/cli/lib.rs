//! This crate is the command line of the full program. This file lists the commands, and each noun has a file that
//! parses, calls and prints.

mod agent_update;
mod apply;
mod audit;
mod backup;
mod ca;
mod cluster;
mod context;
mod coordinator;
mod dashboard;
mod demo;
mod install;
mod inventory;
mod kubeletconfig;
mod login;
mod machineconfig;
mod manual;
mod mtu;
mod node;
mod node_pool;
mod pool;
mod progress;
#[cfg(test)]
mod reference;
mod report;
mod rollout;
mod skew;
mod token;
mod upgrade;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{CommandFactory, Parser, Subcommand};
use sluice_node::output::{Format, NO_CSV};
use sluice_node::{AgentCommand, Exit, Global, LifecycleCommand, block_on, exit_code};

/// Changes running OpenShift nodes one pool at a time, with no reboot
#[derive(Parser)]
#[command(name = "sluice", version, after_help = "Example:\n  sluice demo")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    /// Show what Sluice does, with no cluster and no root
    #[command(after_help = "Examples:\n  sluice demo --keep\n  sluice demo fleet\n  sluice demo skew")]
    Demo(demo::Demo),
    /// Run the coordinator
    #[command(
        after_help = "Example:\n  sluice coordinator --state-dir /var/lib/sluice-coordinator --advertise sluice.example.com"
    )]
    Coordinator(coordinator::Coordinator),
    /// Copy a coordinator's store and CA into one file, even while it runs
    #[command(after_help = "Example:\n  sluice backup fleet.backup --state-dir /var/lib/sluice-coordinator")]
    Backup(backup::Backup),
    /// Fill an empty store, SQLite or etcd, from a backup
    #[command(
        after_help = "Example:\n  sluice restore fleet.backup --state-dir /var/lib/sluice-coordinator --config /etc/sluice/coordinator.toml"
    )]
    Restore(backup::Restore),
    #[command(flatten)]
    Agent(AgentCommand),
    /// Make join tokens
    #[command(subcommand, after_help = "Example:\n  sluice token create --cluster edge-7 --ttl 1h")]
    Token(token::Command),
    /// Trade your login on the hub cluster for a context that lasts hours
    #[command(
        after_help = "Example:\n  sluice login --coordinator https://sluice.example.com:7443 --ca-file ca.crt"
    )]
    Login(login::Login),
    /// Issue and revoke key contexts, for pipelines and emergencies
    #[command(subcommand, after_help = "Example:\n  sluice context create noc --role viewer")]
    Context(context::Command),
    /// Show and rotate the coordinator's CA
    #[command(subcommand, after_help = "Example:\n  sluice ca status")]
    Ca(ca::Command),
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
    /// Check what Sluice assumes about a cluster or this node, and change nothing
    #[command(
        after_help = "Examples:\n  sluice doctor --cluster edge-7\n  sluice doctor --only mtu,pids -o json"
    )]
    Doctor(sluice_node::doctor::Doctor),
    /// Change a cluster's MTU
    #[command(
        subcommand,
        after_help = "Example:\n  sluice mtu set --cluster edge-7 --machine 9100 --dry-run"
    )]
    Mtu(mtu::Command),
    /// Set the pod PID limit, on running pods too
    #[command(subcommand, aliases = ["kubelet-config", "kubeletconfigs"], after_help = "Example:\n  sluice kubeletconfig list")]
    Kubeletconfig(kubeletconfig::Command),
    #[command(subcommand)]
    Upgrade(sluice_node::upgrade::Command),
    #[command(subcommand)]
    Seed(sluice_node::seed::Command),
    /// Roll out a new agent, with no reboot
    #[command(after_help = agent_update::EXAMPLE)]
    AgentUpdate(agent_update::AgentUpdate),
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
    /// Print the MachineConfig, ConfigMap or DaemonSet that installs the agent
    #[command(after_help = machineconfig::EXAMPLES)]
    Machineconfig(machineconfig::MachineConfig),
    /// Do a job of the pods that `sluice machineconfig --daemonset` makes
    #[command(hide = true, after_help = "Example:\n  sluice daemonset install")]
    Daemonset(install::pod::DaemonSet),
    #[command(flatten)]
    Lifecycle(LifecycleCommand),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  sluice completions bash")]
    Completions(manual::Completions),
    /// Write the man pages into a folder
    #[command(after_help = "Example:\n  sluice man /usr/local/share/man/man1")]
    Man(manual::Man),
}

/// Runs the `sluice` command on the process's arguments.
pub fn main() -> ExitCode {
    sluice_client::install_crypto();
    let Cli { command, global } = Cli::parse();
    exit_code(run(command, &global))
}

fn run(command: Command, global: &Global) -> Result<Exit> {
    let has_rows = matches!(command, Command::Audit(_) | Command::Rollout(rollout::Command::Report { .. }));
    ensure!(has_rows || global.output != Format::Csv, NO_CSV);
    match command {
        Command::Backup(backup) => backup.run(global),
        Command::Restore(restore) => restore.run(global),
        Command::Context(context) => block_on(context.run(global)),
        Command::Login(login) => block_on(login.run(global)),
        Command::Ca(ca) => block_on(ca.run(global)),
        Command::AgentUpdate(update) => block_on(update.run(global)),
        Command::Audit(audit) => block_on(audit.run(global)),
        Command::Apply(apply) => block_on(apply.run(global)),
        Command::Dashboard(dashboard) => block_on(dashboard.run(global)),
        Command::Demo(demo) => demo.run(global),
        Command::Coordinator(coordinator) => coordinator.run(),
        Command::Agent(command) => command.run(global),
        Command::Token(token) => block_on(token.run(global)),
        Command::Node(node) => block_on(node.run(global)),
        Command::Pool(pool) => block_on(pool.run(global)),
        Command::Cluster(cluster) => block_on(cluster.run(global)),
        Command::Doctor(doctor) => {
            block_on(doctor.run(global, async |cluster| global.client()?.diagnose(cluster).await))
        }
        Command::Mtu(mtu) => block_on(mtu.run(global)),
        Command::Kubeletconfig(config) => block_on(config.run(global)),
        Command::Upgrade(upgrade) => block_on(upgrade::run(upgrade, global)),
        Command::Seed(seed) => {
            block_on(seed.run(global, async |pools| upgrade::nodes_of(pools, global).await))
        }
        Command::Rollout(rollout) => block_on(rollout.run(global)),
        Command::Skew(skew) => skew.run(global),
        Command::Machineconfig(machineconfig) => machineconfig.run(global),
        Command::Daemonset(job) => job.run(),
        Command::Lifecycle(command) => command.run(global),
        Command::Completions(completions) => completions.run(Cli::command()),
        Command::Man(man) => man.run(Cli::command()),
    }
}
