//! The engine is the one thread that owns the state and the store. Requests that arrive together share a commit,
//! and none is answered before it.

use std::mem::take;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use sluice_api::refusal::{Refusal, RefusalKind};
use tokio::sync::oneshot;

use crate::config::Config;
use crate::metrics::Metrics;
use crate::state::State;
use crate::state::clusters::Channels;
use crate::store::{LeadershipLost, Part, Store};

/// This limit keeps the first request of a burst from waiting long for the last.
const MAX_JOBS: usize = 256;
/// This limit also bounds how late a deadline can be noticed after the clock is stepped.
const MAX_SLEEP: Duration = Duration::from_secs(10);

/// Reading the whole store again after every failed request would leave time for nothing else.
const AFTER_FAILURE: Duration = Duration::from_millis(250);

type Answer = Box<dyn FnOnce(Result<(), Refusal>) + Send>;
type Job = Box<dyn FnOnce(&mut State, &mut dyn Store) -> Option<Answer> + Send>;

#[derive(Clone)]
pub struct Engine(mpsc::Sender<Job>);

pub fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    let hint = "Look at its log and its store. Then see whether the change was kept, and try again.";
    Refusal::new(RefusalKind::Unavailable, format!("the coordinator cannot go on: {cause}"), hint)
}

impl Engine {
    /// Starts the thread. The future that is returned ends only if the engine dies.
    pub fn start(
        mut store: Box<dyn Store>,
        config: Config,
        channels: Channels,
        metrics: Arc<Metrics>,
    ) -> Result<(Self, impl Future<Output = anyhow::Error>)> {
        let state = State::load(store.read(&Part::Live)?, config, Timestamp::now())?;
        let (jobs, queue) = mpsc::channel();
        let (died, death) = oneshot::channel();
        let thread = std::thread::Builder::new().name("engine".into());
        thread
            .spawn(move || died.send(run(state, store, &queue, &channels, &metrics)))
            .context("cannot start a thread")?;
        let crashed =
            async { death.await.ok().and_then(Result::err).unwrap_or(anyhow!("the engine stopped")) };
        Ok((Self(jobs), crashed))
    }

    /// Returns once all that `work` changed is durable.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.call_with_store(|state, _| work(state)).await
    }

    /// The store is there for `work` to read the archive from.
    pub async fn call_with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State, &mut dyn Store) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (sender, result) = oneshot::channel();
        let job: Job = Box::new(|state, store| {
            let outcome = work(state, store);
            // The caller may have hung up.
            Some(Box::new(|committed| drop(sender.send(committed.and(outcome)))))
        });
        self.0.send(job).map_err(|_| unavailable("it is stopping"))?;
        result.await.map_err(|_| unavailable("it is stopping"))?
    }

    /// Queues bookkeeping that nobody waits for, and that a stopping engine has no use for.
    pub fn post(&self, work: impl FnOnce(&mut State) + Send + 'static) {
        drop(self.0.send(Box::new(|state, _| {
            work(state);
            None
        })));
    }
}

fn run(
    mut state: State,
    mut store: Box<dyn Store>,
    queue: &Receiver<Job>,
    channels: &Channels,
    metrics: &Metrics,
) -> Result<()> {
    loop {
        let due =
            state.next_tick().map(|at| Timestamp::now().duration_until(at).try_into().unwrap_or_default());
        let first = match queue.recv_timeout(due.unwrap_or(MAX_SLEEP).min(MAX_SLEEP)) {
            Ok(job) => Some(job),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        };
        state.now = Timestamp::now();
        let jobs = first.into_iter().chain(queue.try_iter().take(MAX_JOBS));
        let answers: Vec<Answer> = jobs.filter_map(|job| job(&mut state, &mut *store)).collect();
        state.tick()?;

        let replies = state.take_replies();
        // An order that was stored earlier may since have been withdrawn by another coordinator.
        let grants = replies.iter().any(|(_, reply)| reply.order.is_some() || reply.acknowledged.is_some());
        let (writes, must_fence) = (take(&mut state.writes), take(&mut state.must_fence) || grants);
        let mut committed = Ok(());
        if must_fence || !writes.is_empty() {
            let started = Instant::now();
            committed = store.commit(writes);
            metrics.note_commit(started.elapsed(), committed.is_ok());
        }
        match committed {
            Ok(()) => {
                // If a poll has just ended, the next one gets the same reply.
                replies.into_iter().for_each(|(poll, reply)| drop(poll.send(reply)));
                answers.into_iter().for_each(|answer| answer(Ok(())));
                state.clusters.publish(channels);
                state.steps_ended.drain(..).for_each(|step| metrics.note_step(&step));
                // The commit is durable either way.
                if let Err(error) = store.checkpoint() {
                    tracing::warn!("{error:#}");
                }
            }
            Err(error) => {
                let refusal = unavailable(format!("{error:#}"));
                answers.into_iter().for_each(|answer| answer(Err(refusal.clone())));
                if error.is::<LeadershipLost>() {
                    return Err(error);
                }
                tracing::error!("{}", refusal.error);
                std::thread::sleep(AFTER_FAILURE);
                // Memory is now ahead of the store. Starting again from the store is the same as a restart.
                state = State::load(store.read(&Part::Live)?, state.config.clone(), Timestamp::now())?;
            }
        }
    }
}
