//! Holds the time arithmetic that the gate and its callers share.

use std::time::Duration;

use jiff::Timestamp;

/// An order that has not started within this time is withdrawn.
pub const ORDER_LIFETIME: Duration = Duration::from_secs(30);

/// Adds with saturation, so that an absurdly long span simply never ends.
pub fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}
