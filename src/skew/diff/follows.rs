//! Tells which differences follow from a platform, a release or another trait that the clusters do not share.

use super::compare::Delta;
use crate::skew::cluster::Cluster;
use crate::skew::gather::ObjectId;
use crate::skew::path;
use crate::skew::report::Mismatch;
use crate::skew::rules::{Follows, Rules};

pub fn mismatches(fresh: &Cluster, updated: &Cluster, rules: &Rules) -> Vec<Mismatch> {
    let mismatches = rules.traits.iter().filter_map(|rule| {
        let (fresh, updated) =
            (fresh.traits.get(&rule.name)?.clone(), updated.traits.get(&rule.name)?.clone());
        let reason = rule.reason.0.clone();
        (fresh != updated).then(|| Mismatch { name: rule.name.clone(), fresh, updated, reason })
    });
    mismatches.collect()
}

impl Follows {
    pub fn applies_to(&self, Mismatch { name, fresh, updated, .. }: &Mismatch) -> bool {
        self.from == *name && self.when.iter().all(|value| value == fresh || value == updated)
    }

    pub fn explains(&self, object: &ObjectId, delta: &Delta) -> bool {
        let sides = || [&delta.fresh, &delta.updated].map(|value| value.to_line());
        self.on.matches(object, None)
            && (self.paths.is_empty() || self.paths.iter().any(|pattern| pattern.covers(&delta.path)))
            && self.mentions.iter().all(|it| {
                it.0.is_match(&format!("{object} {} {}", path::render(&delta.path), sides().join(" ")))
            })
            && self.same_without.iter().all(|it| {
                let [fresh, updated] = sides();
                it.0.replace_all(&fresh, "") == it.0.replace_all(&updated, "")
            })
    }
}
