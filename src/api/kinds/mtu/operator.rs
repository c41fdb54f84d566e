//! Defines what an MTU change reads from OpenShift's operators, and what it asks of them.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::host_name::HostName;

/// These are the MTUs that ovnkube reads when it starts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct OvnkubeConfig {
    pub mtu: u32,
    /// During a migration, routes get this smaller size.
    pub routable: Option<u32>,
}

impl OvnkubeConfig {
    pub fn at(mtu: u32) -> Self {
        Self { mtu, routable: None }
    }

    /// Parses the text of `ovnkube.conf`.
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

/// This mirrors the network operator's `spec.migration.mtu`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Migration {
    pub from: u32,
    pub to: u32,
    /// If no machine MTU is given, the one that the inspection found is used.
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

/// A guard keeps the Machine Config Operator from rebooting nodes for a migration.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RebootGuard {
    Policy,
    Pause,
}

/// Each job names a state to reach, so it is safe to repeat.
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
    /// The network operator ends up with no migration, and with this overlay MTU.
    Settle {
        overlay: u32,
        machine: Option<u32>,
    },
    /// Pods inspect the nodes' links. The overlay needs a machine MTU of at least `least`.
    Inspect {
        machine: Option<u32>,
        least: u32,
        force: bool,
    },
    /// MachineConfigs give the uplinks this MTU. With no MTU, they return to what the inspection found.
    Configure {
        machine: Option<u32>,
    },
    /// A MachineConfig makes OpenShift's migration, and Sluice's MTU, work on a br-ex that nmstate made.
    AdaptNmstate {
        is_migrating: bool,
    },
    UpdatePool {
        name: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        confirm: Option<Confirmation>,
    },
    /// This job fails if more than one pool would update when the pools are unpaused.
    ExpectUpdated,
    /// If no size is given, the probe uses the machine MTU that the inspection found.
    Probe {
        size: Option<u32>,
        outside: Vec<HostName>,
    },
    /// This job removes the pods of an inspection or a probe that was cut short.
    Tidy,
}

/// Once a pool has updated, each of its nodes must show the machine MTU in one of these places.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Confirmation {
    /// While the migration's script sets the links, only br-ex's profile shows what the node would have without it.
    Profile(u32),
    Links(u32),
}

/// An inspection finds out what the nodes of a cluster with no agents have.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct InspectionResult {
    pub machine: u32,
    /// These links of each MachineConfigPool get the new MTU.
    pub links: BTreeMap<String, BTreeSet<String>>,
    /// These links of each MachineConfigPool lie beside or beneath the changed ones, and keep the MTU given.
    pub kept: BTreeMap<String, BTreeMap<String, u32>>,
    /// An earlier change left this file in the MachineConfig of each MachineConfigPool.
    pub earlier: BTreeMap<String, String>,
    /// In these MachineConfigPools, nmstate has made some node's br-ex.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub with_nmstate: BTreeSet<String>,
    /// An earlier change left its unit for nmstate in these MachineConfigPools.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub adapted_earlier: BTreeSet<String>,
}

/// The operators' state is read just before a change is planned.
#[derive(Debug, Clone, Default)]
pub struct Operators {
    /// This is set only if the cluster runs OVN-Kubernetes under the network operator.
    pub network: Option<NetworkOperator>,
    pub pools: Vec<MachinePool>,
    /// If this is set, a nodeDisruptionPolicy can cover a migration's file and unit.
    pub takes_policy: bool,
    pub policies: Vec<Policy>,
    pub secondary_networks: Vec<SecondaryNetwork>,
    /// The secondary networks could not be listed, for this reason. Only a migration needs the right to.
    pub networks_unread: Option<String>,
}

impl Operators {
    /// Names the secondary and user-defined networks that have the overlay's MTU.
    pub fn overlay_networks(&self) -> BTreeSet<String> {
        self.secondary_networks.iter().filter(|it| it.mtu.is_none()).map(|it| it.name.clone()).collect()
    }
}

/// This is one of OVN-Kubernetes' networks other than the default. A user-defined network is one too.
#[derive(Debug, Clone, PartialEq)]
pub struct SecondaryNetwork {
    pub name: String,
    pub mtu: Option<u32>,
    /// Its packets cross between nodes in Geneve. Those of a localnet network do not.
    pub is_tunnelled: bool,
}

#[derive(Debug, Clone, Default)]
pub struct NetworkOperator {
    pub mtu: u32,
    pub overhead: u32,
    pub has_ipv6: bool,
    /// This says why the operator cannot start a migration now.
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

/// This nmstate or SR-IOV policy gives a link an MTU.
#[derive(Debug, Clone)]
pub struct Policy {
    pub what: String,
    pub link: String,
    pub mtu: u32,
    pub nodes: BTreeSet<String>,
}
