//! `sluice mtu`.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use sluice_api::admin::{InterfaceChange, MtuPlanView, MtuRequest, PhaseView, WindowNeed};
use sluice_api::mtu::{self, HostName, Mtu, MtuSetting, Network};
use sluice_api::name::{ClusterName, NodeRef, PoolName};
use sluice_client::Client;

use crate::output::{confirm, joined, node_in, note, or_dash, table, warn_of};
use crate::{Global, Outcome, rollout};

#[derive(Subcommand)]
pub enum Command {
    /// Change a cluster's MTU, pool by pool
    #[command(
        after_help = "Examples:\n  sluice mtu set --cluster edge-7 --machine 9100 --pools apps,gateways,masters --wait\n  \
                            sluice mtu set --cluster edge-7 --machine 9100 --overlay 8900 --probe 192.0.2.1 --dry-run\n  \
                            sluice mtu set --cluster edge-7 --machine 9100 --overlay 9000 --strategy mco\n  \
                            sluice mtu set --pools snos-east,snos-west --machine 9000 --stagger 15m"
    )]
    Set(Set),
    /// List the MTUs that joining and returning nodes are brought to
    #[command(after_help = "Example:\n  sluice mtu list")]
    List,
    /// Stop bringing a cluster's joining and returning nodes to its MTU. No link changes
    #[command(after_help = "Example:\n  sluice mtu unset --cluster edge-7")]
    Unset {
        /// The cluster to let go of
        #[arg(long)]
        cluster: ClusterName,
    },
}

#[derive(Args)]
pub struct Set {
    /// The cluster to change [default: every cluster that has a node in --pools]
    #[arg(long, required_unless_present = "pools")]
    cluster: Option<ClusterName>,
    /// The MTU of the nodes' own network
    #[arg(long, value_name = "N", required_unless_present = "overlay")]
    machine: Option<Mtu>,
    /// The MTU of the pod network
    #[arg(long, value_name = "N")]
    overlay: Option<Mtu>,
    /// All of the cluster's pools, in the order to change them [default: by name, control plane last]
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pools: Vec<PoolName>,
    /// Pause each of these pools when its turn to resize comes, until `sluice pool resume`
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pause_before: Vec<PoolName>,
    /// Leave a node out, and accept that its packets may be lost; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "NODE")]
    skip: Vec<NodeRef>,
    /// How to make the change
    #[arg(long, value_enum, default_value_t = Strategy::Live)]
    strategy: Strategy,
    /// A host outside the cluster that must carry the new size too, such as a gateway; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "HOST")]
    probe: Vec<HostName>,
    /// On a decrease, how long each node waits for connections to the outside that use the large size [default: 30s]
    #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
    connection_wait: Option<Duration>,
    /// Go ahead even where a MachineConfig, a policy or a kernel argument gives a link another MTU
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    pacing: rollout::PacingFlags,
    #[command(flatten)]
    start: rollout::StartFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum Strategy {
    /// On running nodes, with no reboot
    Live,
    /// By the vendor's procedure, with its reboots, one MachineConfigPool at a time. It needs no agents
    Mco,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Outcome> {
        let (client, output) = (global.client()?, global.output);
        match self {
            Self::Set(set) => return set.run(&client, global).await,
            Self::List => output.print(&client.mtu_settings().await?, |settings| list(settings))?,
            Self::Unset { cluster } => output.print(&client.unset_mtu(&cluster).await?, |setting| {
                format!("nodes of {} now keep whatever MTU they come with", setting.cluster)
            })?,
        }
        Ok(Outcome::Done)
    }
}

impl Set {
    async fn run(self, client: &Client, global: &Global) -> Result<Outcome> {
        let Self {
            cluster,
            machine,
            overlay,
            pools,
            pause_before,
            skip,
            strategy,
            probe,
            connection_wait,
            force,
            pacing,
            start,
        } = self;
        let request = MtuRequest {
            cluster,
            machine,
            overlay,
            pools,
            pause_before,
            skip,
            strategy: match strategy {
                Strategy::Live => mtu::Strategy::Live,
                Strategy::Mco => mtu::Strategy::Mco,
            },
            probe,
            connection_wait,
            force,
            pacing: pacing.into(),
            dry_run: start.dry_run || !start.yes,
        };
        let mut reply = client.set_mtu(&request).await?;
        warn_of(&reply.plan.warnings);
        if !start.dry_run && !start.yes {
            if !reply.plan.phases.is_empty() {
                note(describe(&reply.plan));
                confirm("Start this change?")?;
            }
            reply = client.set_mtu(&MtuRequest { dry_run: false, ..request }).await?;
        }
        match reply.rollout {
            Some(started) => {
                if start.yes {
                    reply.plan.outages.iter().for_each(|outage| note(format_args!("note: {outage}")));
                }
                rollout::report(client, global, started, start.wait).await
            }
            None => global.output.print(&reply.plan, describe).map(|()| Outcome::Done),
        }
    }
}

fn describe(plan: &MtuPlanView) -> String {
    let scope = plan.cluster.as_ref().map_or("each cluster".into(), |cluster| format!("cluster {cluster}"));
    if plan.phases.is_empty() {
        return format!("{scope} already has this MTU; there is nothing to do");
    }
    let phase = |phase: &PhaseView| {
        vec![
            phase.name.clone(),
            joined(&phase.steps),
            if phase.disruptive { "max_unavailable at a time" } else { "all at once" }.into(),
            if phase.barrier { "barrier" } else { "-" }.into(),
        ]
    };
    let interface = |it: &InterfaceChange| {
        let new =
            if it.new_mtu == it.old_mtu { format!("{} (same)", it.new_mtu) } else { it.new_mtu.to_string() };
        vec![
            it.pool.to_string(),
            node_in(it.cluster.as_ref(), &it.node),
            it.interface.clone(),
            it.old_mtu.to_string(),
            new,
        ]
    };
    let window = |it: &WindowNeed| {
        let windows = if it.windows.is_empty() { "any time".into() } else { joined(&it.windows) };
        let at_least = humantime::format_duration(it.at_least).to_string();
        vec![it.pool.to_string(), it.turns.to_string(), it.rounds.to_string(), at_least, windows]
    };
    let list = |title: &str, items: &[String]| match items {
        [] => format!("{title}: none"),
        _ => format!("{title}:\n  {}", items.join("\n  ")),
    };
    let mut parts = vec![
        format!("Each phase goes through the pools of {scope} in this order: {}", joined(&plan.pools)),
        table(["phase", "steps", "nodes of a pool", "ends in"], plan.phases.iter().map(phase)),
    ];
    if !plan.interfaces.is_empty() {
        parts.push(table(
            ["pool", "node", "interface", "old mtu", "new mtu"],
            plan.interfaces.iter().map(interface),
        ));
    }
    parts.extend([
        table(
            ["pool", "turns", "rounds a turn", "window a round needs", "windows"],
            plan.windows.iter().map(window),
        ),
        format!(
            "Reboots of each node: {}\n{}\n{}",
            plan.reboots,
            list("Outage to expect", &plan.outages),
            list("Keeps its old MTU", &plan.keeps_old_mtu)
        ),
    ]);
    parts.join("\n\n")
}

fn list(settings: &[MtuSetting]) -> String {
    let row = |setting: &MtuSetting| {
        let mtu = |network| or_dash(setting.mtu.get(&network));
        vec![
            setting.cluster.to_string(),
            mtu(Network::Machine),
            mtu(Network::Overlay),
            setting.rollout.to_string(),
        ]
    };
    table(["cluster", "machine mtu", "overlay mtu", "left by rollout"], settings.iter().map(row))
}
