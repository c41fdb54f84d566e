//! `sluice upgrade`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args, Subcommand};
use humantime::parse_duration;
use semver::Version;
use sluice_api::kinds::upgrade::request::{PlannedNode, UpgradePlan, UpgradeRequest};
use sluice_api::kinds::upgrade::{ImageRef, ObjectRef, Target, Terms, UpgradeAction, Verb};
use sluice_api::name::{NodeRef, PoolName};
use sluice_api::pacing::Pacing;
use sluice_api::refusal::Refusal;
use sluice_executors::upgrade;
use sluice_host::origin;

use crate::output::{confirm, joined, note, or_dash, table, warn_of};
use crate::upgrade_status::{self, Status};
use crate::{Global, Outcome, daemon, rollout};

#[derive(Subcommand)]
pub enum Command {
    /// Build a new stateroot from a seed image, and precache its images. Nothing that is running changes
    #[command(
        after_help = "Examples:\n  sluice upgrade prep --pools wave-1 --image registry.example.com/seed:4.19.3 --version 4.19.3\n  \
                            sluice upgrade prep --failed"
    )]
    Prep {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        seed: Seed,
    },
    /// Boot the new stateroot on trial, on the nodes whose prep succeeded
    #[command(after_help = "Example:\n  sluice upgrade start --pools wave-1 --healthy-for 10m --wait")]
    Start {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        trial: Trial,
        /// Start even if the cluster is not healthy
        #[arg(long)]
        force: bool,
    },
    /// Reboot into the old stateroot, during the trial or until finalize
    #[command(after_help = "Example:\n  sluice upgrade rollback --nodes edge-7/sno --wait")]
    Rollback {
        #[command(flatten)]
        scope: Scope,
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
        scope: Scope,
        /// Delete the way back even if the cluster is not healthy
        #[arg(long)]
        force: bool,
    },
    /// Stop an upgrade that has not switched, or has failed, and delete the new stateroot
    #[command(after_help = "Example:\n  sluice upgrade abort --failed")]
    Abort {
        #[command(flatten)]
        scope: Scope,
    },
    /// Prep, start, soak and finalize
    #[command(
        after_help = "Example:\n  sluice upgrade run --pools a,b --image registry.example.com/seed:4.19.3 --version 4.19.3 --soak 4h"
    )]
    Run {
        #[command(flatten)]
        scope: Scope,
        #[command(flatten)]
        seed: Seed,
        #[command(flatten)]
        trial: Trial,
        /// How long a node runs the new release before the way back is deleted
        #[arg(long, default_value = "1h", value_parser = parse_duration, value_name = "TIME")]
        soak: Duration,
    },
    /// Show where each node stands
    #[command(after_help = "Examples:\n  sluice upgrade status --failed\n  sluice upgrade status --local")]
    Status(Status),
}

#[derive(Args)]
pub struct Choice {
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
    pub local: bool,
    /// With --local: the agent's configuration, if the node has an agent
    #[arg(long, default_value = sluice_agent::DEFAULT_CONFIG, value_name = "FILE", requires = "local")]
    pub config: PathBuf,
}

#[derive(Args)]
#[command(group(ArgGroup::new("where").args(["pools", "nodes", "failed", "local"]).required(true).multiple(true)))]
pub struct Scope {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    pacing: Pacing,
    #[command(flatten)]
    start: rollout::StartFlags,
}

#[derive(Args)]
pub struct Seed {
    /// The seed image [default: the one that the node last tried]
    #[arg(long, alias = "seed-image", requires = "version")]
    image: Option<ImageRef>,
    /// The OpenShift release that it holds
    #[arg(long, requires = "image")]
    version: Option<Version>,
    /// A Secret to pull the seed with, in place of the node's own
    #[arg(long, value_name = "NAMESPACE/NAME", requires = "image")]
    pull_secret: Option<ObjectRef>,
    /// ConfigMaps of manifests for the first boot to apply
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
}

#[derive(Args)]
pub struct Trial {
    /// How long the new stateroot must stay healthy to become the default [default: 5m]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    healthy_for: Option<Duration>,
    /// When a trial boot that has not passed rolls back [default: 45m]
    #[arg(long, value_parser = parse_duration, value_name = "TIME")]
    timeout: Option<Duration>,
    /// How many clean reboots the new system may ask for during its trial
    #[arg(long, value_name = "N", default_value_t = Terms::default().reboots)]
    reboots: u8,
    /// Make a healthy new system the default without waiting for its agent to reach the coordinator
    #[arg(long)]
    allow_offline: bool,
}

impl Seed {
    fn target(self) -> Option<Target> {
        let Self { image, version, pull_secret, extra_manifests, oadp_content, allow_no_fallback, .. } = self;
        Some(Target {
            image: image?,
            version: version?,
            pull_secret,
            extra_manifests,
            oadp_content,
            allow_no_fallback,
        })
    }
}

impl Trial {
    fn terms(self) -> Terms {
        let usual = Terms::default();
        Terms {
            healthy_for: self.healthy_for.unwrap_or(usual.healthy_for),
            timeout: self.timeout.unwrap_or(usual.timeout),
            reboots: self.reboots,
            allow_offline: self.allow_offline,
        }
    }
}

impl Command {
    pub async fn run(self, global: &Global) -> Result<Outcome> {
        let bare = UpgradeAction::bare;
        let now = matches!(self, Self::Rollback { now: true, .. });
        let (scope, concurrency, action) = match self {
            Self::Status(status) => return status.run(global).await,
            Self::Prep { scope, seed } => {
                (scope, seed.concurrency, UpgradeAction { target: seed.target(), ..bare(Verb::Prep) })
            }
            Self::Start { scope, trial, force } => {
                (scope, None, UpgradeAction { terms: trial.terms(), force, ..bare(Verb::Start) })
            }
            Self::Rollback { scope, force, .. } => {
                (scope, None, UpgradeAction { force, ..bare(Verb::Rollback) })
            }
            Self::Finalize { scope, force } => (scope, None, UpgradeAction { force, ..bare(Verb::Finalize) }),
            Self::Abort { scope } => (scope, None, bare(Verb::Abort)),
            Self::Run { scope, seed, trial, soak } => (
                scope,
                seed.concurrency,
                UpgradeAction { target: seed.target(), terms: trial.terms(), soak, ..bare(Verb::Run) },
            ),
        };
        action.check()?;
        let Scope { choice: Choice { pools, nodes, failed, local, config }, pacing, start } = scope;
        if local {
            ensure!(pacing.is_usual(), "--stagger and --step-deadline need a coordinator\n  Leave them out.");
            return run_here(global, &config, &action, &start).await;
        }

        let client = global.client()?;
        let request = UpgradeRequest {
            action,
            pools,
            nodes,
            failed,
            concurrency,
            pacing: Pacing { now, ..pacing },
            dry_run: start.dry_run || !start.yes,
        };
        let mut reply = client.change(&request).await?;
        warn_of(&reply.plan.warnings);
        if !start.dry_run && !start.yes && !reply.plan.steps.is_empty() {
            note(describe(&reply.plan));
            confirm(question(request.action.verb))?;
            reply = client.change(&UpgradeRequest { dry_run: false, ..request }).await?;
        }
        match reply.rollout {
            Some(started) => rollout::report(&client, global, started, start.wait).await,
            None => global.output.print(&reply.plan, describe).map(|()| Outcome::Done),
        }
    }
}

fn question(verb: Verb) -> &'static str {
    match verb {
        Verb::Start | Verb::Rollback => "Each node will reboot. Go on?",
        Verb::Run => "Each node will reboot, and after the soak its old stateroot will be deleted. Go on?",
        Verb::Finalize | Verb::Abort => {
            "The stateroot that is not running will be deleted, with all of its /var but the home folders. Go on?"
        }
        _ => "Go on?",
    }
}

async fn run_here(
    global: &Global,
    config: &std::path::Path,
    action: &UpgradeAction,
    flags: &rollout::StartFlags,
) -> Result<Outcome> {
    let (machine, facts) = upgrade_status::here(config).await?;
    ensure!(
        facts.booted.is_some(),
        "this node is not running an ostree deployment\n  Image-based upgrades need RHCOS."
    );
    let is_needed = upgrade::admit(&facts, action)?;
    if is_needed && matches!(action.verb, Verb::Prep | Verb::Run) {
        let risks = sluice_rules::fleet::born_in_risks(
            [("this node".into(), &origin::facts(&machine.root))].into_iter(),
        );
        warn_of(&risks);
    }
    let mut outcome = Outcome::Done;
    if !is_needed {
        note("This node is there already.");
    } else if flags.dry_run {
        note(format_args!("This node can take `{action}`. Nothing was changed."));
    } else {
        if !flags.yes {
            confirm(&question(action.verb).replace("Each", "This"))?;
        }
        daemon::log_progress();
        match machine.perform(action, None).await {
            Err(error) if error.is::<Refusal>() => return Err(error),
            Err(error) => {
                note(format_args!("error: {error:#}"));
                outcome = Outcome::Failed;
            }
            Ok(()) => (),
        }
    }
    global.output.print(&upgrade::facts(&machine.root), upgrade_status::describe).map(|()| outcome)
}

fn describe(plan: &UpgradePlan) -> String {
    let row = |it: &PlannedNode| {
        vec![it.pool.to_string(), it.node.to_string(), it.state.in_words(), or_dash(it.left_out.as_ref())]
    };
    let head = match plan.steps.is_empty() {
        true => "There is nothing to do.".into(),
        false => format!("Steps: {}\nPools, in this order: {}", joined(&plan.steps), joined(&plan.pools)),
    };
    match plan.nodes.is_empty() {
        true => format!("No node matches. {head}"),
        false => {
            format!("{head}\n\n{}", table(["pool", "node", "state", "left out"], plan.nodes.iter().map(row)))
        }
    }
}
