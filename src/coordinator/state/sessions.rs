//! Tracks agents' long polls: who is connected, and who may have something to hear. None of it is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use sluice_api::diagnosis::Check;
use sluice_api::name::NodeId;
use sluice_api::protocol::{StepState, SyncReply};
use sluice_gate::{Gate, Node};
use tokio::sync::oneshot;

/// Idle agents are dealt with on a common beat, since waking for each one alone is most of what they would cost.
const BEAT_MS: u64 = 250;

/// Each agent has one beat of the period, by its random session, so those that came together go apart at once.
pub fn until_turn(session: u32, period: Duration, now: Timestamp) -> Duration {
    let period = (period.as_secs() * 1000).max(BEAT_MS);
    let turn = u64::from(session) * BEAT_MS % period;
    Duration::from_millis(period - (now.as_millisecond().unsigned_abs() + period - turn) % period)
}

/// The coordinator may want a node to report afresh, and tells it so in a reply.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ReportRequest {
    #[default]
    None,
    Due,
    Sent,
}

/// A poll is the latest sync request from one node.
#[derive(Default)]
pub struct Poll {
    pub session: u32,
    pub sequence: u64,
    pub received_at: Timestamp,
    pub wait: bool,
    pub report_request: ReportRequest,
    /// The poll was sent before the node had heard of a report request, so its facts may be from a cache.
    pub is_stale: bool,
    pub generation: u64,
    pub step: Option<StepState>,
    /// The node is told to stay away for this long.
    pub rest: Option<Duration>,
    pub reply: Option<oneshot::Sender<SyncReply>>,
}

impl Poll {
    pub fn has_news(&self, node: &Node) -> bool {
        node.record.order.as_ref().is_some_and(|order| {
            order.generation > self.generation
                && (self.step != Some(StepState::Running) || order.action.interrupts())
        })
    }
}

#[derive(Default)]
pub struct Sessions {
    polls: BTreeMap<NodeId, Poll>,
    /// These nodes are neither resting nor offline.
    pub connected: BTreeSet<NodeId>,
    /// These nodes may have something to hear after the next commit.
    woken: BTreeSet<NodeId>,
    /// These nodes have yet to be asked for their checks.
    to_diagnose: BTreeSet<NodeId>,
    /// Several administrators may wait for one node's checks.
    awaited_checks: BTreeMap<NodeId, Vec<oneshot::Sender<Vec<Check>>>>,
    offline_at: BTreeMap<NodeId, Timestamp>,
    expiries: BTreeSet<(Timestamp, NodeId)>,
}

impl Sessions {
    pub fn expecting(gate: &Gate, by: Timestamp) -> Self {
        let mut sessions = Self::default();
        gate.nodes().for_each(|node| sessions.expect(&node.record.id, by));
        sessions
    }

    /// The node will count as offline unless it is heard from by the time given.
    pub fn expect(&mut self, node: &NodeId, by: Timestamp) {
        if let Some(was) = self.offline_at.insert(node.clone(), by) {
            self.expiries.remove(&(was, node.clone()));
        }
        self.expiries.insert((by, node.clone()));
    }

    pub fn forget(&mut self, node: &NodeId) {
        self.polls.remove(node);
        self.to_diagnose.remove(node);
        self.awaited_checks.remove(node);
        self.connected.remove(node);
        if let Some(was) = self.offline_at.remove(node) {
            self.expiries.remove(&(was, node.clone()));
        }
    }

    pub fn poll(&self, node: &NodeId) -> Option<&Poll> {
        self.polls.get(node)
    }

    pub fn take_woken(&mut self) -> BTreeSet<NodeId> {
        std::mem::take(&mut self.woken)
    }

    pub fn wake(&mut self, node: &NodeId) {
        self.woken.insert(node.clone());
    }

    /// Ends the node's poll, so that it reports afresh.
    pub fn request_report(&mut self, node: &NodeId) {
        if let Some(poll) = self.polls.get_mut(node).filter(|poll| poll.report_request == ReportRequest::None)
        {
            poll.report_request = ReportRequest::Due;
            self.wake(node);
        }
    }

    pub fn request_checks(&mut self, node: &NodeId) -> oneshot::Receiver<Vec<Check>> {
        let (sender, checks) = oneshot::channel();
        let waiting = self.awaited_checks.entry(node.clone()).or_default();
        waiting.retain(|sender| !sender.is_closed());
        waiting.push(sender);
        self.to_diagnose.insert(node.clone());
        self.wake(node);
        checks
    }

    pub fn is_to_diagnose(&self, node: &NodeId) -> bool {
        self.to_diagnose.contains(node)
    }

    pub fn note_reply(&mut self, node: &NodeId, reply: &SyncReply) {
        if reply.diagnose {
            self.to_diagnose.remove(node);
        }
    }

    /// Checks that nobody waits for are dropped.
    pub fn take_checks(&mut self, node: &NodeId, checks: &[Check]) {
        self.awaited_checks
            .remove(node)
            .into_iter()
            .flatten()
            .for_each(|sender| drop(sender.send(checks.into())));
    }

    pub fn heard_since(&self, node: &NodeId, since: Timestamp) -> bool {
        self.polls.get(node).is_some_and(|poll| poll.received_at > since && !poll.is_stale)
    }

    /// A report request that came between two polls is sent in reply to the second.
    pub fn open(&mut self, node: &NodeId, mut poll: Poll) {
        if poll.rest.is_none()
            && self.polls.get(node).is_some_and(|last| last.report_request == ReportRequest::Due)
        {
            (poll.report_request, poll.is_stale) = (ReportRequest::Due, true);
        }
        self.polls.insert(node.clone(), poll);
        self.wake(node);
    }

    /// Takes the channel that answers the node's poll, unless that poll has ended.
    pub fn close(&mut self, node: &NodeId) -> Option<oneshot::Sender<SyncReply>> {
        let poll = self.polls.get_mut(node)?;
        let sender = poll.reply.take().filter(|sender| !sender.is_closed())?;
        if poll.report_request == ReportRequest::Due {
            poll.report_request = ReportRequest::Sent;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_request_is_answered_only_by_a_report_that_was_made_after_the_node_heard_it() {
        let (node, mut sessions) = ("lab/n1".parse().unwrap(), Sessions::default());
        let poll = |sessions: &mut Sessions| {
            let (sender, receiver) = oneshot::channel();
            sessions
                .open(&node, Poll { received_at: Timestamp::MAX, reply: Some(sender), ..Poll::default() });
            receiver
        };
        drop(poll(&mut sessions));
        sessions.request_report(&node);
        assert!(sessions.close(&node).is_none(), "that poll has run its time");

        let _unaware = poll(&mut sessions);
        assert!(
            sessions.polls[&node].report_request == ReportRequest::Due && sessions.close(&node).is_some()
        );
        assert!(!sessions.heard_since(&node, Timestamp::MIN));

        // Requests that keep coming must not make a node that answers look silent.
        sessions.request_report(&node);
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
