//! Holds the counters and sets that the index is made of.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

/// This counts how many times each key has been added.
#[derive(Debug, Clone, PartialEq)]
pub struct Counts<K>(BTreeMap<K, usize>);

impl<K> Default for Counts<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord> Counts<K> {
    pub fn get(&self, key: &K) -> usize {
        self.0.get(key).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, usize)> {
        self.0.iter().map(|(key, count)| (key, *count))
    }

    pub fn mark(&mut self, key: K, present: bool) {
        match (self.0.entry(key), present) {
            (entry, true) => *entry.or_default() += 1,
            (Entry::Occupied(mut entry), false) if *entry.get() > 1 => *entry.get_mut() -= 1,
            (Entry::Occupied(entry), false) => drop(entry.remove_entry()),
            (Entry::Vacant(_), false) => (),
        }
    }
}

impl<G: Ord + Clone> Counts<(G, usize)> {
    /// Returns the lowest position in a group of nodes. An empty group holds nothing up.
    pub fn least(&self, group: &G) -> usize {
        let positions = (group.clone(), 0)..=(group.clone(), usize::MAX);
        self.0.range(positions).next().map_or(usize::MAX, |((_, position), _)| *position)
    }

    pub fn at_or_past(&self, group: &G, position: usize) -> usize {
        self.0.range((group.clone(), position)..=(group.clone(), usize::MAX)).map(|(_, count)| count).sum()
    }
}

pub fn mark<T: Ord>(set: &mut BTreeSet<T>, item: T, present: bool) {
    if present {
        set.insert(item);
    } else {
        set.remove(&item);
    }
}

pub fn mark_in<K: Ord + Clone, T: Ord + Clone>(
    sets: &mut BTreeMap<K, BTreeSet<T>>,
    key: &K,
    item: &T,
    present: bool,
) {
    if present {
        sets.entry(key.clone()).or_default().insert(item.clone());
    } else if sets.get_mut(key).is_some_and(|set| set.remove(item) && set.is_empty()) {
        sets.remove(key);
    }
}
