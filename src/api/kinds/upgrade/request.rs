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

/// These keys are the flags of `sluice upgrade STAGE`.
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub download_rate: Option<DownloadRate>,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub healthy_for: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub timeout: Option<Duration>,
    #[serde(default, deserialize_with = "number::optional", skip_serializing_if = "Option::is_none")]
    pub reboots: Option<u8>,
    #[serde(default)]
    pub allow_offline: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kexec: bool,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub soak: Option<Duration>,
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
        use Verb::{Abort, Finalize, Prep, Rollback, Run, Start};
        if ![Prep, Start, Rollback, Finalize, Abort, Run].contains(&self.stage) {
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
