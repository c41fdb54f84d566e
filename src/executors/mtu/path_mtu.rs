//! Removes the MTUs that a change leaves on routes, and in the kernel's memory of paths.

use anyhow::{Context, Result};
use netlink_packet_route::route::{RouteAttribute, RouteFlags};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rtnetlink::packet_core::NLM_F_REPLACE;
use sluice_host::netlink::{self, MAIN_TABLE, Netlink};

use super::clamp::{delete, is_cached};

pub const FLUSH: &str = "/proc/sys/net/ipv4/route/flush";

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
pub async fn forget_ipv6(namespace: &Netlink) -> Result<()> {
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
pub fn forget_ipv4() -> Result<()> {
    std::fs::write(FLUSH, "1").context("cannot flush the IPv4 route cache")
}
