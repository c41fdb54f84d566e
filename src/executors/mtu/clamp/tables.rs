//! Copies routing tables, with a smaller MTU on each route that leaves through a clamped link.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::{Context, Result};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHop, RouteNextHopFlags, RouteProtocol,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use nix::errno::Errno;
use rtnetlink::packet_core::{Emitable, NLM_F_APPEND, NLM_F_CREATE, Nla};
use sluice_host::netlink::{self, LOCAL_TABLE, MAIN_TABLE, Netlink};

const MAIN_COPY: u32 = 7443;
/// Another table's copy has that table's number added to this one.
const OTHER_COPIES: u32 = 744_300_000;
/// This protocol number marks routes and rules as Sluice's own.
pub const PROTOCOL: RouteProtocol = RouteProtocol::Other(74);
const LOCK_MTU: u32 = 1 << 2;

/// A table is known by its address family and its number.
pub type TableId = (u8, u32);

pub fn table_id(route: &RouteMessage) -> TableId {
    (route.header.address_family.into(), netlink::table_of(route))
}

/// Returns the number of a table's copy. The local table needs none, since its packets reach no other host.
pub fn copy_of(table: u32) -> Option<u32> {
    match table {
        MAIN_TABLE => Some(MAIN_COPY),
        LOCAL_TABLE => None,
        _ => OTHER_COPIES.checked_add(table),
    }
}

/// Routes through other links are copied too, unchanged, or a clamped default route would capture their traffic.
pub fn copies(
    routes: &[RouteMessage],
    tables: &BTreeSet<TableId>,
    limits: &BTreeMap<u32, u32>,
) -> Vec<RouteMessage> {
    let mut copies = Vec::new();
    for route in routes.iter().filter(|route| tables.contains(&table_id(route)) && !is_cached(route)) {
        let Some(table) = copy_of(netlink::table_of(route)) else { continue };
        let mut copy = route.clone();
        if let Some(limit) = netlink::links_of(route).filter_map(|link| limits.get(&link)).min() {
            limit_size(&mut copy, *limit);
        }
        copies.extend(normalise(&copy, table));
    }
    let mut seen = BTreeSet::new();
    copies.retain(|route| seen.insert(bytes(route)));
    // A gateway must be reachable before a route can use it.
    copies.sort_by_key(|route| std::cmp::Reverse(u8::from(route.header.scope)));
    copies
}

pub async fn add(namespace: &Netlink, route: &RouteMessage) -> io::Result<()> {
    // This never replaces, since an IPv6 replace ignores the device and can destroy another link's route.
    namespace.change(Message::NewRoute(route.clone()), NLM_F_CREATE | NLM_F_APPEND).await
}

pub async fn delete(namespace: &Netlink, route: &RouteMessage) -> Result<()> {
    match namespace.change(Message::DelRoute(route.clone()), 0).await {
        Err(error) if error.raw_os_error() == Some(Errno::ESRCH as i32) => Ok(()),
        result => result.with_context(|| format!("cannot delete {}", netlink::describe(route))),
    }
}

pub fn is_cached(route: &RouteMessage) -> bool {
    route.header.flags.contains(RouteFlags::Cloned)
}

pub fn is_ours(route: &RouteMessage) -> bool {
    let table = netlink::table_of(route);
    (table == MAIN_COPY || table > OTHER_COPIES) && route.header.protocol == PROTOCOL && !is_cached(route)
}

fn limit_size(route: &mut RouteMessage, limit: u32) {
    let ipv6 = route.header.address_family == AddressFamily::Inet6;
    // An unlocked IPv6 clamp would rise with its link, but a locked IPv4 clamp would clear TCP's don't-fragment bit.
    let (mut mtu, mut lock, mut kept) = (limit, if ipv6 { LOCK_MTU } else { 0 }, Vec::new());
    for metric in netlink::metrics_of(route) {
        match metric {
            RouteMetric::Mtu(own) => mtu = mtu.min(*own),
            RouteMetric::Lock(own) => lock |= own,
            RouteMetric::Advmss(own) if own.saturating_add(if ipv6 { 60 } else { 40 }) > limit => (),
            other => kept.push(other.clone()),
        }
    }
    kept.push(RouteMetric::Mtu(mtu));
    kept.extend((lock != 0).then_some(RouteMetric::Lock(lock)));
    kept.sort_by_key(Nla::kind);
    route.attributes.retain(|attribute| !matches!(attribute, RouteAttribute::Metrics(_)));
    route.attributes.push(RouteAttribute::Metrics(kept));
}

/// Rewrites a dumped route for one of the clamp's tables, in a form that reads back unchanged. IPv6 keeps each next hop as a
/// route of its own, so there may be several.
pub fn normalise(route: &RouteMessage, table: u32) -> Vec<RouteMessage> {
    use RouteAttribute as A;
    let mut base = route.clone();
    base.header.table = 0;
    base.header.protocol = PROTOCOL;
    base.header.flags &= RouteFlags::Onlink;
    let mut hops = Vec::new();
    base.attributes.retain_mut(|attribute| match attribute {
        A::MultiPath(all) => {
            hops = std::mem::take(all);
            false
        }
        // The dump spells out a next-hop object's hops beside its id.
        A::Table(_) | A::CacheInfo(_) | A::Expires(_) | A::NhId(_) | A::Other(_) => false,
        _ => true,
    });
    base.attributes.push(A::Table(table));
    let is_multipath = !hops.is_empty();
    hops.retain(|hop| !hop.flags.contains(RouteNextHopFlags::Dead));
    for hop in &mut hops {
        hop.flags &= RouteNextHopFlags::Onlink;
    }

    let ipv6 = base.header.address_family == AddressFamily::Inet6;
    let with = |hops: &[RouteNextHop]| {
        let mut route = base.clone();
        match hops {
            [] => (),
            [hop] if hop.hops == 0 || !ipv6 => {
                route.header.flags.set(RouteFlags::Onlink, !hop.flags.is_empty());
                route.attributes.push(A::Oif(hop.interface_index));
                route.attributes.extend(hop.attributes.iter().cloned());
            }
            _ => route.attributes.push(A::MultiPath(hops.to_vec())),
        }
        route.attributes.sort_by_key(Nla::kind);
        route
    };
    match (is_multipath, ipv6) {
        (false, _) => vec![with(&[])],
        (true, true) => hops.chunks(1).map(with).collect(),
        (true, false) => hops.chunks(usize::MAX).map(with).collect(),
    }
}

fn bytes(route: &RouteMessage) -> Vec<u8> {
    let mut bytes = vec![0; route.buffer_len()];
    route.emit(&mut bytes);
    bytes
}

pub fn difference<'a>(these: &'a [RouteMessage], those: &[RouteMessage]) -> Vec<&'a RouteMessage> {
    let those: BTreeSet<Vec<u8>> = those.iter().map(bytes).collect();
    these.iter().filter(|route| !those.contains(&bytes(route))).collect()
}
