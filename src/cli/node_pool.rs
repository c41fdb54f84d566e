//! `sluice cluster node-pool` has the flags of `tanzu cluster node-pool`, where `-n` has two meanings.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use sluice_node::output::{note, table, warn_of};
use sluice_node::{Exit, Global};
use sluice_node_pool::change::{EditOutcome, EditReport, NodePoolRequest, PoolChange};
use sluice_node_pool::file::PoolFile;
use sluice_node_pool::management;
use sluice_node_pool::status::{NodePoolProgress, PoolStatus, TopologyStatus};
use sluice_openshift::capi::{ClusterApi, Unconfirmed};

const POLL: Duration = Duration::from_secs(2);

#[derive(Subcommand)]
pub enum Command {
    /// List a cluster's node pools
    #[command(
        after_help = "Example:\n  sluice cluster node-pool list shop -n team-a",
        mut_arg("namespace", |arg| arg.short('n'))
    )]
    List {
        #[command(flatten)]
        cluster: ClusterFlags,
    },
    /// Create a node pool, or change the replicas and labels of one
    #[command(
        after_help = "Example:\n  sluice cluster node-pool set shop -f node-pool.yml --base-machine-deployment md-0 --wait"
    )]
    Set {
        /// The node-pool.yml that describes the pool
        #[arg(short, long)]
        file: PathBuf,
        /// The pool that a new one starts as a copy of
        #[arg(long, value_name = "POOL")]
        base_machine_deployment: Option<String>,
        /// Take a label off the pool; may be repeated
        #[arg(long, value_delimiter = ',', value_name = "KEY")]
        remove_label: Vec<String>,
        #[command(flatten)]
        cluster: ClusterFlags,
        #[command(flatten)]
        flags: WriteFlags,
    },
    /// Delete a node pool, and with it its machines
    #[command(after_help = "Example:\n  sluice cluster node-pool delete shop -n md-1 --dry-run")]
    Delete {
        /// The pool to delete
        #[arg(short, long, value_name = "POOL")]
        name: String,
        #[command(flatten)]
        cluster: ClusterFlags,
        #[command(flatten)]
        flags: WriteFlags,
    },
}

#[derive(Args)]
pub struct ClusterFlags {
    /// The name of the Cluster on the management cluster
    cluster: String,
    /// The Cluster's namespace [default: that of the kubeconfig's context]
    #[arg(long)]
    namespace: Option<String>,
    /// How to reach the management cluster [default: KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use [default: its current one]
    #[arg(long, value_name = "NAME")]
    kube_context: Option<String>,
}

#[derive(Args)]
pub struct WriteFlags {
    /// The pool is a MachinePool. This is needed only where its name or its class would fit a MachineDeployment too
    #[arg(long)]
    machine_pool: bool,
    /// Print how the topology would change, and change nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    /// Follow the replicas until the change is complete
    #[arg(long)]
    wait: bool,
    /// How long to wait
    #[arg(long, default_value = "30m", requires = "wait", value_name = "DURATION")]
    timeout: humantime::Duration,
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Exit> {
        let (change, cluster, flags) = match self {
            Self::List { cluster } => {
                let api = cluster.open(global).await?;
                let pools = TopologyStatus::read(&api, None).await?.pools(&api.namespace);
                for PoolStatus { name, conditions, .. } in &pools {
                    conditions
                        .iter()
                        .for_each(|condition| note(format_args!("node pool {name}: {condition}")));
                }
                return global.output.print(&pools, |pools| list(pools)).map(|()| Exit::Done);
            }
            Self::Set {
                file,
                base_machine_deployment: base,
                remove_label: remove_labels,
                cluster,
                flags,
            } => (
                PoolChange::Set(NodePoolRequest {
                    file: PoolFile::read(&file)?,
                    base,
                    remove_labels,
                    machine_pool: flags.machine_pool,
                }),
                cluster,
                flags,
            ),
            Self::Delete { name, cluster, flags } => {
                (PoolChange::Delete { name, machine_pool: flags.machine_pool }, cluster, flags)
            }
        };
        let api = cluster.open(global).await?;
        let report = match change.make(&api, flags.dry_run).await {
            Err(error) if error.is::<Unconfirmed>() => {
                note(format_args!(
                    "error: {error:#}\n  It may have been stored. It is safe to run this again."
                ));
                return Ok(Exit::Failed);
            }
            result => result?,
        };
        warn_of(&report.warnings);
        global.output.print(&report, describe)?;
        Ok(if flags.wait { follow(&api, &report, flags.timeout).await } else { Exit::Done })
    }
}

impl ClusterFlags {
    async fn open(self, global: &Global) -> Result<ClusterApi> {
        // Ignoring kubectl's spelling would send the change to whichever cluster is current.
        if let Some(context) = &global.context
            && !context.is_file()
            && std::env::var_os("SLUICE_CONTEXT").is_none_or(|inherited| inherited != context.as_os_str())
        {
            bail!(
                "--context names a file for Sluice's coordinator, and there is no file {}\n  \
                 To choose a context of the kubeconfig, use --kube-context.",
                context.display()
            );
        }
        let client = management::connect(self.kubeconfig.as_deref(), self.kube_context).await?;
        let namespace = self.namespace.unwrap_or_else(|| client.default_namespace().into());
        ClusterApi::open(client, &namespace, &self.cluster).await
    }
}

/// The change is stored by now, so no error here is a refusal. The wait outlasts an API server's outage.
async fn follow(
    api: &ClusterApi,
    EditReport { pool, kind, action, .. }: &EditReport,
    timeout: humantime::Duration,
) -> Exit {
    let mut last = String::new();
    let poll = async {
        loop {
            let progress = match TopologyStatus::read(api, Some(*kind)).await {
                Ok(snapshot) if *action == EditOutcome::Deleted => snapshot.progress_of_delete(*kind, pool),
                Ok(snapshot) => snapshot.progress_of_set(*kind, pool),
                Err(error) => NodePoolProgress::Waiting(format!("still trying: {error:#}")),
            };
            match progress {
                NodePoolProgress::Done => return Ok(()),
                NodePoolProgress::Failed(why) => return Err(why),
                NodePoolProgress::Waiting(line) if line == last => {}
                NodePoolProgress::Waiting(line) => {
                    note(format_args!("node pool {pool}: {line}"));
                    last = line;
                }
            }
            tokio::time::sleep(POLL).await;
        }
    };
    let ended = tokio::time::timeout(*timeout, poll).await;
    match ended.unwrap_or_else(|_| Err(format!("it is not done after {timeout}: {last}"))) {
        Ok(()) => {
            note(format_args!("node pool {pool}: done"));
            Exit::Done
        }
        Err(why) => {
            note(format_args!(
                "error: stopped waiting for node pool {pool}: {why}\n  \
                 Nothing was undone. `kubectl describe cluster {} -n {}` may say more.",
                api.name, api.namespace
            ));
            Exit::Failed
        }
    }
}

fn describe(EditReport { cluster, pool, action, dry_run, diff, .. }: &EditReport) -> String {
    let state = match action {
        EditOutcome::Unchanged => "unchanged",
        _ if *dry_run => return diff.clone(),
        EditOutcome::Created => "created",
        EditOutcome::Updated => "updated",
        EditOutcome::Deleted => "being deleted",
    };
    format!("node pool {pool} of cluster {cluster} is {state}")
}

fn list(pools: &[PoolStatus]) -> String {
    let row = |pool: &PoolStatus| {
        let counts =
            [pool.replicas, pool.ready, pool.updated, pool.unavailable].map(|count| count.to_string());
        [&pool.name, &pool.namespace, &pool.phase]
            .into_iter()
            .cloned()
            .chain(counts)
            .chain([pool.kind.to_string()])
            .collect()
    };
    table(
        ["name", "namespace", "phase", "replicas", "ready", "updated", "unavailable", "kind"],
        pools.iter().map(row),
    )
}
