//! Checks whether a node can take the wanted MTUs. The coordinator asks before it starts, and the node again before it
//! acts.

use std::net::IpAddr;

use super::{Floor, Mtu, Network, NetworkFacts, Owner, PerNetwork};
use crate::kinds::mtu::operator::OvnkubeConfig;
use crate::name::NodeId;
use crate::refusal::Refusal;

pub fn fits(node: &NodeId, facts: &NetworkFacts, to: &PerNetwork<Mtu>, force: bool) -> Result<(), Refusal> {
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
        if let Some(link) = facts.main_link(*network)
            && let Some(Floor { mtu: needs, needed_by: Some(other) }) =
                link.floor.as_ref().filter(|it| it.mtu > mtu.get())
        {
            return Err(Refusal::invalid(
                format!(
                    "{other} on node {node} needs MTU {needs} of {}, which has the node's own address",
                    link.name
                ),
                format!("Lower the MTU of {other} first, or use --{network} {needs} or more."),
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

    if !force {
        check_owners(node, facts, &facts.owners, to)?;
    }

    let after = |network| {
        to.get(&network).map(|mtu| mtu.get()).or(match network {
            Network::Machine => facts.mtu(network),
            Network::Overlay => facts.sizes(network).max(),
        })
    };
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

/// Refuses to move a link whose MTU someone else would put back.
pub fn check_owners(
    node: &NodeId,
    facts: &NetworkFacts,
    owners: &[Owner],
    to: &PerNetwork<Mtu>,
) -> Result<(), Refusal> {
    let Some(to) = to.get(&Network::Machine) else { return Ok(()) };
    for link in facts.links_of(Network::Machine).filter(|link| link.target(*to) != link.mtu) {
        let (name, mtu) = (&link.name, link.target(*to));
        let Some(Owner { what, mtu: theirs, .. }) =
            owners.iter().find(|it| it.link == *name && it.mtu != Some(mtu))
        else {
            continue;
        };
        let edit = theirs.map_or(format!("Set MTU {mtu}"), |theirs| format!("Change {theirs} to {mtu}"));
        return Err(Refusal::conflict(
            format!("on node {node}, the MTU of {name} belongs to {what}"),
            format!(
                "{edit} there, so that it lasts. To change the running nodes first and that afterwards, add --force."
            ),
        ));
    }
    Ok(())
}

/// Says whether the change moves the MTU of ovnkube or of its pods.
pub fn overlay_moves(facts: &NetworkFacts, to: &PerNetwork<Mtu>) -> bool {
    facts.ovn.as_ref().zip(to.get(&Network::Overlay)).is_some_and(|(ovn, to)| {
        facts.sizes(Network::Overlay).any(|size| size != to.get())
            || ovn.config.is_some_and(|config| config != OvnkubeConfig::at(to.get()))
    })
}
