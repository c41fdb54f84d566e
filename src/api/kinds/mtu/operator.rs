//! What an MTU change reads from OpenShift's operators, and what it asks of them.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::host_name::HostName;

/// The MTUs that ovnkube reads when it starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OvnkubeConfig {
    pub mtu: u32,
    /// In a migration, the smaller size that routes are given.
    pub routable: Option<u32>,
}

impl OvnkubeConfig {
    pub fn at(mtu: u32) -> Self {
        Self { mtu, routable: None }
    }

    /// From the text of `ovnkube.conf`.
    pub fn parse(text: &str) -> Option<Self> {
        let value = |key: &str| {
            let mut pairs = text.lines().filter_map(|line| line.split_once('='));
            pairs.find(|(name, _)| name.trim() == key)?.1.trim().trim_matches('"').parse().ok()
        };
        Some(Self { mtu: value("mtu")?, routable: value("routable-mtu") })
    }
}

impl std::fmt::Display for OvnkubeConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "MTU {}", self.mtu)?;
        self.routable.map_or(Ok(()), |routable| write!(f, " and routable MTU {routable}"))
    }
}

/// The network operator's `spec.migration.mtu`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    pub from: u32,
    pub to: u32,
    /// With none, what the inspection found.
    pub machine: Option<u32>,
}

impl Migration {
    pub fn config(self) -> OvnkubeConfig {
        OvnkubeConfig { mtu: self.from.max(self.to), routable: Some(self.from.min(self.to)) }
    }

    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from, ..self }
    }
}

/// What keeps the Machine Config Operator from rebooting nodes for a migration.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RebootGuard {
    Policy,
    Pause,
}

/// Each is a state to reach, so each is safe to repeat.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum MtuJob {
    #[serde(rename = "shield")]
    PreventReboots {
        by: RebootGuard,
    },
    #[serde(rename = "unshield")]
    AllowReboots {
        by: RebootGuard,
    },
    Migrate(Migration),
    /// No migration, and this overlay MTU.
    Settle {
        overlay: u32,
        machine: Option<u32>,
    },
    /// `least` is what the overlay needs of the machine MTU.
    Inspect {
        machine: Option<u32>,
        least: u32,
        force: bool,
    },
    /// The MachineConfigs that give the uplinks this MTU. With none, they are as the inspection found them.
    Configure {
        machine: Option<u32>,
    },
    UpdatePool {
        name: String,
    },
    /// Fails if more than one pool would update when they are unpaused.
    ExpectUpdated,
    /// With no size, at the machine MTU that the inspection found.
    Probe {
        size: Option<u32>,
        outside: Vec<HostName>,
    },
    /// Removes the pods of an inspection or a probe that was cut short.
    Tidy,
}

/// What the nodes of a cluster with no agents were found to have.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct InspectionResult {
    pub machine: u32,
    /// By MachineConfigPool, the links whose MTU is to be set.
    pub links: BTreeMap<String, BTreeSet<String>>,
    /// By MachineConfigPool, the links beside and beneath those, with the MTU that each is to keep.
    pub kept: BTreeMap<String, BTreeMap<String, u32>>,
    /// By MachineConfigPool, the file that an earlier change left in its MachineConfig.
    pub earlier: BTreeMap<String, String>,
}

/// Read just before a change is planned.
#[derive(Debug, Clone, Default)]
pub struct Operators {
    /// Absent unless the cluster runs OVN-Kubernetes under the network operator.
    pub network: Option<NetworkOperator>,
    pub pools: Vec<MachinePool>,
    /// Whether a nodeDisruptionPolicy can cover a migration's file and unit.
    pub takes_policy: bool,
    pub policies: Vec<Policy>,
}

#[derive(Debug, Clone, Default)]
pub struct NetworkOperator {
    pub mtu: u32,
    pub overhead: u32,
    pub has_ipv6: bool,
    /// Why it cannot start a migration now.
    pub obstacle: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub struct MachinePool {
    pub name: String,
    pub nodes: usize,
    pub is_paused: bool,
    pub is_updated: bool,
    pub is_degraded: bool,
}

/// An nmstate or SR-IOV policy that gives a link an MTU.
#[derive(Debug, Clone)]
pub struct Policy {
    pub what: String,
    pub link: String,
    pub mtu: u32,
    pub nodes: BTreeSet<String>,
}
