//! Finds the links that an MTU change moves, from the node's address down to the wire and up to the pods.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use netlink_packet_route::link::InfoKind;
use sluice_api::kinds::mtu::Layer;
use sluice_host::netlink::{self, Link};

use super::survey::{MANAGEMENT_PORT, Stack, Survey};
use crate::environment::NetworkConfig;

impl Survey {
    pub fn stack(&self, config: &NetworkConfig) -> Result<Stack<'_>> {
        let switch = self.switch()?;
        let named =
            |name: &String| self.link_by_name(name).with_context(|| format!("there is no interface {name}"));
        let overlay = match &config.overlay_interfaces {
            Some(names) => names.iter().map(named).collect::<Result<_>>()?,
            None if switch.interface(MANAGEMENT_PORT).is_some() => vec![named(&MANAGEMENT_PORT.into())?],
            None => self.detect_overlay()?,
        };
        let machine = match &config.machine_interface {
            Some(name) => named(name)?,
            None => self.detect_machine(&overlay)?,
        };
        let name = &machine.name;
        match (switch.interface(name), machine.controller.and_then(|index| self.link_by_index(index))) {
            (Some(port), _) if port.is_system() => {
                bail!("machine interface {name} is a port of {}", port.bridge)
            }
            (None, Some(controller)) => bail!("machine interface {name} is a port of {}", controller.name),
            _ => (),
        }
        let mut stack = self.down_from(machine)?;
        let above = stack.len();
        for link in overlay {
            stack.push(match (&link.tunnel, &link.kind) {
                (Some(_), _) => (Layer::Tunnel, link),
                (None, Some(InfoKind::Bridge)) => (Layer::Bridge, link),
                _ if link.name == MANAGEMENT_PORT => (Layer::Bridge, link),
                _ => bail!(
                    "overlay interface {} is not a VXLAN or Geneve tunnel, a Linux bridge or {MANAGEMENT_PORT}",
                    link.name
                ),
            });
        }
        stack[above..].sort_by_key(|(layer, _)| *layer);
        Ok(stack)
    }

    /// Returns the links beneath `link`, followed by `link` itself.
    fn down_from<'a>(&'a self, link: &'a Link) -> Result<Stack<'a>> {
        let name = &link.name;
        let internal = self.switch()?.interface(name).filter(|port| port.kind == "internal");
        let (layer, beneath) = match (internal, &link.kind) {
            (Some(port), _) => (Layer::Gateway, self.uplinks(&port.bridge)?),
            (None, None | Some(InfoKind::Veth | InfoKind::Tun)) => (Layer::Nic, Vec::new()),
            (None, Some(InfoKind::Bond)) => {
                (Layer::Bond, self.links.iter().filter(|it| it.controller == Some(link.index)).collect())
            }
            (None, Some(InfoKind::Vlan)) => {
                let parent = link.parent.filter(|_| link.parent_namespace.is_none());
                let parent = parent.and_then(|index| self.link_by_index(index));
                (Layer::Vlan, vec![parent.with_context(|| format!("VLAN {name} has its parent elsewhere"))?])
            }
            (None, Some(kind)) => {
                bail!("{name} is of kind {kind}, and only NICs, bonds, VLANs and Open vSwitch are supported")
            }
        };
        let mut stack = Stack::new();
        for lower in beneath {
            stack.append(&mut self.down_from(lower)?);
        }
        stack.push((layer, link));
        Ok(stack)
    }

    /// Returns the ports by which a bridge reaches the wire. Veths and taps count only if it has no other.
    fn uplinks(&self, bridge: &str) -> Result<Vec<&Link>> {
        let ports =
            || self.switch().into_iter().flat_map(|it| &it.interfaces).filter(|it| it.bridge == bridge);
        if let Some(port) =
            ports().find(|it| !it.is_system() && !["internal", "patch"].contains(&it.kind.as_str()))
        {
            bail!(
                "Open vSwitch bridge {bridge} has the {} port {}, which is not supported",
                port.kind,
                port.name
            );
        }
        let links = ports().filter(|port| port.is_system()).filter_map(|port| self.link_by_name(&port.name));
        let (virtual_ones, mut uplinks): (Vec<_>, Vec<_>) =
            links.partition(|link| matches!(link.kind, Some(InfoKind::Veth | InfoKind::Tun)));
        if uplinks.is_empty() && virtual_ones.len() == 1 {
            uplinks = virtual_ones;
        }
        ensure!(
            !uplinks.is_empty(),
            "Open vSwitch bridge {bridge} has no NIC, bond or VLAN of its own, and one behind a patch port is not supported"
        );
        uplinks.sort_by_key(|link| link.index);
        Ok(uplinks)
    }

    fn detect_overlay(&self) -> Result<Vec<&Link>> {
        let ports = &self.switch()?.interfaces;
        if let Some(bridge) = ports.iter().find(|port| port.tunnel_port().is_some()).map(|port| &port.bridge)
        {
            // OVN can make its tunnels before ovnkube has attached the host or any pod to them.
            let own = self.link_by_name(bridge).map(|link| link.index);
            let mut others = ports.iter().filter(|port| port.bridge == *bridge && port.name != *bridge);
            ensure!(
                others.all(|port| port.tunnel_port().is_some() || port.kind == "patch")
                    && self.addresses.iter().all(|address| Some(address.link) != own),
                "Open vSwitch bridge {bridge} has an overlay, but not one of OVN-Kubernetes"
            );
            return Ok(Vec::new());
        }
        let tunnels: Vec<&Link> = self.links.iter().filter(|link| link.tunnel.is_some()).collect();
        let tunnel = match tunnels[..] {
            [] => return Ok(Vec::new()),
            [only] => only,
            [a, b, ..] => bail!("both {} and {} are tunnels; set network.overlay_interfaces", a.name, b.name),
        };
        if let Some(controller) = tunnel.controller.and_then(|index| self.link_by_index(index)) {
            let (tunnel_name, name) = (&tunnel.name, &controller.name);
            ensure!(
                controller.kind == Some(InfoKind::Bridge),
                "tunnel {tunnel_name} belongs to {name}, and only Linux bridges are supported"
            );
            return Ok(vec![tunnel, controller]);
        }
        // In a routed overlay, the pods' bridge has the subnet most like those that lie beyond the tunnel.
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

    /// Picks the link that carries the tunnel, else that of the best default route, else the only one with an address.
    fn detect_machine(&self, overlay: &[&Link]) -> Result<&Link> {
        let holder =
            |ip: Option<IpAddr>| self.addresses.iter().find(|it| Some(it.ip) == ip).map(|it| it.link);
        let mut tunnels = overlay.iter().filter_map(|link| link.tunnel.as_ref());
        let under_tunnel = tunnels
            .find_map(|tunnel| tunnel.underlay.or(holder(tunnel.local)))
            .or(holder(self.switch()?.encap_ip));
        let defaults = self.main_routes().filter(|route| route.header.destination_prefix_length == 0);
        let by_default = defaults
            .min_by_key(|route| netlink::priority_of(route))
            .and_then(|route| netlink::links_of(route).next());
        let mut addressed: BTreeSet<u32> = self.addresses.iter().map(|address| address.link).collect();
        addressed.retain(|index| overlay.iter().all(|link| link.index != *index));
        let only = addressed.first().copied().filter(|_| addressed.len() == 1);
        let found = under_tunnel.or(by_default).or(only).and_then(|index| self.link_by_index(index));
        found.context("the machine interface is not evident; set network.machine_interface")
    }
}

fn shared_bits(a: IpAddr, b: IpAddr) -> u32 {
    match (a, b) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => 0,
    }
}
