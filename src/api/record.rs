//! The coordinator's durable state is a set of JSON records, each under a kind and a key.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A record of this kind is in the store from a restore's first write until its last.
pub const UNFINISHED: &str = "restoring";

pub trait Record: Serialize + DeserializeOwned {
    const KIND: &'static str;

    fn key(&self) -> String;

    fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string(self)
    }
}

/// Implements [`Record`] for a type whose key is one of its fields.
macro_rules! stored {
    ($type:ty: $kind:literal by $($key:ident).+) => {
        impl crate::record::Record for $type {
            const KIND: &'static str = $kind;

            fn key(&self) -> String {
                self.$($key).+.to_string()
            }

            /// This compiles the encoder into this crate, which is optimised for speed, and not into its caller.
            #[inline(never)]
            fn to_json(&self) -> serde_json::Result<String> {
                serde_json::to_string(self)
            }
        }
    };
}
pub(crate) use stored;

/// A snapshot holds the JSON text of every record, by kind and key.
#[derive(Debug, Default, PartialEq)]
pub struct Snapshot(pub BTreeMap<String, BTreeMap<String, String>>);

impl Snapshot {
    pub fn insert(&mut self, kind: String, key: String, value: String) {
        self.0.entry(kind).or_default().insert(key, value);
    }

    pub fn check_whole(&self) -> Result<()> {
        ensure!(
            !self.0.contains_key(UNFINISHED),
            "a restore into this store did not finish\n  Run `sluice restore` again."
        );
        Ok(())
    }

    pub fn deletions(&self) -> Vec<Write> {
        self.0
            .iter()
            .flat_map(|(kind, records)| records.keys().map(|key| Write::raw(kind, key, None)))
            .collect()
    }

    pub fn take<R: Record>(&mut self) -> Result<Vec<R>> {
        let decode = |(key, value): (String, String)| {
            serde_json::from_str(&value)
                .with_context(|| format!("the record of {} {key} is damaged", R::KIND))
        };
        self.0.remove(R::KIND).into_iter().flatten().map(decode).collect()
    }
}

pub struct Write {
    pub kind: String,
    pub key: String,
    /// A deletion has no value. An encoding error is kept for the commit, which then fails as a whole.
    pub value: Option<serde_json::Result<String>>,
    /// The write shares a transaction with the one after it.
    pub joins_next: bool,
}

impl Write {
    pub fn put<R: Record>(record: &R) -> Self {
        Self { value: Some(record.to_json()), ..Self::delete::<R>(&record.key()) }
    }

    pub fn delete<R: Record>(key: &impl ToString) -> Self {
        Self::raw(R::KIND, &key.to_string(), None)
    }

    pub fn raw(kind: &str, key: &str, value: Option<String>) -> Self {
        Self { kind: kind.into(), key: key.into(), value: value.map(Ok), joins_next: false }
    }

    pub fn with_next(self) -> Self {
        Self { joins_next: true, ..self }
    }

    /// Inserts this write just before the first write of an `R`, and in the same transaction. If there is no such
    /// write, this one goes last.
    pub fn insert_with<R: Record>(self, writes: &mut Vec<Self>, from: usize) {
        let at = (from..writes.len()).find(|at| writes[*at].kind == R::KIND).unwrap_or(writes.len());
        writes.insert(at, self.with_next());
    }
}
