//! Differences, the findings that group them by cause, and the ids that exceptions name.

use std::collections::BTreeMap;

use anyhow::Result;
use regex::Regex;
use ring::digest::{SHA256, digest};
use serde::Serialize;
use sluice_rules::layout::ObjectId;
use sluice_rules::value::Value;

use crate::exceptions::Exception;

/// What the updated cluster has, against the fresh one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Changed,
    Added,
    Removed,
    Reordered,
    Leftover,
    Missing,
    /// A CA bundle with more signers. It is explained, and never reported.
    Grown,
    /// Of a known risk.
    Exposed,
}

impl Change {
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

/// One path of one object. Its values are already masked.
pub struct Difference {
    pub object: ObjectId,
    pub path: String,
    pub change: Change,
    pub fresh: Value,
    pub updated: Value,
    /// A trait, and the reason.
    pub follows: Option<(String, String)>,
}

#[derive(Serialize)]
pub struct Member {
    pub id: String,
    #[serde(flatten)]
    pub object: ObjectId,
}

#[derive(Serialize)]
pub struct Finding {
    pub id: String,
    /// Those of the first object.
    #[serde(flatten)]
    pub object: ObjectId,
    pub path: String,
    pub change: Change,
    pub fresh: Value,
    pub updated: Value,
    pub objects: Vec<Member>,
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
            Change::Leftover | Change::Missing | Change::Exposed => {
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
        finding.objects.push(Member { id: own, object });
    }
    let mut findings: Vec<_> = findings.into_values().collect();
    findings.sort_by(|a, b| (&a.object, &a.path).cmp(&(&b.object, &b.path)));
    Ok(findings)
}

/// Items that have no key, and objects that share a name, can differ at one path in several ways.
fn merged(mut values: Vec<Value>) -> Value {
    values.sort();
    values.dedup();
    if values.len() == 1 { values.remove(0) } else { Value::List(values) }
}
