//! Reads the host's network at one moment, as the kernel and Open vSwitch show it.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use netlink_packet_route::link::InfoKind;
use netlink_packet_route::route::RouteMessage;
use sluice_api::kinds::mtu::{Layer, Network};
use sluice_host::netlink::{self, Address, Link, MAIN_TABLE, Netlink};
use sluice_host::ovs::{self, DATAPATHS, Switch};

use crate::environment::NetworkConfig;

/// This link is the host's port on OVN-Kubernetes' default network.
pub const MANAGEMENT_PORT: &str = "ovn-k8s-mp0";

/// A pod is seen as a veth from the overlay's bridge into another namespace.
pub struct Pod<'a> {
    pub port: &'a Link,
    pub namespace: i32,
    pub inner_index: u32,
}

pub struct Survey {
    pub links: Vec<Link>,
    pub addresses: Vec<Address>,
    pub routes: Vec<RouteMessage>,
    /// A host with no Open vSwitch has an empty switch. An error is kept for later, since the clamp can do without it.
    switch: Result<Switch>,
}

/// A stack holds the links that an MTU change moves, from the wire up.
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

    pub fn link_by_name(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    pub fn link_by_index(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn main_routes(&self) -> impl Iterator<Item = &RouteMessage> {
        self.routes.iter().filter(|route| netlink::table_of(route) == MAIN_TABLE)
    }

    /// Returns the UDP port of every tunnel on the host, whether or not it is the overlay's.
    pub fn tunnel_ports(&self) -> BTreeSet<u16> {
        let of_switch =
            self.switch.iter().flat_map(|it| &it.interfaces).filter_map(ovs::Interface::tunnel_port);
        self.links.iter().filter_map(|link| Some(link.tunnel.as_ref()?.port)).chain(of_switch).collect()
    }

    /// Returns the VLANs and similar links that sit on a machine link of the stack, and are not in the stack.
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
