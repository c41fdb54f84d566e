//! Groups differences into findings by cause, and gives them the ids that exceptions name.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::civil::Date;
use regex::Regex;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Deserializer, Serialize};
use sluice_rules::layout::ObjectId;
use sluice_rules::value::Value;

/// This says how the updated cluster differs from the fresh one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DifferenceKind {
    Changed,
    Added,
    Removed,
    Reordered,
    Leftover,
    Missing,
    /// A CA bundle has more signers. That is explained, and never reported.
    Grown,
    /// The cluster is exposed to a known risk.
    Exposed,
}

impl DifferenceKind {
    pub fn word(self) -> &'static str {
        match self {
            Self::Changed => "changed",
            Self::Added => "added",
            Self::Removed => "removed",
            Self::Reordered => "reordered",
            Self::Leftover => "leftover",
            Self::Missing => "missing",
            Self::Grown => "grown",
            Self::Exposed => "exposed",
        }
    }
}

/// A difference is at one path of one object. Its values are already masked.
pub struct Difference {
    pub object: ObjectId,
    pub path: String,
    pub change: DifferenceKind,
    pub fresh: Value,
    pub updated: Value,
    /// The difference follows from this trait, for this reason.
    pub follows: Option<(String, String)>,
}

#[derive(Serialize)]
pub struct FindingMember {
    pub id: String,
    #[serde(flatten)]
    pub object: ObjectId,
}

#[derive(Serialize)]
pub struct Finding {
    pub id: String,
    /// A finding is named after its first object.
    #[serde(flatten)]
    pub object: ObjectId,
    pub path: String,
    pub change: DifferenceKind,
    pub fresh: Value,
    pub updated: Value,
    pub objects: Vec<FindingMember>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follows_from: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exception: Option<Exception>,
}

impl Finding {
    pub fn title(&self) -> String {
        let more = match self.objects.len() {
            1 => String::new(),
            count => format!(" and {} more", count - 1),
        };
        format!("{} {}{more} {}", self.change.word(), self.object, self.path).trim_end().into()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exception {
    pub id: String,
    /// The title is only for the reader, since only the id is matched.
    #[serde(default)]
    pub finding: String,
    pub owner: String,
    pub reason: String,
    pub link: String,
    /// The exception holds until the end of this day, in UTC.
    #[serde(default, deserialize_with = "date", skip_serializing_if = "Option::is_none")]
    pub expires: Option<Date>,
}

/// Reads a date with or without quotes.
fn date<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Date>, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    text.parse()
        .map(Some)
        .map_err(|_| serde::de::Error::custom(format!("`{text}` is not a date such as 2030-01-31")))
}

/// People keep ids in their exceptions files, so what goes into one must never change.
fn id(parts: &[&str]) -> String {
    hex::encode(&digest(&SHA256, parts.join("\0").as_bytes()).as_ref()[..6])
}

/// A difference has two ids: that of its place, and that of its cause, which other objects can share.
/// `exception` is asked for both, so an exception survives when a group grows from one object or shrinks to it.
pub fn group<'e>(
    differences: Vec<Difference>,
    mut exception: impl FnMut([&str; 2]) -> Option<&'e Exception>,
) -> Result<Vec<Finding>> {
    let of_release = Regex::new(r"(?-u)sha256:[0-9a-f]+|\b[4-9]\.\d+\.\d+(?:-[\w.-]+)?|\b[4-9]\.\d+\b")?;
    let of_container = Regex::new(r"(?:initC|c)ontainers\[name=[^\]]*\]")?;
    let mut places: BTreeMap<_, Vec<Difference>> = BTreeMap::new();
    for it in differences {
        let ObjectId { group, kind, namespace, name } = &it.object;
        let [name, path] = [name.as_str(), &it.path].map(|text| of_release.replace_all(text, ""));
        let id = id(&[group, kind, namespace, &name, &path, it.change.word()]);
        places.entry((it.object.clone(), id, it.follows.clone())).or_default().push(it);
    }
    let mut findings: BTreeMap<_, Finding> = BTreeMap::new();
    for ((object, own, follows), same) in places {
        let (path, change) = (same[0].path.clone(), same[0].change);
        let fresh = merged(same.iter().map(|it| it.fresh.clone()).collect());
        let updated = merged(same.into_iter().map(|it| it.updated).collect());
        let what = match change {
            DifferenceKind::Leftover | DifferenceKind::Missing | DifferenceKind::Exposed => {
                // Every service account's `NAME-token-<generated>` is there for one reason.
                let family = object.name.strip_suffix("-<generated>").and_then(|it| it.rsplit('-').next());
                format!("{} {}", object.kind, family.unwrap_or(&object.name))
            }
            _ => {
                format!("{}\0{}\0{}", of_container.replace_all(&path, ""), fresh.to_line(), updated.to_line())
            }
        };
        let cause = id(&[change.word(), &of_release.replace_all(&what, "")]);
        let exception = exception([&own, &cause]);
        let key = (cause.clone(), follows.as_ref().map(|it| it.0.clone()), exception.map(|it| &it.id));
        let (follows_from, reason) = follows.unzip();
        let finding =
            findings.entry(key).and_modify(|finding| finding.id = cause).or_insert_with(|| Finding {
                id: own.clone(),
                object: object.clone(),
                path,
                change,
                fresh,
                updated,
                objects: Vec::new(),
                follows_from,
                reason,
                exception: exception.cloned(),
            });
        finding.objects.push(FindingMember { id: own, object });
    }
    let mut findings: Vec<_> = findings.into_values().collect();
    findings.sort_by(|a, b| (&a.object, &a.path).cmp(&(&b.object, &b.path)));
    Ok(findings)
}

/// Items that have no key, and objects that share a name, can differ at one path in several ways.
fn merged(mut values: Vec<Value>) -> Value {
    values.sort();
    values.dedup();
    if values.len() == 1 { values.remove(0) } else { Value::List(values.into()) }
}
