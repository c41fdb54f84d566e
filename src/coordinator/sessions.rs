//! Agents' long polls: who is connected, and what to tell each one. None of it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use sluice_api::name::NodeId;
use sluice_api::node::Presence;
use sluice_api::protocol::{LONG_POLL, StepState, SyncReply, SyncRequest};
use sluice_api::refusal::Refusal;
use sluice_gate::{Event, Gate, Node, ORDER_LIFETIME, after};
use tokio::sync::oneshot;

use crate::metrics::EndedStep;
use crate::state::State;

/// Idle agents are dealt with on a common beat, since waking for each one alone is most of what they would cost.
const BEAT_MS: u64 = 250;

/// Each agent has one beat of the period, by its random session, so those that came together go apart at once.
pub fn until_turn(session: u32, period: Duration, now: Timestamp) -> Duration {
    let period = (period.as_secs() * 1000).max(BEAT_MS);
    let turn = u64::from(session) * BEAT_MS % period;
    Duration::from_millis(period - (now.as_millisecond().unsigned_abs() + period - turn) % period)
}

#[derive(Clone, Copy, Default, PartialEq)]
enum RollCall {
    #[default]
    None,
    Due,
    Made,
}

/// The latest request from one node.
#[derive(Default)]
struct Poll {
    session: u32,
    sequence: u64,
    received_at: Timestamp,
    wait: bool,
    roll_call: RollCall,
    /// It was sent before the node had heard of a roll call, so its facts may be from a cache.
    is_behind: bool,
    generation: u64,
    step: Option<StepState>,
    /// How long the node is told to stay away.
    rest: Option<Duration>,
    reply: Option<oneshot::Sender<SyncReply>>,
}

impl Poll {
    fn has_news(&self, node: &Node) -> bool {
        node.record.order.as_ref().is_some_and(|order| {
            order.generation > self.generation
                && (self.step != Some(StepState::Running) || order.action.interrupts())
        })
    }
}

#[derive(Default)]
pub struct Sessions {
    polls: BTreeMap<NodeId, Poll>,
    /// Those that are neither resting nor offline.
    connected: BTreeSet<NodeId>,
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
        self.connected.remove(node);
        if let Some(was) = self.offline_at.remove(node) {
            self.expiries.remove(&(was, node.clone()));
        }
    }

    pub fn connected(&self) -> usize {
        self.connected.len()
    }

    pub fn wake(&mut self, node: &NodeId) {
        self.woken.insert(node.clone());
    }

    /// Ends the node's poll, so that it reports afresh.
    pub fn call_on(&mut self, node: &NodeId) {
        if let Some(poll) = self.polls.get_mut(node).filter(|poll| poll.roll_call == RollCall::None) {
            poll.roll_call = RollCall::Due;
            self.wake(node);
        }
    }

    pub fn heard_since(&self, node: &NodeId, since: Timestamp) -> bool {
        self.polls.get(node).is_some_and(|poll| poll.received_at > since && !poll.is_behind)
    }

    /// A roll call that came between two polls is made on the second.
    fn open(&mut self, node: &NodeId, mut poll: Poll) {
        if poll.rest.is_none() && self.polls.get(node).is_some_and(|last| last.roll_call == RollCall::Due) {
            (poll.roll_call, poll.is_behind) = (RollCall::Due, true);
        }
        self.polls.insert(node.clone(), poll);
        self.wake(node);
    }

    /// The way to answer the node's poll, unless that has ended.
    fn close(&mut self, node: &NodeId) -> Option<oneshot::Sender<SyncReply>> {
        let poll = self.polls.get_mut(node)?;
        let sender = poll.reply.take().filter(|sender| !sender.is_closed())?;
        if poll.roll_call == RollCall::Due {
            poll.roll_call = RollCall::Made;
        }
        Some(sender)
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.expiries.first().map(|(at, _)| *at)
    }

    pub fn pop_expired(&mut self, now: Timestamp) -> Option<NodeId> {
        self.next_expiry().filter(|at| *at <= now)?;
        let (_, node) = self.expiries.pop_first()?;
        self.connected.remove(&node);
        Some(node)
    }
}

impl State {
    /// Takes a report. The reply comes through the channel when there is something to say.
    pub fn sync(
        &mut self,
        node: &NodeId,
        request: SyncRequest,
    ) -> Result<oneshot::Receiver<SyncReply>, Refusal> {
        let SyncRequest { session, sequence, wait, can_rest, report } = request;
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
        let before = &self.gate.node(node)?.record;
        self.clusters.note_report(before, &report);
        self.steps_ended.extend(EndedStep::of(before, &report, self.now));
        self.note_forgotten_mtu(node, &report.facts)?;
        self.note_drift(node, &report.facts)?;
        let writes = self.writes.len();
        self.decide(Event::Report(node.clone(), report))?;
        self.reconcile(node, self.writes.len() > writes)?;
        self.catch_up(node)?;
        let mut poll = Poll {
            session,
            sequence,
            received_at: self.now,
            wait,
            generation,
            step,
            reply: Some(sender),
            ..Poll::default()
        };
        self.sessions.connected.insert(node.clone());
        if can_rest && self.must_rest(self.gate.node(node)?, &poll) {
            poll.rest = Some(until_turn(session, self.config.rest_for, self.now));
            self.sessions.connected.remove(node);
            self.decide(Event::Rest(node.clone()))?;
        }
        self.sessions
            .expect(node, after(self.now, poll.rest.unwrap_or(LONG_POLL) + self.config.offline_after));
        self.sessions.open(node, poll);
        Ok(reply)
    }

    /// When connections run short, idle nodes give theirs up first. The gate gives orders only to those that stay.
    fn must_rest(&self, node: &Node, poll: &Poll) -> bool {
        let connected = self.sessions.connected();
        connected > self.config.idle_connections()
            && !poll.has_news(node)
            && poll.step != Some(StepState::Armed)
            && (connected > self.config.max_connections || !self.gate.expects_order(node))
    }

    /// The request was answered or its connection closed, so the next is due soon.
    pub fn poll_ended(&mut self, node: &NodeId, session: u32, sequence: u64) {
        if self
            .sessions
            .polls
            .get(node)
            .is_some_and(|poll| (poll.session, poll.sequence) == (session, sequence) && poll.rest.is_none())
        {
            self.sessions.expect(node, after(self.now, self.config.offline_after));
        }
    }

    /// They are to be sent only after a commit, so that an order is durable first.
    pub fn take_replies(&mut self) -> Vec<(oneshot::Sender<SyncReply>, SyncReply)> {
        let woken = std::mem::take(&mut self.sessions.woken).into_iter();
        let replies = woken.filter_map(|node| {
            let reply = self.reply_for(&node)?;
            Some((self.sessions.close(&node)?, reply))
        });
        replies.collect()
    }

    fn reply_for(&self, id: &NodeId) -> Option<SyncReply> {
        let poll = self.sessions.polls.get(id).filter(|poll| poll.reply.is_some())?;
        let node = self.gate.node(id).ok()?;
        // The report has come over the changed links, which is all that the timer was waiting to learn.
        if poll.step == Some(StepState::Armed) {
            return Some(SyncReply { acknowledged: Some(poll.generation), ..SyncReply::default() });
        }
        let forget_mtu = self.must_forget_mtu(node);
        if poll.rest.is_some() {
            return Some(SyncReply { come_back_in: poll.rest, forget_mtu, ..SyncReply::default() });
        }
        if !poll.has_news(node) {
            let report_now = poll.roll_call == RollCall::Due;
            return (!poll.wait || report_now || forget_mtu).then(|| SyncReply {
                report_now,
                forget_mtu,
                ..SyncReply::default()
            });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_roll_call_is_answered_only_by_a_report_that_was_made_after_the_node_heard_it() {
        let (node, mut sessions) = ("lab/n1".parse().unwrap(), Sessions::default());
        let poll = |sessions: &mut Sessions| {
            let (sender, receiver) = oneshot::channel();
            sessions
                .open(&node, Poll { received_at: Timestamp::MAX, reply: Some(sender), ..Poll::default() });
            receiver
        };
        drop(poll(&mut sessions));
        sessions.call_on(&node);
        assert!(sessions.close(&node).is_none(), "that poll has run its time");

        let _unaware = poll(&mut sessions);
        assert!(sessions.polls[&node].roll_call == RollCall::Due && sessions.close(&node).is_some());
        assert!(!sessions.heard_since(&node, Timestamp::MIN));

        // Calls that keep coming must not make a node that answers look silent.
        sessions.call_on(&node);
        let _fresh = poll(&mut sessions);
        assert!(sessions.heard_since(&node, Timestamp::MIN));
    }

    #[test]
    fn agents_that_come_together_get_evenly_spread_turns_and_then_whole_periods() {
        let (period, now) = (Duration::from_secs(10), "2026-01-01T00:00:03.1Z".parse().unwrap());
        let waits: Vec<Duration> = (0..40).map(|session| until_turn(session, period, now)).collect();
        assert_eq!(BTreeSet::from_iter(&waits).len(), 40);
        for (session, wait) in (0..).zip(waits) {
            assert!(wait <= period && (now + wait).subsec_millisecond() % 250 == 0);
            assert_eq!(until_turn(session, period, now + wait), period);
        }
    }
}
