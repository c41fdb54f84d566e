//! Decides which ended rollouts are kept.

use std::collections::BTreeSet;

use jiff::Timestamp;
use sluice_api::name::RolloutId;
use sluice_api::rollout::Rollout;
use sluice_gate::Gate;

#[derive(Default)]
pub struct History {
    /// Admins' rollouts and catch-ups are counted apart, so that a night of reboots pushes out none of the former.
    ended: [BTreeSet<(Timestamp, RolloutId)>; 2],
}

impl History {
    pub fn load(gate: &Gate) -> Self {
        let mut history = Self::default();
        gate.rollouts().for_each(|rollout| history.note(rollout));
        history
    }

    pub fn note(&mut self, rollout: &Rollout) {
        self.ended[usize::from(rollout.is_catch_up())]
            .extend(rollout.end.as_ref().map(|end| (end.at, rollout.id)));
    }

    /// Takes out the oldest rollout of a class that has more than `keep`.
    pub fn pop_excess(&mut self, keep: usize) -> Option<RolloutId> {
        let (_, id) = self.ended.iter_mut().find(|class| class.len() > keep)?.pop_first()?;
        Some(id)
    }
}
