//! Brings an object to the form in which two clusters' copies are equal unless they really differ.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use anyhow::Result;
use regex::{Regex, RegexSet};
use sluice_rules::Rules;
use sluice_rules::embedded::{self, Certificate};
use sluice_rules::files::{Rewrite, Treatment};
use sluice_rules::path::PathStep;
use sluice_rules::value::{Text, Value};

use super::identity::Identities;
use super::pending::Pending;
use crate::gather::Object;

/// Documents and encodings are opened to this depth inside one another.
const MAX_EMBEDDING: usize = 4;

pub struct Normaliser<'a> {
    rules: &'a Rules,
    pub identities: Identities<'a>,
    everywhere: Vec<&'a Rewrite>,
    any_rewrite: RegexSet,
    private_key: Regex,
    pub list_keys: Vec<&'a str>,
}

/// A note marks a place where a rule changed something, with a hash of what was there.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Note<'a> {
    pub reason: &'a str,
    pub path: Vec<PathStep>,
    original: u64,
}

impl<'a> Normaliser<'a> {
    pub fn new(rules: &'a Rules, identities: Identities<'a>) -> Result<Self> {
        let everywhere: Vec<_> = rules.rewrite.iter().filter(|rule| rule.paths.is_empty()).collect();
        Ok(Self {
            rules,
            identities,
            any_rewrite: RegexSet::new(everywhere.iter().map(|rule| rule.pattern.0.as_str()))?,
            everywhere,
            private_key: Regex::new(r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|$)")?,
            list_keys: rules.list_key.iter().flat_map(|rule| &rule.fields).map(String::as_str).collect(),
        })
    }

    pub fn walk(&self, object: &Object, takes_notes: bool) -> Walk<'a, '_> {
        let pending = Pending::new(self.rules, object);
        Walk { with: self, pending, path: Vec::new(), embedding: 0, notes: takes_notes.then(Vec::new) }
    }
}

pub struct Walk<'a, 'n> {
    with: &'n Normaliser<'a>,
    pending: Pending<'a>,
    path: Vec<PathStep>,
    embedding: usize,
    pub notes: Option<Vec<Note<'a>>>,
}

impl<'a> Walk<'a, '_> {
    pub fn name(&mut self, name: &str) -> Text {
        let key = |key: &str| PathStep::Key(key.into());
        self.enter(key("metadata"), |walk| walk.enter(key("name"), |walk| walk.fold(name).into()))
    }

    pub fn object(&mut self, body: &Value) -> Value {
        self.map(body.entries(), None)
    }

    fn enter<T>(&mut self, step: PathStep, visit: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.pending.enter(&step);
        self.path.push(step);
        let result = visit(self);
        self.path.pop();
        self.pending.leave(outer);
        result
    }

    fn note(&mut self, reason: &'a str, original: &(impl Hash + ?Sized)) {
        if let Some(notes) = &mut self.notes {
            let mut hasher = DefaultHasher::new();
            original.hash(&mut hasher);
            notes.push(Note { reason, path: self.path.clone(), original: hasher.finish() });
        }
    }

    /// `ignored` is the reason of a rule that ignores a path above, and leaves only what is kept.
    fn value(&mut self, value: &Value, ignored: Option<&'a str>) -> Value {
        let ignored = self
            .pending
            .treated(Treatment::Ignore)
            .or(ignored)
            .filter(|_| self.pending.treated(Treatment::Keep).is_none());
        if let Some(reason) = ignored {
            if matches!(value, Value::Text(_)) || !self.pending.may_keep() {
                self.note(reason, value);
                return Value::Null;
            }
        } else if let Some(reason) = self.pending.treated(Treatment::Presence) {
            self.note(reason, value);
            return Value::text("<any>");
        }
        let normal = match value {
            Value::Null => return Value::Null,
            Value::Text(text) => return self.text(text),
            Value::Map(entries) if value.get("kind").as_str() == "Secret" => {
                self.inner_secret(entries, ignored)
            }
            Value::Map(entries) => self.map(entries, ignored),
            _ => self.list(value.items(), ignored),
        };
        let is_empty = normal.items().is_empty() && normal.entries().is_empty();
        if is_empty && self.pending.treated(Treatment::KeepEmpty).is_none() { Value::Null } else { normal }
    }

    fn map(&mut self, entries: &[(Text, Value)], ignored: Option<&'a str>) -> Value {
        let normal = entries.iter().filter_map(|(key, value)| {
            let key = Text::from(
                self.with.identities.encoded_address(key).map_or_else(|| self.fold(key), Cow::from),
            );
            let value = self.enter(PathStep::Key(key.clone()), |walk| walk.value(value, ignored));
            (!value.is_null()).then_some((key, value))
        });
        Value::map(normal.collect())
    }

    /// Hides the values of a Secret in a template, a file or an annotation, where `oc` has not redacted it.
    fn inner_secret(&mut self, entries: &[(Text, Value)], ignored: Option<&'a str>) -> Value {
        let mut entries = entries.to_vec();
        for (key, values) in &mut entries {
            if let ("data" | "stringData", Value::Map(values)) = (key.as_str(), values) {
                self.note("Secrets are compared by type and key names.", values);
                Arc::make_mut(values).iter_mut().for_each(|(_, value)| *value = Value::text("<any>"));
            }
        }
        self.map(&entries, ignored)
    }

    fn list(&mut self, items: &[Value], ignored: Option<&'a str>) -> Value {
        let (mut normal, mut items) = (Vec::with_capacity(items.len()), items.iter().peekable());
        while let Some(item) = items.next() {
            let key = self.with.list_keys.iter().find(|key| !item.get(key).as_str().is_empty());
            let label = key.map(|key| [key, "=", &self.fold(item.get(key).as_str())].into_iter().collect());
            // A flag's value says nothing alone, and only its flag tells whether to mask it.
            let is_flag = item.as_str().starts_with("--") && !item.as_str().contains('=');
            let argument =
                items.next_if(|next| is_flag && matches!(next, Value::Text(it) if !it.starts_with('-')));
            let joined = argument.map(|it| Value::text(format!("{} {}", item.as_str(), it.as_str())));
            let item = joined.as_ref().unwrap_or(item);
            let item =
                self.enter(PathStep::Item(label.unwrap_or_default()), |walk| walk.value(item, ignored));
            normal.extend((!item.is_null()).then_some(item));
        }
        if self.pending.treated(Treatment::Ordered).is_some() {
            return Value::List(normal.into());
        }
        normal.sort();
        if self.pending.treated(Treatment::Distinct).is_some() {
            normal.dedup();
        }
        Value::Set(normal.into())
    }

    fn text(&mut self, text: &str) -> Value {
        if let Some((reason, amount)) =
            self.pending.treated(Treatment::Quantity).and_then(|it| Some((it, quantity(text)?)))
        {
            self.note(reason, text);
            return Value::text(amount);
        }
        if self.embedding < MAX_EMBEDDING {
            self.embedding += 1;
            let inner = self.embedded(text);
            self.embedding -= 1;
            if let Some(inner) = inner {
                return inner;
            }
        }
        let keyless = self.with.private_key.replace_all(text, "<private key>");
        if matches!(keyless, Cow::Owned(_)) {
            self.note("Each cluster has its own private keys.", text);
        }
        let folded = self.fold(&keyless);
        if !folded.contains('\n') {
            return Value::text(folded);
        }
        let mut lines: Vec<_> =
            folded.lines().map(str::trim_end).filter(|it| !it.is_empty()).map(Value::text).collect();
        if lines.len() == 1 { lines.remove(0) } else { Value::List(lines.into()) }
    }

    fn embedded(&mut self, text: &str) -> Option<Value> {
        if let Some(decoded) = embedded::decode(text) {
            return Some(self.text(&decoded));
        }
        if let Some(certificates) = embedded::certificates(text) {
            self.note("Certificates are compared by subject, key type, usage and lifetime.", text);
            let is_bundle = certificates.iter().any(|it| it.is_authority);
            let lasts = |it: &&Certificate| !(is_bundle && it.is_short_lived);
            let mut summaries: Vec<_> =
                certificates.iter().filter(lasts).map(|it| Value::text(self.fold(&it.summary))).collect();
            summaries.sort();
            summaries.dedup();
            return Some(if is_bundle {
                Value::Bundle(summaries.into())
            } else {
                Value::Set(summaries.into())
            });
        }
        embedded::document(text).map(|document| match self.value(&document, None) {
            Value::Null => Value::text("{}"),
            normal => normal,
        })
    }

    fn fold<'t>(&mut self, original: &'t str) -> Cow<'t, str> {
        let with = self.with;
        let mut reasons = Vec::new();
        let mut text = with.identities.replace(original, &mut |reason| reasons.push(reason));
        let everywhere = if with.any_rewrite.is_match(&text) { &with.everywhere[..] } else { &[] };
        for rule in self.pending.rewrites().chain(everywhere.iter().copied()) {
            if let Cow::Owned(rewritten) = rule.pattern.0.replace_all(&text, &rule.to) {
                text = rewritten.into();
                reasons.push(&rule.reason.0);
            }
        }
        reasons.into_iter().for_each(|reason| self.note(reason, original));
        text
    }
}

/// Gives one spelling to `1000m` and `1`, or to `1024Mi` and `1Gi`.
fn quantity(text: &str) -> Option<String> {
    const UNITS: [(&str, u128); 12] = [
        ("Pi", 1000 << 50),
        ("Ti", 1000 << 40),
        ("Gi", 1000 << 30),
        ("Mi", 1000 << 20),
        ("P", 10u128.pow(18)),
        ("T", 10u128.pow(15)),
        ("G", 10u128.pow(12)),
        ("M", 10u128.pow(9)),
        ("Ki", 1000 << 10),
        ("k", 10u128.pow(6)),
        ("", 1000),
        ("m", 1),
    ];
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let (_, scale) = UNITS.iter().find(|(name, _)| *name == unit)?;
    let thousandths = (number.parse::<f64>().ok().filter(|it| *it > 0.0)? * *scale as f64).round() as u128;
    let (unit, scale) = UNITS.iter().find(|(_, scale)| thousandths.is_multiple_of(*scale))?;
    Some(format!("{}{unit}", thousandths / scale))
}
