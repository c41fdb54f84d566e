//! Which ended rollouts are kept.

use std::collections::BTreeSet;

use jiff::Timestamp;
use sluice_api::name::RolloutId;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_gate::{Event, Gate};

use crate::state::State;

#[derive(Default)]
pub struct History {
    /// Admins' rollouts and catch-ups apart, so that a night of reboots pushes out none of the former.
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
}

impl State {
    /// The last one of each name stays, since applying its file again has to know how it went.
    pub fn forget_old_rollouts(&mut self) -> Result<(), Refusal> {
        for class in 0..self.history.ended.len() {
            while self.history.ended[class].len() > self.config.keep_rollouts {
                let Some((_, id)) = self.history.ended[class].pop_first() else { break };
                let name = self.gate.rollout(id).ok().and_then(|rollout| rollout.name.as_ref());
                if name.and_then(|name| self.applied.get(name)?.rollout) != Some(id) {
                    self.decide(Event::Forget(id))?;
                }
            }
        }
        Ok(())
    }
}
