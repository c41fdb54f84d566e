//! Finds connections to hosts outside the cluster that were opened at a larger size than the node now has. No clamp
//! reaches those hosts, and TCP agrees on a segment size only once.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use ipnet::IpNet;
use netlink_packet_route::route::RouteMessage;
use sluice_api::kinds::mtu::Network;
use sluice_host::netlink::{self, Netlink};
use sluice_host::netns;
use sluice_host::netns_finder::NamespaceFinder;
use sluice_host::ovnkube::Ovnkube;
use sluice_host::sockets::{self, TcpConnection};

use super::clamp;
use super::network::NodeNetwork;
use super::survey::Survey;

/// A host learns one MTU for each address that it sends to, so all the connections between two addresses share a path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct OutsidePath {
    /// A path that ends in a pod has the id of the pod's namespace.
    pub namespace: Option<i32>,
    pub local: IpAddr,
    pub peer: IpAddr,
    /// The peer has to keep its packets within this size.
    pub mtu: u32,
}

pub struct Connections {
    /// This names one of the connections, and says whether the host or a pod holds it.
    pub name: String,
    /// The peer's recent packets were too large.
    pub is_sending_large: bool,
}

impl NodeNetwork {
    pub async fn oversized_connections(
        &self,
        is_wanted: &dyn Fn(&IpAddr) -> bool,
    ) -> Result<BTreeMap<OutsidePath, Connections>> {
        let (host, config) = (Netlink::open()?, self.pinned_config());
        let survey = Survey::take(&host, &config).await?;
        let stack = survey.stack(&config)?;
        let Some((_, machine)) = stack.iter().rfind(|(layer, _)| layer.network() == Network::Machine) else {
            return Ok(BTreeMap::new());
        };
        let clamp = self.open_change().map(|change| change.clamp).unwrap_or_default();
        let limit = |network, mtu: u32| clamp.get(&network).map_or(mtu, |clamp| mtu.min(*clamp));
        let mut paths = BTreeMap::new();
        // OVN gives these addresses to clients of services, whose own addresses then cannot be known.
        let of_ovn = Ovnkube::find().map(|ovnkube| ovnkube.internal_subnets()).unwrap_or_default();
        let mut note = |connections: Vec<TcpConnection>, namespace, mtu: u32, holder: &str| {
            let is_outside = |ip| {
                is_wanted(&ip)
                    && egress_link(&survey, ip) == Some(machine.index)
                    && !of_ovn.iter().any(|subnet| subnet.contains(&ip))
            };
            for found in connections.iter().filter(|it| it.advertised_mtu > mtu && is_outside(it.peer.ip())) {
                let path = OutsidePath { namespace, local: found.local, peer: found.peer.ip(), mtu };
                let name = format!("{} (from {holder})", found.peer);
                let known = paths.entry(path).or_insert(Connections { name, is_sending_large: false });
                known.is_sending_large |= found.received_mtu > mtu;
            }
        };

        let mut finder = NamespaceFinder::new(config.pod_namespace_dirs.clone());
        for pod in survey.pods(&stack)? {
            let Some(namespace) = finder.open(&host, pod.namespace).await else { continue };
            let addresses = Netlink::open_in(&namespace)?.addresses().await?;
            let read = tokio::task::spawn_blocking(move || netns::within(namespace, sockets::established));
            let mut connections = read.await??;
            // The pod's other links, such as an SR-IOV device, do not lead through this host.
            connections
                .retain(|it| addresses.iter().any(|own| (own.link, own.ip) == (pod.inner_index, it.local)));
            let (mtu, holder) =
                (limit(Network::Overlay, pod.port.mtu), format!("the pod on {}", pod.port.name));
            note(connections, Some(pod.namespace), mtu, &holder);
        }
        let own = tokio::task::spawn_blocking(sockets::established).await??;
        note(own, None, limit(Network::Machine, machine.mtu), "the host");
        Ok(paths)
    }
}

/// An address of this host gives `None`, and so does a route with its own MTU, such as OVN's route to services.
fn egress_link(survey: &Survey, to: IpAddr) -> Option<u32> {
    let leads_there = |route: &&RouteMessage| match netlink::destination_of(route) {
        Some(start) => {
            IpNet::new(start, route.header.destination_prefix_length).is_ok_and(|net| net.contains(&to))
        }
        None => (route.header.address_family == netlink::FAMILIES[0]) == to.is_ipv4(),
    };
    let routes = survey.main_routes().filter(|route| !clamp::is_cached(route)).filter(leads_there);
    let best = routes.min_by_key(|it| {
        (std::cmp::Reverse(it.header.destination_prefix_length), netlink::priority_of(it))
    })?;
    let is_local = to.is_loopback() || survey.addresses.iter().any(|address| address.ip == to);
    netlink::links_of(best).next().filter(|_| !is_local && netlink::mtu_of(best).is_none())
}
