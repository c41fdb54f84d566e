//! Tracks which rules apply at each path, as a walk goes down into an object and comes back up.

use sluice_rules::Rules;
use sluice_rules::files::{FieldRule, Rewrite, Treatment};
use sluice_rules::path::{self, PathStep, Pattern, Segment};

use crate::gather::Object;

#[derive(Clone, Copy)]
enum Rule<'a> {
    Field(&'a FieldRule),
    Rewrite(&'a Rewrite),
}

/// A candidate is a rule, with the part of one of its paths that is still to match.
#[derive(Clone, Copy)]
struct Candidate<'a> {
    /// Rules apply in the order in which they are written.
    rank: usize,
    rule: Rule<'a>,
    rest: &'a [Segment],
}

#[derive(Default)]
pub struct Pending<'a> {
    /// This is a stack, in which the candidates from `from` on belong to the present path.
    here: Vec<Candidate<'a>>,
    from: usize,
    /// These have reached a `**`, so their rest may start at any depth. They are most of all candidates, and are kept
    /// apart so that no step has to copy them.
    deep: Vec<Candidate<'a>>,
}

/// A level holds what it takes to go back up by one step.
pub struct Level {
    from: usize,
    deep: usize,
}

impl<'a> Pending<'a> {
    pub fn new(rules: &'a Rules, object: &Object) -> Self {
        let fields = rules.field.iter().map(|it| (Rule::Field(it), &it.on, &it.paths));
        let rewrites = rules.rewrite.iter().map(|it| (Rule::Rewrite(it), &it.on, &it.paths));
        let rules = fields.chain(rewrites).filter(|(_, on, _)| on.matches(&object.id, Some(&object.body)));
        let mut pending = Self::default();
        for (rank, (rule, _, paths)) in rules.enumerate() {
            for Pattern { segments, .. } in paths {
                pending.push(Candidate { rank, rule, rest: segments });
            }
        }
        pending
    }

    fn push(&mut self, candidate: Candidate<'a>) {
        match candidate.rest {
            [Segment::Deep, rest @ ..] => self.deep.push(Candidate { rest, ..candidate }),
            _ => self.here.push(candidate),
        }
    }

    pub fn enter(&mut self, step: &PathStep) -> Level {
        let (outer, end) = (Level { from: self.from, deep: self.deep.len() }, self.here.len());
        for index in outer.from..end {
            match self.here[index] {
                // A rewrite holds for all that is below its path.
                it @ Candidate { rule: Rule::Rewrite(_), rest: [], .. } => self.here.push(it),
                it => path::advance(it.rest, step, &mut |rest| self.push(Candidate { rest, ..it })),
            }
        }
        for index in 0..outer.deep {
            if self.deep[index].rest[0].may_take(step) {
                let it = self.deep[index];
                path::advance(it.rest, step, &mut |rest| self.push(Candidate { rest, ..it }));
            }
        }
        self.here[end..].sort_by_key(|it| it.rank);
        self.from = end;
        outer
    }

    pub fn leave(&mut self, outer: Level) {
        self.here.truncate(self.from);
        self.deep.truncate(outer.deep);
        self.from = outer.from;
    }

    fn matched(&self) -> impl Iterator<Item = Rule<'a>> {
        self.here[self.from..].iter().filter(|it| it.rest.is_empty()).map(|it| it.rule)
    }

    /// Gives the reason of the first rule that treats the present path so.
    pub fn treated(&self, treatment: Treatment) -> Option<&'a str> {
        self.matched().find_map(|rule| match rule {
            Rule::Field(rule) if rule.treat == treatment => Some(rule.reason.0.as_str()),
            _ => None,
        })
    }

    pub fn rewrites(&self) -> impl Iterator<Item = &'a Rewrite> {
        self.matched().filter_map(|rule| if let Rule::Rewrite(rule) = rule { Some(rule) } else { None })
    }

    /// Says whether a rule could keep something at or below the present path.
    pub fn may_keep(&self) -> bool {
        let mut candidates = self.here[self.from..].iter().chain(&self.deep);
        candidates.any(|it| matches!(it.rule, Rule::Field(rule) if rule.treat == Treatment::Keep))
    }
}
