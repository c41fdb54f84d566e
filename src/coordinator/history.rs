//! What is kept of the past, and for how long: ended rollouts, and the audit trail.

use std::collections::{BTreeSet, VecDeque};

use jiff::Timestamp;

use super::state::State;
use super::store::Write;
use crate::gate::{Event, Gate};
use crate::model::audit::AuditEntry;
use crate::model::refusal::Refusal;
use crate::model::rollout::{Rollout, RolloutId};

const MAX_DETAIL: usize = 1000;

#[derive(Default)]
pub struct History {
    /// Admins' rollouts and catch-ups apart, so that a night of reboots pushes out none of the former.
    ended: [BTreeSet<(Timestamp, RolloutId)>; 2],
    pub audit: VecDeque<AuditEntry>,
}

/// Something that an admin asks for.
pub struct Deed {
    action: String,
    target: String,
    detail: String,
}

impl Deed {
    pub fn new(action: impl Into<String>, target: impl ToString) -> Self {
        Self { action: action.into(), target: target.to_string(), detail: String::new() }
    }

    /// The request must hold no credential.
    pub fn with(self, request: &impl serde::Serialize) -> Self {
        Self {
            detail: serde_json::to_value(request).map(|it| terse(it).to_string()).unwrap_or_default(),
            ..self
        }
    }
}

/// Without the fields that were left out.
fn terse(value: serde_json::Value) -> serde_json::Value {
    let serde_json::Value::Object(fields) = value else { return value };
    fields.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, terse(it))).collect()
}

impl History {
    pub fn load(gate: &Gate, mut audit: Vec<AuditEntry>) -> Self {
        audit.sort_by_key(|entry| entry.id);
        let mut history = Self { ended: Default::default(), audit: audit.into() };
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

    /// If `work` changes anything, the deed is stored ahead of it, so that no crash leaves a change with no entry.
    pub fn audited<T>(
        &mut self,
        by: &str,
        deed: Deed,
        work: impl FnOnce(&mut Self) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let (first_write, next_rollout) = (self.writes.len(), self.gate.next_rollout_id());
        let result = work(self);
        if self.writes.len() == first_write {
            return result;
        }
        let Deed { action, mut target, mut detail } = deed;
        [&mut target, &mut detail]
            .into_iter()
            .for_each(|text| text.truncate(text.floor_char_boundary(MAX_DETAIL)));
        tracing::info!("audit: {by}: {action} {target} {detail}");
        let entry = AuditEntry {
            id: self.history.audit.back().map_or(1, |last| last.id + 1),
            at: self.now,
            by: by.into(),
            action,
            target,
            detail,
            rollout: (self.gate.next_rollout_id() > next_rollout).then_some(next_rollout),
        };
        self.writes.insert(first_write, Write::put(&entry));
        self.history.audit.push_back(entry);
        let excess = self.history.audit.len().saturating_sub(self.config.keep_audit_entries);
        self.writes
            .extend(self.history.audit.drain(..excess).map(|old| Write::delete::<AuditEntry>(&old.id)));
        result
    }
}
