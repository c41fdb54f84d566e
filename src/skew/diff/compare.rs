//! Finds the differences between two values in normal form.

use std::collections::BTreeMap;

use sluice_rules::path::PathStep;
use sluice_rules::value::{Text, Value};

use crate::finding::DifferenceKind;

/// Beyond this many candidate pairs, unequal items are paired in sorted order, so that cost stays linear.
pub const MAX_PAIRS: usize = 400;

pub struct Delta {
    pub path: Vec<PathStep>,
    pub change: DifferenceKind,
    pub fresh: Value,
    pub updated: Value,
}

pub fn deltas(fresh: &Value, updated: &Value, list_keys: &[&str]) -> Vec<Delta> {
    let mut comparison = Comparison { list_keys, path: Vec::new(), deltas: Vec::new() };
    comparison.values(fresh, updated);
    comparison.deltas
}

/// Returns what is left of each side when equal items cancel out, in the order given.
pub fn cancel<'v, T: Ord>(fresh: &'v [T], updated: &'v [T]) -> [Vec<&'v T>; 2] {
    [(fresh, updated), (updated, fresh)].map(|(own, other)| {
        let mut counts = BTreeMap::new();
        other.iter().for_each(|item| *counts.entry(item).or_insert(0) += 1);
        let is_left = |item: &&T| counts.get_mut(*item).filter(|it| **it > 0).map(|it| *it -= 1).is_none();
        own.iter().filter(is_left).collect()
    })
}

/// Pairs the most alike first. An item with no partner is paired with `None`.
pub fn pair<'v>(
    fresh: &[&'v Value],
    updated: &[&'v Value],
    list_keys: &[&str],
) -> Vec<[Option<&'v Value>; 2]> {
    let mut candidates: Vec<_> = (0..fresh.len().min(updated.len())).map(|index| (index, index)).collect();
    if (2..=MAX_PAIRS).contains(&(fresh.len() * updated.len())) {
        candidates = (0..fresh.len()).flat_map(|a| (0..updated.len()).map(move |b| (a, b))).collect();
        candidates.sort_by_cached_key(|&(a, b)| deltas(fresh[a], updated[b], list_keys).len());
    }
    let [mut fresh, mut updated] =
        [fresh, updated].map(|side| side.iter().copied().map(Some).collect::<Vec<_>>());
    let mut pairs = Vec::new();
    for (a, b) in candidates {
        if fresh[a].is_some() && updated[b].is_some() {
            pairs.push([fresh[a].take(), updated[b].take()]);
        }
    }
    pairs.extend(fresh.into_iter().flatten().map(|item| [Some(item), None]));
    pairs.extend(updated.into_iter().flatten().map(|item| [None, Some(item)]));
    pairs
}

struct Comparison<'a> {
    list_keys: &'a [&'a str],
    path: Vec<PathStep>,
    deltas: Vec<Delta>,
}

impl Comparison<'_> {
    fn values(&mut self, fresh: &Value, updated: &Value) {
        use Value::{Bundle, List, Map, Null, Set};
        // Whether a label is an object's only one must not change its finding's path.
        let is_holder = self.path.len() < 2
            || matches!(self.path.last(), Some(PathStep::Key(key)) if key == "labels" || key == "annotations");
        let are_both_empty =
            [fresh, updated].iter().all(|it| it.entries().is_empty() && it.items().is_empty());
        match (fresh, updated) {
            _ if fresh == updated => {}
            (Map(_), Map(_)) => self.maps(fresh, updated),
            (Map(_), Null) | (Null, Map(_)) if is_holder && !are_both_empty => self.maps(fresh, updated),
            (Bundle(fresh), Bundle(updated)) => match cancel(fresh, updated) {
                [lost, _] if lost.is_empty() => self.push(DifferenceKind::Grown, Null, Null),
                [lost, gained] => self.items(lost, gained),
            },
            (List(_) | Set(_) | Null, List(_) | Set(_) | Null) if !are_both_empty => {
                self.lists(fresh, updated)
            }
            _ => self.report(fresh.clone(), updated.clone()),
        }
    }

    fn below(&mut self, step: PathStep, fresh: Option<&Value>, updated: Option<&Value>) {
        self.path.push(step);
        self.values(fresh.unwrap_or(&Value::Null), updated.unwrap_or(&Value::Null));
        self.path.pop();
    }

    fn maps(&mut self, fresh: &Value, updated: &Value) {
        let added = updated.entries().iter().filter(|(key, _)| fresh.get(key).is_null());
        for (key, _) in fresh.entries().iter().chain(added) {
            self.below(PathStep::Key(key.clone()), Some(fresh.get(key)), Some(updated.get(key)));
        }
    }

    fn lists(&mut self, fresh: &Value, updated: &Value) {
        let [lost, gained] = cancel(fresh.items(), updated.items());
        if lost.is_empty() && gained.is_empty() {
            return self.push(DifferenceKind::Reordered, fresh.clone(), updated.clone());
        }
        let all = || fresh.items().iter().chain(updated.items());
        let key = self.list_keys.iter().find(|key| all().all(|item| !item.get(key).as_str().is_empty()));
        if key.is_none() && all().any(|item| item.entries().is_empty()) {
            return match (&lost[..], &gained[..]) {
                // A script among a command's arguments is compared line by line.
                ([fresh @ Value::List(_)], [updated @ Value::List(_)]) => self.lists(fresh, updated),
                _ => self.items(lost, gained),
            };
        }
        // A key may repeat, and a list may have none: such items are paired by likeness.
        let mut groups: BTreeMap<Text, [Vec<&Value>; 2]> = BTreeMap::new();
        for (side, items) in [lost, gained].into_iter().enumerate() {
            for item in items {
                let label = key.map(|key| [key, "=", item.get(key).as_str()].into_iter().collect());
                groups.entry(label.unwrap_or_default()).or_default()[side].push(item);
            }
        }
        for (label, [lost, gained]) in groups {
            for [fresh, updated] in pair(&lost, &gained, self.list_keys) {
                self.below(PathStep::Item(label.clone()), fresh, updated);
            }
        }
    }

    fn items(&mut self, lost: Vec<&Value>, gained: Vec<&Value>) {
        let [lost, gained] = [lost, gained].map(|items| match items.is_empty() {
            true => Value::Null,
            false => Value::List(items.into_iter().cloned().collect()),
        });
        self.report(lost, gained);
    }

    fn report(&mut self, fresh: Value, updated: Value) {
        let change = match (&fresh, &updated) {
            (Value::Null, _) => DifferenceKind::Added,
            (_, Value::Null) => DifferenceKind::Removed,
            _ => DifferenceKind::Changed,
        };
        self.push(change, fresh, updated);
    }

    fn push(&mut self, change: DifferenceKind, fresh: Value, updated: Value) {
        self.deltas.push(Delta { path: self.path.clone(), change, fresh, updated });
    }
}
