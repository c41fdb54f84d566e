//! Decides how soon an agent reports again.

use std::time::{Duration, Instant};

/// Most steps are over within this time, so waiting for it saves a report that they have begun.
pub const QUICK_STEP: Duration = Duration::from_millis(500);
const SHORTEST: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(8);
/// While an undo timer runs, every try counts.
const LONGEST_WHILE_ARMED: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Backoff(Option<Instant>);

impl Backoff {
    pub fn end(&mut self) {
        self.0 = None;
    }

    /// The pause grows with the length of the outage, so a failover is noticed at once and a long outage costs little.
    pub fn pause(&mut self, is_armed: bool) -> Duration {
        let lasted = self.0.get_or_insert_with(Instant::now).elapsed();
        let longest = if is_armed { LONGEST_WHILE_ARMED } else { LONGEST };
        (lasted / 3).clamp(SHORTEST, longest).mul_f32(0.5 + fastrand::f32() / 2.0)
    }
}
