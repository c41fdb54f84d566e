//! Chooses which nodes probe each other.

use std::collections::BTreeSet;
use std::net::IpAddr;

use sluice_api::kinds::mtu::{MtuAction, MtuStep, Network, Peer};
use sluice_api::node::{Presence, RunState};
use sluice_api::protocol::Order;
use sluice_gate::{Gate, Node};

use super::members::network_of;
use super::phases::LAST_PROBE;

/// Chooses the peers for `node`'s step. A full-size probe goes only to nodes whose links are ready for it,
/// which after one pool means that pool and those before it.
pub fn peers(gate: &Gate, order: &Order, node: &Node, action: &MtuAction) -> Vec<Peer> {
    if !matches!(action.step, MtuStep::Check | MtuStep::Probe) {
        return Vec::new();
    }
    let mut ready: Vec<_> = gate
        .cluster(&node.record.id.cluster)
        .filter_map(|other| {
            let facts = network_of(other).filter(|facts| facts.problem.is_none())?;
            // A node may reboot during a pause. Only the last probe must reach every member.
            let is_there = other.presence != Presence::Offline || order.step == LAST_PROBE;
            let (pool, able) = match other.record.runs.get(&order.rollout) {
                Some(run) => (&run.pool, is_there && run.state != RunState::Skipped),
                // Nodes outside a catch-up serve as targets, unless they are changing too.
                None => (other.pool()?, other.presence == Presence::Online && facts.settled_at(&action.to)),
            };
            let able = able && (action.step == MtuStep::Check || facts.links_at(&action.own_sizes()));
            (able || other.record.id == node.record.id).then_some((pool, &other.record.id, facts))
        })
        .collect();
    ready.sort_by_key(|(pool, id, _)| (*pool, *id));
    let pools: Vec<_> = ready.iter().map(|(pool, ..)| pool).collect();
    let chosen =
        ready.iter().position(|(_, id, _)| **id == node.record.id).map(|own| neighbours(&pools, own));
    let peer = |at: usize| Peer { name: ready[at].1.name.clone(), addresses: ready[at].2.addresses.clone() };
    chosen.into_iter().flatten().map(peer).collect()
}

/// Lists the machine addresses of the node's cluster, whose senders are clamped.
pub fn cluster_addresses(gate: &Gate, node: &Node) -> BTreeSet<IpAddr> {
    let networks = gate.cluster(&node.record.id.cluster).filter_map(network_of);
    let all = networks.flat_map(|facts| {
        facts.addresses.get(&Network::Machine).into_iter().flatten().chain(&facts.other_addresses)
    });
    all.copied().collect()
}

/// Takes each node's pool, sorted. A node probes its two neighbours on a ring, and one pair of nodes probes for
/// each pair of pools. The relation is symmetric, so every path is probed from both ends.
pub(super) fn neighbours<P: PartialEq>(pools: &[P], own: usize) -> BTreeSet<usize> {
    let count = pools.len();
    let mut chosen = BTreeSet::from([(own + 1) % count, (own + count - 1) % count]);
    let spans = pools.chunk_by(P::eq).scan(0, |start, pool| {
        *start += pool.len();
        Some(*start - pool.len()..*start)
    });
    let spans: Vec<_> = spans.collect();
    let representative = |from: usize, to: usize| spans[from].start + to % spans[from].len();
    if let Some(home) = spans.iter().position(|span| span.contains(&own)) {
        chosen.extend(
            (0..spans.len())
                .filter(|other| representative(home, *other) == own)
                .map(|other| representative(other, home)),
        );
    }
    chosen.remove(&own);
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_cover_every_node_both_ways_and_every_pair_of_pools_at_linear_cost() {
        for sizes in [vec![2], vec![1, 1], vec![3, 1, 7], vec![1, 1, 1, 1, 1], vec![3, 200, 150, 4, 12]] {
            let pools: Vec<usize> =
                sizes.iter().enumerate().flat_map(|(pool, size)| vec![pool; *size]).collect();
            let paths: BTreeSet<(usize, usize)> = (0..pools.len())
                .flat_map(|from| neighbours(&pools, from).into_iter().map(move |to| (from, to)))
                .collect();

            assert!(paths.iter().all(|(from, to)| from != to && paths.contains(&(*to, *from))));
            assert!((0..pools.len()).all(|node| paths.iter().any(|(from, _)| *from == node)));
            let crossings: BTreeSet<_> =
                paths.iter().map(|(from, to)| (pools[*from], pools[*to])).filter(|(a, b)| a != b).collect();
            assert_eq!(crossings.len(), sizes.len() * (sizes.len() - 1));
            assert!(paths.len() <= 2 * pools.len() + crossings.len());
        }
    }

    #[test]
    fn a_lone_node_has_no_peer() {
        assert!(neighbours(&["a"], 0).is_empty());
    }
}
