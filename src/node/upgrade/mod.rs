//! This module declares `sluice upgrade`, and carries it out on this node if `--local` is given.

mod local;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args, Subcommand};
use humantime::parse_duration;
use semver::Version;
use sluice_api::kinds::upgrade::rate::DownloadRate;
use sluice_api::kinds::upgrade::request::{UpgradeRequest, UpgradeSpec};
use sluice_api::kinds::upgrade::{ImageRef, ObjectRef, TrialTerms, UpgradeAction, Verb};
use sluice_api::name::{NodeRef, PoolName};
use sluice_api::pacing::Pacing;

pub use self::local::question;
use crate::exit::Exit;
use crate::flags::{Global, StartFlags};

/// Upgrade single-node clusters from a seed image, with automatic rollback
#[derive(Subcommand)]
#[command(after_help = "Example:\n  sluice upgrade status")]
pub enum Command {
    /// Build a new stateroot from a seed image, and precache its images. Nothing that is running changes
    #[command(
        after_help = "Examples:\n  sluice upgrade prep --pools wave-1 --image registry.example.com/seed:4.19.3 --version 4.19.3\n  \
                            sluice upgrade prep --failed"
    )]
    Prep {
        #[command(flatten)]
        scope: StageFlags,
        #[command(flatten)]
        seed: SeedFlags,
        /// Go on even if the cluster is not healthy, or rejects an extra manifest
        #[arg(long)]
        force: bool,
    },
    /// Boot the new stateroot on trial, on the nodes whose prep succeeded
    #[command(after_help = "Example:\n  sluice upgrade start --pools wave-1 --healthy-for 10m --wait")]
    Start {
        #[command(flatten)]
        scope: StageFlags,
        #[command(flatten)]
        trial: TrialFlags,
        /// Start even if the cluster is not healthy
        #[arg(long)]
        force: bool,
    },
    /// Reboot into the old stateroot, during the trial or until finalize
    #[command(after_help = "Example:\n  sluice upgrade rollback --nodes edge-7/sno --wait")]
    Rollback {
        #[command(flatten)]
        scope: StageFlags,
        /// Go back even if the old stateroot's certificates have expired
        #[arg(long)]
        force: bool,
        /// Do not wait for maintenance windows
        #[arg(long)]
        now: bool,
    },
    /// Delete the stateroot that an upgrade or a rollback has left behind
    #[command(after_help = "Example:\n  sluice upgrade finalize --pools wave-1")]
    Finalize {
        #[command(flatten)]
        scope: StageFlags,
        /// Delete the way back even if the cluster is not healthy
        #[arg(long)]
        force: bool,
    },
    /// Stop an upgrade that has not switched, or has failed, and delete the new stateroot
    #[command(after_help = "Example:\n  sluice upgrade abort --failed")]
    Abort {
        #[command(flatten)]
        scope: StageFlags,
    },
    /// Prep, start, soak and finalize
    #[command(
        after_help = "Example:\n  sluice upgrade run --pools a,b --image registry.example.com/seed:4.19.3 --version 4.19.3 --soak 4h"
    )]
    Run {
        #[command(flatten)]
        scope: StageFlags,
        #[command(flatten)]
        seed: SeedFlags,
        #[command(flatten)]
        trial: TrialFlags,
        /// How long a node runs the new release before the way back is deleted
        #[arg(long, default_value_t = UpgradeAction::DEFAULT_SOAK.into(), value_name = "TIME")]
        soak: humantime::Duration,
    },
    /// Show where each node stands
    #[command(after_help = "Examples:\n  sluice upgrade status --failed\n  sluice upgrade status --local")]
    Status(NodeSelection),
}

#[derive(Args)]
pub struct NodeSelection {
    /// These pools, in this order
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pub pools: Vec<PoolName>,
    /// These nodes, each as CLUSTER/NAME or NAME
    #[arg(long, value_delimiter = ',', value_name = "A,B")]
    pub nodes: Vec<NodeRef>,
    /// Only nodes that failed or fell back; by itself, all of those
    #[arg(long)]
    pub failed: bool,
    /// This node, as root, with no coordinator
    #[arg(long, conflicts_with_all = ["pools", "nodes", "failed"])]
    local: bool,
    /// With --local: the agent's configuration, if the node has an agent
    #[arg(long, default_value = sluice_agent::DEFAULT_CONFIG, value_name = "FILE", requires = "local")]
    config: PathBuf,
}

#[derive(Args)]
#[command(group(ArgGroup::new("where").args(["pools", "nodes", "failed", "local"]).required(true).multiple(true)))]
pub struct StageFlags {
    #[command(flatten)]
    selection: NodeSelection,
    #[command(flatten)]
    pacing: Pacing,
    #[command(flatten)]
    start: StartFlags,
}

#[derive(Args, Default)]
pub struct SeedFlags {
    /// The seed image [default: the one that the node last tried]
    #[arg(long, alias = "seed-image", requires = "version")]
    image: Option<ImageRef>,
    /// The OpenShift release that it holds
    #[arg(long, requires = "image")]
    version: Option<Version>,
    /// A Secret to pull the seed with, in place of the node's own
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "image")]
    pull_secret: Option<ObjectRef>,
    /// ConfigMaps of manifests to apply to the new system
    #[arg(long, value_delimiter = ',', value_name = "NAMESPACE/NAME", requires = "image")]
    extra_manifests: Vec<ObjectRef>,
    /// ConfigMaps of Velero Backups and Restores
    #[arg(long, value_delimiter = ',', value_name = "NAMESPACE/NAME", requires = "image")]
    oadp_content: Vec<ObjectRef>,
    /// Go on where GRUB cannot fall back, and accept that a system that does not boot strands the node
    #[arg(long, requires = "image")]
    allow_no_fallback: bool,
    /// How many nodes may prep at once [default: 100]
    #[arg(long, value_name = "N", conflicts_with = "local")]
    concurrency: Option<NonZeroUsize>,
    /// Hold each node's downloads to this many bits a second, such as 20Mbit
    #[arg(long, value_name = "RATE")]
    download_rate: Option<DownloadRate>,
}

#[derive(Args, Clone, Copy)]
pub struct TrialFlags {
    /// How long the new stateroot must stay healthy to become the default [default: 5m]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    healthy_for: Option<Duration>,
    /// When a trial boot that has not passed rolls back [default: 45m]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// How many clean reboots the new system may ask for during its trial
    #[arg(long, value_name = "N", default_value_t = TrialTerms::default().reboots)]
    reboots: u8,
    /// Make a healthy new system the default without waiting for its agent to reach the coordinator
    #[arg(long)]
    allow_offline: bool,
    /// Enter the new system with no firmware and no boot loader, or reboot as usual where the node refuses that
    #[arg(long)]
    kexec: bool,
}

/// A command without `--local` asks one of these of the coordinator.
pub enum Remote {
    Change(Box<UpgradeRequest>, StartFlags),
    Status(NodeSelection),
}

impl Command {
    /// Runs the command on this node if it has `--local`, and otherwise passes it to `remote`.
    pub async fn run(
        self,
        global: &Global,
        remote: impl AsyncFnOnce(Remote) -> Result<Exit>,
    ) -> Result<Exit> {
        let now = matches!(self, Self::Rollback { now: true, .. });
        let (stage, scope, seed, trial, soak, force) = match self {
            Self::Status(selection) if selection.local => {
                return local::status(global, &selection.config).await;
            }
            Self::Status(selection) => return remote(Remote::Status(selection)).await,
            Self::Prep { scope, seed, force } => (Verb::Prep, scope, Some(seed), None, None, force),
            Self::Start { scope, trial, force } => (Verb::Start, scope, None, Some(trial), None, force),
            Self::Rollback { scope, force, .. } => (Verb::Rollback, scope, None, None, None, force),
            Self::Finalize { scope, force } => (Verb::Finalize, scope, None, None, None, force),
            Self::Abort { scope } => (Verb::Abort, scope, None, None, None, false),
            Self::Run { scope, seed, trial, soak } => {
                (Verb::Run, scope, Some(seed), Some(trial), Some(*soak), false)
            }
        };
        let StageFlags { selection: NodeSelection { pools, nodes, failed, local, config }, pacing, start } =
            scope;
        let seed = seed.unwrap_or_default();
        let spec = UpgradeSpec {
            stage,
            nodes,
            failed,
            image: seed.image,
            version: seed.version,
            pull_secret: seed.pull_secret,
            extra_manifests: seed.extra_manifests,
            oadp_content: seed.oadp_content,
            allow_no_fallback: seed.allow_no_fallback,
            concurrency: seed.concurrency,
            healthy_for: trial.and_then(|trial| trial.healthy_for),
            timeout: trial.and_then(|trial| trial.timeout),
            reboots: trial.map(|trial| trial.reboots),
            allow_offline: trial.is_some_and(|trial| trial.allow_offline),
            kexec: trial.is_some_and(|trial| trial.kexec),
            download_rate: seed.download_rate,
            soak,
            force,
        };
        let request = spec.request(pools, Pacing { now, ..pacing })?;
        if !local {
            return remote(Remote::Change(request.into(), start)).await;
        }
        ensure!(pacing.is_usual(), "--stagger and --step-deadline need a coordinator\n  Leave them out.");
        local::run(global, &config, &request.action, &start).await
    }
}
