//! The one thread that owns the state and the store. Requests that arrive together share a commit,
//! and none is answered before it.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use tokio::sync::oneshot;

use super::clusters::Channels;
use super::config::Config;
use super::state::State;
use super::store::Store;
use crate::model::refusal::{Refusal, RefusalKind};

/// Keeps the first request of a burst from waiting long for the last.
const MAX_JOBS: usize = 256;
/// Also bounds how late a deadline can be noticed after the clock is stepped.
const MAX_SLEEP: Duration = Duration::from_secs(10);

type Answer = Box<dyn FnOnce(Result<(), Refusal>) + Send>;
type Job = Box<dyn FnOnce(&mut State) -> Option<Answer> + Send>;

#[derive(Clone)]
pub struct Engine(mpsc::Sender<Job>);

pub fn unavailable(cause: impl std::fmt::Display) -> Refusal {
    let hint = "Look at its log and its disk, then try again.";
    Refusal::new(RefusalKind::Unavailable, format!("the coordinator cannot go on: {cause}"), hint)
}

impl Engine {
    /// The future ends only if the engine dies.
    pub fn start(
        store: Store,
        config: Config,
        channels: Channels,
    ) -> Result<(Self, impl Future<Output = anyhow::Error>)> {
        let state = State::load(&store, config, Timestamp::now())?;
        let (jobs, queue) = mpsc::channel();
        let (died, death) = oneshot::channel();
        let thread = std::thread::Builder::new().name("engine".into());
        thread
            .spawn(move || died.send(run(state, store, &queue, &channels)))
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
        let (sender, result) = oneshot::channel();
        let job: Job = Box::new(|state| {
            let outcome = work(state);
            // The caller may have hung up.
            Some(Box::new(|committed| drop(sender.send(committed.and(outcome)))))
        });
        self.0.send(job).map_err(|_| unavailable("it is stopping"))?;
        result.await.map_err(|_| unavailable("it is stopping"))?
    }

    /// For bookkeeping that nobody waits for, and that a stopping engine has no use for.
    pub fn post(&self, work: impl FnOnce(&mut State) + Send + 'static) {
        drop(self.0.send(Box::new(|state| {
            work(state);
            None
        })));
    }
}

fn run(mut state: State, mut store: Store, queue: &Receiver<Job>, channels: &Channels) -> Result<()> {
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
        let answers: Vec<Answer> = jobs.filter_map(|job| job(&mut state)).collect();
        state.tick()?;

        let committed = store
            .commit(std::mem::take(&mut state.writes))
            .map_err(|error| unavailable(format!("{error:#}")));
        match &committed {
            Ok(()) => {
                state.answer_agents();
                state.clusters.publish(channels);
            }
            // Memory is now ahead of the store. Starting again from the store is the same as a restart.
            Err(refusal) => {
                tracing::error!("{}", refusal.error);
                state = State::load(&store, state.config.clone(), Timestamp::now())?;
            }
        }
        answers.into_iter().for_each(|answer| answer(committed.clone()));
    }
}
