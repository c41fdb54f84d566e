//! Tests wait for a condition by polling it, and never by sleeping for a fixed time.

use std::time::{Duration, Instant};

/// An agent surveys its whole host every five minutes, which would hide a missed event from a longer wait.
pub const TIMEOUT: Duration = Duration::from_mins(3);

/// Polls until the condition holds, and returns false if it did not within the timeout.
///
/// Each pause is longer than the check before it. Checks that start a process would otherwise fill a core, which the
/// programs under test and the other suites need.
pub fn eventually(timeout: Duration, mut holds: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    loop {
        let asked = Instant::now();
        if holds() {
            return true;
        }
        if started.elapsed() > timeout {
            return false;
        }
        std::thread::sleep(
            (asked.elapsed() * 5).clamp(Duration::from_millis(20), Duration::from_millis(500)),
        );
    }
}

/// Fails the test unless the condition, which `what` describes, comes to hold within the timeout.
#[track_caller]
pub fn until_within(timeout: Duration, what: &str, holds: impl FnMut() -> bool) {
    assert!(eventually(timeout, holds), "timed out waiting until {what}");
}

/// Fails the test unless the condition, which `what` describes, comes to hold within [`TIMEOUT`].
#[track_caller]
pub fn until(what: &str, holds: impl FnMut() -> bool) {
    until_within(TIMEOUT, what, holds);
}
