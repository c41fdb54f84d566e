//! `sluice mtu` changes a cluster's MTU.

use anyhow::Result;
use clap::{Args, Subcommand};
use sluice_api::kinds::mtu::request::{InterfaceChange, MtuPlanView, MtuRequest, PhaseView, WindowNeed};
use sluice_api::kinds::mtu::{MtuSetting, Network};
use sluice_api::name::ClusterName;
use sluice_api::owner::Owned;
use sluice_client::Client;
use sluice_node::output::{confirm, joined, node_in, note, or_dash, table, warn_of};
use sluice_node::{Exit, Global, StartFlags};

use crate::rollout;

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
    #[command(flatten)]
    request: MtuRequest,
    #[command(flatten)]
    start: StartFlags,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let (client, output) = (global.client()?, global.output);
        match self {
            Self::Set(set) => return set.run(&client, global).await,
            Self::List => output.print(&client.mtu_settings().await?, |settings| list(settings))?,
            Self::Unset { cluster } => output.print(&client.unset_mtu(&cluster).await?, |setting| {
                format!("nodes of {} now keep whatever MTU they come with", setting.cluster)
            })?,
        }
        Ok(Exit::Done)
    }
}

impl Set {
    async fn run(self, client: &Client, global: &Global) -> Result<Exit> {
        let Self { request, start } = self;
        let request = MtuRequest { dry_run: start.dry_run || !start.yes, ..request };
        let mut reply = client.change(&request).await?;
        warn_of(&reply.plan.warnings);
        if !start.dry_run && !start.yes {
            if !reply.plan.phases.is_empty() {
                note(describe(&reply.plan));
                confirm("Start this change?")?;
            }
            reply = client.change(&MtuRequest { dry_run: false, ..request }).await?;
        }
        if start.yes && reply.rollout.is_some() {
            reply.plan.outages.iter().for_each(|outage| note(format_args!("note: {outage}")));
        }
        rollout::report_change(client, global, reply, start.wait, describe).await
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

fn list(settings: &[Owned<MtuSetting>]) -> String {
    let row = |setting: &Owned<MtuSetting>| {
        let mtu = |network| or_dash(setting.mtu.get(&network));
        vec![
            setting.cluster.to_string(),
            mtu(Network::Machine),
            mtu(Network::Overlay),
            setting.rollout.to_string(),
            or_dash(setting.owner.as_ref()),
        ]
    };
    table(["cluster", "machine mtu", "overlay mtu", "left by rollout", "owner"], settings.iter().map(row))
}
