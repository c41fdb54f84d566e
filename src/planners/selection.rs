//! Chooses nodes by their pools or their names, for the kinds of change that go node by node.

use std::collections::BTreeSet;

use sluice_api::name::{NodeId, NodeRef, PoolName};
use sluice_api::refusal::{Refusal, some_of};
use sluice_gate::{Gate, Node};

pub fn select<'a>(gate: &'a Gate, pools: &[PoolName], named: &[NodeId]) -> Result<Vec<&'a Node>, Refusal> {
    pools.iter().try_for_each(|pool| gate.pool(pool).map(drop))?;
    named.iter().try_for_each(|id| gate.node(id).map(drop))?;
    let (pools, named) = (BTreeSet::from_iter(pools), BTreeSet::from_iter(named));
    let is_chosen =
        |node: &&Node| named.contains(&node.record.id) || node.pools.iter().any(|pool| pools.contains(pool));
    Ok(gate.nodes().filter(is_chosen).collect())
}

/// Lists the nodes' pools. Those that were asked for come first, in that order.
pub fn pool_order(gate: &Gate, asked: &[PoolName], nodes: &[&Node]) -> Vec<PoolName> {
    let usual = gate.default_pool_order(nodes.iter().copied());
    let mut unlisted = BTreeSet::from_iter(&usual);
    asked.iter().chain(&usual).filter(|pool| unlisted.remove(pool)).cloned().collect()
}

pub fn describe(pools: &[PoolName], nodes: &[NodeRef]) -> String {
    some_of(pools.iter().map(ToString::to_string).chain(nodes.iter().map(ToString::to_string)))
}
