//! Defines an image-based upgrade: what is asked, how far a node has got, and which stage may follow which.

pub mod cpus;
pub mod rate;
pub mod request;
pub mod site;

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};

use self::rate::DownloadRate;
use self::site::SiteFacts;
use crate::name::as_text;
use crate::refusal::Refusal;
use crate::schema::{DurationSchema, TimestampSchema};

/// This names an image in a registry. Nothing in it can pass for a flag or for another transport.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageRef(String);

impl ImageRef {
    pub fn digest(&self) -> Option<&str> {
        self.0.split_once('@').map(|(_, digest)| digest)
    }

    /// Names the image of this digest in the same repository, with no tag.
    pub fn pinned_to(&self, digest: &str) -> Result<Self, String> {
        let named = self.0.split('@').next().unwrap_or_default();
        let repository = named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        format!("{}@{digest}", repository.map_or(named, |(repository, _)| repository)).parse()
    }
}

impl FromStr for ImageRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let text = text.strip_prefix("docker://").unwrap_or(text);
        let fits = text.len() <= 512
            && text.contains('/')
            && !text.contains("//")
            && text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._/:@[]".contains(c))
            && text
                .split_once('@')
                .is_none_or(|(_, digest)| digest.starts_with("sha") && !digest.contains('/'));
        // The text is not repeated, since what is wrong with it may be a password.
        fits.then(|| Self(text.into()))
            .ok_or("an image is written REGISTRY/REPOSITORY:TAG or REGISTRY/REPOSITORY@sha256:DIGEST".into())
    }
}

impl fmt::Display for ImageRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

as_text!(ImageRef);

/// This names a ConfigMap or a Secret in each node's own cluster.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ObjectRef {
    pub namespace: String,
    pub name: String,
}

impl FromStr for ObjectRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |part: &str| {
            part.len() <= 253
                && part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        let parts =
            text.trim().split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
        let (namespace, name) = parts.ok_or("an object is written NAMESPACE/NAME")?;
        Ok(Self { namespace: namespace.into(), name: name.into() })
    }
}

impl fmt::Display for ObjectRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

as_text!(ObjectRef);

/// Prep builds this target. It cannot change until the node is idle again, or has failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Target {
    pub image: ImageRef,
    pub version: Version,
    #[serde(default)]
    pub pull_secret: Option<ObjectRef>,
    #[serde(default)]
    pub extra_manifests: Vec<ObjectRef>,
    #[serde(default)]
    pub oadp_content: Vec<ObjectRef>,
    #[serde(default)]
    pub allow_no_fallback: bool,
}

impl Target {
    /// The seed's own programs know the new stateroot by this name.
    pub fn stateroot(&self) -> String {
        format!("rhcos_{}", self.version).replace('-', "_")
    }
}

/// A new stateroot becomes the default only if its trial meets these terms.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(rename = "Terms")]
pub struct TrialTerms {
    #[serde(with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub healthy_for: Duration,
    /// Each trial boot may take this long.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub timeout: Duration,
    /// The node goes through this many further trials, each after a clean reboot.
    pub reboots: u8,
    /// A trial that a coordinator has ordered passes without waiting for the agent to reach one.
    pub allow_offline: bool,
    /// The first trial boot is entered by kexec, where the node allows it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub kexec: bool,
}

impl Default for TrialTerms {
    fn default() -> Self {
        Self {
            healthy_for: Duration::from_mins(5),
            timeout: Duration::from_mins(45),
            reboots: 2,
            allow_offline: false,
            kexec: false,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Prep,
    Start,
    Soak,
    Rollback,
    Finalize,
    Abort,
    /// A run is prep, start, soak and finalize in turn.
    Run,
    /// The node undoes a prep, unless it has failed or gone further.
    Withdraw,
    /// The node changes nothing but its record, to match what has booted.
    Settle,
    /// A newer coordinator has sent a verb that this release does not know.
    #[serde(other)]
    Unknown,
}

impl Verb {
    /// Says whether the verb takes a node over from whatever stage is at work on it.
    pub fn interrupts(self) -> bool {
        matches!(self, Self::Rollback | Self::Abort)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UpgradeAction {
    pub verb: Verb,
    /// A prep with no target repeats the node's last one.
    #[serde(default)]
    pub target: Option<Target>,
    #[serde(default)]
    pub terms: TrialTerms,
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub soak: Duration,
    #[serde(default)]
    pub force: bool,
    /// Each node's downloads are held to this rate. A prep with no target and no rate keeps the last one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub download_rate: Option<DownloadRate>,
}

impl UpgradeAction {
    pub const DEFAULT_SOAK: Duration = Duration::from_hours(1);

    pub fn new(verb: Verb) -> Self {
        let terms = TrialTerms::default();
        Self { verb, target: None, terms, soak: Duration::ZERO, force: false, download_rate: None }
    }

    pub fn check(&self) -> Result<(), Refusal> {
        let TrialTerms { healthy_for, timeout, reboots, .. } = self.terms;
        let refuse = |error: &str, hint: &str| Err(Refusal::invalid(error, hint));
        if healthy_for >= timeout {
            return refuse(
                "no trial could pass, since --healthy-for is not shorter than --timeout",
                "Raise --timeout, which has to cover the first boot and the restores too.",
            );
        }
        if timeout > Duration::from_hours(24) || reboots > 10 || self.soak > Duration::from_hours(30 * 24) {
            return refuse(
                "a trial or a soak would be too long",
                "The limits are 24h for --timeout, 10 for --reboots and 30d for --soak.",
            );
        }
        Ok(())
    }
}

impl fmt::Display for UpgradeAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "upgrade {}", self.verb)?;
        self.target.iter().try_for_each(|target| write!(f, " to {}", target.version))
    }
}

/// The stages are those of OpenShift's lifecycle agent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Stage {
    #[default]
    Idle,
    Prep,
    Upgrade,
    Rollback,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "State")]
pub enum UpgradeState {
    #[default]
    Idle,
    Preparing,
    PrepFailed,
    Prepared,
    Starting,
    /// The node never left the old stateroot.
    StartFailed,
    OnTrial,
    /// The trial failed, and the old stateroot runs again.
    FellBack,
    Upgraded,
    RollingBack,
    RolledBack,
    /// A finalize or an abort has begun to delete, so nothing else may follow.
    Cleaning,
    /// A newer agent has reported a state that this release does not know.
    #[serde(other)]
    Unknown,
}

/// A transition says whether a verb may run in a node's present state.
#[derive(Debug, PartialEq)]
pub enum Transition {
    Allowed,
    AlreadyThere,
    /// The text gives the way out.
    Refused(&'static str),
}

impl UpgradeState {
    pub fn stage(self) -> Stage {
        match self {
            Self::Idle | Self::Cleaning | Self::Unknown => Stage::Idle,
            Self::Preparing | Self::PrepFailed | Self::Prepared => Stage::Prep,
            Self::Starting | Self::StartFailed | Self::OnTrial | Self::FellBack | Self::Upgraded => {
                Stage::Upgrade
            }
            Self::RollingBack | Self::RolledBack => Stage::Rollback,
        }
    }

    pub fn is_failed(self) -> bool {
        matches!(self, Self::PrepFailed | Self::StartFailed | Self::FellBack)
    }

    pub fn in_words(self) -> String {
        self.to_string().replace('_', " ")
    }
}

/// A node reports these facts about its upgrade.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct UpgradeFacts {
    pub stage: Stage,
    pub state: UpgradeState,
    #[schemars(with = "Option<TimestampSchema>")]
    pub since: Option<Timestamp>,
    /// This stateroot is running. A host with no ostree has none.
    pub booted: Option<String>,
    /// The upgrade began from this stateroot, which is kept until it is finalized.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old: Option<String>,
    pub target: Option<Target>,
    /// This is the target's image, by digest.
    pub pinned_image: Option<ImageRef>,
    /// This says what the node is doing or waiting for.
    pub progress: Option<String>,
    /// This says why the last stage failed.
    pub reason: Option<String>,
    /// These are the last warnings and errors of the boot that failed, with credentials masked.
    pub failed_boot_log: Vec<String>,
    #[schemars(with = "Option<TimestampSchema>")]
    pub rollback_expires_at: Option<Timestamp>,
    pub warnings: Vec<String>,
    /// An agent on a single-node cluster reads these facts every 15 minutes, and after each stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub site: Option<Box<SiteFacts>>,
}

impl UpgradeFacts {
    /// This one table of transitions serves both the coordinator's plans and the node itself.
    pub fn transition(&self, verb: Verb, target: Option<&Target>) -> Transition {
        use {Transition::*, UpgradeState::*};
        let is_same = target.is_none_or(|target| self.target.as_ref() == Some(target));
        let runs = |target: Option<&Target>| target.is_some_and(|it| self.booted == Some(it.stateroot()));
        let is_switched = runs(self.target.as_ref());
        match (verb, self.state) {
            (Verb::Settle, _) => Allowed,
            (Verb::Unknown, _) | (_, Unknown) => {
                Refused("the agent and the coordinator differ too much; upgrade the older")
            }
            (Verb::Withdraw, Preparing | Prepared) => Allowed,
            (Verb::Withdraw, _) => AlreadyThere,
            (Verb::Finalize | Verb::Abort, Cleaning) => Allowed,
            (_, Cleaning) => Refused("run `upgrade finalize` to finish the clean-up"),
            (Verb::Finalize | Verb::Abort, Idle) => AlreadyThere,

            (Verb::Prep | Verb::Run, Idle) if runs(target) => AlreadyThere,
            (Verb::Prep | Verb::Run, Idle) if target.is_none() => Refused("give --image and --version"),
            (Verb::Prep | Verb::Run, Idle | Preparing | PrepFailed | StartFailed | FellBack | RolledBack) => {
                Allowed
            }
            (Verb::Prep, Prepared | Starting | OnTrial | Upgraded) if is_same => AlreadyThere,
            (Verb::Run, Prepared | Starting | OnTrial | Upgraded) if is_same => Allowed,
            (Verb::Prep | Verb::Run, Prepared | Starting) => {
                Refused("that was for another image or other options; run `upgrade abort` first")
            }

            (Verb::Start, Prepared | Starting | StartFailed | OnTrial | FellBack) => Allowed,
            (Verb::Start, Upgraded) => AlreadyThere,
            (Verb::Start, Idle | Preparing | PrepFailed | RolledBack) => {
                Refused("`upgrade prep` has to succeed first")
            }

            (Verb::Soak, Upgraded) => Allowed,
            (Verb::Soak, _) => Refused("only an upgraded node can soak"),

            (Verb::Rollback, OnTrial | FellBack | RolledBack) if is_switched => Allowed,
            (Verb::Rollback, Upgraded | RollingBack) => Allowed,
            (Verb::Rollback, FellBack | RolledBack) => AlreadyThere,
            (Verb::Rollback, Idle) => Refused("there is no old stateroot to go back to"),
            (Verb::Rollback, _) => Refused("it has not left the old stateroot; run `upgrade abort`"),

            (Verb::Finalize, Upgraded) => Allowed,
            (Verb::Finalize | Verb::Abort, PrepFailed | StartFailed | FellBack | RolledBack) => Allowed,
            (Verb::Abort, Preparing | Prepared | Starting) => Allowed,
            (Verb::Abort, OnTrial) if !is_switched => Allowed,
            (Verb::Finalize, Preparing | Prepared | Starting) => {
                Refused("run `upgrade start` or `upgrade abort`")
            }

            (_, OnTrial) => Refused("wait for the trial to end, or run `upgrade rollback`"),
            (_, RollingBack) => Refused("wait for it to reboot, or run `upgrade rollback` again"),
            (_, Upgraded) => Refused("run `upgrade finalize` or `upgrade rollback`"),
        }
    }
}

crate::wire::display_as_json!(Stage, UpgradeState, Verb);

crate::schema::schemas! {
    ImageRef: {"type": "string", "description": "REGISTRY/REPOSITORY, with :TAG or @sha256:DIGEST"},
    ObjectRef: {"type": "string", "description": "NAMESPACE/NAME"},
}

#[cfg(test)]
mod tests {
    use super::*;

    fn target(version: &str) -> Target {
        serde_json::from_value(serde_json::json!({"image": "r.test/seed:1", "version": version})).unwrap()
    }

    #[test]
    fn no_state_is_a_dead_end() {
        use UpgradeState::*;
        let busy = [Preparing, PrepFailed, Prepared, Starting, StartFailed, OnTrial, FellBack];
        for state in busy.into_iter().chain([Upgraded, RollingBack, RolledBack, Cleaning]) {
            for booted in ["rhcos", "rhcos_4.19.0"] {
                let (booted, target) = (Some(booted.into()), Some(target("4.19.0")));
                let facts = UpgradeFacts { state, booted, target, ..Default::default() };
                let ways_out = [Verb::Abort, Verb::Rollback].map(|verb| facts.transition(verb, None));
                assert!(ways_out.contains(&Transition::Allowed), "{facts:?}");
            }
        }
    }

    #[test]
    fn pinning_drops_the_tag_and_keeps_the_port() {
        for image in
            ["r.test:5000/a/seed", "r.test:5000/a/seed:4.19", "docker://r.test:5000/a/seed:1@sha256:00"]
        {
            let pinned = image.parse::<ImageRef>().unwrap().pinned_to("sha256:ab").unwrap();
            assert_eq!(pinned.to_string(), "r.test:5000/a/seed@sha256:ab");
        }
        for bad in ["seed", "-x/y", "https://r.test/seed", "me:word@r.test/seed", "r.test/a b"] {
            assert!(bad.parse::<ImageRef>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_nightly_keeps_the_lifecycle_agents_stateroot_name() {
        assert_eq!(target("4.19.0-0.nightly-2026-01-02").stateroot(), "rhcos_4.19.0_0.nightly_2026_01_02");
    }
}
