//! Lists the kinds of change. No other file of the crate does.

pub mod agent_update;
pub mod mtu;
pub mod pids;
pub mod upgrade;

use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::agent_update::{AgentUpdateAction, AgentUpdateChange, AgentUpdateFacts};
use self::mtu::operator::MtuJob;
use self::mtu::request::{MtuRequest, MtuSpec};
use self::mtu::{MtuAction, MtuChange, NetworkFacts};
use self::pids::{PidsAction, PidsChange, PidsFacts};
use self::upgrade::request::{UpgradeRequest, UpgradeSpec};
use self::upgrade::{UpgradeAction, UpgradeFacts};
use crate::host::HostFacts;
use crate::name::{PoolName, RolloutName};
use crate::pacing::Pacing;
use crate::refusal::Refusal;
use crate::schema::DurationSchema;
use crate::trust::Fingerprint;
use crate::unknown::UnknownKind;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Change {
    Mtu(MtuChange),
    Pids(PidsChange),
    Upgrade(Box<UpgradeAction>),
    AgentUpdate(AgentUpdateChange),
    /// The coordinator halts such a rollout, and says so.
    #[serde(untagged)]
    Unknown(UnknownKind),
}

impl Change {
    pub fn is_of_one_cluster(&self) -> bool {
        match self {
            Self::Mtu(change) => change.cluster.is_some(),
            Self::Pids(change) => change.cluster.is_some(),
            Self::Upgrade(_) | Self::AgentUpdate(_) | Self::Unknown(_) => true,
        }
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mtu(change) => change.fmt(f),
            Self::Pids(change) => change.fmt(f),
            Self::Upgrade(action) => action.fmt(f),
            Self::AgentUpdate(change) => change.fmt(f),
            Self::Unknown(unknown) => unknown.fmt(f),
        }
    }
}

/// An action says what a step does. The gate carries it and never looks inside.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Action {
    Mtu(MtuAction),
    Pids(PidsAction),
    Upgrade(Box<UpgradeAction>),
    AgentUpdate(AgentUpdateAction),
    /// The agent rejects such a step, and says so.
    #[serde(untagged)]
    Unknown(UnknownKind),
}

impl Action {
    /// Says whether a node drops a running step of the same kind for this one.
    pub fn interrupts(&self) -> bool {
        matches!(self, Self::Upgrade(action) if action.verb.interrupts())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Facts {
    pub agent_version: String,
    pub boot_id: String,
    #[serde(default)]
    pub host: HostFacts,
    /// The agent's TLS is that of this library: "ring" or "openssl".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tls: Option<String>,
    /// The agent trusts the CAs that have these keys. One that lists none cannot be told of a new CA.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trusted_cas: Vec<Fingerprint>,
    pub network: NetworkFacts,
    pub pids: PidsFacts,
    pub upgrade: UpgradeFacts,
    #[serde(skip_serializing_if = "crate::wire::is_default")]
    pub agent_update: AgentUpdateFacts,
}

/// With this, two `Arc`s of the same facts are found equal without a look inside.
impl Eq for Facts {}

impl Facts {
    /// Ignores pods, which come and go all day, and a precache's progress. Neither is worth a write to the store.
    pub fn differs_materially(&self, other: &Self) -> bool {
        let lasting = |facts: &Self| {
            let mut facts = facts.clone();
            facts.network.pods.clear();
            facts.network.secondary_networks.clear();
            facts.network.untouched.clear();
            facts.pids.usage = Default::default();
            facts.upgrade.progress = None;
            facts
        };
        self != other && lasting(self) != lasting(other)
    }
}

/// A job says what a task does through a cluster's API. The gate carries it and never looks inside.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Job {
    Mtu(MtuJob),
    /// The coordinator fails such a task, and says so.
    Unknown(UnknownKind),
}

/// A rollout in a file runs once under its name, and again only if it is edited. It has either `mtu` or `upgrade`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutSpec {
    /// The name under which it runs once
    pub name: RolloutName,
    /// Start only when the rollout of this name has run to its end
    pub after: Option<RolloutName>,
    /// The pools to change, in order
    #[serde(default)]
    pub pools: Vec<PoolName>,
    /// Let each pool begin this long after the one before it began, even if that one has not finished
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub stagger: Option<Duration>,
    /// A step with no result after this long has failed [default: each step's own]
    #[serde(default, with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub step_deadline: Option<Duration>,
    pub mtu: Option<MtuSpec>,
    pub upgrade: Option<UpgradeSpec>,
}

/// A [`RolloutSpec`] stands for one of these requests.
pub enum RolloutRequest {
    Mtu(MtuRequest),
    Upgrade(Box<UpgradeRequest>),
}

impl RolloutSpec {
    pub fn request(&self) -> Result<RolloutRequest, Refusal> {
        let pacing = Pacing { stagger: self.stagger, step_deadline: self.step_deadline, now: false };
        let pools = self.pools.clone();
        match (self.mtu.clone(), &self.upgrade) {
            (Some(spec), None) => Ok(RolloutRequest::Mtu(MtuRequest { spec, pools, pacing, dry_run: false })),
            (None, Some(spec)) => Ok(RolloutRequest::Upgrade(spec.request(pools, pacing)?.into())),
            _ => {
                Err(Refusal::invalid("it must have `mtu` or `upgrade`, and not both", "Give it one of them."))
            }
        }
    }
}
