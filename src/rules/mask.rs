//! Keeps credentials out of reports. Every value passes through here before a format or an id sees it.

use regex::{Captures, Regex};

use crate::Rules;
use crate::path::{self, PathStep};
use crate::value::Value;

const MASKED: &str = "<masked>";
/// These fields name or describe a credential, and never hold one.
const HARMLESS: [&str; 7] = ["name", "secretName", "mountPath", "path", "mode", "defaultMode", "optional"];

pub struct Masks<'a> {
    keys: Vec<&'a Regex>,
    /// Each pattern comes with whether a match must look random.
    texts: Vec<(&'a Regex, bool)>,
}

impl<'a> Masks<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self {
            keys: rules.mask.iter().filter_map(|rule| Some(&rule.key.as_ref()?.0)).collect(),
            texts: rules
                .mask
                .iter()
                .filter_map(|rule| Some((&rule.text.as_ref()?.0, rule.if_random)))
                .collect(),
        }
    }

    pub fn text(&self, text: &str) -> String {
        self.texts.iter().fold(text.into(), |text, (regex, if_random)| {
            let mask = |found: &Captures| match *if_random && !looks_random(&found[0]) {
                true => found[0].to_owned(),
                false => format!("{}{MASKED}", found.name("keep").map_or("", |it| it.as_str())),
            };
            regex.replace_all(&text, mask).into()
        })
    }

    pub fn path(&self, path: &[PathStep]) -> String {
        let mask = |step: &PathStep| match step {
            PathStep::Key(key) => PathStep::Key(self.text(key).into()),
            PathStep::Item(label) => match label.split_once('=') {
                Some((field, value)) => PathStep::Item(format!("{field}={}", self.text(value)).into()),
                None => step.clone(),
            },
        };
        path::render(&path.iter().map(mask).collect::<Vec<_>>())
    }

    pub fn value(&self, kind: &str, path: &[PathStep], value: &Value) -> Value {
        let is_secret_data = kind == "Secret"
            && matches!(path.first(), Some(PathStep::Key(key)) if key == "data" || key == "stringData");
        let is_hidden =
            path.iter().any(|(PathStep::Key(name) | PathStep::Item(name))| self.is_sensitive(name));
        match path.last() {
            _ if is_secret_data && !value.is_null() => Value::text(MASKED),
            Some(PathStep::Key(key)) => self.below(key, value, is_hidden),
            _ => self.below("", value, is_hidden),
        }
    }

    fn is_sensitive(&self, name: &str) -> bool {
        self.keys.iter().any(|regex| regex.is_match(name))
    }

    fn below(&self, key: &str, value: &Value, is_hidden: bool) -> Value {
        match value {
            Value::Null => Value::Null,
            Value::Text(text) if matches!(text.as_str(), "" | "true" | "false") => value.clone(),
            Value::Text(_) if is_hidden && !HARMLESS.contains(&key) => Value::text(MASKED),
            Value::Text(text) => Value::text(self.text(text)),
            Value::Map(entries) => {
                // An environment variable or a file is named by one field and held in another.
                let is_hidden =
                    is_hidden || ["name", "path"].iter().any(|it| self.is_sensitive(value.get(it).as_str()));
                // The `key` of a toleration, a selector or a volume's item is a name.
                let has_named_key = ["operator", "effect", "path"].iter().any(|it| !value.get(it).is_null());
                let masked = entries.iter().map(|(key, it)| {
                    let is_sensitive = self.is_sensitive(key) && !(key == "key" && has_named_key);
                    (self.text(key).into(), self.below(key, it, is_hidden || is_sensitive))
                });
                Value::map(masked.collect())
            }
            _ => Value::List(value.items().iter().map(|item| self.below("", item, is_hidden)).collect()),
        }
    }
}

/// Words and camelCase seldom step from a small letter to a capital, or between letters and digits.
/// An image's digest is random, and public.
fn looks_random(text: &str) -> bool {
    let is_jump = |pair: &&[u8]| {
        pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase()
            || pair.iter().any(u8::is_ascii_digit) && pair.iter().any(u8::is_ascii_alphabetic)
    };
    let is_unbroken = |word: &str| word.len() >= 20 && word.contains(|c: char| c.is_ascii_digit());
    let jumps = text.as_bytes().windows(2).filter(is_jump).count();
    !text.starts_with("sha256:")
        && (4 * jumps >= text.len() || text.ends_with("==") || text.split(['-', '_', '/']).any(is_unbroken))
}
