//! Defines what a kind of change supplies on a node.

use anyhow::Result;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use sluice_api::diagnosis::Check;
use sluice_api::name::NodeId;
use sluice_api::protocol::{Order, StepState, SyncReply};

use crate::environment::Environment;

/// Uninstalling is refused with these words while a rollout is under way.
pub const MID_ROLLOUT: &str = "this node is in the middle of a rollout\n  Let it finish, or abort it: `sluice rollout \
                               list` shows which. --force removes any clamp now, and the node can then lose packets.";
/// `revert` fails with these words for a kind whose steps arm no undo timer.
pub const NO_REVERT: &str = "only the coordinator can take back this kind";

/// No method has a default, so that a new kind has to decide on each.
///
/// The agent runs all executors on one thread, which its watchdog shares. Work that blocks belongs elsewhere.
pub trait Executor {
    type Action;
    type Facts;

    /// This must not touch the host. Early boot and uninstalling make every executor, and none may stop another.
    fn new(environment: &Environment) -> Self;

    /// Reads the host's real state. A failure is reported as a fact, since the report has to go out regardless.
    async fn survey(&self, freshness: Freshness) -> Self::Facts;

    /// Checks what the kind assumes about the host, and changes nothing. It runs in `sluice doctor`, so it may block.
    async fn diagnose(&self) -> Vec<Check>;

    /// Runs once when the agent starts, before any step, to deal with what the last boot left unfinished.
    async fn recover(&self);

    /// Returns the task that keeps settings in force. An error, now or from the task, stops the agent.
    fn keep_in_force(&self) -> Result<impl Future<Output = Result<()>>>;

    /// Carries out a step. The step may be dropped at any `await`, and runs again after a crash.
    async fn run(&self, node: &NodeId, order: &Order, action: &Self::Action) -> StepState;

    /// Undoes a step whose order has `revert_after`, if it failed or the coordinator never acknowledged it.
    async fn revert(&self, order: &Order, action: &Self::Action) -> Result<()>;

    /// Sees each reply of the coordinator, before the agent takes any order in it.
    async fn on_reply(&self, reply: &SyncReply) -> Result<()>;

    /// Says whether something since the last call has made the connection to the coordinator unfit for use.
    fn needs_reconnect(&self) -> bool;

    /// Puts back what must be in place before the kubelet starts. An error names what could not be restored.
    async fn restore_at_boot(&self) -> Result<()>;

    /// Refuses if uninstalling now would do harm. `--force` skips this check.
    async fn check_uninstall(&self) -> Result<()>;

    /// Adds a sentence for each thing that `uninstall` would undo or leave.
    fn plan_uninstall(&self, plan: &mut UninstallPlan);

    /// Undoes what only a running agent would ever have undone. An error names what could not be undone.
    async fn uninstall(&self) -> Result<()>;

    /// Adds the kind's part of `GET /metrics`.
    fn metrics(&self, facts: &Self::Facts, registry: &mut Registry);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// A routine report may reuse what is costly to read, which keeps an idle agent idle.
    Cached,
    Fresh,
}

#[derive(Default)]
pub struct UninstallPlan {
    pub undone: Vec<String>,
    pub left: Vec<String>,
}

pub fn register_gauge(registry: &mut Registry, name: &str, help: &str, value: impl Into<i64>) {
    registry.register(name, help, ConstGauge::new(value.into()));
}
