//! The audit trail records who changed what, and who was refused.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use jiff::Timestamp;
use sluice_api::audit::AuditEntry;
use sluice_api::grant::USER_PREFIX;
use sluice_api::name::ContextName;
use sluice_api::record::Write;
use sluice_gate::after;

const MAX_TEXT: usize = 1000;
/// These bounds hold for each kind of caller.
const KEPT_REFUSALS: usize = 1000;
const REFUSALS_A_MINUTE: usize = 60;
/// A refused agent asks again every few seconds, for as long as it runs.
const REPEAT_AFTER: Duration = Duration::from_hours(1);

/// Each class is bounded by itself, so that no flood of refusals pushes out a change, or a context's refusal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Change,
    RefusedContext,
    RefusedOther,
}

impl Class {
    fn of(entry: &AuditEntry) -> Self {
        match (&entry.refused, entry.by.starts_with(USER_PREFIX) || entry.by.parse::<ContextName>().is_ok()) {
            (None, _) => Self::Change,
            (Some(_), true) => Self::RefusedContext,
            (Some(_), false) => Self::RefusedOther,
        }
    }
}

#[derive(Default)]
pub struct Audit {
    pub entries: BTreeMap<u64, AuditEntry>,
    /// The ids of each class are listed oldest first.
    ids: BTreeMap<Class, VecDeque<u64>>,
    /// This counts the refusals that have been left out since the last one that was stored.
    omitted: BTreeMap<Class, u64>,
}

/// An audit event describes what a caller asks for.
#[derive(Clone)]
pub struct AuditEvent {
    action: String,
    target: String,
    detail: String,
}

impl AuditEvent {
    pub fn new(action: impl Into<String>, target: impl ToString) -> Self {
        Self { action: action.into(), target: target.to_string(), detail: String::new() }
    }

    /// Adds the request as detail, so the request must hold no credential.
    pub fn with(self, request: &impl serde::Serialize) -> Self {
        Self {
            detail: serde_json::to_value(request).map(|it| without_nulls(it).to_string()).unwrap_or_default(),
            ..self
        }
    }
}

/// Drops the fields that the caller left out, so that entries stay short.
fn without_nulls(value: serde_json::Value) -> serde_json::Value {
    let serde_json::Value::Object(fields) = value else { return value };
    fields.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, without_nulls(it))).collect()
}

/// An unauthenticated caller chooses some of this text, and it goes to logs and terminals.
fn one_short_line(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].replace(char::is_control, " ")
}

impl Audit {
    pub fn load(mut entries: Vec<AuditEntry>) -> Self {
        entries.sort_by_key(|entry| entry.id);
        let mut audit = Self::default();
        entries.into_iter().for_each(|entry| audit.insert(entry));
        audit
    }

    fn insert(&mut self, entry: AuditEntry) {
        self.ids.entry(Class::of(&entry)).or_default().push_back(entry.id);
        self.entries.insert(entry.id, entry);
    }

    pub(super) fn draft(&self, at: Timestamp, by: &str, audit_event: &AuditEvent) -> AuditEntry {
        let id = self.entries.last_key_value().map_or(1, |(last, _)| last + 1);
        let [action, target, detail] =
            [&audit_event.action, &audit_event.target, &audit_event.detail].map(|it| one_short_line(it));
        AuditEntry { id, at, by: by.into(), action, target, detail, rollout: None, refused: None, omitted: 0 }
    }

    /// Adds the entry, and gives the deletions of those that it pushes out.
    pub(super) fn push(&mut self, entry: AuditEntry, keep: usize) -> Vec<Write> {
        let class = Class::of(&entry);
        self.insert(entry);
        let ids = self.ids.entry(class).or_default();
        let excess = ids.drain(..ids.len().saturating_sub(keep));
        excess
            .filter_map(|id| self.entries.remove(&id))
            .map(|old| Write::delete::<AuditEntry>(&old.id))
            .collect()
    }

    /// Records a refusal. It gives nothing to write for a repeat, or for a refusal that comes too fast.
    pub(super) fn refuse(
        &mut self,
        now: Timestamp,
        by: &str,
        audit_event: &AuditEvent,
        why: &str,
    ) -> Vec<Write> {
        let mut entry = AuditEntry { refused: Some(one_short_line(why)), ..self.draft(now, by, audit_event) };
        let class = Class::of(&entry);
        let newest_first =
            self.ids.get(&class).into_iter().flatten().rev().filter_map(|id| self.entries.get(id));
        let within = |span| newest_first.clone().take_while(move |it| now < after(it.at, span));
        let is_same = |it: &AuditEntry| {
            (&it.by, &it.action, &it.target, &it.detail, &it.refused)
                == (&entry.by, &entry.action, &entry.target, &entry.detail, &entry.refused)
        };
        if within(REPEAT_AFTER).any(is_same) || within(Duration::from_mins(1)).count() >= REFUSALS_A_MINUTE {
            *self.omitted.entry(class).or_default() += 1;
            return Vec::new();
        }
        entry.omitted = self.omitted.remove(&class).unwrap_or_default();
        let AuditEntry { action, target, detail, .. } = &entry;
        tracing::info!("audit: {by}: {action} {target} {detail} refused: {}", one_short_line(why));
        [Write::put(&entry)].into_iter().chain(self.push(entry, KEPT_REFUSALS)).collect()
    }
}

#[test]
fn a_flood_of_refusals_is_bounded_counted_and_pushes_out_nothing_else() {
    let (mut audit, start) = (Audit::default(), Timestamp::UNIX_EPOCH);
    audit.push(audit.draft(start, "admin", &AuditEvent::new("pool pause", "a")), 10);
    audit.refuse(start, "noc", &AuditEvent::new("pool resume", "a"), "read-only");
    let stored = (0..6000).filter(|tick| {
        let now = after(start, Duration::from_millis(250) * *tick);
        !audit.refuse(now, "(192.0.2.7)", &AuditEvent::new("GET", tick), "no\ncertificate").is_empty()
    });
    assert_eq!(stored.count(), 25 * REFUSALS_A_MINUTE);
    let kept = Vec::from_iter(audit.entries.values());
    assert_eq!((kept.len(), kept[0].by.as_str(), kept[1].by.as_str()), (KEPT_REFUSALS + 2, "admin", "noc"));
    assert_eq!(kept.iter().map(|entry| entry.omitted).max(), Some(180));
    assert_eq!(kept[2].refused.as_deref(), Some("no certificate"));
}
