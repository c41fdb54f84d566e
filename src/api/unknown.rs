//! Keeps what only a newer Sluice can read.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// This value is of a kind that only a newer Sluice knows. It is stored and sent on whole.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnknownKind {
    pub kind: String,
    #[serde(flatten)]
    fields: serde_json::Map<String, serde_json::Value>,
}

impl fmt::Display for UnknownKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a change of kind {:?}", self.kind)
    }
}
