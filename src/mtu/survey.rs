//! Finds a node's machine interface, its overlay, and the pods on that overlay.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use netlink_packet_route::link::InfoKind;
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteType};

use super::clamp;
use crate::host::netlink::{self, Address, LOCAL_TABLE, Link, MAIN_TABLE, Netlink};
use crate::model::mtu::{Interface, Layer, Network, NetworkFacts, PodCount};

/// An interface that is left out is detected.
#[derive(Debug, Clone)]
pub struct NetworkConfig {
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
            machine_interface: names(Network::Machine).next(),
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

/// The host's network at one moment.
pub struct Survey {
    links: Vec<Link>,
    addresses: Vec<Address>,
    pub routes: Vec<RouteMessage>,
}

/// The links that an MTU change moves, from the wire up.
pub type Stack<'a> = Vec<(Layer, &'a Link)>;

impl Survey {
    pub async fn take(host: &Netlink) -> Result<Self> {
        Ok(Self {
            links: host.links().await?,
            addresses: host.addresses().await?,
            routes: host.routes().await?,
        })
    }

    pub fn named(&self, name: &str) -> Option<&Link> {
        self.links.iter().find(|link| link.name == name)
    }

    fn numbered(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    fn main_routes(&self) -> impl Iterator<Item = &RouteMessage> {
        self.routes.iter().filter(|route| netlink::table_of(route) == MAIN_TABLE)
    }

    /// The UDP ports of every tunnel here, the overlay's or not.
    pub fn tunnel_ports(&self) -> BTreeSet<u16> {
        self.links.iter().filter_map(|link| Some(link.tunnel.as_ref()?.port)).collect()
    }

    pub fn stack(&self, config: &NetworkConfig) -> Result<Stack<'_>> {
        let named = |name: &String| self.named(name).with_context(|| format!("there is no interface {name}"));
        let overlay = match &config.overlay_interfaces {
            Some(names) => names.iter().map(named).collect::<Result<_>>()?,
            None => self.detect_overlay()?,
        };
        let machine = match &config.machine_interface {
            Some(name) => named(name)?,
            None => self.detect_machine(&overlay)?,
        };
        self.check_supported(machine)?;
        let mut stack = vec![(Layer::Nic, machine)];
        for link in overlay {
            stack.push(match (&link.tunnel, &link.kind) {
                (Some(_), _) => (Layer::Tunnel, link),
                (None, Some(InfoKind::Bridge)) => (Layer::Bridge, link),
                _ => bail!(
                    "overlay interface {} is not a VXLAN or Geneve tunnel, nor a Linux bridge",
                    link.name
                ),
            });
        }
        stack.sort_by_key(|(layer, _)| *layer);
        Ok(stack)
    }

    /// Setting one link is enough only where nothing else sits above or beneath it. A bond sets its own members.
    fn check_supported(&self, machine: &Link) -> Result<()> {
        let name = &machine.name;
        if let Some(kind) = machine
            .kind
            .as_ref()
            .filter(|kind| !matches!(kind, InfoKind::Veth | InfoKind::Bond | InfoKind::Tun))
        {
            bail!("machine interface {name} is of kind {kind}, and only a NIC or a bond is supported");
        }
        if let Some(controller) = machine.controller.and_then(|index| self.numbered(index)) {
            bail!("machine interface {name} is a port of {}", controller.name);
        }
        let is_above = |link: &&Link| link.parent == Some(machine.index) && link.parent_namespace.is_none();
        if let Some(above) = self.links.iter().filter(|link| link.kind != Some(InfoKind::Veth)).find(is_above)
        {
            bail!("{} sits on machine interface {name}, and would be resized with it", above.name);
        }
        Ok(())
    }

    fn detect_overlay(&self) -> Result<Vec<&Link>> {
        let tunnels: Vec<&Link> = self.links.iter().filter(|link| link.tunnel.is_some()).collect();
        let tunnel = match tunnels[..] {
            [] => return Ok(Vec::new()),
            [only] => only,
            [a, b, ..] => bail!("both {} and {} are tunnels; set network.overlay_interfaces", a.name, b.name),
        };
        if let Some(controller) = tunnel.controller.and_then(|index| self.numbered(index)) {
            let (tunnel_name, name) = (&tunnel.name, &controller.name);
            ensure!(
                controller.kind == Some(InfoKind::Bridge),
                "tunnel {tunnel_name} belongs to {name}, and only Linux bridges are supported"
            );
            return Ok(vec![tunnel, controller]);
        }
        // A routed overlay: the pods' bridge has the subnet most like those that lie beyond the tunnel.
        let beyond =
            self.main_routes().filter(|route| netlink::links_of(route).any(|link| link == tunnel.index));
        let beyond: Vec<IpAddr> = beyond.filter_map(netlink::destination_of).collect();
        let likeness = |bridge: &Link| {
            let own = self.addresses.iter().filter(|address| address.link == bridge.index);
            own.flat_map(|own| beyond.iter().map(|far| shared_bits(own.ip, *far))).max().unwrap_or(0)
        };
        let bridges = self.links.iter().filter(|link| link.kind == Some(InfoKind::Bridge));
        let mut bridges: Vec<(u32, &Link)> = bridges.map(|bridge| (likeness(bridge), bridge)).collect();
        bridges.sort_by_key(|(likeness, _)| std::cmp::Reverse(*likeness));
        match bridges[..] {
            [] => Ok(vec![tunnel]),
            [(_, only)] => Ok(vec![tunnel, only]),
            [(best, bridge), (next, _), ..] if best > next => Ok(vec![tunnel, bridge]),
            [(_, a), (_, b), ..] => {
                bail!("either {} or {} may hold the pods; set network.overlay_interfaces", a.name, b.name)
            }
        }
    }

    /// The link that carries the tunnel, else that of the best default route, else the only one with an address.
    fn detect_machine(&self, overlay: &[&Link]) -> Result<&Link> {
        let under_tunnel = overlay.iter().filter_map(|link| link.tunnel.as_ref()).find_map(|tunnel| {
            tunnel.underlay.or(self.addresses.iter().find(|it| Some(it.ip) == tunnel.local).map(|it| it.link))
        });
        let metric = |route: &RouteMessage| {
            route
                .attributes
                .iter()
                .find_map(|it| if let RouteAttribute::Priority(metric) = it { Some(*metric) } else { None })
        };
        let defaults = self.main_routes().filter(|route| route.header.destination_prefix_length == 0);
        let by_default =
            defaults.min_by_key(|route| metric(route)).and_then(|route| netlink::links_of(route).next());
        let mut addressed: BTreeSet<u32> = self.addresses.iter().map(|address| address.link).collect();
        addressed.retain(|index| overlay.iter().all(|link| link.index != *index));
        let only = addressed.first().copied().filter(|_| addressed.len() == 1);
        let found = under_tunnel.or(by_default).or(only).and_then(|index| self.numbered(index));
        found.context("the machine interface is not evident; set network.machine_interface")
    }

    pub fn pods<'a>(&'a self, stack: &Stack) -> Vec<Pod<'a>> {
        let on_overlay = |link: &&Link| {
            stack
                .iter()
                .any(|(layer, bridge)| *layer == Layer::Bridge && link.controller == Some(bridge.index))
        };
        let veths = self.links.iter().filter(|link| link.kind == Some(InfoKind::Veth)).filter(on_overlay);
        veths
            .filter_map(|port| {
                Some(Pod { port, namespace: port.parent_namespace?, inner_index: port.parent? })
            })
            .collect()
    }

    /// One address a family. One with a subnet is preferred to a lone one, which may be a VIP that moves.
    fn addresses_on(&self, stack: &Stack, network: Network) -> Vec<IpAddr> {
        let links = stack.iter().rev().filter(|(layer, _)| layer.network() == network);
        let mut all: Vec<&Address> = links
            .flat_map(|(_, link)| self.addresses.iter().filter(|address| address.link == link.index))
            .collect();
        all.retain(|address| !matches!(address.ip, IpAddr::V4(ip) if ip.is_link_local()));
        all.sort_by_key(|address| {
            (address.ip.is_ipv6(), address.prefix == if address.ip.is_ipv6() { 128 } else { 32 })
        });
        all.dedup_by_key(|address| address.ip.is_ipv6());
        all.iter().map(|address| address.ip).collect()
    }

    fn other_tables(&self, stack: &Stack) -> BTreeSet<u32> {
        let is_moved = |index| stack.iter().any(|(_, link)| link.index == index);
        let routes = self.routes.iter().filter(|route| {
            route.header.kind == RouteType::Unicast && netlink::links_of(route).any(is_moved)
        });
        routes
            .map(netlink::table_of)
            .filter(|table| ![MAIN_TABLE, LOCAL_TABLE, clamp::TABLE].contains(table))
            .collect()
    }

    pub async fn facts(&self, host: &Netlink, stack: &Stack<'_>) -> NetworkFacts {
        let mut pods: BTreeMap<u32, usize> = BTreeMap::new();
        for pod in self.pods(stack) {
            // A pod that cannot be read is one being deleted.
            let Ok(inner) = host.link(pod.inner_index, Some(pod.namespace)).await else { continue };
            for mtu in BTreeSet::from([pod.port.mtu, inner.mtu]) {
                *pods.entry(mtu).or_default() += 1;
            }
        }
        let interface = |(layer, link): &(Layer, &Link)| Interface {
            name: link.name.clone(),
            layer: *layer,
            mtu: link.mtu,
            max_mtu: link.max_mtu,
        };
        NetworkFacts {
            interfaces: stack.iter().map(interface).collect(),
            pods: pods.into_iter().map(|(mtu, count)| PodCount { mtu, count }).collect(),
            addresses: [Network::Machine, Network::Overlay]
                .map(|on| (on, self.addresses_on(stack, on)))
                .into(),
            overhead: stack.iter().filter_map(|(_, link)| overhead(link)).max().unwrap_or(0),
            other_tables: self.other_tables(stack),
            ..NetworkFacts::default()
        }
    }
}

fn overhead(link: &Link) -> Option<u32> {
    Some(match (&link.kind, link.tunnel.as_ref()?.over_ipv6) {
        // What OpenShift reserves, since Geneve's options vary in length.
        (Some(InfoKind::Geneve), _) => 100,
        (_, true) => 70,
        (_, false) => 50,
    })
}

fn shared_bits(a: IpAddr, b: IpAddr) -> u32 {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => 0,
    }
}
