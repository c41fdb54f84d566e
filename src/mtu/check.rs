//! Whether a node can take the wanted MTUs. The coordinator asks before it starts, and the node again before it acts.

use std::net::IpAddr;

use crate::model::mtu::{Mtu, Network, NetworkFacts, PerNetwork};
use crate::model::name::NodeId;
use crate::model::refusal::Refusal;

pub fn fits(node: &NodeId, facts: &NetworkFacts, to: &PerNetwork<Mtu>) -> Result<(), Refusal> {
    if let Some(problem) = &facts.problem {
        return Err(Refusal::invalid(
            format!("the MTU of node {node} cannot be changed: {problem}"),
            format!("Correct that on the node, or leave it out with --skip {node}."),
        ));
    }
    for (network, mtu) in to {
        if facts.mtu(*network).is_none() {
            return Err(Refusal::invalid(
                format!("node {node} has no {network} network"),
                format!(
                    "Leave out --{network}, or name its interfaces under [network] in the node's agent.toml."
                ),
            ));
        }
        let has_ipv6 = facts.addresses.get(network).is_some_and(|ips| ips.iter().any(IpAddr::is_ipv6));
        if has_ipv6 && mtu.get() < Mtu::MIN_IPV6 {
            return Err(Refusal::invalid(
                format!("{network} MTU {mtu} is below {}, and node {node} uses IPv6 there", Mtu::MIN_IPV6),
                format!(
                    "The kernel would delete its IPv6 addresses. Use --{network} {} or more.",
                    Mtu::MIN_IPV6
                ),
            ));
        }
        for link in facts.links_of(*network) {
            if let Some(max) = link.max_mtu.filter(|max| mtu.get() > *max) {
                return Err(Refusal::invalid(
                    format!(
                        "{network} MTU {mtu} is above the max_mtu of {} on node {node}, which is {max}",
                        link.name
                    ),
                    format!("Use --{network} {max} or less."),
                ));
            }
        }
    }

    let after = |network| to.get(&network).map(|mtu| mtu.get()).or(facts.sizes(network).max());
    match (after(Network::Machine), after(Network::Overlay), facts.overhead) {
        (Some(machine), Some(overlay), overhead) if overlay.saturating_add(overhead) > machine => {
            Err(Refusal::invalid(
                format!("overlay MTU {overlay} does not fit machine MTU {machine} on node {node}"),
                format!(
                    "The tunnel needs {overhead} bytes. Use --overlay {} or less, or --machine {} or more.",
                    machine.saturating_sub(overhead),
                    overlay.saturating_add(overhead)
                ),
            ))
        }
        _ => Ok(()),
    }
}
