//! Objects are read into this tree, which is a third the size of `serde_json::Value` and can be sorted.
//! Equal parts of different objects can share their memory.

use std::sync::Arc;

use compact_str::CompactString;
use serde::{Serialize, Serializer};

pub type Text = CompactString;

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Value {
    #[default]
    Null,
    /// Every scalar is text. The API server fixes each field's type, so `1` and `"1"` need not be told apart.
    Text(Text),
    List(Arc<[Value]>),
    /// A set is a list whose order means nothing, so it is sorted.
    Set(Arc<[Value]>),
    /// A bundle holds the sorted summaries of certificate authorities.
    Bundle(Arc<[Value]>),
    /// The entries are sorted by key.
    Map(Arc<[(Text, Value)]>),
}

static NULL: Value = Value::Null;

impl Value {
    pub fn text(text: impl Into<Text>) -> Self {
        Self::Text(text.into())
    }

    /// Values that share a key become one set under it.
    pub fn map(mut entries: Vec<(Text, Value)>) -> Self {
        if entries.is_sorted_by(|a, b| a.0 < b.0) {
            return Self::Map(entries.into());
        }
        entries.sort();
        entries.dedup();
        let merge = |run: &mut [(Text, Value)]| match run {
            [only] => std::mem::take(only),
            _ => (run[0].0.clone(), Self::Set(run.iter_mut().map(|it| std::mem::take(&mut it.1)).collect())),
        };
        Self::Map(entries.chunk_by_mut(|a, b| a.0 == b.0).map(merge).collect())
    }

    /// Returns `Null` if there is no such key.
    pub fn get(&self, key: &str) -> &Self {
        let entries = self.entries();
        entries.binary_search_by(|(it, _)| it.as_str().cmp(key)).map_or(&NULL, |index| &entries[index].1)
    }

    pub fn at(&self, keys: &[&str]) -> &Self {
        keys.iter().fold(self, |value, key| value.get(key))
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        let Self::Map(entries) = self else { return None };
        Arc::make_mut(entries).iter_mut().find(|(it, _)| it == key).map(|(_, value)| value)
    }

    /// Returns empty text unless the value is a scalar.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Text(text) => text,
            _ => "",
        }
    }

    pub fn items(&self) -> &[Self] {
        match self {
            Self::List(items) | Self::Set(items) | Self::Bundle(items) => items,
            _ => &[],
        }
    }

    pub fn items_mut(&mut self) -> &mut [Self] {
        match self {
            Self::List(items) => Arc::make_mut(items),
            _ => &mut [],
        }
    }

    pub fn entries(&self) -> &[(Text, Self)] {
        match self {
            Self::Map(entries) => entries,
            _ => &[],
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// Returns one line: a scalar as it is, and anything else as JSON.
    pub fn to_line(&self) -> String {
        match self {
            Self::Text(text) if !text.is_empty() && !text.contains('\n') => text.to_string(),
            _ => serde_json::to_string(self).unwrap_or_default(),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_none(),
            Self::Text(text) => serializer.serialize_str(text),
            Self::List(items) | Self::Set(items) | Self::Bundle(items) => {
                serializer.collect_seq(items.iter())
            }
            Self::Map(entries) => serializer.collect_map(entries.iter().map(|(key, it)| (key.as_str(), it))),
        }
    }
}
