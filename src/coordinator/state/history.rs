//! Keeps the rollouts that have ended. Only the recent ones are in memory, so a long history costs nothing until it is
//! read. The others are archived in the store.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use sluice_api::admin::{RECENT_ROLLOUTS, RolloutState};
use sluice_api::kinds::Change;
use sluice_api::name::RolloutId;
use sluice_api::owner::Item;
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_gate::Gate;

use super::State;
use crate::engine::unavailable;
use crate::store::part::{ARCHIVED, archive_prefix};
use crate::store::{Part, Snapshot, Store, Write};

/// An archived catch-up's key ends in this, so that it can be counted without being read.
const CATCH_UP: &str = "-catch-up";

#[derive(Default)]
struct Class {
    recent: BTreeSet<(Timestamp, RolloutId)>,
    archived: BTreeSet<RolloutId>,
}

#[derive(Default)]
pub struct History {
    /// Admins' rollouts and catch-ups are counted apart, so that a night of reboots pushes out none of the former.
    classes: [Class; 2],
    /// These are no longer recent, but were still needed in memory when a rollout last ended.
    overdue: BTreeSet<RolloutId>,
    is_tidy: bool,
}

fn archive_key(id: RolloutId, is_catch_up: bool) -> String {
    archive_prefix(id) + if is_catch_up { CATCH_UP } else { "" }
}

impl History {
    pub fn load(gate: &Gate, store: &mut Snapshot) -> anyhow::Result<Self> {
        let mut history = Self::default();
        gate.rollouts().for_each(|rollout| history.note(rollout));
        for key in store.0.remove(ARCHIVED).into_iter().flat_map(BTreeMap::into_keys) {
            let id = key.trim_end_matches(CATCH_UP).parse();
            let id = id.map_err(|_| anyhow::anyhow!("the record of {ARCHIVED} {key} is damaged"))?;
            history.classes[usize::from(key.ends_with(CATCH_UP))].archived.insert(id);
        }
        Ok(history)
    }

    pub fn note(&mut self, rollout: &Rollout) {
        if let Some(end) = &rollout.end {
            self.classes[usize::from(rollout.is_catch_up())].recent.insert((end.at, rollout.id));
            self.is_tidy = false;
        }
    }

    /// An open rollout counts as recent.
    pub fn is_recent(&self, id: RolloutId) -> bool {
        !self.overdue.contains(&id)
    }

    pub fn archived(&self) -> impl Iterator<Item = RolloutId> {
        self.classes.iter().flat_map(|class| &class.archived).copied()
    }

    pub fn is_archived(&self, id: RolloutId) -> bool {
        self.classes.iter().any(|class| class.archived.contains(&id))
    }
}

pub fn read_archive(
    store: &mut dyn Store,
    first: RolloutId,
    last: RolloutId,
) -> Result<BTreeMap<RolloutId, Rollout>, Refusal> {
    let mut snapshot =
        store.read(&Part::Archived(first..=last)).map_err(|it| unavailable(format!("{it:#}")))?;
    let decode = |(key, text): (String, String)| match serde_json::from_str::<Rollout>(&text) {
        Ok(rollout) => Ok((rollout.id, rollout)),
        Err(error) => Err(unavailable(format!("the record of {ARCHIVED} {key} is damaged: {error}"))),
    };
    snapshot.0.remove(ARCHIVED).into_iter().flatten().map(decode).collect()
}

impl State {
    /// Archives the rollouts that are no longer recent, and deletes those that are past `keep_rollouts`.
    pub(super) fn tidy_history(&mut self) {
        if std::mem::replace(&mut self.history.is_tidy, true) {
            return;
        }
        let recent = RECENT_ROLLOUTS.min(self.config.keep_rollouts);
        for class in &mut self.history.classes {
            while class.recent.len() > recent {
                self.history.overdue.extend(class.recent.pop_first().map(|(_, id)| id));
            }
        }
        for id in self.history.overdue.clone() {
            if !self.gate.rollout(id).is_ok_and(|it| self.is_needed(it))
                && let Some(rollout) = self.gate.take_ended(id)
            {
                let (kind, key) = (ARCHIVED.into(), archive_key(id, rollout.is_catch_up()));
                self.writes.extend([
                    Write { kind, key, ..Write::put(&rollout) }.with_next(),
                    Write::delete::<Rollout>(&id),
                ]);
                self.history.overdue.remove(&id);
                self.history.classes[usize::from(rollout.is_catch_up())].archived.insert(id);
            }
        }
        for (class, is_catch_up) in self.history.classes.iter_mut().zip([false, true]) {
            while class.archived.len() > self.config.keep_rollouts - recent {
                let oldest = class.archived.pop_first();
                self.writes
                    .extend(oldest.map(|id| Write::raw(ARCHIVED, &archive_key(id, is_catch_up), None)));
            }
        }
    }

    /// Applying a file again has to know how its last rollout went, and so has an object's status. A webhook that
    /// stays away keeps no more than `keep_rollouts` in memory.
    fn is_needed(&self, rollout: &Rollout) -> bool {
        let is_applied =
            rollout.name.as_ref().and_then(|name| self.applied.get(name)?.rollout) == Some(rollout.id);
        let object = match &rollout.change {
            Change::Pids(change) => change.config.as_ref().and_then(|name| {
                self.owning_object(&Item::Kubeletconfig(change.cluster.clone(), name.clone()))
            }),
            _ => None,
        };
        let is_routine = rollout.is_catch_up() && self.gate.state_of(rollout) == RolloutState::Succeeded;
        is_applied
            || object.and_then(|object| self.rollout_of(object)).is_some_and(|it| it.id == rollout.id)
            || (!is_routine
                && self.history.overdue.len() <= self.config.keep_rollouts
                && self.deliveries.values().any(|webhook| webhook.awaits(rollout.id)))
    }
}
