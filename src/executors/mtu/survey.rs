//! Reads the host's network at one moment, as the kernel and Open vSwitch show it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow};
use netlink_packet_route::link::InfoKind;
use netlink_packet_route::route::RouteMessage;
use sluice_api::kinds::mtu::{Layer, Network};
use sluice_host::netlink::{self, Address, Link, MAIN_TABLE, Netlink};
use sluice_host::ovs::{self, DATAPATHS, Switch};

use crate::environment::NetworkConfig;

/// This link is the host's port on OVN-Kubernetes' default network.
pub const MANAGEMENT_PORT: &str = "ovn-k8s-mp0";

/// A pod is seen as a veth from the overlay's bridge into another namespace. It has one for each of OVN's networks.
pub struct Pod<'a> {
    pub port: &'a Link,
    /// A port of a secondary or user-defined network names its network.
    pub network: Option<&'a str>,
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

    /// Lists the pods' ports on the default network.
    pub fn pods<'a>(&'a self, stack: &Stack) -> Result<Vec<Pod<'a>>> {
        Ok(self.pods_on_any_network(stack)?.into_iter().filter(|pod| pod.network.is_none()).collect())
    }

    /// The ports of one pod are next to each other in the list.
    pub fn pods_on_any_network<'a>(&'a self, stack: &Stack) -> Result<Vec<Pod<'a>>> {
        let switch = self.switch()?;
        let on_overlay = |link: &&Link| {
            stack.iter().filter(|(layer, _)| *layer == Layer::Bridge).any(|(_, bridge)| {
                match switch.interface(&bridge.name).zip(switch.interface(&link.name)) {
                    Some((own, port)) => {
                        port.bridge == own.bridge && port.external_ids.contains_key("sandbox")
                    }
                    None => link.controller == Some(bridge.index),
                }
            })
        };
        let veths = self.links.iter().filter(|link| link.kind == Some(InfoKind::Veth)).filter(on_overlay);
        let mut by_namespace = BTreeMap::new();
        for port in veths {
            let Some((namespace, inner_index)) = port.parent_namespace.zip(port.parent) else { continue };
            let network =
                switch.interface(&port.name).and_then(|it| it.external_ids.get("k8s.ovn.org/network"));
            let network = network.map(String::as_str).filter(|name| *name != "default");
            by_namespace.insert((namespace, port.index), Pod { port, network, namespace, inner_index });
        }
        Ok(by_namespace.into_values().collect())
    }
}

pub fn is_ovn(stack: &Stack) -> bool {
    stack.iter().any(|(_, link)| link.name == MANAGEMENT_PORT)
}
