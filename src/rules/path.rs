//! Defines paths into an object, as findings print them, and the patterns that rules match them with.

use std::fmt::Write;

use anyhow::{Context, Error, Result, ensure};
use serde::Deserialize;

use crate::embedded;
use crate::value::{Text, Value};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum PathStep {
    Key(Text),
    /// An item's label is like `name=etcd`, or is empty if the item has no key.
    Item(Text),
}

/// Returns text such as `spec.containers[name=etcd].image` or `metadata.labels["a.b/c"]`.
pub fn render(path: &[PathStep]) -> String {
    let mut text = String::new();
    for step in path {
        // Writing to a string cannot fail.
        let _ = match step {
            PathStep::Key(key) if !key.is_empty() && key.chars().all(is_bare) => {
                write!(text, "{}{key}", if text.is_empty() { "" } else { "." })
            }
            PathStep::Key(key) => write!(text, "[\"{key}\"]"),
            PathStep::Item(label) => write!(text, "[{label}]"),
        };
    }
    text
}

fn is_bare(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

/// In a glob, `*` stands for any run of characters.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "String")]
pub struct Glob {
    /// Parts are often empty. An empty `String` has a dangling pointer, on which glibc's `memcmp` is slow with AVX-512.
    parts: Vec<Text>,
    /// Every key of every object meets dozens of globs, and its first byte rules out most.
    first_byte: Option<u8>,
}

impl From<String> for Glob {
    fn from(text: String) -> Self {
        let first_byte = text.bytes().next().filter(|byte| *byte != b'*');
        Self { parts: text.split('*').map(Into::into).collect(), first_byte }
    }
}

impl Glob {
    #[inline]
    pub fn matches(&self, text: &str) -> bool {
        self.may_match(text) && self.matches_whole(text)
    }

    #[inline]
    fn may_match(&self, text: &str) -> bool {
        self.first_byte.is_none() || self.first_byte == text.bytes().next()
    }

    fn matches_whole(&self, text: &str) -> bool {
        let [first, middle @ .., last] = &self.parts[..] else { return self.parts[0] == text };
        let inner = text.strip_prefix(first.as_str()).and_then(|rest| rest.strip_suffix(last.as_str()));
        let after = |rest, part: &Text| str::split_once(rest, part.as_str()).map(|(_, after)| after);
        inner.and_then(|inner| middle.iter().try_fold(inner, after)).is_some()
    }
}

impl std::fmt::Display for Glob {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.parts.join("*"))
    }
}

#[derive(Debug, Clone)]
pub enum Segment {
    Key(Glob),
    Item(Glob),
    /// `**` matches any number of steps.
    Deep,
}

impl Segment {
    /// This is a quick test, which rules out most of the steps that [`advance`] would not take.
    #[inline]
    pub fn may_take(&self, step: &PathStep) -> bool {
        match (self, step) {
            (Self::Key(glob), PathStep::Key(text)) | (Self::Item(glob), PathStep::Item(text)) => {
                glob.may_match(text)
            }
            _ => matches!(self, Self::Deep),
        }
    }
}

/// Gives `next` what is left of a pattern after `step`, for each way in which it can take the step.
pub fn advance<'a>(pattern: &'a [Segment], step: &PathStep, next: &mut impl FnMut(&'a [Segment])) {
    match (pattern, step) {
        ([Segment::Deep, rest @ ..], _) => {
            next(pattern);
            advance(rest, step, next);
        }
        ([Segment::Key(glob), rest @ ..], PathStep::Key(text))
        | ([Segment::Item(glob), rest @ ..], PathStep::Item(text))
            if glob.matches(text) =>
        {
            next(rest)
        }
        _ => {}
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern {
    pub text: String,
    pub segments: Vec<Segment>,
}

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let segments = parse(&text).map_err(|error| {
            anyhow::anyhow!(
                "path `{text}` {error}\n  Write it as findings do: spec.containers[*].image, or \
                 metadata.labels[\"a.b/c\"]."
            )
        })?;
        Ok(Self { text, segments })
    }
}

fn parse(mut rest: &str) -> Result<Vec<Segment>> {
    let mut segments = Vec::new();
    while !rest.is_empty() {
        let (segment, after) = if let Some(quoted) = rest.strip_prefix("[\"") {
            let (key, after) = quoted.split_once("\"]").context("has an unclosed quote")?;
            (Segment::Key(key.to_owned().into()), after)
        } else if let Some(item) = rest.strip_prefix('[') {
            let (label, after) = item.split_once(']').context("has an unclosed bracket")?;
            ensure!(matches!(label, "" | "*") || label.contains('='), "has an item that is not KEY=VALUE");
            (Segment::Item(label.to_owned().into()), after)
        } else {
            let bare =
                if segments.is_empty() { rest } else { rest.strip_prefix('.').context("lacks a dot")? };
            let (key, after) = bare.split_at(bare.find(['.', '[']).unwrap_or(bare.len()));
            ensure!(!key.is_empty(), "has an empty step");
            ensure!(key.chars().all(|c| is_bare(c) || c == '*'), "has a key that needs quotes");
            (if key == "**" { Segment::Deep } else { Segment::Key(key.to_owned().into()) }, after)
        };
        segments.push(segment);
        rest = after;
    }
    ensure!(!matches!(segments.last(), None | Some(Segment::Deep)), "does not end in a key or an item");
    Ok(segments)
}

impl Pattern {
    /// Says whether the pattern matches the path or one above it.
    pub fn covers(&self, path: &[PathStep]) -> bool {
        fn covers(pattern: &[Segment], path: &[PathStep]) -> bool {
            let mut found = pattern.is_empty();
            if let [step, below @ ..] = path {
                advance(pattern, step, &mut |rest| found = found || covers(rest, below));
            }
            found
        }
        covers(&self.segments, path)
    }

    /// Returns the scalars at this path, or in a list there. The path may lead into documents that strings hold.
    pub fn select(&self, root: &Value) -> Vec<Text> {
        let mut found = Vec::new();
        self.visit(root, &mut |_, text| found.push(text.clone()));
        found
    }

    /// Calls `found` for each scalar that `select` would return, with the path that led to it.
    pub fn visit(&self, root: &Value, found: &mut dyn FnMut(&[PathStep], &Text)) {
        Search { path: Vec::new(), found }.within(&self.segments, root);
    }
}

struct Search<'a> {
    path: Vec<PathStep>,
    found: &'a mut dyn FnMut(&[PathStep], &Text),
}

impl Search<'_> {
    fn within(&mut self, pattern: &[Segment], value: &Value) {
        match (pattern, value) {
            ([], Value::Text(text)) => (self.found)(&self.path, text),
            ([], _) => value.items().iter().for_each(|item| self.within(pattern, item)),
            ([Segment::Deep, rest @ ..], _) => {
                self.within(rest, value);
                value.items().iter().for_each(|item| self.item(pattern, item));
                value.entries().iter().for_each(|entry| self.entry(pattern, entry));
            }
            (_, Value::Text(text)) => embedded::document(text).iter().for_each(|it| self.within(pattern, it)),
            ([Segment::Key(glob), rest @ ..], _) => {
                value
                    .entries()
                    .iter()
                    .filter(|(key, _)| glob.matches(key))
                    .for_each(|it| self.entry(rest, it));
            }
            ([Segment::Item(glob), rest @ ..], _) => {
                let is_labelled =
                    |(key, field): &(Text, Value)| glob.matches(&format!("{key}={}", field.as_str()));
                let is_chosen = |item: &&Value| glob.matches("") || item.entries().iter().any(is_labelled);
                value.items().iter().filter(is_chosen).for_each(|item| self.item(rest, item));
            }
        }
    }

    fn entry(&mut self, pattern: &[Segment], (key, value): &(Text, Value)) {
        self.path.push(PathStep::Key(key.clone()));
        self.within(pattern, value);
        self.path.pop();
    }

    /// A variable's name or a file's path says whether it holds a credential.
    fn item(&mut self, pattern: &[Segment], item: &Value) {
        let key = ["name", "path"].into_iter().find(|key| !item.get(key).is_null());
        let label = key.map(|key| [key, "=", item.get(key).as_str()].into_iter().collect());
        self.path.push(PathStep::Item(label.unwrap_or_default()));
        self.within(pattern, item);
        self.path.pop();
    }
}
