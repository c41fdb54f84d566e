//! Defines the request for a stage of an upgrade, and its plan.

use std::num::NonZeroUsize;
use std::time::Duration;

use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};

use super::rate::DownloadRate;
use super::{ImageRef, ObjectRef, Target, TrialTerms, UpgradeAction, UpgradeState, Verb};
use crate::name::{NodeId, NodeRef, PoolName};
use crate::number;
use crate::pacing::Pacing;
use crate::refusal::Refusal;
use crate::request::ChangeRequest;
use crate::schema::DurationSchema;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpgradeRequest {
    pub action: UpgradeAction,
    #[serde(default)]
    pub pools: Vec<PoolName>,
    #[serde(default)]
    pub nodes: Vec<NodeRef>,
    /// If this is set, only the nodes whose last stage failed take part.
    #[serde(default)]
    pub failed: bool,
    /// At most this many nodes prep at once.
    pub concurrency: Option<NonZeroUsize>,
    #[serde(default, skip_serializing_if = "Pacing::is_usual")]
    pub pacing: Pacing,
    #[serde(default)]
    pub dry_run: bool,
}

impl ChangeRequest for UpgradeRequest {
    const ROUTE: &str = "upgrades";
    type Plan = UpgradePlan;

    fn is_dry_run(&self) -> bool {
        self.dry_run
    }
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct UpgradePlan {
    pub steps: Vec<String>,
    pub pools: Vec<PoolName>,
    pub nodes: Vec<PlannedNode>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PlannedNode {
    pub node: NodeId,
    pub pool: PoolName,
    pub state: UpgradeState,
    /// This says why the node takes no part.
    pub left_out: Option<String>,
}

const STAGES: [Verb; 6] = [Verb::Prep, Verb::Start, Verb::Rollback, Verb::Finalize, Verb::Abort, Verb::Run];

/// These keys are the flags of `sluice upgrade STAGE`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UpgradeSpec {
    /// The stage to take the nodes through
    #[schemars(with = "String", extend("enum" = STAGES))]
    pub stage: Verb,
    /// Nodes to take besides those of the pools, each as CLUSTER/NAME
    #[serde(default)]
    pub nodes: Vec<NodeRef>,
    /// Take only the nodes whose last stage failed
    #[serde(default)]
    pub failed: bool,
    /// The seed image, as REGISTRY/REPOSITORY with :TAG or @sha256:DIGEST
    pub image: Option<ImageRef>,
    /// The OpenShift release that the seed must hold
    pub version: Option<Version>,
    /// The Secret for the seed's registry, as NAMESPACE/NAME [default: the node's pull secret]
    pub pull_secret: Option<ObjectRef>,
    /// ConfigMaps of objects to create after the upgrade, each as NAMESPACE/NAME
    #[serde(default)]
    pub extra_manifests: Vec<ObjectRef>,
    /// ConfigMaps of OADP backups and restores, each as NAMESPACE/NAME
    #[serde(default)]
    pub oadp_content: Vec<ObjectRef>,
    /// Go on even where the boot loader cannot fall back by itself
    #[serde(default)]
    pub allow_no_fallback: bool,
    /// How many nodes may prep at once [default: 100]
    #[serde(default, deserialize_with = "number::optional", skip_serializing_if = "Option::is_none")]
    pub concurrency: Option<NonZeroUsize>,
    /// How fast each node may download, such as "20Mbit"
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub download_rate: Option<DownloadRate>,
    /// How long the upgraded cluster must stay healthy
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub healthy_for: Option<Duration>,
    /// How long a trial boot has to become healthy before the node falls back
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub timeout: Option<Duration>,
    /// How many further reboots the trial may take
    #[serde(default, deserialize_with = "number::optional", skip_serializing_if = "Option::is_none")]
    pub reboots: Option<u8>,
    /// Let the trial pass without reaching a coordinator
    #[serde(default)]
    pub allow_offline: bool,
    /// Enter the trial through kexec, with no firmware
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kexec: bool,
    /// In a run, how long each node stays upgraded before it is finalized
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub soak: Option<Duration>,
    /// Go on despite the stage's checks that `--force` overrides
    #[serde(default)]
    pub force: bool,
}

impl UpgradeSpec {
    pub fn request(&self, pools: Vec<PoolName>, pacing: Pacing) -> Result<UpgradeRequest, Refusal> {
        let Self { nodes, failed, concurrency, .. } = self.clone();
        Ok(UpgradeRequest {
            action: self.action()?,
            pools,
            nodes,
            failed,
            concurrency,
            pacing,
            dry_run: false,
        })
    }

    /// A key that its stage would ignore is refused, as its flag would be.
    fn check_keys(&self) -> Result<(), Refusal> {
        use Verb::{Finalize, Prep, Rollback, Run, Start};
        if !STAGES.contains(&self.stage) {
            let hint = "The stages are prep, start, rollback, finalize, abort and run.";
            return Err(Refusal::invalid("its stage is not one that can be asked for", hint));
        }
        let has_terms = self.healthy_for.or(self.timeout).is_some()
            || self.reboots.is_some()
            || self.allow_offline
            || self.kexec;
        let keys: [(&str, bool, &[Verb]); 5] = [
            ("`image` and `concurrency`", self.image.is_some() || self.concurrency.is_some(), &[Prep, Run]),
            ("`download_rate`", self.download_rate.is_some(), &[Prep, Run]),
            ("the terms of a trial", has_terms, &[Start, Run]),
            ("`soak`", self.soak.is_some(), &[Run]),
            ("`force`", self.force, &[Prep, Start, Rollback, Finalize]),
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
        let usual = TrialTerms::default();
        let terms = TrialTerms {
            healthy_for: self.healthy_for.unwrap_or(usual.healthy_for),
            timeout: self.timeout.unwrap_or(usual.timeout),
            reboots: self.reboots.unwrap_or(usual.reboots),
            allow_offline: self.allow_offline,
            kexec: self.kexec,
        };
        let soak = self
            .soak
            .or((self.stage == Verb::Run).then_some(UpgradeAction::DEFAULT_SOAK))
            .unwrap_or_default();
        let action = UpgradeAction {
            verb: self.stage,
            target,
            terms,
            soak,
            force: self.force,
            download_rate: self.download_rate,
        };
        action.check().map(|()| action)
    }
}
