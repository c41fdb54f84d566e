//! Defines what the journal records of an MTU change.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use sluice_api::kinds::mtu::{Interface, Mtu, Network, PerNetwork};
use sluice_api::name::RolloutId;

/// The record says how the network is to be, and is written before anything is touched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct MtuRecord {
    pub rollout: RolloutId,
    pub to: PerNetwork<Mtu>,
    pub clamp: PerNetwork<u32>,
    #[serde(rename = "stage")]
    pub clamp_state: ClampState,
    pub links: ResizeState,
    /// Until this is set, the overlay is in the same state as the machine's links.
    #[serde(default)]
    pub overlay_links: Option<ResizeState>,
    pub original: OriginalNetwork,
    /// The change is over, and its sizes are no longer the cluster's setting.
    #[serde(default)]
    pub is_forgotten: bool,
    /// Pods' ports on these secondary and user-defined networks change with the overlay.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub overlay_networks: BTreeSet<String>,
}

impl MtuRecord {
    pub fn links_of(&self, network: Network) -> ResizeState {
        self.overlay_links.filter(|_| network == Network::Overlay).unwrap_or(self.links)
    }

    /// Says whether a pod's port on the network changes with the overlay. The default network has no name.
    pub fn covers(&self, network: Option<&str>) -> bool {
        network.is_none_or(|name| self.overlay_networks.contains(name))
    }

    pub fn set_links(&mut self, network: Network, links: ResizeState) {
        self.overlay_links = Some(self.links_of(Network::Overlay));
        match network {
            Network::Machine => self.links = links,
            Network::Overlay => self.overlay_links = Some(links),
        }
    }

    /// Returns the MTUs that this change has left for the node to keep, once it is finished.
    pub fn left(&self) -> PerNetwork<Mtu> {
        let mut left = self.to.clone();
        left.retain(|on, _| {
            self.clamp_state == ClampState::Released
                && !self.is_forgotten
                && self.links_of(*on) == ResizeState::Resized
        });
        left
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClampState {
    Clamped,
    Releasing,
    Released,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ResizeState {
    Untouched,
    Resized,
    Restored,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OriginalNetwork {
    pub interfaces: Vec<Interface>,
    /// Most pods had this MTU.
    pub pods: Option<u32>,
    /// These pods had another MTU. Each is known by the name of its veth on the host.
    pub odd_pods: BTreeMap<String, u32>,
    /// The journal had this `pod_mtu` before the change.
    pub pod_mtu: Option<u32>,
    /// These other links of the host sit on links that the change moves.
    #[serde(default)]
    pub siblings: BTreeMap<String, u32>,
    /// NetworkManager's profiles for the links and their siblings had these MTUs, by UUID. A profile with 0 stated
    /// none.
    #[serde(default)]
    pub profiles: BTreeMap<String, u32>,
    /// These NICs had a carrier.
    #[serde(default)]
    pub live: BTreeSet<String>,
    #[serde(default)]
    pub is_ovn: bool,
    /// The machine had these MTUs before earlier changes. A host that saved none of the changes boots with the oldest.
    #[serde(default)]
    pub older_sizes: BTreeSet<u32>,
}

impl OriginalNetwork {
    /// Returns the link that holds the node's address.
    pub fn top(&self) -> Option<&Interface> {
        self.interfaces.iter().rfind(|link| link.layer.network() == Network::Machine)
    }

    pub fn past_sizes(&self) -> BTreeSet<u32> {
        self.older_sizes.iter().copied().chain(self.top().map(|link| link.mtu)).collect()
    }
}
