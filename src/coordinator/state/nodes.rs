//! Stores each node as two records, its facts and the rest. Both are always written in one transaction.

use std::collections::BTreeMap;

use anyhow::Result;
use sluice_api::name::NodeId;
use sluice_api::node::{FactsRecord, NodeRecord};
use sluice_api::record::{Snapshot, Write};

/// Also gives the writes that take facts out of nodes' own records, where formats 2 and 3 kept them.
pub fn load(store: &mut Snapshot) -> Result<(Vec<NodeRecord>, Vec<Write>)> {
    let mut facts = BTreeMap::from_iter(store.take::<FactsRecord>()?.into_iter().map(|it| (it.id, it.facts)));
    let (mut nodes, mut writes) = (store.take::<NodeRecord>()?, Vec::new());
    for node in &mut nodes {
        match node.facts {
            Some(_) => writes.extend(put(node.clone(), true)),
            None => node.facts = facts.remove(&node.id),
        }
    }
    Ok((nodes, writes))
}

pub fn put(mut record: NodeRecord, has_new_facts: bool) -> impl Iterator<Item = Write> {
    let facts = record.facts.take().filter(|_| has_new_facts);
    let facts = facts.map(|facts| Write::put(&FactsRecord { id: record.id.clone(), facts }).with_next());
    facts.into_iter().chain([Write::put(&record)])
}

pub fn delete(id: &NodeId) -> [Write; 2] {
    [Write::delete::<FactsRecord>(id).with_next(), Write::delete::<NodeRecord>(id)]
}
