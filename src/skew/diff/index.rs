//! Chooses the objects of a must-gather that are compared, and files them under folded names.

use std::collections::{BTreeMap, HashSet};

use rayon::prelude::*;
use sluice_rules::Rules;
use sluice_rules::layout::ObjectId;
use sluice_rules::value::Text;

use super::normal::Normaliser;
use crate::gather::{Gather, Object};

#[derive(Default)]
pub struct Index<'a> {
    /// Several objects can fold to one name.
    pub objects: BTreeMap<ObjectId, Vec<&'a Object>>,
    /// Each object that is left out comes with the reason.
    pub left_out: Vec<(&'a ObjectId, &'a str)>,
    /// Later revisions do without these objects, so pruning will remove them. Each comes with the reason.
    pub outdated: BTreeMap<ObjectId, &'a str>,
}

enum Placement<'a> {
    LeftOut(&'a str),
    Filed(ObjectId, Option<(u64, &'a str)>),
}

impl<'a> Index<'a> {
    pub fn of(gather: &'a Gather, rules: &'a Rules, normaliser: &Normaliser<'a>) -> Self {
        let in_use = rules.superseded.iter().map(|rule| {
            gather.within(&rule.unless_named_by).flat_map(|it| rule.at.select(&it.body)).collect()
        });
        let in_use: Vec<HashSet<Text>> = in_use.collect();
        let placement = |object: &Object| {
            let (id, body) = (&object.id, Some(&object.body));
            if let Some(rule) = rules.skip.iter().find(|rule| rule.on.matches(id, body)) {
                return Placement::LeftOut(&rule.reason.0);
            }
            let mut superseded = rules.superseded.iter().zip(&in_use);
            if let Some((rule, _)) =
                superseded.find(|(it, used)| it.on.matches(id, body) && !used.contains(&id.name))
            {
                return Placement::LeftOut(&rule.reason.0);
            }
            let mut walk = normaliser.walk(object, false);
            let mut folded = ObjectId { name: walk.name(&id.name), ..id.clone() };
            let prefix = object.body.at(&["metadata", "generateName"]).as_str();
            if !prefix.is_empty() && id.name.starts_with(prefix) && !folded.name.ends_with('>') {
                folded.name = walk.name(prefix) + "<generated>";
            }
            let revision = rules.revision.iter().find(|rule| rule.on.matches(id, body)).and_then(|rule| {
                let (stem, number) = folded.name.rsplit_once('-')?;
                let number = number.parse().ok()?;
                folded.name = format!("{stem}-<revision>").into();
                Some((number, rule.reason.0.as_str()))
            });
            Placement::Filed(folded, revision)
        };
        let placements: Vec<Placement> = gather.objects.par_iter().map(placement).collect();

        let mut newest = BTreeMap::new();
        for placement in &placements {
            if let Placement::Filed(id, Some((number, _))) = placement {
                let newest = newest.entry(id.clone()).or_insert(0);
                *newest = (*number).max(*newest);
            }
        }
        let mut latest = BTreeMap::new();
        for (id, number) in &newest {
            let latest = latest.entry(id.namespace.clone()).or_insert(0);
            *latest = (*number).max(*latest);
        }
        let mut index = Self::default();
        for (object, placement) in gather.objects.iter().zip(placements) {
            match placement {
                Placement::LeftOut(reason) => index.left_out.push((&object.id, reason)),
                Placement::Filed(id, Some((number, reason))) if number < newest[&id] => {
                    index.left_out.push((&object.id, reason));
                }
                Placement::Filed(id, revision) => {
                    let is_owned = !object.body.at(&["metadata", "ownerReferences"]).is_null();
                    if let Some((_, reason)) = revision.filter(|it| is_owned && it.0 < latest[&id.namespace])
                    {
                        index.outdated.insert(id.clone(), reason);
                    }
                    index.objects.entry(id).or_default().push(object);
                }
            }
        }
        index
    }
}
