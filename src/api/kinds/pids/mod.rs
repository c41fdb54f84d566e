//! Defines the data of a pod PID limit: what is wanted, what nodes have, and what they are told.

pub mod check;
pub mod request;

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::{ClusterName, ConfigName, PoolName};
use crate::number::read_leniently;
use crate::owner::Item;

/// One pod may have at most this many processes and threads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
pub struct PidLimit(#[schemars(range(min = PidLimit::MIN, max = PidLimit::MAX))] u32);

read_leniently!(PidLimit);

impl PidLimit {
    const MIN: u32 = 4096;
    pub const USUAL_MAX: Self = Self(16_384);
    const MAX: u32 = 3_694_303;
    const RANGE: &str = "Use 4096 to 16384, or up to 3694303 with --allow-high-limit";
}

impl TryFrom<u32> for PidLimit {
    type Error = String;

    fn try_from(limit: u32) -> Result<Self, String> {
        let is_allowed = (Self::MIN..=Self::MAX).contains(&limit);
        is_allowed
            .then_some(Self(limit))
            .ok_or(format!("a pod PID limit of {limit} is out of range. {}", Self::RANGE))
    }
}

impl FromStr for PidLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse::<u32>();
        number
            .map_err(|_| {
                format!("a pod PID limit is a whole number, written with digits alone. {}", Self::RANGE)
            })?
            .try_into()
    }
}

impl fmt::Display for PidLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A node's `pids.max` may be any number, or unlimited. In JSON, unlimited is -1, as it is for the kubelet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "i64", into = "i64")]
pub enum PidsMax {
    At(u64),
    Unlimited,
}

impl From<i64> for PidsMax {
    fn from(value: i64) -> Self {
        u64::try_from(value).ok().filter(|value| *value > 0).map_or(Self::Unlimited, Self::At)
    }
}

impl From<PidsMax> for i64 {
    fn from(cap: PidsMax) -> Self {
        match cap {
            PidsMax::At(limit) => limit.try_into().unwrap_or(-1),
            PidsMax::Unlimited => -1,
        }
    }
}

impl From<PidLimit> for PidsMax {
    fn from(limit: PidLimit) -> Self {
        Self::At(limit.0.into())
    }
}

impl fmt::Display for PidsMax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::At(limit) => limit.fmt(f),
            Self::Unlimited => f.write_str("unlimited"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KubeletConfig {
    /// A config with no cluster covers its pools in every cluster.
    pub cluster: Option<ClusterName>,
    pub name: ConfigName,
    pub pod_pids_limit: PidLimit,
    /// A config with no pools covers all of the cluster's workers.
    pub pools: Vec<PoolName>,
}

impl KubeletConfig {
    /// This stands for the cluster in a path or a key, where a config has none.
    pub const EVERY_CLUSTER: &str = "-";

    pub fn path(cluster: Option<&ClusterName>, name: &ConfigName) -> String {
        format!("{}/{name}", cluster.map_or(Self::EVERY_CLUSTER.into(), ToString::to_string))
    }

    pub fn item(&self) -> Item {
        Item::Kubeletconfig(self.cluster.clone(), self.name.clone())
    }

    pub fn clusters(&self) -> String {
        self.cluster.as_ref().map_or("every cluster".into(), ToString::to_string)
    }

    pub fn scope(&self) -> String {
        let pools = Vec::from_iter(self.pools.iter().map(ToString::to_string));
        if pools.is_empty() { "all workers".into() } else { pools.join(", ") }
    }

    /// Returns the flags that choose this config on the command line.
    pub fn flags(&self) -> String {
        let cluster =
            self.cluster.as_ref().map(|cluster| format!("--cluster {cluster} ")).unwrap_or_default();
        format!("{cluster}--name {}", self.name)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PidsChange {
    /// A config that spans clusters has no one cluster.
    pub cluster: Option<ClusterName>,
    /// With no limit, the nodes return to the platform's own value.
    pub limit: Option<PidLimit>,
    /// This config was made, edited or deleted. A node's catch-up has none.
    pub config: Option<ConfigName>,
    /// An undo puts back this earlier form of the config.
    pub previous: Option<KubeletConfig>,
}

impl fmt::Display for PidsChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scope =
            self.cluster.as_ref().map(ToString::to_string).or(self.config.as_ref().map(ToString::to_string));
        let limit = self.limit.map_or("unset".into(), |limit| limit.to_string());
        write!(f, "pod PID limit of {}: {limit}", scope.unwrap_or_default())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PidsStep {
    Apply,
    Reboot,
    /// A newer coordinator has sent a step that this release does not know.
    #[serde(other)]
    Unknown,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PidsAction {
    pub step: PidsStep,
    /// The limit is filled in when the order is sent, from the config that then covers the node. With no limit, the
    /// node returns to the platform's value.
    pub limit: Option<PidLimit>,
    /// A forced step goes ahead even if a pod already uses more.
    pub force: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PidsFacts {
    /// Sluice has set this limit on the node, and read it back.
    pub wanted: Option<PidLimit>,
    /// The kubelet would have this limit without Sluice.
    pub platform: Option<PidsMax>,
    /// The running kubelet gives this limit to new pods. There is none while no kubelet runs.
    pub loaded: Option<PidsMax>,
    /// The kubelet would not start with the limit, and has its old configuration back.
    pub withdrawn: bool,
    /// This says why the last limit that was ordered is not wholly in force. The agent keeps trying.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    #[serde(flatten)]
    pub usage: PidsUsage,
    /// This says why the node's limit cannot be changed.
    pub problem: Option<String>,
}

/// The usage is read from the cgroups.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PidsUsage {
    pub pods: usize,
    /// Each limit that some pod has is listed once.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub pod_limits: BTreeSet<PidsMax>,
    /// This limit is for all pods together.
    pub allocatable: Option<PidsMax>,
    /// This is the lowest limit on any one container. `crio_ceiling` is the one in CRI-O's configuration.
    pub container_ceiling: Option<PidsMax>,
    pub crio_ceiling: Option<PidsMax>,
    /// This many pods use four fifths of their limit or more.
    pub pods_near_limit: usize,
    /// The count covers only pods that are still running.
    pub refused_forks: u64,
    /// These few pods use the most PIDs.
    pub busiest: Vec<PodUsage>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodUsage {
    pub pod: String,
    pub current: u64,
    pub limit: PidsMax,
    pub refused_forks: u64,
}

impl PodUsage {
    pub fn is_near_limit(&self) -> bool {
        PidsMax::At(self.current.saturating_add(self.current / 4)) >= self.limit
    }
}

impl PidsFacts {
    /// Returns the limit that pods are to have.
    pub fn effective(&self) -> Option<PidsMax> {
        self.wanted.map(PidsMax::from).or(self.platform)
    }

    /// Says whether the node has been brought to `limit`. `None` stands for the platform's value.
    pub fn is_at(&self, limit: Option<PidLimit>) -> bool {
        self.wanted == limit && self.failure.is_none()
    }

    pub fn source(&self) -> &'static str {
        if self.wanted.is_some() { "set by Sluice" } else { "the platform's" }
    }

    /// Returns the ceilings that a pod would meet before `limit`, each with what sets it.
    pub fn ceilings_below(&self, limit: PidsMax) -> impl Iterator<Item = (&'static str, PidsMax)> + use<> {
        let PidsUsage { container_ceiling, crio_ceiling, allocatable, .. } = self.usage;
        let all = [
            ("container scope", container_ceiling),
            ("CRI-O pids_limit", crio_ceiling),
            ("node allocatable", allocatable),
        ];
        all.into_iter().filter_map(move |(source, cap)| Some((source, cap.filter(|cap| *cap < limit)?)))
    }
}

crate::schema::schemas! {
    PidsMax as "Cap": {"type": "integer", "description": "-1 is unlimited"},
}

impl crate::record::Record for KubeletConfig {
    const KIND: &'static str = "kubeletconfig";

    fn key(&self) -> String {
        Self::path(self.cluster.as_ref(), &self.name)
    }
}
