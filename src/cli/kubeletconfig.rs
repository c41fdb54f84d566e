//! `sluice kubeletconfig` sets pod PID limits, with the flags and habits of the rosa CLI.

use anyhow::{Result, anyhow, ensure};
use clap::{Args, Subcommand};
use sluice_api::kinds::pids::request::{
    ConfigVerb, CoveredNode, KubeletConfigPlan, KubeletConfigRequest, KubeletConfigView, LimitChange,
    RolloutOptions,
};
use sluice_api::kinds::pids::{KubeletConfig, PidLimit};
use sluice_api::name::{ClusterName, ConfigName, PoolName};
use sluice_api::owner::Owned;
use sluice_client::Client;
use sluice_node::facts::{ceilings, pods_have};
use sluice_node::output::{ask, fields, is_yes, node_in, note, or_dash, table, warn_of};
use sluice_node::{Exit, Global, StartFlags};

use crate::rollout;

#[derive(Subcommand)]
pub enum Command {
    /// Set the pod PID limit of a cluster's workers, or of some pools
    #[command(
        after_help = "Examples:\n  sluice kubeletconfig create --cluster edge-7 --pod-pids-limit 16384 --wait\n  \
                      sluice kubeletconfig create snos --pools snos-east,snos-west --pod-pids-limit 16384"
    )]
    Create(Set),
    /// Change a config's limit or its pools
    #[command(after_help = "Example:\n  sluice kubeletconfig edit --cluster edge-7 --pod-pids-limit 8192")]
    Edit(Set),
    /// Return a config's nodes and their running pods to the platform's own limit
    #[command(after_help = "Example:\n  sluice kubeletconfig delete --cluster edge-7 --yes")]
    Delete {
        #[command(flatten)]
        config: ConfigFlags,
        #[command(flatten)]
        flags: RolloutFlags,
    },
    /// Show a config, and how each of its nodes stands
    #[command(after_help = "Example:\n  sluice kubeletconfig describe --cluster edge-7")]
    Describe(ConfigFlags),
    /// List the clusters and pools that override the default
    #[command(after_help = "Example:\n  sluice kubeletconfig list")]
    List {
        /// Only this cluster's
        #[arg(short, long)]
        cluster: Option<ClusterName>,
    },
}

#[derive(Args)]
pub struct ConfigFlags {
    /// The cluster, which need have no nodes yet. Without one, a config covers its --pools in every cluster
    #[arg(short, long)]
    cluster: Option<ClusterName>,
    /// The config's name; needed only where a cluster has several
    #[arg(long)]
    name: Option<ConfigName>,
    /// Another way to give the name
    #[arg(value_name = "NAME")]
    positional_name: Option<ConfigName>,
}

#[derive(Args)]
pub struct Set {
    #[command(flatten)]
    config: ConfigFlags,
    /// The most processes and threads in one pod, from 4096 to 16384; asked for if left out
    #[arg(long, value_name = "N")]
    pod_pids_limit: Option<PidLimit>,
    /// Allow a limit of up to 3694303
    #[arg(long)]
    allow_high_limit: bool,
    /// Only these pools, control plane or not [default: all workers]
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pools: Option<Vec<PoolName>>,
    /// Cover all workers again, and no longer the pools that were named
    #[arg(long, conflicts_with = "pools")]
    all_workers: bool,
    /// Ask for the limit
    #[arg(short, long, conflicts_with = "pod_pids_limit")]
    interactive: bool,
    #[command(flatten)]
    flags: RolloutFlags,
}

#[derive(Args)]
pub struct RolloutFlags {
    #[command(flatten)]
    options: RolloutOptions,
    #[command(flatten)]
    start: StartFlags,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let (client, output) = (global.client()?, global.output);
        match self {
            Self::Create(set) => return set.run(ConfigVerb::Create, &client, global).await,
            Self::Edit(set) => return set.run(ConfigVerb::Edit, &client, global).await,
            Self::Delete { config, flags } => {
                return flags.run(config.request(ConfigVerb::Delete), &client, global).await;
            }
            Self::Describe(ConfigFlags { cluster, name, positional_name }) => {
                let name = name.or(positional_name);
                ensure!(
                    cluster.is_some() || name.is_some(),
                    "no config was chosen\n  Give --cluster, --name or both."
                );
                output.print(&client.kubelet_config(cluster.as_ref(), name.as_ref()).await?, describe)?;
            }
            Self::List { cluster } => {
                let mut configs = client.kubelet_configs().await?;
                configs.retain(|config| cluster.is_none() || cluster == config.cluster);
                output.print(&configs, |configs| list(configs))?;
            }
        }
        Ok(Exit::Done)
    }
}

impl ConfigFlags {
    fn request(self, verb: ConfigVerb) -> KubeletConfigRequest {
        KubeletConfigRequest {
            verb,
            cluster: self.cluster,
            name: self.name.or(self.positional_name),
            pod_pids_limit: None,
            allow_high_limit: false,
            pools: None,
            options: RolloutOptions::default(),
        }
    }
}

impl Set {
    async fn run(self, verb: ConfigVerb, client: &Client, global: &Global) -> Result<Exit> {
        let Self { config, mut pod_pids_limit, allow_high_limit, pools, all_workers, interactive, flags } =
            self;
        let pools = if all_workers { Some(Vec::new()) } else { pools };
        let has_other_work = verb == ConfigVerb::Edit && (pools.is_some() || flags.options.reboot);
        if pod_pids_limit.is_none() && (interactive || !has_other_work) {
            let answer = ask("Pod PID limit (4096 to 16384):", "Give --pod-pids-limit.")?;
            pod_pids_limit = Some(answer.parse().map_err(|error: String| anyhow!(error))?);
        }
        flags
            .run(
                KubeletConfigRequest { pod_pids_limit, allow_high_limit, pools, ..config.request(verb) },
                client,
                global,
            )
            .await
    }
}

impl RolloutFlags {
    async fn run(self, mut request: KubeletConfigRequest, client: &Client, global: &Global) -> Result<Exit> {
        let Self { options, start } = self;
        let asks = (options.reboot || request.verb == ConfigVerb::Delete) && !start.yes && !start.dry_run;
        request.options = RolloutOptions { dry_run: start.dry_run || asks, ..options };
        let mut reply = client.change(&request).await?;
        warn_of(&reply.plan.warnings);
        if asks {
            note(describe_plan(&reply.plan));
            // As with rosa, declining is no error.
            if !is_yes("Go on?")? {
                note("Nothing was changed.");
                return Ok(Exit::Done);
            }
            request.options.dry_run = false;
            reply = client.change(&request).await?;
        }
        rollout::report_change(client, global, reply, start.wait, describe_plan).await
    }
}

fn describe_plan(plan: &KubeletConfigPlan) -> String {
    let (head, effect) = (plan.headline(), plan.effect());
    if plan.nodes.is_empty() {
        return format!("{head}\n{effect}");
    }
    let row = |it: &LimitChange| {
        vec![
            it.pool.to_string(),
            node_in(it.cluster.as_ref(), &it.node),
            it.pods.to_string(),
            or_dash(it.old_limit),
            or_dash(it.new_limit),
        ]
    };
    format!(
        "{head}\n\n{}\n\n{effect}",
        table(["pool", "node", "pods", "old limit", "new limit"], plan.nodes.iter().map(row))
    )
}

fn list(configs: &[Owned<KubeletConfig>]) -> String {
    let row = |it: &Owned<KubeletConfig>| {
        vec![
            or_dash(it.cluster.as_ref()),
            it.name.to_string(),
            it.pod_pids_limit.to_string(),
            it.scope(),
            or_dash(it.owner.as_ref()),
        ]
    };
    table(["cluster", "name", "pod pids limit", "pools", "owner"], configs.iter().map(row))
}

fn describe(KubeletConfigView { config, nodes, conflicts }: &KubeletConfigView) -> String {
    let head = [
        ("Name", config.name.to_string()),
        ("Cluster", config.clusters()),
        ("PID limit", config.pod_pids_limit.to_string()),
        ("Pools", config.scope()),
        ("Owner", config.owner.clone().unwrap_or_default()),
    ];
    let row = |CoveredNode { cluster, node, pool, pids }: &CoveredNode| {
        vec![
            node_in(cluster.as_ref(), node),
            or_dash(pool.as_ref()),
            pods_have(pids),
            or_dash(pids.loaded),
            pids.usage.pods_near_limit.to_string(),
            pids.usage.refused_forks.to_string(),
            pids.problem.clone().unwrap_or_else(|| ceilings(pids)),
        ]
    };
    let header =
        ["node", "pool", "pods have", "kubelet has", "near limit", "refused forks", "lower ceilings"];
    let conflicts = conflicts.iter().map(|conflict| ("Conflict", conflict.clone()));
    let failures = nodes.iter().filter_map(|CoveredNode { cluster, node, pids, .. }| {
        Some(("Not applied", format!("on {}, {}", node_in(cluster.as_ref(), node), pids.failure.as_ref()?)))
    });
    format!(
        "{}\n{}",
        fields(head.into_iter().chain(conflicts).chain(failures)),
        table(header, nodes.iter().map(row))
    )
}
