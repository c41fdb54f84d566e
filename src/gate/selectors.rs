//! Finds the pools that select a node, without trying each of them.

use std::collections::{BTreeMap, BTreeSet};

use sluice_api::name::{Labels, PoolName};
use sluice_api::pool::Pool;

use crate::counts::mark_in;

/// Pools are filed by their selectors' keys, and then by the values. Thousands of pools share a few sets of keys.
#[derive(Debug, Clone, Default)]
pub struct Selectors(BTreeMap<Vec<String>, BTreeMap<Vec<String>, BTreeSet<PoolName>>>);

impl Selectors {
    pub fn mark(&mut self, pool: &Pool, present: bool) {
        let (keys, values): (Vec<_>, Vec<_>) =
            pool.selector.iter().map(|(key, value)| (key.clone(), value.clone())).unzip();
        mark_in(self.0.entry(keys).or_default(), &values, &pool.name, present);
        // An empty selector matches nothing.
        self.0.retain(|keys, pools| !keys.is_empty() && !pools.is_empty());
    }

    pub fn selecting(&self, labels: &Labels) -> Vec<PoolName> {
        let found = self.0.iter().filter_map(|(keys, pools)| {
            pools.get(&keys.iter().map(|key| labels.get(key).cloned()).collect::<Option<Vec<_>>>()?)
        });
        BTreeSet::from_iter(found.flatten()).into_iter().cloned().collect()
    }
}
