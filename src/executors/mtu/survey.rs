//! The host's network at one moment, as the kernel and Open vSwitch show it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use netlink_packet_route::link::InfoKind;
use netlink_packet_route::route::RouteMessage;
use sluice_api::kinds::mtu::{Interface, Layer, Network};
use sluice_host::netlink::{self, Address, Link, MAIN_TABLE, Netlink};
use sluice_host::ovs::{self, DATAPATHS, Switch};

/// The host's port on OVN-Kubernetes' default network.
pub const MANAGEMENT_PORT: &str = "ovn-k8s-mp0";

/// An interface that is left out is detected.
#[derive(Debug, Clone)]
pub struct NetworkConfig {
    pub root: PathBuf,
    pub machine_interface: Option<String>,
    pub overlay_interfaces: Option<Vec<String>>,
    /// Where the container runtime pins pods' network namespaces.
    pub pod_namespace_dirs: Vec<PathBuf>,
}

impl NetworkConfig {
    /// Keeps to the interfaces that a change began with, however routes move meanwhile.
    pub(super) fn pinned_to(&self, interfaces: &[Interface]) -> Self {
        let names = |network| {
            interfaces
                .iter()
                .filter(move |link| link.layer.network() == network)
                .map(|link| link.name.clone())
        };
        Self {
            machine_interface: names(Network::Machine).next_back(),
            overlay_interfaces: Some(names(Network::Overlay).collect()),
            ..self.clone()
        }
    }
}

/// A veth from the overlay's bridge into another namespace.
pub struct Pod<'a> {
    pub port: &'a Link,
    pub namespace: i32,
    pub inner_index: u32,
}

pub struct Survey {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub routes: Vec<RouteMessage>,
    /// Empty on a host with no bridge of Open vSwitch. Without an answer from it, the host can still be clamped.
    switch: Result<Switch>,
}

/// The links that an MTU change moves, from the wire up.
pub type Stack<'a> = Vec<(Layer, &'a Link)>;

/// A port of a secondary or user-defined network names its network.
fn is_primary_pod(port: &ovs::Interface) -> bool {
    port.external_ids.contains_key("sandbox")
        && port.external_ids.get("k8s.ovn.org/network").is_none_or(|network| network == "default")
}

impl Survey {
    pub async fn take(host: &Netlink, config: &NetworkConfig) -> Result<Self> {
        let links = host.links().await?;
        let switch = match links.iter().any(|link| DATAPATHS.contains(&link.name.as_str())) {
            true => Switch::read(&config.root).await,
            false => Ok(Switch::default()),
        };
        Ok(Self { links, addresses: host.addresses().await?, routes: host.routes().await?, switch })
    }

    pub fn switch(&self) -> Result<&Switch> {
        self.switch.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    pub fn named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn numbered(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn main_routes(&self) -> impl Iterator<Item = &RouteMessage> {
        self.routes.iter().filter(|route| netlink::table_of(route) == MAIN_TABLE)
    }

    /// The UDP ports of every tunnel here, the overlay's or not.
    pub fn tunnel_ports(&self) -> BTreeSet<u16> {
        let of_switch =
            self.switch.iter().flat_map(|it| &it.interfaces).filter_map(ovs::Interface::tunnel_port);
        self.links.iter().filter_map(|link| Some(link.tunnel.as_ref()?.port)).chain(of_switch).collect()
    }

    /// VLANs and the like that sit on a machine link of the stack, and are no part of it.
    pub fn siblings<'a>(&'a self, stack: &Stack) -> impl Iterator<Item = &'a Link> {
        let has =
            |index: u32| stack.iter().any(|(on, it)| on.network() == Network::Machine && it.index == index);
        let siblings = self.links.iter().filter(|link| {
            link.parent.is_some_and(has)
                && link.parent_namespace.is_none()
                && link.kind != Some(InfoKind::Veth)
                && stack.iter().all(|(_, own)| own.index != link.index)
        });
        Vec::from_iter(siblings).into_iter()
    }

    pub fn pods<'a>(&'a self, stack: &Stack) -> Result<Vec<Pod<'a>>> {
        let switch = self.switch()?;
        let on_overlay = |link: &&Link| {
            stack.iter().filter(|(layer, _)| *layer == Layer::Bridge).any(|(_, bridge)| {
                match switch.interface(&bridge.name).zip(switch.interface(&link.name)) {
                    Some((own, port)) => port.bridge == own.bridge && is_primary_pod(port),
                    None => link.controller == Some(bridge.index),
                }
            })
        };
        let veths = self.links.iter().filter(|link| link.kind == Some(InfoKind::Veth)).filter(on_overlay);
        Ok(veths
            .filter_map(|port| {
                Some(Pod { port, namespace: port.parent_namespace?, inner_index: port.parent? })
            })
            .collect())
    }
}

pub fn is_ovn(stack: &Stack) -> bool {
    stack.iter().any(|(_, link)| link.name == MANAGEMENT_PORT)
}
