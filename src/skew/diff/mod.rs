//! Compares two must-gathers: pair the objects, bring each pair to normal form, and report what is left.

mod compare;
mod follows;
mod identity;
mod index;
mod normal;
mod pending;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use rayon::prelude::*;
use sluice_rules::layout::{Collection, ObjectId};
use sluice_rules::path::PathStep;
use sluice_rules::value::{Text, Value};
use sluice_rules::{Masks, Rules};

use self::compare::{Delta, cancel, deltas, pair};
use self::identity::Identities;
use self::index::Index;
use self::normal::{Normaliser, Note};
use crate::cluster::Cluster;
use crate::finding::{Difference, DifferenceKind};
use crate::gather::{Blocks, Gather, Object, ReadFilter};
use crate::report::{Ignored, NotCollected, SkewReport};

const SIDES: [&str; 2] = ["fresh", "updated"];

pub fn diff(sources: [&Path; 2], rules: &Rules, explains: bool) -> Result<(SkewReport, Vec<Difference>)> {
    let is_compared = |collection: &Collection| !rules.skip.iter().any(|rule| rule.on.covers(collection));
    let is_needed = |it: &Object| !rules.skip.iter().any(|rule| rule.on.matches(&it.id, Some(&it.body)));
    let blocks = Blocks::default();
    let load = |side: usize| -> Result<(Cluster, Gather)> {
        let mut gather = Gather::load(
            sources[side],
            &ReadFilter { collection: &is_compared, object: &is_needed, daemon_logs: false },
            &blocks,
        )?;
        gather.note_complete_kinds(rules);
        Ok((Cluster::of(sources[side].display().to_string(), &gather, rules), gather))
    };
    // Side by side, two folders would reach each block that they share at the same moment, and both parse it. An
    // archive has to be unpacked by one thread, so there it pays.
    let (fresh, updated) = match sources.iter().all(|source| source.is_dir()) {
        true => (load(0), load(1)),
        false => rayon::join(|| load(0), || load(1)),
    };
    let ((fresh, fresh_gather), (updated, updated_gather)) = (fresh?, updated?);
    let gathers = [&fresh_gather, &updated_gather];
    let normaliser = Normaliser::new(rules, Identities::of(gathers, rules)?)?;
    let index = |gather| Index::of(gather, rules, &normaliser);
    let indexes = <[Index; 2]>::from(rayon::join(|| index(gathers[0]), || index(gathers[1])));
    // Only the explanation shows whether a user's rule did anything.
    let takes_notes = explains || !rules.added.is_empty();
    let differ = Differ { gathers, normaliser, takes_notes };

    let ids: BTreeSet<&ObjectId> = indexes.iter().flat_map(|index| index.objects.keys()).collect();
    let copies = |id| indexes.each_ref().map(|index| index.objects.get(id).map_or(&[][..], Vec::as_slice));
    let compare = |id| match indexes.iter().find_map(|index| index.outdated.get(id)) {
        Some(reason) if copies(id).iter().any(|it| it.is_empty()) => {
            Outcome { ignored: vec![(reason, Vec::new())], ..Outcome::default() }
        }
        _ => differ.compare(id, copies(id)),
    };
    let outcomes: Vec<_> = ids.into_par_iter().map(|id| (id, compare(id))).collect();

    let mismatches = follows::mismatches(&fresh, &updated, rules);
    let follows: Vec<_> =
        rules.follows.iter().filter(|it| mismatches.iter().any(|m| follows::applies_to(it, m))).collect();
    let masks = Masks::new(rules);
    let mut report =
        SkewReport { fresh: Some(fresh), updated: Some(updated), mismatches, ..SkewReport::default() };
    let describe = |id: &ObjectId, delta: &Delta| {
        let follows = follows.iter().find(|rule| follows::explains(rule, id, delta));
        let [fresh, updated] =
            [&delta.fresh, &delta.updated].map(|it| masks.value(&id.kind, &delta.path, it));
        let follows = follows.map(|rule| (rule.from.clone(), rule.reason.0.clone()));
        Difference {
            object: id.clone(),
            path: masks.path(&delta.path),
            change: delta.change,
            fresh,
            updated,
            follows,
        }
    };
    let differences = outcomes
        .par_iter()
        .flat_map_iter(|(id, it)| it.deltas.iter().map(|delta| describe(id, delta)))
        .collect();
    let mut ignored: BTreeMap<&str, BTreeSet<String>> = BTreeMap::new();
    for (id, outcome) in outcomes {
        for (reason, path) in outcome.ignored {
            ignored
                .entry(reason)
                .or_default()
                .insert(format!("{id} {}", masks.path(&path)).trim_end().into());
        }
        report
            .not_collected
            .extend(outcome.not_collected.map(|from| NotCollected { object: id.clone(), from }));
    }
    for (id, reason) in indexes.iter().flat_map(|index| &index.left_out) {
        ignored.entry(reason).or_default().insert(id.to_string());
    }
    for collection in gathers.iter().flat_map(|gather| &gather.unread) {
        for rule in rules.skip.iter().filter(|rule| rule.on.covers(collection)) {
            ignored.entry(&rule.reason.0).or_default().insert(format!("all {}", collection.resource));
        }
    }
    let unused = rules.added.iter().filter(|reason| !ignored.contains_key(reason.as_str()));
    report.warnings.extend(unused.map(|reason| format!("the rule \"{reason}\" hid nothing")));
    if differ.lacks_managers() {
        report
            .warnings
            .push("only one must-gather has managedFields, so field managers were not compared".into());
    }
    if explains {
        report.ignored =
            ignored.into_iter().map(|(reason, places)| Ignored { reason: reason.into(), places }).collect();
    }
    // The process is about to end, and freeing every value would add a tenth to its time.
    std::mem::forget((fresh_gather, updated_gather, blocks));
    Ok((report, differences))
}

/// Drops the fields that are equal as they stand, such as CRD schemas and the files in a ConfigMap. They hold nearly
/// all the bytes.
fn differing_fields(body: &Value, other: &Value) -> Value {
    const LARGE: usize = 2048;
    let differing = body.entries().iter().filter(|(key, value)| other.get(key) != value);
    let fields = differing.map(|(key, value)| match value {
        Value::Map(entries) => {
            let is_equal =
                |(name, it): &&(Text, Value)| it.as_str().len() > LARGE && other.at(&[key, name]) == it;
            (key.clone(), Value::Map(entries.iter().filter(|it| !is_equal(it)).cloned().collect()))
        }
        _ => (key.clone(), value.clone()),
    });
    Value::Map(fields.collect())
}

struct Differ<'a> {
    gathers: [&'a Gather; 2],
    normaliser: Normaliser<'a>,
    takes_notes: bool,
}

#[derive(Default)]
struct Outcome<'a> {
    deltas: Vec<Delta>,
    /// Each ignored path comes with its reason.
    ignored: Vec<(&'a str, Vec<PathStep>)>,
    not_collected: Option<&'static str>,
}

impl<'a> Differ<'a> {
    fn lacks_managers(&self) -> bool {
        self.gathers[0].has_managed_fields != self.gathers[1].has_managed_fields
    }

    /// Compares the objects that share a folded name. Most often each side has one.
    fn compare(&self, id: &ObjectId, copies: [&[&Object]; 2]) -> Outcome<'a> {
        let mut outcome = Outcome::default();
        if let [[], [only, ..]] | [[only, ..], []] = copies {
            self.unpaired(only, usize::from(copies[1].is_empty()), &mut outcome);
            return outcome;
        }
        let mut notes: [Vec<Note>; 2] = Default::default();
        let mut shapes = [0, 1].map(|side| {
            let shapes = copies[side].iter().map(|object| {
                let mut walk = self.normaliser.walk(object, self.takes_notes);
                if self.takes_notes {
                    walk.name(&object.id.name);
                }
                let shape = match copies {
                    [[_], [_]] => walk.object(&differing_fields(&object.body, &copies[1 - side][0].body)),
                    _ => walk.object(&object.body),
                };
                notes[side].extend(walk.notes.unwrap_or_default());
                shape
            });
            shapes.collect::<Vec<_>>()
        });
        let unequal = cancel(&notes[0], &notes[1]).into_iter().flatten();
        outcome.ignored.extend(unequal.map(|note| (note.reason, note.path.clone())));

        // Clusters may have any number of nodes, so only the distinct shapes of a role count.
        let is_per_node = self.normaliser.identities.roles.iter().any(|role| id.name.contains(role));
        if is_per_node {
            for shapes in &mut shapes {
                shapes.sort();
                shapes.dedup();
            }
        }
        let keys = &self.normaliser.list_keys;
        let nearest = |shape: &Value, side: usize| {
            let candidates = shapes[side].iter().take(compare::MAX_PAIRS.isqrt());
            candidates.min_by_key(|other| deltas(shape, other, keys).len()).filter(|_| is_per_node)
        };
        let [lost, gained] = cancel(&shapes[0], &shapes[1]);
        for [fresh, updated] in pair(&lost, &gained, keys) {
            match [fresh.or_else(|| nearest(updated?, 0)), updated.or_else(|| nearest(fresh?, 1))] {
                [Some(fresh), Some(updated)] => outcome.deltas.extend(deltas(fresh, updated, keys)),
                [fresh, _] => self.unpaired(copies[0][0], usize::from(fresh.is_some()), &mut outcome),
            }
        }
        let managers = ["metadata", "managedFields"].map(|key| PathStep::Key(key.into()));
        outcome.deltas.retain(|delta| {
            if delta.change == DifferenceKind::Grown {
                outcome.ignored.push(("CA bundles gain signers as they rotate.", delta.path.clone()));
            }
            delta.change != DifferenceKind::Grown
                && !(self.lacks_managers() && delta.path.starts_with(&managers))
        });
        outcome
    }

    fn unpaired(&self, object: &Object, lacking: usize, outcome: &mut Outcome) {
        if !self.gathers[lacking].complete.contains(&object.collection) {
            outcome.not_collected = Some(SIDES[lacking]);
            return;
        }
        let change = [DifferenceKind::Leftover, DifferenceKind::Missing][lacking];
        outcome.deltas.push(Delta { path: Vec::new(), change, fresh: Value::Null, updated: Value::Null });
    }
}
