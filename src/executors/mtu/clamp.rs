//! Clamps the senders of one namespace, through a copy of the main routing table with smaller MTUs that only locally
//! sent packets use.
//!
//! An MTU on the main table's routes would also stop forwarded and tunnelled packets,
//! and so drop the traffic of senders that are not yet, or no longer, clamped.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::{Context, Result, bail};
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteMessage, RouteMetric, RouteNextHop, RouteNextHopFlags, RouteProtocol,
};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use netlink_packet_route::{AddressFamily, IpProtocol, RouteNetlinkMessage as Message};
use nix::errno::Errno;
use rtnetlink::packet_core::{Emitable, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REPLACE, Nla};
use sluice_host::netlink::{self, FAMILIES, MAIN_TABLE, Netlink};

pub const TABLE: u32 = 7443;
/// This protocol number marks routes and rules as Sluice's own.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(74);
/// The rule comes just before the main table's, so that every other rule still applies first.
const PRIORITY: u32 = 32765;
const LOCK_MTU: u32 = 1 << 2;

#[derive(Debug, Default)]
pub struct Clamp {
    /// This holds the largest packet that may be sent, by link index. An empty map removes the clamp.
    pub limits: BTreeMap<u32, u32>,
    /// These UDP ports are not clamped, because tunnel packets are sent locally but carry other senders' packets.
    pub exempt_ports: BTreeSet<u16>,
}

impl Clamp {
    /// Makes the kernel match, changing only what differs, and reads it back.
    pub async fn enforce(&self, namespace: &Netlink) -> Result<()> {
        // A second pass that finds work means the main table moved meanwhile.
        for _ in 0..3 {
            if !self.pass(namespace).await? {
                return Ok(());
            }
        }
        bail!("routing table {TABLE} does not read back as it was written")
    }

    /// Says whether anything had to change.
    async fn pass(&self, namespace: &Netlink) -> Result<bool> {
        let routes = namespace.routes().await?;
        let wanted = self.routes_for(&routes);
        let present: Vec<RouteMessage> =
            routes.iter().filter(|route| is_ours(route)).flat_map(normalise).collect();
        let (missing, stale) = (difference(&wanted, &present), difference(&present, &wanted));
        let rules = namespace.rules().await?;

        // A rule must lead only to a complete table, so it is added after the routes and deleted before them.
        let mut changed = !(missing.is_empty() && stale.is_empty());
        if wanted.is_empty() {
            changed |= self.set_rules(namespace, &rules, &wanted).await?;
        }
        let mut blocked = Vec::new();
        for route in missing {
            match add(namespace, route).await {
                // IPv6 holds one route for each next hop, so the old one has to go first.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => blocked.push(route),
                result => result.with_context(|| format!("cannot copy {}", netlink::describe(route)))?,
            }
        }
        for route in stale {
            delete(namespace, route).await?;
        }
        for route in blocked {
            add(namespace, route)
                .await
                .with_context(|| format!("cannot copy {}", netlink::describe(route)))?;
        }
        if !wanted.is_empty() {
            changed |= self.set_rules(namespace, &rules, &wanted).await?;
        }
        Ok(changed)
    }

    /// Routes through other links are copied too, unchanged, or a clamped default route would capture their traffic.
    fn routes_for(&self, routes: &[RouteMessage]) -> Vec<RouteMessage> {
        if self.limits.is_empty() {
            return Vec::new();
        }
        let main = routes.iter().filter(|route| netlink::table_of(route) == MAIN_TABLE && !is_cached(route));
        let mut wanted: Vec<RouteMessage> = main
            .flat_map(|route| {
                let mut route = route.clone();
                if let Some(limit) =
                    netlink::links_of(&route).filter_map(|link| self.limits.get(&link)).min().copied()
                {
                    limit_size(&mut route, limit);
                }
                normalise(&route)
            })
            .collect();
        let mut seen = BTreeSet::new();
        wanted.retain(|route| seen.insert(bytes(route)));
        // A gateway must be reachable before a route can use it.
        wanted.sort_by_key(|route| std::cmp::Reverse(u8::from(route.header.scope)));
        wanted
    }

    async fn set_rules(
        &self,
        namespace: &Netlink,
        rules: &[RuleMessage],
        routes: &[RouteMessage],
    ) -> Result<bool> {
        let mut changed = false;
        for family in FAMILIES {
            let present: Vec<Option<u16>> = rules
                .iter()
                .filter(|rule| rule.header.family == family && is_our_rule(rule))
                .map(exempt_port)
                .collect();
            let mut wanted: Vec<Option<u16>> =
                self.exempt_ports.iter().copied().map(Some).chain([None]).collect();
            wanted.retain(|_| routes.iter().any(|route| route.header.address_family == family));
            if present == wanted {
                continue;
            }
            changed = true;
            // Rules of one priority apply in the order added, and a deletion takes the oldest match.
            // So the new set goes in whole behind the old, and exemptions always precede the clamp.
            for port in wanted {
                let added = namespace.change(Message::NewRule(rule(family, port)), NLM_F_CREATE).await;
                added.context("cannot add a routing rule")?;
            }
            for port in present.into_iter().rev() {
                let deleted = namespace.change(Message::DelRule(rule(family, port)), 0).await;
                deleted.context("cannot delete a routing rule")?;
            }
        }
        Ok(changed)
    }
}

pub async fn is_on(namespace: &Netlink) -> Result<bool> {
    Ok(namespace.rules().await?.iter().any(is_our_rule))
}

/// Refuses routes that would defeat the change, given the new MTU of each link that it moves.
/// Those with one of the MTUs in `follows` are ovnkube's, and will change with it.
pub fn check_routes(routes: &[RouteMessage], new_mtus: &BTreeMap<u32, u32>, follows: &[u32]) -> Result<()> {
    for route in routes.iter().filter(|route| !is_cached(route) && !is_ours(route)) {
        if netlink::table_of(route) == TABLE {
            bail!("routing table {TABLE}, which the clamp needs, already holds {}", netlink::describe(route));
        }
        let new = netlink::links_of(route).filter_map(|link| new_mtus.get(&link)).min();
        let own = netlink::mtu_of(route).filter(|own| !follows.contains(own));
        // The kernel does not cap a route's MTU at its link's, so such packets would vanish.
        if let Some((own, new)) = own.zip(new).filter(|(own, new)| own > *new) {
            bail!(
                "{} has its own MTU of {own}, above the new {new}; lower or remove that first",
                netlink::describe(route)
            );
        }
    }
    Ok(())
}

/// In a migration, ovnkube gives this MTU to the routes of each pod that it sets up, and never takes it back.
pub async fn lift_route_mtus(namespace: &Netlink, link: u32, mtu: u32) -> Result<()> {
    for mut route in namespace.routes().await? {
        let is_marked = netlink::mtu_of(&route) == Some(mtu) && netlink::links_of(&route).eq([link]);
        if is_marked && netlink::table_of(&route) == MAIN_TABLE && !is_cached(&route) {
            let name = netlink::describe(&route);
            route.header.flags &= RouteFlags::Onlink;
            route
                .attributes
                .retain(|it| !matches!(it, RouteAttribute::CacheInfo(_) | RouteAttribute::Metrics(_)));
            let replaced = namespace.change(Message::NewRoute(route), NLM_F_REPLACE).await;
            replaced.with_context(|| format!("cannot lift the MTU of {name}"))?;
        }
    }
    Ok(())
}

/// Forgets IPv6 path MTUs that were learned while nodes differed. They would last ten minutes more.
pub async fn forget_ipv6_path_mtus(namespace: &Netlink) -> Result<()> {
    for mut route in namespace.routes().await? {
        if is_cached(&route) && route.header.address_family == AddressFamily::Inet6 {
            route.header.flags = RouteFlags::Cloned;
            route
                .attributes
                .retain(|it| !matches!(it, RouteAttribute::CacheInfo(_) | RouteAttribute::Metrics(_)));
            delete(namespace, &route).await?;
        }
    }
    Ok(())
}

/// Forgets learned IPv4 path MTUs, in the namespace of the calling thread.
pub fn forget_ipv4_path_mtus() -> Result<()> {
    std::fs::write("/proc/sys/net/ipv4/route/flush", "1").context("cannot flush the IPv4 route cache")
}

async fn add(namespace: &Netlink, route: &RouteMessage) -> io::Result<()> {
    // This never replaces, since an IPv6 replace ignores the device and can destroy another link's route.
    namespace.change(Message::NewRoute(route.clone()), NLM_F_CREATE | NLM_F_APPEND).await
}

async fn delete(namespace: &Netlink, route: &RouteMessage) -> Result<()> {
    match namespace.change(Message::DelRoute(route.clone()), 0).await {
        Err(error) if error.raw_os_error() == Some(Errno::ESRCH as i32) => Ok(()),
        result => result.with_context(|| format!("cannot delete {}", netlink::describe(route))),
    }
}

pub fn is_cached(route: &RouteMessage) -> bool {
    route.header.flags.contains(RouteFlags::Cloned)
}

fn is_ours(route: &RouteMessage) -> bool {
    netlink::table_of(route) == TABLE && route.header.protocol == PROTOCOL && !is_cached(route)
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

/// Rewrites a dumped route for the clamp's table, in a form that reads back unchanged. IPv6 keeps each next hop as a
/// route of its own, so there may be several.
fn normalise(route: &RouteMessage) -> Vec<RouteMessage> {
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
    base.attributes.push(A::Table(TABLE));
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

fn difference<'a>(these: &'a [RouteMessage], those: &[RouteMessage]) -> Vec<&'a RouteMessage> {
    let those: BTreeSet<Vec<u8>> = those.iter().map(bytes).collect();
    these.iter().filter(|route| !those.contains(&bytes(route))).collect()
}

fn is_our_rule(rule: &RuleMessage) -> bool {
    [RuleAttribute::Protocol(PROTOCOL), RuleAttribute::Priority(PRIORITY)]
        .iter()
        .all(|it| rule.attributes.contains(it))
}

fn exempt_port(rule: &RuleMessage) -> Option<u16> {
    rule.attributes.iter().find_map(|attribute| match attribute {
        RuleAttribute::DestinationPortRange(ports) => Some(ports.start),
        _ => None,
    })
}

/// Builds the rule that exempts one UDP port or, given no port, the rule of the clamp itself.
fn rule(family: AddressFamily, exempt_port: Option<u16>) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = family;
    rule.header.action = RuleAction::ToTable;
    rule.attributes = vec![RuleAttribute::Priority(PRIORITY), RuleAttribute::Protocol(PROTOCOL)];
    rule.attributes.extend(match exempt_port {
        Some(port) => vec![
            RuleAttribute::IpProtocol(IpProtocol::Udp),
            RuleAttribute::DestinationPortRange(RulePortRange { start: port, end: port }),
            RuleAttribute::Table(MAIN_TABLE),
        ],
        None => vec![RuleAttribute::Iifname("lo".into()), RuleAttribute::Table(TABLE)],
    });
    rule
}
