//! This module wires the lab: a switch, nodes with a routed VXLAN overlay, and pods.
//!
//! Node N is 192.0.2.N and 2001:db8::N. Its tunnel is 198.19.0.N and fd00:2::N,
//! and its pods are in 198.18.N.0/24 and fd00:1:N::/64.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use netlink_packet_route::address::AddressHeaderFlags;
use netlink_packet_route::link::{InfoData, InfoVeth, LinkMessage};
use netlink_packet_route::neighbour::NeighbourFlags;
use rtnetlink::{LinkBridge, LinkUnspec, LinkVeth, LinkVxlan, RouteMessageBuilder};
use sluice_host::netlink::{Link, Netlink};
use sluice_host::netns;

use super::cluster::{CLUSTER, Host, Lab, LabSpec, Mtus, Node, POOLS, Pod, SWITCH_MTU};
use super::offload;
use super::sandbox::{self, Scratch};

const HUB: u8 = 254;

fn machine(node: u8) -> [IpAddr; 2] {
    [Ipv4Addr::new(192, 0, 2, node).into(), Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, node.into()).into()]
}

fn tunnel(node: u8) -> [IpAddr; 2] {
    [Ipv4Addr::new(198, 19, 0, node).into(), Ipv6Addr::new(0xfd00, 2, 0, 0, 0, 0, 0, node.into()).into()]
}

fn overlay(node: u8, host: u8) -> [IpAddr; 2] {
    [
        Ipv4Addr::new(198, 18, node, host).into(),
        Ipv6Addr::new(0xfd00, 1, node.into(), 0, 0, 0, 0, host.into()).into(),
    ]
}

fn mac(kind: u8, node: u8) -> Vec<u8> {
    vec![2, 0, 0, 0, kind, node]
}

fn prefix(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { 24 } else { 64 }
}

/// This handle changes the links and routes of one namespace.
struct Wiring<'a> {
    namespace: &'a File,
    netlink: Netlink,
}

impl<'a> Wiring<'a> {
    fn of(namespace: &'a File) -> Result<Self> {
        Ok(Self { namespace, netlink: Netlink::open_in(namespace)? })
    }

    async fn link(&self, name: &str) -> Result<Link> {
        use futures_util::TryStreamExt;
        let found = self.netlink.handle().link().get().match_name(name).execute().try_next().await?;
        Ok(found.with_context(|| format!("there is no link {name}"))?.into())
    }

    async fn add(&self, link: LinkMessage) -> Result<()> {
        self.netlink
            .handle()
            .link()
            .add(link)
            .execute()
            .await
            .context("cannot add a link; the lab needs veth, bridge and vxlan")
    }

    /// Adds a veth from `bridge` here to eth0 in `far`.
    async fn add_veth(&self, name: &str, bridge: &str, mtu: u32, far: &File, far_mtu: u32) -> Result<()> {
        let peer = LinkUnspec::new_with_name("eth0").mtu(far_mtu).setns_by_fd(far.as_raw_fd()).build();
        let veth = LinkVeth::new(name, "eth0").set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
        self.add(veth.mtu(mtu).controller(self.link(bridge).await?.index).build()).await?;
        self.bring_up(name, &[]).await
    }

    async fn bring_up(&self, name: &str, addresses: &[IpAddr]) -> Result<()> {
        let (handle, index) = (self.netlink.handle(), self.link(name).await?.index);
        if name != "lo" {
            netns::within(self.namespace, || offload::turn_off(name))?;
        }
        handle.link().set(LinkUnspec::new_with_index(index).up().build()).execute().await?;
        for ip in addresses {
            let mut add = handle.address().add(index, *ip, prefix(*ip));
            add.message_mut().header.flags |= AddressHeaderFlags::Nodad;
            add.execute().await?;
        }
        Ok(())
    }

    /// Adds a route to each subnet, or default routes if there are none.
    async fn route(&self, subnets: Option<[IpAddr; 2]>, gateways: [IpAddr; 2]) -> Result<()> {
        for (family, gateway) in gateways.into_iter().enumerate() {
            let anywhere: [IpAddr; 2] = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
            let (to, length) = subnets.map_or((anywhere[family], 0), |to| (to[family], prefix(gateway)));
            let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(to, length)?;
            self.netlink.handle().route().add(route.gateway(gateway)?.build()).execute().await?;
        }
        Ok(())
    }

    /// Brings up eth0 with its addresses and default routes.
    async fn go_online(&self, addresses: [IpAddr; 2], gateways: [IpAddr; 2]) -> Result<()> {
        self.bring_up("lo", &[]).await?;
        self.bring_up("eth0", &addresses).await?;
        self.route(None, gateways).await
    }

    /// Adds static forwarding entries and routes to another node, as flannel makes them.
    async fn reach(&self, other: u8) -> Result<()> {
        let (neighbours, index) = (self.netlink.handle().neighbours(), self.link("vx0").await?.index);
        let entry = neighbours.add_bridge(index, &mac(1, other)).destination(machine(other)[0]);
        entry.flags(NeighbourFlags::Own).execute().await?;
        for ip in tunnel(other) {
            neighbours.add(index, ip).link_layer_address(&mac(1, other)).execute().await?;
        }
        self.route(Some(overlay(other, 0)), tunnel(other)).await
    }
}

impl Lab {
    /// Builds the network and starts nothing. `program` is the sluice binary. The caller must be in the sandbox.
    pub fn build(spec: &LabSpec, dir: &Path, program: &Path) -> Result<Self> {
        let mut lab = Self {
            hub: sandbox::new_namespace()?,
            nodes: Vec::new(),
            dir: dir.into(),
            coordinator: None,
            agent_program: program.into(),
            program: program.into(),
            pins: Scratch::mount(dir.join("netns"))?,
            runtime: tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        };
        lab.add_switch()?;
        for at in 0..spec.nodes {
            let pool = POOLS[usize::from(at) * POOLS.len() / usize::from(spec.nodes)];
            lab.add_node(pool, spec.pods, spec.mtus)?;
        }
        Ok(lab)
    }

    fn add_switch(&self) -> Result<()> {
        self.runtime.block_on(async {
            let hub = Wiring::of(&self.hub)?;
            hub.add(LinkBridge::new("switch").mcast_snooping(false).address(mac(0, HUB)).build()).await?;
            // Setting the MTU pins it. Otherwise the switch would follow its smallest port.
            hub.netlink.set_mtu(&hub.link("switch").await?, SWITCH_MTU).await?;
            hub.bring_up("lo", &[]).await?;
            hub.bring_up("switch", &machine(HUB)).await
        })
    }

    /// Wires up one more node, with no agent yet.
    pub fn add_node(&mut self, pool: &'static str, pods: u8, mtus: Mtus) -> Result<()> {
        let number = self.nodes.last().map_or(1, |last| last.number + 1);
        let (name, namespace) = (format!("n{number}"), sandbox::new_namespace()?);
        self.runtime.block_on(async {
            Wiring::of(&self.hub)?.add_veth(&name, "switch", SWITCH_MTU, &namespace, mtus.machine).await?;
            let node = Wiring::of(&namespace)?;
            node.go_online(machine(number), machine(HUB)).await?;
            let vxlan =
                LinkVxlan::new("vx0", 1).dev(node.link("eth0").await?.index).port(4789).learning(false);
            node.add(vxlan.address(mac(1, number)).mtu(mtus.overlay).build()).await?;
            node.bring_up("vx0", &tunnel(number)).await?;
            let bridge = LinkBridge::new("cni0").mcast_snooping(false).address(mac(2, number));
            node.add(bridge.mtu(mtus.overlay).build()).await?;
            node.bring_up("cni0", &overlay(number, 1)).await?;
            for other in &self.nodes {
                node.reach(other.number).await?;
                Wiring::of(&other.host.namespace)?.reach(number).await?;
            }
            anyhow::Ok(())
        })?;
        let mut node = Node {
            cluster: CLUSTER.into(),
            name,
            pool,
            host: Host { namespace, addresses: machine(number) },
            pods: Vec::new(),
            agent: None,
            number,
        };
        node.pods = (0..pods).map(|pod| self.new_pod(&node, pod, mtus.overlay)).collect::<Result<_>>()?;
        self.nodes.push(node);
        Ok(())
    }

    /// Attaches pod number `pod`, from 0 to 252, as a CNI plugin would.
    pub fn new_pod(&self, node: &Node, pod: u8, mtu: u32) -> Result<Pod> {
        let host = Host { namespace: sandbox::new_namespace()?, addresses: overlay(node.number, pod + 2) };
        let (port, pin) = (format!("veth{pod}"), self.pins.path().join(format!("{}-pod{pod}", node.name)));
        sandbox::pin(&host.namespace, &pin)?;
        self.runtime.block_on(async {
            Wiring::of(&node.host.namespace)?.add_veth(&port, "cni0", mtu, &host.namespace, mtu).await?;
            Wiring::of(&host.namespace)?.go_online(host.addresses, overlay(node.number, 1)).await
        })?;
        Ok(Pod { host, port })
    }

    fn set_mtu(&self, namespace: &File, name: &str, mtu: u32) -> Result<()> {
        self.runtime.block_on(async {
            let wiring = Wiring::of(namespace)?;
            wiring.netlink.set_mtu(&wiring.link(name).await?, mtu).await
        })
    }

    pub fn set_switch_port(&self, node: &Node, mtu: u32) -> Result<()> {
        self.set_mtu(&self.hub, &node.name, mtu)
    }

    fn mtu(&self, namespace: &File, name: &str) -> Result<u32> {
        self.runtime.block_on(async { Ok(Wiring::of(namespace)?.link(name).await?.mtu) })
    }

    /// Does what a careful script would do with `ip link`: it takes each node in turn, and its links in the right order.
    pub fn change_naively(&self, to: Mtus, pause: Duration) -> Result<()> {
        for node in &self.nodes {
            let mut links = node.links(to);
            if to.machine < self.mtu(&node.host.namespace, "eth0")? {
                links.reverse();
            }
            links.into_iter().try_for_each(|(namespace, name, mtu)| self.set_mtu(namespace, name, mtu))?;
            std::thread::sleep(pause);
        }
        Ok(())
    }

    /// The answer comes from the kernel, so that it does not depend on the agents.
    pub fn is_at(&self, mtus: Mtus) -> Result<bool> {
        let mut links = self.nodes.iter().flat_map(|node| node.links(mtus));
        links.try_fold(true, |all, (namespace, name, mtu)| Ok(all && self.mtu(namespace, name)? == mtu))
    }
}

impl Node {
    /// Lists every link from the NIC up, with the MTU that it has under `mtus`.
    pub fn links(&self, mtus: Mtus) -> Vec<(&File, &str, u32)> {
        let own = &self.host.namespace;
        let pods = self.pods.iter().flat_map(|pod| [(own, pod.port.as_str()), (&pod.host.namespace, "eth0")]);
        let overlay = [(own, "vx0"), (own, "cni0")].into_iter().chain(pods);
        [(own, "eth0", mtus.machine)]
            .into_iter()
            .chain(overlay.map(|(at, name)| (at, name, mtus.overlay)))
            .collect()
    }
}
