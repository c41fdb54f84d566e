//! Defines what a node reports of its network.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::size::{Mtu, Network, PerNetwork};
use crate::kinds::mtu::operator::OvnkubeConfig;

/// The layers are in order from the wire up to the pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Layer {
    Nic,
    Bond,
    Vlan,
    /// A gateway is the host's port on the Open vSwitch bridge that holds its uplink, such as br-ex.
    Gateway,
    Tunnel,
    /// This layer is the pods' bridge, or the host's port on it.
    Bridge,
    Pod,
    /// A newer agent has reported a layer that this release does not know.
    #[serde(other)]
    Unknown,
}

impl Layer {
    pub fn network(self) -> Network {
        match self {
            Self::Nic | Self::Bond | Self::Vlan | Self::Gateway | Self::Unknown => Network::Machine,
            Self::Tunnel | Self::Bridge | Self::Pod => Network::Overlay,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Interface {
    pub name: String,
    pub layer: Layer,
    pub mtu: u32,
    /// Some drivers state no limit.
    pub max_mtu: Option<u32>,
    /// The link's MTU may not go below this floor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub floor: Option<Floor>,
    /// This is set for a NIC whose driver resets it on an MTU change, or is not known not to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset: Option<Reset>,
}

impl Interface {
    pub fn target(&self, mtu: Mtu) -> u32 {
        self.floor.as_ref().map_or(0, |floor| floor.mtu).max(mtu.get())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Floor {
    pub mtu: u32,
    /// This other link sits on the interface. If there is none, the interface already had room to spare beneath its
    /// VLAN.
    pub needed_by: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Reset {
    pub driver: String,
    /// The reset is uncertain if Sluice knows nothing about the driver.
    pub is_certain: bool,
    /// Another member of the NIC's bond has a carrier.
    pub has_spare: bool,
}

/// An owner is something other than Sluice that gives a link its MTU at boot.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Owner {
    pub what: String,
    pub link: String,
    /// An owner may state no MTU that Sluice can read.
    pub mtu: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OvnFacts {
    /// The configuration comes from ovnkube's file. There is none while ovnkube is not running.
    pub config: Option<OvnkubeConfig>,
}

/// These facts describe a node's network as the kernel shows it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NetworkFacts {
    pub interfaces: Vec<Interface>,
    /// This counts the pods at each MTU. A pod whose two veth ends differ counts under both.
    pub pods: Vec<PodCount>,
    /// This counts the pods on each of OVN's secondary and user-defined networks, with the smallest MTU among them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub secondary_networks: BTreeMap<String, PodCount>,
    /// Each network has at most one address of each family.
    pub addresses: PerNetwork<Vec<IpAddr>>,
    /// These are the machine network's further addresses, such as a VIP that the node holds now.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_addresses: Vec<IpAddr>,
    /// The tunnel adds this many bytes to a packet.
    pub overhead: u32,
    /// Routes are clamped to these sizes. The map is empty while no clamp is on.
    pub clamp: PerNetwork<u32>,
    /// These routing tables lead through the interfaces, and bypass the clamp.
    pub other_tables: BTreeSet<u32>,
    /// This is set where the overlay is OVN-Kubernetes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ovn: Option<OvnFacts>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub owners: Vec<Owner>,
    /// This counts, by kind, the things that keep their own MTU.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub untouched: BTreeMap<String, usize>,
    /// The last change left these MTUs. They are reported for as long as the node has to keep them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub left_at: PerNetwork<Mtu>,
    /// This says why the node's MTU cannot be changed.
    pub problem: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodCount {
    pub mtu: u32,
    pub count: usize,
}

impl fmt::Display for PodCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod veths ({})", self.count)
    }
}

impl NetworkFacts {
    pub fn links_of(&self, network: Network) -> impl Iterator<Item = &Interface> {
        self.interfaces.iter().filter(move |interface| interface.layer.network() == network)
    }

    /// Returns the link that gives the network its size: the one with the node's address, or the overlay's lowest.
    pub fn main_link(&self, network: Network) -> Option<&Interface> {
        match network {
            Network::Machine => self.links_of(network).last(),
            Network::Overlay => self.links_of(network).next(),
        }
    }

    pub fn mtu(&self, network: Network) -> Option<u32> {
        self.main_link(network).map(|interface| interface.mtu)
    }

    /// Returns every MTU that is found on the network, pods included.
    pub fn sizes(&self, network: Network) -> impl Iterator<Item = u32> {
        let pods = self.pods.iter().filter(move |_| network == Network::Overlay).map(|pods| pods.mtu);
        self.links_of(network).map(|interface| interface.mtu).chain(pods)
    }

    /// Says whether the node's own links are at `to`, whatever MTU a new pod may have.
    pub fn links_at(&self, to: &PerNetwork<Mtu>) -> bool {
        to.iter().all(|(network, mtu)| self.links_of(*network).all(|link| link.mtu == link.target(*mtu)))
    }

    /// Says whether a change to `to` would have nothing to do here.
    pub fn settled_at(&self, to: &PerNetwork<Mtu>) -> bool {
        self.clamp.is_empty() && self.departures_from(to).next().is_none()
    }

    /// Describes each link, or group of pods, that is not at `to`.
    fn departures_from(&self, to: &PerNetwork<Mtu>) -> impl Iterator<Item = String> {
        let links = self.interfaces.iter().filter_map(|link| {
            Some((&link.name as &dyn fmt::Display, link.mtu, link.target(*to.get(&link.layer.network())?)))
        });
        let overlay = to.get(&Network::Overlay);
        let pods =
            self.pods.iter().filter_map(move |it| Some((it as &dyn fmt::Display, it.mtu, overlay?.get())));
        let differing = links.chain(pods).filter(|(_, found, wanted)| found != wanted);
        differing.map(|(what, found, wanted)| format!("{what} at {found}, not {wanted}"))
    }

    pub fn shrinks_to(&self, to: &PerNetwork<Mtu>) -> bool {
        to.iter().any(|(on, mtu)| self.mtu(*on) > Some(mtu.get()))
    }

    /// Describes how the node has moved from what the last change left.
    pub fn drift(&self) -> Vec<String> {
        self.departures_from(&self.left_at).collect()
    }
}

crate::wire::display_as_json!(Layer);
