//! Agents' long polls: who is connected, and what to tell each one. None of it is stored.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use tokio::sync::oneshot;

use super::state::State;
use crate::gate::{Event, Gate, ORDER_LIFETIME, after};
use crate::model::name::NodeId;
use crate::model::node::Presence;
use crate::model::protocol::{HOLD, StepState, SyncReply, SyncRequest};
use crate::model::refusal::Refusal;

/// The latest request from one node.
struct Poll {
    session: u32,
    sequence: u64,
    received_at: Timestamp,
    wait: bool,
    is_called_on: bool,
    generation: u64,
    step: Option<StepState>,
    reply: Option<oneshot::Sender<SyncReply>>,
}

#[derive(Default)]
pub struct Sessions {
    polls: BTreeMap<NodeId, Poll>,
    /// Nodes that may have something to hear after the next commit.
    woken: BTreeSet<NodeId>,
    offline_at: BTreeMap<NodeId, Timestamp>,
    expiries: BTreeSet<(Timestamp, NodeId)>,
}

impl Sessions {
    pub fn expecting(gate: &Gate, by: Timestamp) -> Self {
        let mut sessions = Self::default();
        gate.nodes().for_each(|node| sessions.expect(&node.record.id, by));
        sessions
    }

    /// The node is offline unless it is heard from by then.
    pub fn expect(&mut self, node: &NodeId, by: Timestamp) {
        if let Some(was) = self.offline_at.insert(node.clone(), by) {
            self.expiries.remove(&(was, node.clone()));
        }
        self.expiries.insert((by, node.clone()));
    }

    pub fn forget(&mut self, node: &NodeId) {
        self.polls.remove(node);
        if let Some(was) = self.offline_at.remove(node) {
            self.expiries.remove(&(was, node.clone()));
        }
    }

    pub fn wake(&mut self, node: &NodeId) {
        self.woken.insert(node.clone());
    }

    /// Ends the node's poll, so that it reports afresh.
    pub fn call_on(&mut self, node: &NodeId) {
        if let Some(poll) = self.polls.get_mut(node) {
            poll.is_called_on = true;
            self.wake(node);
        }
    }

    pub fn heard_since(&self, node: &NodeId, since: Timestamp) -> bool {
        self.polls.get(node).is_some_and(|poll| poll.received_at > since)
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.expiries.first().map(|(at, _)| *at)
    }

    pub fn pop_expired(&mut self, now: Timestamp) -> Option<NodeId> {
        self.next_expiry().filter(|at| *at <= now)?;
        self.expiries.pop_first().map(|(_, node)| node)
    }
}

impl State {
    /// Takes a report. The reply comes through the channel when there is something to say.
    pub fn sync(
        &mut self,
        node: &NodeId,
        request: SyncRequest,
    ) -> Result<oneshot::Receiver<SyncReply>, Refusal> {
        let SyncRequest { session, sequence, wait, report } = request;
        let (sender, reply) = oneshot::channel();
        // A delayed request could say "not started" of an order that is running by now.
        if self
            .sessions
            .polls
            .get(node)
            .is_some_and(|last| last.session == session && last.sequence >= sequence)
        {
            return Ok(reply);
        }
        if self.gate.node(node)?.presence != Presence::Online {
            tracing::info!("node {node} is online");
        }
        let (generation, step) = (report.generation, report.step.clone());
        self.clusters.note_report(&self.gate.node(node)?.record, &report);
        self.decide(Event::Report(node.clone(), report))?;
        self.catch_up(node)?;
        let poll = Poll {
            session,
            sequence,
            received_at: self.now,
            wait,
            is_called_on: false,
            generation,
            step,
            reply: Some(sender),
        };
        self.sessions.polls.insert(node.clone(), poll);
        self.sessions.expect(node, after(self.now, HOLD + self.config.offline_after));
        self.sessions.wake(node);
        Ok(reply)
    }

    /// The request was answered or its connection closed, so the next is due soon.
    pub fn poll_ended(&mut self, node: &NodeId, session: u32, sequence: u64) {
        if self
            .sessions
            .polls
            .get(node)
            .is_some_and(|poll| (poll.session, poll.sequence) == (session, sequence))
        {
            self.sessions.expect(node, after(self.now, self.config.offline_after));
        }
    }

    /// Runs only after a commit, so an order is durable before it is sent.
    pub fn answer_agents(&mut self) {
        for node in std::mem::take(&mut self.sessions.woken) {
            let Some(reply) = self.reply_for(&node) else { continue };
            if let Some(sender) = self.sessions.polls.get_mut(&node).and_then(|poll| poll.reply.take()) {
                // If the poll has just ended, the next one gets the same reply.
                drop(sender.send(reply));
            }
        }
    }

    fn reply_for(&self, id: &NodeId) -> Option<SyncReply> {
        let poll = self.sessions.polls.get(id).filter(|poll| poll.reply.is_some())?;
        let node = self.gate.node(id).ok()?;
        // The report has come over the changed links, which is all that the timer was waiting to learn.
        if poll.step == Some(StepState::Armed) {
            return Some(SyncReply { acknowledged: Some(poll.generation), ..SyncReply::default() });
        }
        let has_news = node.record.order.as_ref().is_some_and(|order| {
            order.generation > poll.generation
                && (poll.step != Some(StepState::Running) || order.action.interrupts())
        });
        if !has_news {
            return (!poll.wait || poll.is_called_on)
                .then(|| SyncReply { roll_call: poll.is_called_on, ..SyncReply::default() });
        }
        // With no order to send, the empty reply brings the report that lets the gate withdraw it.
        let Some(stored) = self.gate.order_to_send(node, self.now) else { return Some(SyncReply::default()) };
        let order = self.brief(node, stored);
        let left = poll.received_at.duration_until(after(order.issued_at, ORDER_LIFETIME));
        Some(SyncReply {
            order: Some(order),
            start_within: left.try_into().unwrap_or_default(),
            ..SyncReply::default()
        })
    }
}
