//! Tells which differences follow from a platform, a release or another trait that the clusters do not share.

use sluice_rules::files::Follows;
use sluice_rules::layout::ObjectId;
use sluice_rules::{Rules, path};

use super::compare::Delta;
use crate::cluster::Cluster;
use crate::report::Mismatch;

pub fn mismatches(fresh: &Cluster, updated: &Cluster, rules: &Rules) -> Vec<Mismatch> {
    let mismatches = rules.traits.iter().filter_map(|rule| {
        let (fresh, updated) =
            (fresh.traits.get(&rule.name)?.clone(), updated.traits.get(&rule.name)?.clone());
        let reason = rule.reason.0.clone();
        (fresh != updated).then(|| Mismatch { name: rule.name.clone(), fresh, updated, reason })
    });
    mismatches.collect()
}

pub fn applies_to(rule: &Follows, Mismatch { name, fresh, updated, .. }: &Mismatch) -> bool {
    rule.from == *name && rule.when.iter().all(|value| value == fresh || value == updated)
}

pub fn explains(rule: &Follows, object: &ObjectId, delta: &Delta) -> bool {
    let sides = || [&delta.fresh, &delta.updated].map(|value| value.to_line());
    rule.on.matches(object, None)
        && (rule.paths.is_empty() || rule.paths.iter().any(|pattern| pattern.covers(&delta.path)))
        && rule
            .mentions
            .iter()
            .all(|it| it.0.is_match(&format!("{object} {} {}", path::render(&delta.path), sides().join(" "))))
        && rule.same_without.iter().all(|it| {
            let [fresh, updated] = sides();
            it.0.replace_all(&fresh, "") == it.0.replace_all(&updated, "")
        })
}
