//! Holds the histograms and counters that the engine adds to as it works.

use std::time::Duration;

use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use sluice_api::node::NodeRecord;
use sluice_api::protocol::{Report, StepState};

pub type Labelled<M, const N: usize> = Family<[(&'static str, String); N], M>;

#[derive(Default)]
pub struct EndedStep {
    name: String,
    succeeded: bool,
    seconds: f64,
}

impl EndedStep {
    /// Gives the step that the report ends, if it ends one. The `record` is the one from before the report.
    pub fn of(record: &NodeRecord, report: &Report, now: Timestamp) -> Option<Self> {
        let order = record.order.as_ref().filter(|order| order.generation == report.generation)?;
        let succeeded = match report.step.as_ref()? {
            StepState::Done => true,
            StepState::Failed { .. } | StepState::Rejected { .. } => false,
            StepState::Running | StepState::Armed => return None,
        };
        Some(Self {
            name: order.step.clone(),
            succeeded,
            seconds: order.issued_at.duration_until(now).as_secs_f64(),
        })
    }
}

pub struct Metrics {
    steps: Labelled<Histogram, 2>,
    commits: Histogram,
    failed_commits: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            steps: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.25, 3.0, 11))),
            commits: Histogram::new(exponential_buckets(0.001, 3.0, 9)),
            failed_commits: Counter::default(),
        }
    }
}

impl Metrics {
    pub fn note_step(&self, step: &EndedStep) {
        let result = if step.succeeded { "succeeded" } else { "failed" };
        self.steps
            .get_or_create(&[("step", step.name.clone()), ("result", result.into())])
            .observe(step.seconds);
    }

    pub fn note_commit(&self, took: Duration, succeeded: bool) {
        self.commits.observe(took.as_secs_f64());
        self.failed_commits.inc_by((!succeeded).into());
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register(
            "step_duration_seconds",
            "The time from a step's order to its result",
            self.steps.clone(),
        );
        registry.register("store_commit_duration_seconds", "How long commits take", self.commits.clone());
        registry.register(
            "store_commit_failures",
            "Commits that the store did not take",
            self.failed_commits.clone(),
        );
    }
}
