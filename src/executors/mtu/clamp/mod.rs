//! Clamps the senders of one namespace, through copies of its routing tables with smaller MTUs that only locally sent
//! packets use.
//!
//! An MTU on the original routes would also stop forwarded and tunnelled packets,
//! and so drop the traffic of senders that are not yet, or no longer, clamped.

mod rules;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use anyhow::{Context, Result, bail};
use netlink_packet_route::route::{RouteMessage, RouteType};
use sluice_host::netlink::{self, LOCAL_TABLE, MAIN_TABLE, Netlink};

use self::tables::{TableId, add, copy_of, difference, is_ours, normalise, table_id};
pub use self::tables::{delete, is_cached};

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
        self.enforce_from(namespace, &namespace.routes().await?).await
    }

    /// Starts from routes that the caller has just read, since a large cluster's are slow to list.
    pub async fn enforce_from(&self, namespace: &Netlink, routes: &[RouteMessage]) -> Result<()> {
        if !self.pass(namespace, routes).await? {
            return Ok(());
        }
        // A later pass that finds work means that a table or a rule moved meanwhile.
        for _ in 0..2 {
            if !self.pass(namespace, &namespace.routes().await?).await? {
                return Ok(());
            }
        }
        bail!("the clamp's routes and rules do not read back as they were written")
    }

    /// Says whether anything had to change.
    async fn pass(&self, namespace: &Netlink, routes: &[RouteMessage]) -> Result<bool> {
        let rules = namespace.rules().await?;
        let mut copied = tables_over(routes, |link| self.limits.contains_key(&link));
        if !self.limits.is_empty() {
            copied.extend(routes.iter().map(table_id).filter(|(_, table)| *table == MAIN_TABLE));
        }
        let copied = &copied & &rules::tables_to_copy(&rules);
        let wanted = tables::copies(routes, &copied, &self.limits);
        let ours = routes.iter().filter(|route| is_ours(route));
        let present = Vec::from_iter(ours.flat_map(|route| normalise(route, netlink::table_of(route))));
        let (missing, stale) = (difference(&wanted, &present), difference(&present, &wanted));
        let has_moved = !(missing.is_empty() && stale.is_empty());

        // A rule must lead only to a complete table, so it is added after the routes and deleted before them.
        let in_use = BTreeSet::from_iter(wanted.iter().map(table_id));
        let (replaced, abandoned): (Vec<_>, Vec<_>) =
            stale.into_iter().partition(|route| in_use.contains(&table_id(route)));
        let cannot_copy = |route| format!("cannot copy {}", netlink::describe(route));
        let mut blocked = Vec::new();
        for route in missing {
            match add(namespace, route).await {
                // IPv6 holds one route for each next hop, so the old one has to go first.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => blocked.push(route),
                result => result.with_context(|| cannot_copy(route))?,
            }
        }
        for route in replaced {
            delete(namespace, route).await?;
        }
        for route in blocked {
            add(namespace, route).await.with_context(|| cannot_copy(route))?;
        }
        let has_new_rules = rules::enforce(namespace, &rules, &copied, &self.exempt_ports).await?;
        for route in abandoned {
            delete(namespace, route).await?;
        }
        Ok(has_moved || has_new_rules)
    }
}

/// Returns other owners' tables that send packets through one of the links.
fn tables_over(routes: &[RouteMessage], is_wanted: impl Fn(u32) -> bool) -> BTreeSet<TableId> {
    let sends = |route: &&RouteMessage| {
        route.header.kind == RouteType::Unicast && netlink::links_of(route).any(&is_wanted)
    };
    let theirs = routes.iter().filter(|route| !is_ours(route) && !is_cached(route));
    theirs.filter(sends).map(table_id).filter(|(_, table)| *table != LOCAL_TABLE).collect()
}

/// Returns the tables through which packets would leave on one of the links with no clamp.
pub async fn tables_out_of_reach(
    namespace: &Netlink,
    routes: &[RouteMessage],
    is_moved: impl Fn(u32) -> bool,
) -> Result<BTreeSet<u32>> {
    let rules = namespace.rules().await?;
    let mut tables = tables_over(routes, is_moved);
    tables.retain(|table| copy_of(table.1).is_none() || rules::bypasses_the_clamp(&rules, *table));
    Ok(tables.into_iter().map(|(_, number)| number).collect())
}

pub async fn is_on(namespace: &Netlink) -> Result<bool> {
    Ok(namespace.rules().await?.iter().any(rules::is_ours))
}

/// Refuses routes that would defeat the change, given the new MTU of each link that it moves.
/// Those with one of the MTUs in `follows` are ovnkube's, and will change with it.
pub fn check_routes(routes: &[RouteMessage], new_mtus: &BTreeMap<u32, u32>, follows: &[u32]) -> Result<()> {
    let needed =
        BTreeSet::from_iter(routes.iter().map(netlink::table_of).chain([MAIN_TABLE]).filter_map(copy_of));
    for route in routes.iter().filter(|route| !is_cached(route) && !is_ours(route)) {
        let table = netlink::table_of(route);
        if needed.contains(&table) {
            bail!("routing table {table}, which the clamp needs, already holds {}", netlink::describe(route));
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
