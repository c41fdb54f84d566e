//! A form's fields are keys of an apply file and flags of a command at once. So the request and the command that are
//! made from it cannot differ, and no check is written a second time.

use std::collections::BTreeMap;

use maud::{Markup, html};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sluice_api::kinds::{RolloutRequest, RolloutSpec};
use sluice_api::refusal::Refusal;

use crate::actions::checkbox;
use crate::parts::hidden;

#[derive(Clone, Copy)]
pub enum Input {
    Text,
    /// The items are typed with commas between them.
    List,
    Check,
    Choice(&'static [&'static str]),
    /// This choice is a word of the command, and not a flag.
    Subcommand(&'static [&'static str]),
}

pub struct Form {
    /// This is the key of the kind's section in an apply file.
    pub kind: &'static str,
    pub title: &'static str,
    pub command: &'static str,
    /// Each field has a key, a label and a kind of input.
    pub fields: &'static [(&'static str, &'static str, Input)],
    /// The fields from this one on are folded away until one of them is filled in.
    pub usual: usize,
}

/// An apply file has these keys beside the kind's section.
const OUTER_KEYS: [&str; 2] = ["pools", "stagger"];

/// The entries are kept as they were typed, so that going back loses nothing.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Entries(BTreeMap<String, String>);

impl Entries {
    pub fn get(&self, key: &str) -> &str {
        self.0.get(key).map_or("", |value| value.trim())
    }

    fn items(&self, key: &str) -> Vec<&str> {
        self.get(key).split([',', ' ']).filter(|item| !item.is_empty()).collect()
    }
}

fn flag(key: &str) -> String {
    format!("--{}", key.replace('_', "-"))
}

impl Form {
    fn filled(&self, entries: &Entries) -> impl Iterator<Item = (&'static str, Input)> {
        self.fields
            .iter()
            .filter(|(key, ..)| !entries.items(key).is_empty())
            .map(|(key, _, input)| (*key, *input))
    }

    pub fn inputs(&self, entries: &Entries) -> Markup {
        let input = |at: usize| {
            let (key, label, input) = self.fields[at];
            match input {
                Input::Check => checkbox(key, label, &flag(key), !entries.get(key).is_empty()),
                Input::Text | Input::List => html! {
                    label { (label) input name=(key) value=(entries.get(key)) autofocus[at == 0] autocapitalize="off" spellcheck="false"; }
                },
                Input::Choice(choices) | Input::Subcommand(choices) => html! {
                    label { (label) select name=(key) autofocus[at == 0] {
                        @for choice in choices { option selected[*choice == entries.get(key)] { (choice) } }
                    } }
                },
            }
        };
        html! {
            (hidden(&[("kind", self.kind.into())]))
            @for at in 0..self.usual { (input(at)) }
            details open[self.fields[self.usual..].iter().any(|(key, ..)| !entries.get(key).is_empty())] {
                summary { "More options" }
                @for at in self.usual..self.fields.len() { (input(at)) }
            }
        }
    }

    pub fn hidden_inputs(&self, entries: &Entries) -> Markup {
        let filled = self.filled(entries).map(|(key, _)| (key, entries.get(key).into()));
        hidden(&Vec::from_iter(filled.chain([("kind", self.kind.into())])))
    }

    pub fn request(&self, entries: &Entries) -> Result<RolloutRequest, Refusal> {
        let (mut spec, mut section) = (Map::from_iter([("name".into(), json!(self.kind))]), Map::new());
        for (key, input) in self.filled(entries) {
            let value = match input {
                Input::List => json!(entries.items(key)),
                Input::Check => json!(true),
                Input::Text | Input::Choice(_) | Input::Subcommand(_) => json!(entries.get(key)),
            };
            if OUTER_KEYS.contains(&key) { &mut spec } else { &mut section }.insert(key.into(), value);
        }
        spec.insert(self.kind.into(), section.into());
        let spec: RolloutSpec = serde_path_to_error::deserialize(Value::from(spec)).map_err(|error| {
            let path = error.path().to_string();
            let field = self.fields.iter().find(|(key, ..)| path.split(['.', '[']).any(|part| part == *key));
            let label = field.and_then(|(_, label, _)| label.split(',').next()).unwrap_or(&path);
            Refusal::invalid(format!("{label}: {}", error.inner()), "Nothing was changed.")
        })?;
        spec.request()
    }

    /// Gives the command that asks for the same, as it would be typed in a shell.
    pub fn command(&self, entries: &Entries) -> Result<String, shlex::QuoteError> {
        let words = self.filled(entries).flat_map(|(key, input)| match input {
            Input::Subcommand(_) => vec![entries.get(key).into()],
            Input::Check => vec![flag(key)],
            Input::List => vec![flag(key), entries.items(key).join(",")],
            Input::Text | Input::Choice(_) => vec![flag(key), entries.get(key).into()],
        });
        let words = Vec::from_iter(words);
        Ok(format!("{} {}", self.command, shlex::try_join(words.iter().map(String::as_str))?))
    }
}
