//! Reads and changes the links, addresses, routes and rules of one network namespace, through rtnetlink.

mod paced;

use std::fs::File;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use netlink_packet_route::address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope};
use netlink_packet_route::link::{
    BondPortState, InfoBondPort, InfoData, InfoGeneve, InfoKind, InfoPortData, InfoVxlan, LinkAttribute,
    LinkExtentMask, LinkFlags, LinkInfo, LinkMessage, MiiStatus,
};
use netlink_packet_route::nsid::{NsidAttribute, NsidMessage};
use netlink_packet_route::route::{RouteAttribute, RouteMessage, RouteMetric};
use netlink_packet_route::rule::RuleMessage;
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::packet_core::{NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use tokio::task::AbortHandle;

use self::paced::PacedSocket;
use crate::netns;

pub const FAMILIES: [AddressFamily; 2] = [AddressFamily::Inet, AddressFamily::Inet6];
pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;

#[derive(Debug, Clone, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub max_mtu: Option<u32>,
    /// Real hardware has no kind.
    pub kind: Option<InfoKind>,
    pub controller: Option<u32>,
    /// The parent is the link beneath this one, or a veth's other end.
    pub parent: Option<u32>,
    /// This is set when `parent` is in another namespace.
    pub parent_namespace: Option<i32>,
    pub tunnel: Option<Tunnel>,
    /// The link is up with a carrier, and any bond that it is in agrees.
    pub is_live: bool,
    pub is_backup: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Tunnel {
    pub port: u16,
    pub local: Option<IpAddr>,
    pub underlay: Option<u32>,
    pub over_ipv6: bool,
}

#[derive(Debug, Clone)]
pub struct Address {
    pub link: u32,
    pub ip: IpAddr,
    pub prefix: u8,
}

/// The kernel allows one dump at a time on a socket, so tasks do not share one.
pub struct Netlink {
    handle: rtnetlink::Handle,
    connection: AbortHandle,
}

impl Drop for Netlink {
    fn drop(&mut self) {
        self.connection.abort();
    }
}

impl Netlink {
    pub fn open() -> Result<Self> {
        let (connection, handle, _) =
            rtnetlink::new_connection_with_socket::<PacedSocket>().context("cannot open a netlink socket")?;
        Ok(Self { handle, connection: tokio::spawn(connection).abort_handle() })
    }

    pub fn open_in(namespace: &File) -> Result<Self> {
        let runtime = tokio::runtime::Handle::current();
        netns::within(namespace, || {
            let _runtime = runtime.enter();
            Self::open()
        })
    }

    pub fn handle(&self) -> &rtnetlink::Handle {
        &self.handle
    }

    /// Keeps only what `pick` takes from each reply as it arrives, since whole messages are large.
    async fn request<T>(
        &self,
        message: Message,
        flags: u16,
        pick: impl Fn(Message) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        let mut replies = self.handle.clone().request(request).map_err(io::Error::other)?;
        let mut picked = Vec::new();
        while let Some(reply) = replies.next().await {
            match reply.payload {
                NetlinkPayload::InnerMessage(message) => picked.extend(pick(message)),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                _ => (),
            }
        }
        Ok(picked)
    }

    /// Sends a change and waits for the kernel's verdict.
    pub async fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.request(message, NLM_F_ACK | flags, |_| None::<()>).await.map(drop)
    }

    async fn get_links(&self, index: u32, namespace: Option<i32>, flags: u16) -> io::Result<Vec<Link>> {
        let mut query = LinkMessage::default();
        query.header.index = index;
        query.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
        query.attributes.extend(namespace.map(LinkAttribute::IfNetnsId));
        let pick = |message| if let Message::NewLink(link) = message { Some(Link::from(link)) } else { None };
        self.request(Message::GetLink(query), flags, pick).await
    }

    pub async fn links(&self) -> Result<Vec<Link>> {
        self.get_links(0, None, NLM_F_DUMP).await.context("cannot list links")
    }

    pub async fn links_in(&self, namespace: i32) -> io::Result<Vec<Link>> {
        self.get_links(0, Some(namespace), NLM_F_DUMP).await
    }

    /// Reads one link, in this namespace or in the one with the given id.
    pub async fn link(&self, index: u32, namespace: Option<i32>) -> io::Result<Link> {
        self.get_links(index, namespace, 0).await?.pop().ok_or(io::ErrorKind::NotFound.into())
    }

    /// Reads the MTU back, since a driver or a daemon may accept a size and keep another.
    pub async fn set_mtu(&self, link: &Link, mtu: u32) -> Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = link.index;
        message.attributes.push(LinkAttribute::Mtu(mtu));
        let set = self.change(Message::SetLink(message), 0).await;
        set.with_context(|| format!("cannot set the MTU of {} to {mtu}", link.name))?;
        self.check_mtu(link, mtu).await
    }

    pub async fn check_mtu(&self, link: &Link, mtu: u32) -> Result<()> {
        let found =
            self.link(link.index, None).await.with_context(|| format!("cannot read {}", link.name))?.mtu;
        ensure!(found == mtu, "the MTU of {} was set to {mtu}, and reads back as {found}", link.name);
        Ok(())
    }

    /// Lists the global addresses that are ready for use.
    pub async fn addresses(&self) -> Result<Vec<Address>> {
        let pick = |message| {
            let Message::NewAddress(AddressMessage { header, attributes, .. }) = message else { return None };
            if header.scope != AddressScope::Universe || header.flags.contains(AddressHeaderFlags::Tentative)
            {
                return None;
            }
            // On a point-to-point link `Address` is the peer's, and `Local` is ours.
            let ip = attributes.iter().fold(None, |ip, attribute| match attribute {
                AddressAttribute::Local(local) => Some(*local),
                AddressAttribute::Address(address) => ip.or(Some(*address)),
                _ => ip,
            })?;
            Some(Address { link: header.index, ip, prefix: header.prefix_len })
        };
        let query = Message::GetAddress(AddressMessage::default());
        self.request(query, NLM_F_DUMP, pick).await.context("cannot list addresses")
    }

    /// Lists the routes of every table and both families, with the kernel's cached path MTUs among them.
    pub async fn routes(&self) -> Result<Vec<RouteMessage>> {
        let pick = |message| match message {
            Message::NewRoute(route) if FAMILIES.contains(&route.header.address_family) => Some(route),
            _ => None,
        };
        let query = Message::GetRoute(RouteMessage::default());
        self.request(query, NLM_F_DUMP, pick).await.context("cannot list routes")
    }

    pub async fn rules(&self) -> Result<Vec<RuleMessage>> {
        let pick = |message| match message {
            Message::NewRule(rule) if FAMILIES.contains(&rule.header.family) => Some(rule),
            _ => None,
        };
        let query = Message::GetRule(RuleMessage::default());
        self.request(query, NLM_F_DUMP, pick).await.context("cannot list routing rules")
    }

    /// Returns the id by which this namespace knows another, if any link leads there.
    pub(crate) async fn namespace_id(&self, namespace: &File) -> io::Result<Option<i32>> {
        let mut query = NsidMessage::default();
        query.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd().cast_unsigned()));
        let pick = |message| match message {
            Message::NewNsId(reply) => reply.attributes.iter().find_map(|attribute| match attribute {
                NsidAttribute::Id(id @ 0..) => Some(*id),
                _ => None,
            }),
            _ => None,
        };
        Ok(self.request(Message::GetNsId(query), 0, pick).await?.pop())
    }
}

impl From<LinkMessage> for Link {
    fn from(message: LinkMessage) -> Self {
        let is_live = message.header.flags.contains(LinkFlags::LowerUp);
        let mut link = Self { index: message.header.index, is_live, ..Self::default() };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::MaxMtu(max @ 1..) => link.max_mtu = Some(max),
                LinkAttribute::Controller(index) => link.controller = Some(index),
                LinkAttribute::Link(index @ 1..) => link.parent = Some(index),
                LinkAttribute::LinkNetNsId(id) => link.parent_namespace = Some(id),
                LinkAttribute::LinkInfo(infos) => {
                    for info in infos {
                        match info {
                            LinkInfo::Kind(kind) => link.kind = Some(kind),
                            LinkInfo::Data(data) => link.tunnel = Tunnel::of(data),
                            LinkInfo::PortData(InfoPortData::BondPort(port)) => {
                                link.is_live &= port.contains(&InfoBondPort::MiiStatus(MiiStatus::Up));
                                link.is_backup =
                                    port.contains(&InfoBondPort::BondPortState(BondPortState::Backup));
                            }
                            _ => (),
                        }
                    }
                }
                _ => (),
            }
        }
        link
    }
}

impl Tunnel {
    fn of(data: InfoData) -> Option<Self> {
        let mut tunnel = Self::default();
        match data {
            InfoData::Vxlan(infos) => infos.into_iter().for_each(|info| match info {
                InfoVxlan::Port(port) => tunnel.port = port,
                InfoVxlan::Link(index @ 1..) => tunnel.underlay = Some(index),
                InfoVxlan::Local(ip) => tunnel.local = Some(ip.into()),
                InfoVxlan::Local6(ip) => (tunnel.local, tunnel.over_ipv6) = (Some(ip.into()), true),
                InfoVxlan::Group6(_) => tunnel.over_ipv6 = true,
                _ => (),
            }),
            InfoData::Geneve(infos) => infos.into_iter().for_each(|info| {
                if let InfoGeneve::Port(port) = info {
                    tunnel.port = port;
                }
            }),
            _ => return None,
        }
        Some(tunnel)
    }
}

/// The header has room for table numbers up to 255 only.
pub fn table_of(route: &RouteMessage) -> u32 {
    let wide = route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Table(table) => Some(*table),
        _ => None,
    });
    wide.unwrap_or(route.header.table.into())
}

/// Lists the links that a route sends through.
pub fn links_of(route: &RouteMessage) -> impl Iterator<Item = u32> {
    route.attributes.iter().flat_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => vec![*index],
        RouteAttribute::MultiPath(hops) => hops.iter().map(|hop| hop.interface_index).collect(),
        _ => Vec::new(),
    })
}

/// A default route has no destination.
pub fn destination_of(route: &RouteMessage) -> Option<IpAddr> {
    use netlink_packet_route::route::RouteAddress::{Inet, Inet6};
    route.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(Inet(ip)) => Some((*ip).into()),
        RouteAttribute::Destination(Inet6(ip)) => Some((*ip).into()),
        _ => None,
    })
}

pub fn describe(route: &RouteMessage) -> String {
    let prefix = route.header.destination_prefix_length;
    destination_of(route).map_or("the default route".into(), |ip| format!("the route to {ip}/{prefix}"))
}

pub fn metrics_of(route: &RouteMessage) -> impl Iterator<Item = &RouteMetric> {
    route.attributes.iter().flat_map(|it| if let RouteAttribute::Metrics(all) = it { &all[..] } else { &[] })
}

pub fn mtu_of(route: &RouteMessage) -> Option<u32> {
    metrics_of(route).find_map(|metric| if let RouteMetric::Mtu(mtu) = metric { Some(*mtu) } else { None })
}

pub fn priority_of(route: &RouteMessage) -> Option<u32> {
    route
        .attributes
        .iter()
        .find_map(|it| if let RouteAttribute::Priority(rank) = it { Some(*rank) } else { None })
}
