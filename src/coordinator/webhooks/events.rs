//! Works out what a webhook has yet to be told, from the rollouts as they stand and a record of what it has heard.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::json;
use sluice_api::admin::{RolloutState, RolloutView, Wait};
use sluice_api::name::{PoolName, RolloutId};
use sluice_api::record::{Record, Write};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_api::trust::Fingerprint;

use crate::state::State;

/// This limit keeps a long backlog from holding up the engine.
const AT_ONCE: usize = 200;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Event {
    Halted,
    AwaitingApproval(PoolName),
    Ended,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Deliveries {
    pub webhook: Fingerprint,
    /// Rollouts from this id on have not been looked at yet.
    next: RolloutId,
    /// A rollout stays here until its end has been delivered.
    open: BTreeMap<RolloutId, Delivered>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Delivered {
    events: BTreeSet<Event>,
    /// This counts the halts that are over, so that the next has an id of its own.
    halts: u32,
}

impl Deliveries {
    pub fn awaits(&self, id: RolloutId) -> bool {
        id >= self.next || self.open.contains_key(&id)
    }
}

impl Record for Deliveries {
    const KIND: &str = "webhook";

    fn key(&self) -> String {
        self.webhook.to_string()
    }
}

pub struct Message {
    /// The id is the same at every try, so that a receiver can drop repeats.
    pub id: String,
    pub body: String,
    rollout: RolloutId,
    event: Event,
    halts: u32,
}

fn events(rollout: &Rollout, view: &RolloutView) -> Vec<Event> {
    let is_waiting = |pool: &&PoolName| {
        let command = Some(Wait::approval(rollout.id, pool));
        view.waiting_for.iter().any(|wait| wait.command == command)
    };
    match view.state {
        _ if rollout.end.is_some() => vec![Event::Ended],
        RolloutState::Halted => vec![Event::Halted],
        _ => rollout.pools.iter().filter(is_waiting).cloned().map(Event::AwaitingApproval).collect(),
    }
}

impl State {
    fn put_deliveries(&mut self, deliveries: Deliveries) {
        if self.deliveries.get(&deliveries.webhook) != Some(&deliveries) {
            self.writes.push(Write::put(&deliveries));
            self.deliveries.insert(deliveries.webhook, deliveries);
        }
    }

    /// A rollout that someone has moved on can halt again before any webhook has looked.
    pub fn end_halt(&mut self, id: RolloutId) {
        for mut deliveries in Vec::from_iter(self.deliveries.values().cloned()) {
            if let Some(delivered) = deliveries.open.get_mut(&id) {
                delivered.events.remove(&Event::Halted);
                delivered.halts += 1;
            }
            self.put_deliveries(deliveries);
        }
    }

    pub fn forget_other_webhooks(&mut self, configured: &[Fingerprint]) {
        let gone = self.deliveries.extract_if(.., |id, _| !configured.contains(id));
        self.writes.extend(gone.map(|(id, _)| Write::delete::<Deliveries>(&id)));
    }

    /// A new webhook hears of the rollouts that are open, and of none that had ended.
    pub fn undelivered(&mut self, webhook: Fingerprint) -> Vec<Message> {
        let known = self.deliveries.get(&webhook).cloned();
        let from = known.as_ref().map(|it| it.next);
        let is_new = |it: &&Rollout| from.map_or(it.end.is_none(), |next| it.id >= next);
        let mut open = known.map(|it| it.open).unwrap_or_default();
        open.extend(self.gate.rollouts().filter(is_new).map(|it| (it.id, Delivered::default())));
        let mut messages = Vec::new();
        open.retain(|id, delivered| {
            let Ok(rollout) = self.gate.rollout(*id) else { return false };
            // A late node that has caught up is routine.
            if rollout.is_catch_up() && self.gate.state_of(rollout) == RolloutState::Succeeded {
                return false;
            }
            if messages.len() < AT_ONCE {
                messages.extend(self.messages(rollout, delivered));
            }
            true
        });
        self.put_deliveries(Deliveries { webhook, next: self.gate.next_rollout_id(), open });
        messages
    }

    fn messages(&self, rollout: &Rollout, delivered: &mut Delivered) -> Vec<Message> {
        let view = self.gate.rollout_view(rollout);
        if view.state != RolloutState::Halted && delivered.events.remove(&Event::Halted) {
            delivered.halts += 1;
        }
        let message = |event: Event| {
            let (kind, pool, words) = match &event {
                Event::Halted => ("halted", None, "has halted".into()),
                Event::AwaitingApproval(pool) => {
                    ("awaiting_approval", Some(pool), format!("needs approval for pool {pool}"))
                }
                Event::Ended => ("ended", None, format!("has ended: {}", view.state.in_words())),
            };
            let summary = format!("Rollout {} ({}) {words}", rollout.id, rollout.change);
            let data = json!({"summary": summary, "pool": pool, "rollout": view});
            let name = json!([rollout.id, rollout.started_at, event, delivered.halts]).to_string();
            Message {
                id: Fingerprint::of(name.as_bytes()).to_string().replace("sha256:", "msg_"),
                body: json!({"type": format!("rollout.{kind}"), "timestamp": self.now, "data": data})
                    .to_string(),
                rollout: rollout.id,
                event,
                halts: delivered.halts,
            }
        };
        events(rollout, &view)
            .into_iter()
            .filter(|event| !delivered.events.contains(event))
            .map(message)
            .collect()
    }

    pub fn note_delivery(&mut self, webhook: Fingerprint, message: Message) -> Result<(), Refusal> {
        let mut deliveries =
            self.deliveries.get(&webhook).cloned().ok_or_else(|| Refusal::unknown("webhook", webhook))?;
        if message.event == Event::Ended {
            deliveries.open.remove(&message.rollout);
        } else if let Some(delivered) = deliveries.open.get_mut(&message.rollout)
            && (message.event != Event::Halted || message.halts == delivered.halts)
        {
            delivered.events.insert(message.event);
        }
        self.put_deliveries(deliveries);
        Ok(())
    }
}
