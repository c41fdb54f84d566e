//! Keeps the reasons that nodes and clusters give short enough to store.

/// A node's reason is kept with its rollout, whose record must stay small.
const MAX_REASON: usize = 1000;

pub(super) fn truncated(reason: &str) -> String {
    reason[..reason.floor_char_boundary(MAX_REASON)].replace(|c: char| c.is_control() && c != '\n', " ")
}
