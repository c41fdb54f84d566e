//! Names the parts of the store that can be read by themselves.

use std::ops::RangeInclusive;

use sluice_api::name::RolloutId;

/// Rollouts that ended long ago are of this kind. A coordinator reads one only when it is asked for.
pub const ARCHIVED: &str = "archived_rollout";
/// This sorts after every kind and every key.
const PAST_ALL: &str = "\u{10ffff}";

#[derive(Clone)]
pub enum Part {
    All,
    /// This is all that a coordinator keeps in memory. Archived rollouts come with their keys alone.
    Live,
    Kind(&'static str),
    Archived(RangeInclusive<RolloutId>),
}

/// A span holds the records from one kind and key up to, but without, another.
pub struct Span {
    pub from: (&'static str, String),
    pub to: (&'static str, String),
    pub has_values: bool,
}

/// Keys that start so sort as their ids do.
pub fn archive_prefix(id: RolloutId) -> String {
    format!("{id:020}")
}

impl Part {
    pub fn spans(&self) -> Vec<Span> {
        let (first, last) = (|kind| (kind, String::new()), |kind| (kind, PAST_ALL.to_owned()));
        let span = |from, to| Span { from, to, has_values: true };
        match self {
            Self::All => vec![span(first(""), first(PAST_ALL))],
            Self::Live => vec![
                span(first(""), first(ARCHIVED)),
                Span { has_values: false, ..span(first(ARCHIVED), last(ARCHIVED)) },
                span(last(ARCHIVED), first(PAST_ALL)),
            ],
            Self::Kind(kind) => vec![span(first(kind), last(kind))],
            Self::Archived(ids) => {
                vec![span(
                    (ARCHIVED, archive_prefix(*ids.start())),
                    (ARCHIVED, archive_prefix(*ids.end()) + PAST_ALL),
                )]
            }
        }
    }
}
