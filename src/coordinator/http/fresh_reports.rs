//! Asks nodes to report afresh, so that a plan rests on what is true now.

use std::time::Duration;

use axum::Json;
use jiff::Timestamp;
use sluice_api::name::{NodeId, NodeRef};
use sluice_api::node::Presence;
use sluice_api::refusal::Refusal;
use sluice_gate::{Event, Node};
use tokio::time::{Instant, sleep};

use super::error::HttpError;
use super::user::User;
use crate::state::State;

/// The last connected nodes get this long to answer, once the others have.
const GRACE: Duration = Duration::from_secs(5);
/// This is well within the time that the CLI waits for an answer.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

/// Where a change goes node by node, most of a larger fleet has its turn long after any report would be stale.
pub const MOST_FOR_NODE_BY_NODE: usize = 250;

/// These nodes had their time to answer, and did not.
#[derive(Default)]
pub struct SilentNodes {
    nodes: Vec<NodeId>,
    asked_at: Timestamp,
}

/// Asking changes nothing. A node that is resting cannot be asked, and its last report stands. Of more than
/// `most` nodes, those are asked that have been silent for longest.
pub async fn request_reports(
    user: &User,
    skipped: &[NodeRef],
    most: usize,
    choose: impl FnOnce(&State) -> Result<Vec<&Node>, Refusal> + Send + 'static,
) -> Result<SilentNodes, HttpError> {
    let call = user.run(true, move |state, _| {
        let nodes =
            choose(state)?.into_iter().filter(|node| node.presence != Presence::Offline && !node.is_resting);
        let mut nodes: Vec<NodeId> = nodes.map(|node| node.record.id.clone()).collect();
        if nodes.len() > most {
            nodes.sort_by_cached_key(|id| state.sessions.poll(id).map(|poll| poll.received_at));
            nodes.truncate(most);
        }
        nodes.iter().for_each(|node| state.sessions.request_report(node));
        Ok((nodes, state.now))
    });
    let Json((mut silent, asked_at)) = call.await?;
    let (began, mut last_answer) = (Instant::now(), Instant::now());
    while began.elapsed() < LONGEST_WAIT && !silent.is_empty() {
        sleep(Duration::from_millis(10 + silent.len() as u64 / 100)).await;
        let (is_late, before) = (last_answer.elapsed() >= GRACE, silent.len());
        let check = user.read(move |state, _| {
            silent.retain(|node| !state.sessions.heard_since(node, asked_at));
            Ok(silent)
        });
        Json(silent) = check.await?;
        if is_late {
            return Ok(SilentNodes { nodes: silent, asked_at });
        }
        if silent.iter().all(|node| skipped.iter().any(|name| name.matches(node))) {
            break;
        }
        if silent.len() < before {
            last_answer = Instant::now();
        }
    }
    Ok(SilentNodes::default())
}

impl SilentNodes {
    /// Does `work` with these nodes offline. They become so for real only if it is no dry run, and is not refused.
    pub fn plan_without<T>(
        mut self,
        state: &mut State,
        dry_run: bool,
        work: impl Fn(&mut State) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        // A node that is unheard since a takeover may be resting, and must keep its place in every rollout.
        self.nodes.retain(|id| {
            state.gate.node(id).is_ok_and(|node| node.presence == Presence::Online)
                && !state.sessions.heard_since(id, self.asked_at)
        });
        let run = |state: &mut State| {
            self.nodes.iter().try_for_each(|id| state.decide(Event::Unanswered(id.clone())))?;
            work(state)
        };
        if !self.nodes.is_empty() {
            let planned = run(&mut state.dry_run_copy())?;
            if dry_run {
                return Ok(planned);
            }
        }
        run(state)
    }
}
