//! The files of `sluice apply`, and what applying them does.

use std::num::NonZeroUsize;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::admin::{MtuRequest, RolloutState};
use crate::limit::Limit;
use crate::mtu::{HostName, Mtu, Strategy, is_default};
use crate::name::{ClusterName, ConfigName, Labels, NodeRef, PoolName, RolloutName};
use crate::number;
use crate::pids::{KubeletConfig, PidLimit};
use crate::refusal::Refusal;
use crate::rollout::{Pacing, RolloutId};
use crate::schema::Span;
use crate::upgrade::{ImageRef, ObjectRef, Target, Terms, UpgradeAction, UpgradeRequest, Verb};
use crate::window::Window;

pub const VERSION: u32 = 1;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    #[serde(deserialize_with = "number::optional", skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    pub pools: Vec<PoolSpec>,
    pub kubeletconfigs: Vec<ConfigSpec>,
    pub rollouts: Vec<RolloutSpec>,
}

/// What is left out takes its default. A pause is not part of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PoolSpec {
    pub name: PoolName,
    pub selector: Option<Labels>,
    pub max_unavailable: Option<Limit>,
    pub max_failures: Option<Limit>,
    #[serde(default)]
    pub drain: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub delete_emptydir_data: bool,
    #[serde(default, deserialize_with = "number::lenient")]
    pub canaries: usize,
    #[serde(default)]
    pub windows: Vec<Window>,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Span")]
    pub soak: Duration,
    #[serde(default)]
    pub require_approval: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ConfigSpec {
    pub name: ConfigName,
    pub cluster: Option<ClusterName>,
    pub pod_pids_limit: PidLimit,
    #[serde(default)]
    pub pools: Vec<PoolName>,
    #[serde(default)]
    pub allow_high_limit: bool,
    #[serde(default)]
    pub reboot: bool,
    #[serde(default)]
    pub force: bool,
}

/// It runs once under its name, and again only if it is edited. It has either `mtu` or `upgrade`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutSpec {
    pub name: RolloutName,
    /// It starts only when that one has run to its end.
    pub after: Option<RolloutName>,
    #[serde(default)]
    pub pools: Vec<PoolName>,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Span>")]
    pub stagger: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Span>")]
    pub step_deadline: Option<Duration>,
    pub mtu: Option<MtuSpec>,
    pub upgrade: Option<UpgradeSpec>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MtuSpec {
    pub cluster: Option<ClusterName>,
    pub machine: Option<Mtu>,
    pub overlay: Option<Mtu>,
    #[serde(default)]
    pub skip: Vec<NodeRef>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub strategy: Strategy,
    #[serde(default, skip_serializing_if = "is_default")]
    pub probe: Vec<HostName>,
    #[serde(default, with = "humantime_serde", skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Span>")]
    pub connection_wait: Option<Duration>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub force: bool,
}

/// The flags of `sluice upgrade STAGE`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpgradeSpec {
    pub stage: Verb,
    #[serde(default)]
    pub nodes: Vec<NodeRef>,
    #[serde(default)]
    pub failed: bool,
    pub image: Option<ImageRef>,
    pub version: Option<Version>,
    pub pull_secret: Option<ObjectRef>,
    #[serde(default)]
    pub extra_manifests: Vec<ObjectRef>,
    #[serde(default)]
    pub oadp_content: Vec<ObjectRef>,
    #[serde(default)]
    pub allow_no_fallback: bool,
    #[serde(default, deserialize_with = "number::optional", skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<NonZeroUsize>,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Span>")]
    pub healthy_for: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Span>")]
    pub timeout: Option<Duration>,
    #[serde(default, deserialize_with = "number::optional", skip_serializing_if = "Option::is_none")]
    pub reboots: Option<u8>,
    #[serde(default)]
    pub allow_offline: bool,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<Span>")]
    pub soak: Option<Duration>,
    #[serde(default)]
    pub force: bool,
}

pub enum Wanted {
    Mtu(MtuRequest),
    Upgrade(Box<UpgradeRequest>),
}

impl RolloutSpec {
    pub fn request(&self) -> Result<Wanted, Refusal> {
        let pacing = Pacing { stagger: self.stagger, step_deadline: self.step_deadline, now: false };
        let pools = self.pools.clone();
        match (self.mtu.clone(), &self.upgrade) {
            (
                Some(MtuSpec { cluster, machine, overlay, skip, strategy, probe, connection_wait, force }),
                None,
            ) => {
                let pause_before = Vec::new();
                Ok(Wanted::Mtu(MtuRequest {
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
                    dry_run: false,
                }))
            }
            (None, Some(upgrade)) => Ok(Wanted::Upgrade(Box::new(UpgradeRequest {
                action: upgrade.action()?,
                pools,
                nodes: upgrade.nodes.clone(),
                failed: upgrade.failed,
                concurrency: upgrade.concurrency,
                pacing,
                dry_run: false,
            }))),
            _ => {
                Err(Refusal::invalid("it must have `mtu` or `upgrade`, and not both", "Give it one of them."))
            }
        }
    }
}

impl UpgradeSpec {
    /// A key that its stage would ignore is refused, as its flag would be.
    fn check_keys(&self) -> Result<(), Refusal> {
        use Verb::{Abort, Finalize, Prep, Rollback, Run, Start};
        if ![Prep, Start, Rollback, Finalize, Abort, Run].contains(&self.stage) {
            let hint = "The stages are prep, start, rollback, finalize, abort and run.";
            return Err(Refusal::invalid("its stage is not one that can be asked for", hint));
        }
        let has_terms =
            self.healthy_for.or(self.timeout).is_some() || self.reboots.is_some() || self.allow_offline;
        let keys: [(&str, bool, &[Verb]); 4] = [
            ("`image` and `concurrency`", self.image.is_some() || self.concurrency.is_some(), &[Prep, Run]),
            ("the terms of a trial", has_terms, &[Start, Run]),
            ("`soak`", self.soak.is_some(), &[Run]),
            ("`force`", self.force, &[Start, Rollback, Finalize]),
        ];
        match keys.iter().find(|(_, is_given, stages)| *is_given && !stages.contains(&self.stage)) {
            None => Ok(()),
            Some((what, ..)) => Err(Refusal::invalid(
                format!("stage \"{}\" has no use for {what}", self.stage),
                format!("`sluice upgrade {} --help` lists what it takes.", self.stage),
            )),
        }
    }

    fn action(&self) -> Result<UpgradeAction, Refusal> {
        self.check_keys()?;
        let Self { image, version, pull_secret, extra_manifests, oadp_content, allow_no_fallback, .. } =
            self.clone();
        let has_options =
            pull_secret.is_some() || extra_manifests.len() + oadp_content.len() > 0 || allow_no_fallback;
        let target = match (image, version) {
            (Some(image), Some(version)) => {
                Some(Target { image, version, pull_secret, extra_manifests, oadp_content, allow_no_fallback })
            }
            (None, None) if !has_options => None,
            _ => {
                return Err(Refusal::invalid(
                    "its seed is only half given",
                    "Give both `image` and `version`.",
                ));
            }
        };
        let usual = Terms::default();
        let terms = Terms {
            healthy_for: self.healthy_for.unwrap_or(usual.healthy_for),
            timeout: self.timeout.unwrap_or(usual.timeout),
            reboots: self.reboots.unwrap_or(usual.reboots),
            allow_offline: self.allow_offline,
        };
        let soak =
            self.soak.or((self.stage == Verb::Run).then_some(UpgradeAction::USUAL_SOAK)).unwrap_or_default();
        let action = UpgradeAction { verb: self.stage, target, terms, soak, force: self.force };
        action.check().map(|()| action)
    }
}

/// The last time that a rollout of this name was started from a file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub spec: RolloutSpec,
    pub at: Timestamp,
    /// That time for the rollout that it came after. When that one runs again, so does this.
    pub follows: Option<Timestamp>,
    /// Absent when there was nothing to do.
    pub rollout: Option<RolloutId>,
}

/// What a config was last to become, if that change was undone.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct UndoneConfig(pub KubeletConfig);

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyRequest {
    pub manifest: Manifest,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Pool,
    Kubeletconfig,
    Rollout,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Unchanged,
    Created,
    Changed,
    /// Another rollout has to end first, or it has no nodes yet. Nothing is queued: a later apply takes it up.
    Waiting,
    /// Just this config was tried, and its rollout undone. It is not tried again until it is edited.
    Undone,
}

/// What applying did to one item of a file, or would do.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ItemOutcome {
    pub kind: Kind,
    pub name: String,
    pub effect: Effect,
    pub before: Option<Value>,
    pub after: Value,
    /// The one that it started, now or earlier, or the one that it waits for.
    pub rollout: Option<RolloutBrief>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolloutBrief {
    pub id: RolloutId,
    pub change: String,
    pub state: RolloutState,
    pub nodes: usize,
}

impl ItemOutcome {
    pub fn rests_on_reports(&self) -> bool {
        matches!(self.effect, Effect::Created | Effect::Changed) && self.kind != Kind::Pool
    }

    pub fn starts_a_rollout(&self) -> bool {
        self.rests_on_reports() && self.rollout.is_some()
    }
}
