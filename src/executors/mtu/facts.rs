//! Works out what a node reports of its network.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use netlink_packet_route::link::InfoKind;
use sluice_api::kinds::mtu::{Floor, Interface, Layer, Network, NetworkFacts, OvnFacts, PodCount, Reset};
use sluice_host::netlink::{Address, Link, Netlink};
use sluice_host::ovnkube::Ovnkube;

use super::clamp;
use super::survey::{self, MANAGEMENT_PORT, Pod, Stack, Survey};

/// OpenShift reserves this many bytes for Geneve, whose options vary in length.
const GENEVE: u32 = 100;
const IPSEC: u32 = 46;

const KEEPS_ITS_CARRIER: [&str; 2] = ["virtio_net", "ena"];
const RESETS: [&str; 5] = ["ice", "i40e", "ixgbe", "igb", "e1000e"];

/// This sums up the links inside pods.
#[derive(Default)]
struct PodLinks {
    sizes: BTreeMap<u32, usize>,
    untouched: BTreeMap<String, usize>,
    /// These pod links sit on the host's link with the given index, and need that much of it.
    on_host: Vec<(u32, Floor)>,
}

impl PodLinks {
    /// `on_ovn` holds all the pod's ports on the overlay's bridge, which are counted by their networks.
    fn add(&mut self, port: &Link, inner: &Link, all: &[Link], on_ovn: &[Pod]) {
        for mtu in BTreeSet::from([port.mtu, inner.mtu]) {
            *self.sizes.entry(mtu).or_default() += 1;
        }
        let is_on_ovn = |link: &Link| on_ovn.iter().any(|pod| pod.inner_index == link.index);
        let others = || all.iter().filter(|link| !is_on_ovn(link) && link.is_live && link.name != "lo");
        let has_guest = others().any(|link| link.kind == Some(InfoKind::Tun) && link.name.starts_with("tap"));
        let kinds = others().map(|link| match link.kind {
            _ if has_guest => "pods with a VM guest",
            None => "pods with an SR-IOV or other device",
            Some(_) => "pods on a secondary network",
        });
        for kind in BTreeSet::from_iter(kinds) {
            *self.untouched.entry(kind.into()).or_default() += 1;
        }
        let on_host =
            others().filter(|it| it.parent_namespace == inner.parent_namespace && it.kind != inner.kind);
        self.on_host.extend(on_host.filter_map(|link| {
            let needed_by = Some(format!("{} of the pod on {}", link.name, port.name));
            Some((link.parent?, Floor { mtu: link.mtu, needed_by }))
        }));
    }
}

impl Survey {
    pub async fn facts(&self, host: &Netlink, stack: &Stack<'_>, root: &Path) -> Result<NetworkFacts> {
        let (mut pod_links, mut secondary_networks) = (PodLinks::default(), BTreeMap::new());
        let pods = self.pods_on_any_network(stack)?;
        for (name, mtu) in pods.iter().filter_map(|pod| Some((pod.network?, pod.port.mtu))) {
            let pods = secondary_networks.entry(name.to_owned()).or_insert(PodCount { mtu, count: 0 });
            *pods = PodCount { mtu: pods.mtu.min(mtu), count: pods.count + 1 };
        }
        for ports in pods.chunk_by(|a, b| a.namespace == b.namespace) {
            let Some(pod) = ports.iter().find(|pod| pod.network.is_none()) else { continue };
            // A pod that cannot be read is one being deleted.
            let Ok(links) = host.links_in(pod.namespace).await else { continue };
            if let Some(inner) = links.iter().find(|link| link.index == pod.inner_index) {
                pod_links.add(pod.port, inner, &links, ports);
            }
        }
        let PodLinks { sizes, mut untouched, on_host: mut needs } = pod_links;
        for link in self.siblings(stack) {
            needs.extend(
                link.parent.map(|on| (on, Floor { mtu: link.mtu, needed_by: Some(link.name.clone()) })),
            );
            untouched.insert(format!("hosts' link {}", link.name), 1);
        }
        let switch = self.switch()?;
        for port in switch.interfaces.iter().filter(|port| port.name != MANAGEMENT_PORT) {
            if port.name.starts_with("ovn-k8s-mp") || port.name == "br-ex1" {
                untouched.insert(format!("hosts' secondary network {}", port.name), 1);
            }
        }

        let is_ovn = survey::is_ovn(stack);
        let ipsec = if switch.interfaces.iter().any(|port| port.has_ipsec()) { IPSEC } else { 0 };
        let of_links = stack.iter().filter_map(|(_, link)| overhead(link)).max().unwrap_or(0);
        let is_moved = |index| stack.iter().any(|(_, link)| link.index == index);
        let interface = |(at, (layer, link)): (usize, &(Layer, &Link))| Interface {
            name: link.name.clone(),
            layer: *layer,
            mtu: link.mtu,
            max_mtu: link.max_mtu,
            floor: floor(stack, at, &needs),
            reset: reset(stack, link, root).filter(|_| *layer == Layer::Nic),
        };
        let main = self.addresses_on(stack, Network::Machine);
        let others = self.all_addresses_on(stack, Network::Machine).into_iter().map(|address| address.ip);
        Ok(NetworkFacts {
            other_addresses: others.filter(|ip| !main.contains(ip)).collect(),
            interfaces: stack.iter().enumerate().map(interface).collect(),
            pods: sizes.into_iter().map(|(mtu, count)| PodCount { mtu, count }).collect(),
            addresses: [Network::Machine, Network::Overlay]
                .map(|on| (on, self.addresses_on(stack, on)))
                .into(),
            overhead: if is_ovn { GENEVE + ipsec } else { of_links },
            other_tables: clamp::tables_out_of_reach(host, &self.routes, is_moved).await?,
            ovn: is_ovn.then(|| OvnFacts { config: Ovnkube::find().and_then(|it| it.config().ok()) }),
            secondary_networks,
            untouched,
            ..NetworkFacts::default()
        })
    }

    fn all_addresses_on(&self, stack: &Stack, network: Network) -> Vec<&Address> {
        let links = stack.iter().rev().filter(|(layer, _)| layer.network() == network);
        let all =
            links.flat_map(|(_, link)| self.addresses.iter().filter(|address| address.link == link.index));
        all.filter(|address| !matches!(address.ip, IpAddr::V4(ip) if ip.is_link_local())).collect()
    }

    /// Picks one address of each family. One with a real subnet is preferred, since the others are VIPs that move, or
    /// OVN's masquerade address, which every node has.
    fn addresses_on(&self, stack: &Stack, network: Network) -> Vec<IpAddr> {
        let mut all = self.all_addresses_on(stack, network);
        let encap_ip = self.switch().ok().and_then(|switch| switch.encap_ip);
        all.sort_by_key(|address| {
            (
                address.ip.is_ipv6(),
                Some(address.ip) != encap_ip,
                match (address.ip, address.prefix) {
                    (IpAddr::V4(_), 32) | (IpAddr::V6(_), 128) => 1,
                    (IpAddr::V6(_), 65..) => 2,
                    _ => 0,
                },
            )
        });
        all.dedup_by_key(|address| address.ip.is_ipv6());
        all.iter().map(|address| address.ip).collect()
    }
}

/// Returns the largest MTU that anything else needs of the link at `at`, or of a link that it carries. Room to spare
/// beneath a VLAN is kept too, since shrinking a NIC can reset it.
fn floor(stack: &Stack, at: usize, needs: &[(u32, Floor)]) -> Option<Floor> {
    let (layer, link) = stack.get(at)?;
    let is_above = |(on, other): &(Layer, &Link)| match on {
        Layer::Bond => link.controller == Some(other.index),
        Layer::Vlan => other.parent == Some(link.index),
        Layer::Gateway => true,
        _ => false,
    };
    let above = stack.iter().enumerate().skip(at + 1).find(|(_, it)| is_above(it));
    let spare = above.filter(|(_, (on, vlan))| *on == Layer::Vlan && vlan.mtu < link.mtu);
    let spare = spare.map(|_| Floor { mtu: link.mtu, needed_by: None });
    let carried = above.and_then(|(at, _)| floor(stack, at, needs));
    let own = needs.iter().filter(|(on, _)| *on == link.index).map(|(_, floor)| floor.clone());
    let floors = spare.into_iter().chain(carried).chain(own);
    floors.max_by_key(|floor| floor.mtu).filter(|_| layer.network() == Network::Machine)
}

fn reset(stack: &Stack, nic: &Link, root: &Path) -> Option<Reset> {
    let driver = root.join("sys/class/net").join(&nic.name).join("device/driver").read_link().ok();
    let driver = driver.and_then(|path| Some(path.file_name()?.to_str()?.to_owned()));
    // A veth or a tap has no hardware to reset.
    let driver = driver.or(nic.kind.is_none().then(|| "unknown".into()))?;
    let is_spare = |(layer, it): &(Layer, &Link)| *layer == Layer::Nic && it.index != nic.index && it.is_live;
    let (is_certain, has_spare) = (RESETS.contains(&driver.as_str()), stack.iter().any(is_spare));
    (!KEEPS_ITS_CARRIER.contains(&driver.as_str())).then_some(Reset { driver, is_certain, has_spare })
}

fn overhead(link: &Link) -> Option<u32> {
    Some(match (&link.kind, link.tunnel.as_ref()?.over_ipv6) {
        (Some(InfoKind::Geneve), _) => GENEVE,
        (_, true) => 70,
        (_, false) => 50,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the floors of a NIC, a bond, a VLAN and br-ex, given the MTUs of the bond, the VLAN and a sibling.
    fn floors(lower: u32, upper: u32, sibling: Option<u32>) -> Vec<Option<u32>> {
        let nic = Link { index: 1, mtu: lower, controller: Some(2), ..Link::default() };
        let bond = Link { index: 2, mtu: lower, ..Link::default() };
        let vlan = Link { index: 3, mtu: upper, parent: Some(2), ..Link::default() };
        let gateway = Link { index: 4, mtu: upper, ..Link::default() };
        let stack =
            vec![(Layer::Nic, &nic), (Layer::Bond, &bond), (Layer::Vlan, &vlan), (Layer::Gateway, &gateway)];
        let needs = Vec::from_iter(sibling.map(|mtu| (2, Floor { mtu, needed_by: Some("storage".into()) })));
        (0..4).map(|at| floor(&stack, at, &needs).map(|floor| floor.mtu)).collect()
    }

    #[test]
    fn a_bond_and_its_members_keep_what_a_sibling_needs_and_any_room_to_spare() {
        assert_eq!(floors(9000, 9000, None), [None; 4]);
        assert_eq!(floors(9000, 9000, Some(4000)), [Some(4000), Some(4000), None, None]);
        assert_eq!(floors(9216, 9000, Some(4000)), [Some(9216), Some(9216), None, None]);
    }
}
