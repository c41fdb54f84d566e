//! Takes in agents' reports, and makes the replies to their long polls.

use sluice_api::kinds::Facts;
use sluice_api::name::NodeId;
use sluice_api::node::Presence;
use sluice_api::protocol::{LONG_POLL, Report, StepState, SyncReply, SyncRequest};
use sluice_api::refusal::Refusal;
use sluice_gate::{Event, Node, ORDER_LIFETIME, after};
use tokio::sync::oneshot;

use crate::metrics::EndedStep;
use crate::state::State;
use crate::state::sessions::{Poll, ReportRequest, until_turn};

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
        if self.sessions.poll(node).is_some_and(|last| last.session == session && last.sequence >= sequence) {
            return Ok(reply);
        }
        if self.gate.node(node)?.presence != Presence::Online {
            tracing::info!("node {node} is online");
        }
        let (generation, step) = (report.generation, report.step.clone());
        self.take_report(node, report)?;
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

    fn take_report(&mut self, id: &NodeId, report: Report) -> Result<(), Refusal> {
        let node = self.gate.node(id)?;
        self.clusters.note_report(&node.record, &report);
        self.steps_ended.extend(EndedStep::of(&node.record, &report, self.now));
        if self.planners.has_diverged(node, &report.facts) {
            self.decide(Event::Diverge(id.clone()))?;
        }
        self.note_drift(id, &report.facts)?;
        let writes = self.writes.len();
        self.decide(Event::Report(id.clone(), report))?;
        let updates = self.planners.reconcile(&self.gate, self.gate.node(id)?, self.writes.len() > writes);
        self.carry_out(updates, writes)?;
        // A catch-up starts only on a fresh report, so that a node that has just died gets none.
        let catch_ups = self.planners.catch_ups(&self.gate, self.gate.node(id)?);
        catch_ups.into_iter().try_for_each(|proposal| self.decide(Event::Start(proposal)))
    }

    /// Drift is noted ahead of the report itself, so that the gate lets no pool begin on the strength of a drifted node.
    fn note_drift(&mut self, id: &NodeId, facts: &Facts) -> Result<(), Refusal> {
        let (node, mut events) = (self.gate.node(id)?, Vec::new());
        for (rollout, run) in node.record.runs.iter().filter(|(_, run)| !run.undoing) {
            let mut finished = self.gate.rollout(*rollout)?.steps().take(run.position);
            let drift = finished.find_map(|step| self.planners.drift(&step.action, node, run, facts));
            if drift.as_ref() != node.drift(*rollout) {
                events.push(Event::Drift(id.clone(), *rollout, drift));
            }
        }
        events.into_iter().try_for_each(|event| self.decide(event))
    }

    /// When connections run short, idle nodes give theirs up first. The gate gives orders only to those that stay.
    fn must_rest(&self, node: &Node, poll: &Poll) -> bool {
        let connected = self.sessions.connected.len();
        connected > self.config.idle_connections()
            && !poll.has_news(node)
            && poll.step != Some(StepState::Armed)
            && (connected > self.config.max_connections || !self.gate.expects_order(node))
    }

    /// Notes that a poll was answered or its connection closed, so the next one is due soon.
    pub fn poll_ended(&mut self, node: &NodeId, session: u32, sequence: u64) {
        if self
            .sessions
            .poll(node)
            .is_some_and(|poll| (poll.session, poll.sequence) == (session, sequence) && poll.rest.is_none())
        {
            self.sessions.expect(node, after(self.now, self.config.offline_after));
        }
    }

    /// The replies are to be sent only after a commit, so that an order is durable first.
    pub fn take_replies(&mut self) -> Vec<(oneshot::Sender<SyncReply>, SyncReply)> {
        let woken = self.sessions.take_woken().into_iter();
        let replies = woken.filter_map(|node| {
            let reply = self.reply_for(&node)?;
            let sender = self.sessions.close(&node)?;
            self.sessions.note_reply(&node, &reply);
            Some((sender, reply))
        });
        replies.collect()
    }

    fn reply_for(&self, id: &NodeId) -> Option<SyncReply> {
        let poll = self.sessions.poll(id).filter(|poll| poll.reply.is_some())?;
        let node = self.gate.node(id).ok()?;
        // The report has come over the changed links, which is all that the timer was waiting to learn.
        if poll.step == Some(StepState::Armed) {
            return Some(SyncReply { acknowledged: Some(poll.generation), ..SyncReply::default() });
        }
        let mut reply =
            SyncReply { come_back_in: poll.rest, trust: self.trust_update(node), ..SyncReply::default() };
        self.planners.fill_in_reply(&self.gate, node, &mut reply);
        if poll.rest.is_some() {
            return Some(reply);
        }
        if !poll.has_news(node) {
            reply.report_now = poll.report_request == ReportRequest::Due;
            reply.diagnose = self.sessions.is_to_diagnose(id);
            return (!poll.wait || reply != SyncReply::default()).then_some(reply);
        }
        // With no order to send, the empty reply brings the report that lets the gate withdraw it.
        let Some(stored) = self.gate.order_to_send(node, self.now) else { return Some(SyncReply::default()) };
        let order = self.planners.fill_in_order(&self.gate, node, stored);
        let left = poll.received_at.duration_until(after(order.issued_at, ORDER_LIFETIME));
        Some(SyncReply {
            order: Some(order),
            start_within: left.try_into().unwrap_or_default(),
            ..SyncReply::default()
        })
    }
}
