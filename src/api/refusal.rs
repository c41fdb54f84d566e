//! A refusal says why a request was turned down before anything changed.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RefusalKind {
    Invalid,
    NotFound,
    Conflict,
    /// The caller has no valid certificate. A node may get one by enrolling.
    Unauthenticated,
    Forbidden,
    /// The same request may work later.
    #[serde(other)]
    Unavailable,
}

/// A refusal names the thing and the cause in `error`, and the way out in `hint`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    pub kind: RefusalKind,
    pub error: String,
    pub hint: String,
}

impl Refusal {
    pub fn new(kind: RefusalKind, error: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind, error: error.into(), hint: hint.into() }
    }

    pub fn invalid(error: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(RefusalKind::Invalid, error, hint)
    }

    pub fn ended(rollout: crate::name::RolloutId) -> Self {
        Self::conflict(
            format!("rollout {rollout} has already ended"),
            "To change the nodes again, start a new rollout.",
        )
    }

    pub fn conflict(error: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(RefusalKind::Conflict, error, hint)
    }

    /// `noun` is also the command that lists such things.
    pub fn unknown(noun: &str, name: impl fmt::Display) -> Self {
        let hint = format!("`sluice {noun} list` shows those that exist.");
        Self::new(RefusalKind::NotFound, format!("there is no {noun} \"{name}\""), hint)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  {}", self.error, self.hint)
    }
}

impl std::error::Error for Refusal {}

pub const SHOWN: usize = 5;

/// Lists the first few items, so that a message stays short at any fleet size.
pub fn some_of<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<T> = items.by_ref().take(SHOWN).collect();
    first_of(&shown, shown.len() + items.count())
}

/// Lists the first few of `count` items, for a caller that does not hold them all.
pub fn first_of<T: fmt::Display>(items: impl IntoIterator<Item = T>, count: usize) -> String {
    let shown: Vec<String> = items.into_iter().take(SHOWN).map(|item| item.to_string()).collect();
    match count.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
