//! Defines the parts that many kinds of rule have: a reason, a regular expression, and a scope of objects.

use regex::Regex;
use serde::Deserialize;

use crate::layout::{Collection, ObjectId, resource_of};
use crate::path::Glob;
use crate::value::{Text, Value};

/// A reason may not be blank.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Reason(pub String);

impl TryFrom<String> for Reason {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.trim().is_empty() { Err("the reason is empty") } else { Ok(Self(text)) }
    }
}

#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Expression(pub Regex);

impl TryFrom<String> for Expression {
    type Error = regex::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Regex::new(&text).map(Self)
    }
}

/// A scope says which objects a rule is about. A list that is left out matches all.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scope {
    pub kinds: Vec<KindName>,
    pub namespaces: Vec<Glob>,
    pub names: Vec<Glob>,
    /// An object must have all of these labels.
    pub labels: Vec<String>,
}

/// A kind is written `Kind` or `Kind.group`. The group with no name is `core`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct KindName {
    pub text: String,
    kind: String,
    group: Option<Text>,
    resource: String,
}

impl TryFrom<String> for KindName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (kind, group) = text.split_once('.').map_or((&*text, None), |(kind, group)| (kind, Some(group)));
        if !kind.starts_with(|c: char| c.is_ascii_uppercase()) || !kind.chars().all(char::is_alphanumeric) {
            return Err(format!("`{text}` is not a kind, such as ConfigMap or Job.batch"));
        }
        let group = group.map(|it| if it == "core" { "" } else { it }.into());
        Ok(Self { kind: kind.into(), group, resource: resource_of(kind), text })
    }
}

fn any_or_all<T>(choices: &[T], matches: impl Fn(&T) -> bool) -> bool {
    choices.is_empty() || choices.iter().any(matches)
}

impl Scope {
    /// Without the object's body, a scope that asks for labels matches nothing.
    pub fn matches(&self, id: &ObjectId, body: Option<&Value>) -> bool {
        let has = |label: &String| body.is_some_and(|it| !it.at(&["metadata", "labels", label]).is_null());
        any_or_all(&self.kinds, |it| it.kind == id.kind && it.group.iter().all(|group| *group == id.group))
            && any_or_all(&self.namespaces, |glob| glob.matches(&id.namespace))
            && any_or_all(&self.names, |glob| glob.matches(&id.name))
            && self.labels.iter().all(has)
    }

    /// Says whether some object of the collection could match.
    pub fn touches(&self, collection: &Collection) -> bool {
        let Collection { namespace, group, resource } = collection;
        any_or_all(&self.kinds, |it| it.resource == *resource && it.group.iter().all(|it| it == group))
            && any_or_all(&self.namespaces, |glob| glob.matches(namespace))
    }

    /// Says whether every object of the collection matches.
    pub fn covers(&self, collection: &Collection) -> bool {
        self.names.is_empty() && self.labels.is_empty() && self.touches(collection)
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.kinds.is_empty() && self.namespaces.is_empty() && self.names.is_empty() && self.labels.is_empty()
    }
}
