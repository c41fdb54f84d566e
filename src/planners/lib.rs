//! Planners are the coordinator's side of each kind of change: they turn requests into phases.
//! This file registers them, and hands each call to the planner of the right kind.

mod agent_update;
mod mtu;
mod pids;
mod planner;
mod selection;
mod upgrade;

use std::time::Duration;

use sluice_api::diagnosis::{Check, DiagnosedNode};
use sluice_api::kinds::{Action, Change, Facts, Job, RolloutRequest};
use sluice_api::name::PoolName;
use sluice_api::node::Run;
use sluice_api::protocol::{Order, SyncReply};
use sluice_api::record::{Snapshot, Write};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_api::task::{TaskOrder, TaskStatus};
use sluice_gate::{Gate, Node, Proposal};
use sluice_openshift::objects::Objects;

pub use self::pids::PidsPlanner;
pub use self::planner::{
    AddedClusters, CatchUpScope, Gauge, Planned, Planner, RequestSummary, Timing, Update,
};

/// A registered planner has a field in [`Planners`].
pub trait Registered: Planner {
    fn of(planners: &Planners) -> &Self;
    fn of_mut(planners: &mut Planners) -> &mut Self;
}

/// A kind visitor does the same work for every kind, such as adding its route.
pub trait KindVisitor {
    fn visit<P: Registered>(&mut self);
}

/// A request visitor does its work on a request from an apply file, whichever kind that is of.
pub trait RequestVisitor {
    type Output;

    fn visit<P: Registered>(self, request: &P::Request, readings: &P::Readings) -> Self::Output;
}

/// Each method calls the [`Planner`] method of the same name, on one planner or on all. Every match is exhaustive,
/// so a variant that the API has and the registration lacks does not compile.
macro_rules! register {
    (
        kinds { $($kind:ident: $Kind:ident => $Planner:ty,)* }
        with_tasks { $($WithTasks:ident => $TaskPlanner:ty,)* }
        in_apply_files { $($in_file:ident: $InFile:ident => $FilePlanner:ty,)* }
    ) => {
        #[derive(Clone)]
        pub struct Planners {
            $(pub $kind: $Planner,)*
        }

        $(impl Registered for $Planner {
            fn of(planners: &Planners) -> &Self {
                &planners.$kind
            }

            fn of_mut(planners: &mut Planners) -> &mut Self {
                &mut planners.$kind
            }
        })*

        impl Planners {
            pub fn load(store: &mut Snapshot, timing: Timing) -> anyhow::Result<Self> {
                Ok(Self { $($kind: Planner::load(store, timing)?,)* })
            }

            pub fn visit_kinds(visitor: &mut impl KindVisitor) {
                $(visitor.visit::<$Planner>();)*
            }

            pub fn step_deadline(action: &Action, asked: Duration, warnings: &mut Vec<String>) -> Duration {
                match action {
                    $(Action::$Kind(action) => <$Planner>::step_deadline(action, asked, warnings),)*
                    Action::Unknown(_) => asked,
                }
            }

            pub fn fill_in_order(&self, gate: &Gate, node: &Node, stored: &Order) -> Order {
                let mut order = stored.clone();
                match &mut order.action {
                    $(Action::$Kind(action) => self.$kind.fill_in_order(gate, node, stored, action),)*
                    Action::Unknown(_) => (),
                }
                order
            }

            pub async fn run_task(api: &Objects, order: &TaskOrder) -> TaskStatus {
                match &order.job {
                    $(Job::$WithTasks(job) => <$TaskPlanner>::run_task(api, order, job).await,)*
                    Job::Unknown(_) if order.running_since.is_none() => TaskStatus::Waiting("it is held".into()),
                    Job::Unknown(job) => {
                        TaskStatus::Failed(format!("this coordinator cannot read a task of kind {:?}", job.kind))
                    }
                }
            }

            pub fn drift(&self, action: &Action, node: &Node, run: &Run, facts: &Facts) -> Option<String> {
                match action {
                    $(Action::$Kind(action) => self.$kind.drift(action, node, run, facts),)*
                    Action::Unknown(_) => None,
                }
            }

            pub fn leave_settings(&mut self, rollout: &Rollout) -> Vec<Write> {
                match &rollout.change {
                    $(Change::$Kind(change) => self.$kind.leave_settings(rollout, change),)*
                    Change::Unknown(_) => Vec::new(),
                }
            }

            pub fn blocked_catch_ups(change: &Change) -> CatchUpScope<'_> {
                match change {
                    $(Change::$Kind(change) => <$Planner>::blocked_catch_ups(change),)*
                    Change::Unknown(_) => CatchUpScope::NoOthers,
                }
            }

            pub fn has_diverged(&self, node: &Node, facts: &Facts) -> bool {
                $(self.$kind.has_diverged(node, facts))||*
            }

            pub fn reconcile(&mut self, gate: &Gate, node: &Node, is_news: bool) -> Vec<Update> {
                [$(self.$kind.reconcile(gate, node, is_news)),*].into_iter().flatten().collect()
            }

            /// Leaves out the catch-ups that another rollout's claim stands in the way of.
            pub fn catch_ups(&self, gate: &Gate, node: &Node) -> Vec<Proposal> {
                let proposals = [$(self.$kind.catch_up(gate, node)),*].into_iter().flatten();
                proposals.filter(|proposal| gate.check_claim(&proposal.claim, [node]).is_ok()).collect()
            }

            pub fn fill_in_reply(&self, gate: &Gate, node: &Node, reply: &mut SyncReply) {
                $(self.$kind.fill_in_reply(gate, node, reply);)*
            }

            pub fn divergence_problems(&self, node: &Node) -> impl Iterator<Item = String> {
                [$(self.$kind.divergence_problem(node)),*].into_iter().flatten()
            }

            pub fn problems(&self, node: &Node) -> impl Iterator<Item = String> {
                [$(self.$kind.problem(node)),*].into_iter().flatten()
            }

            pub async fn diagnose(api: &Objects, nodes: &[DiagnosedNode]) -> Vec<Check> {
                [$(<$Planner>::diagnose(api, nodes).await),*].into_iter().flatten().collect()
            }

            pub fn check_pool_removal(&self, is_removed: &dyn Fn(&PoolName) -> bool) -> Result<(), Refusal> {
                $(self.$kind.check_pool_removal(is_removed)?;)*
                Ok(())
            }

            pub fn gauges(&self, gate: &Gate) -> impl Iterator<Item = Gauge> {
                [$(self.$kind.gauges(gate)),*].into_iter().flatten()
            }
        }

        /// These are the readings for all the rollouts of an apply file.
        #[derive(Default)]
        pub struct FileReadings {
            $($in_file: <$FilePlanner as Planner>::Readings,)*
        }

        impl FileReadings {
            pub fn choose_clusters(&mut self, gate: &Gate, added: &AddedClusters, request: &RolloutRequest) {
                match request {
                    $(RolloutRequest::$InFile(request) => {
                        <$FilePlanner>::choose_clusters(gate, added, request, &mut self.$in_file)
                    })*
                }
            }

            pub async fn read_clusters(&mut self) {
                $(<$FilePlanner>::read_clusters(&mut self.$in_file).await;)*
            }

            pub fn visit<V: RequestVisitor>(&self, request: &RolloutRequest, visitor: V) -> V::Output {
                match request {
                    $(RolloutRequest::$InFile(request) => visitor.visit::<$FilePlanner>(request, &self.$in_file),)*
                }
            }
        }
    };
}

register! {
    // Each kind has a field of `Planners`, and a variant of both `Change` and `Action`.
    kinds {
        mtu: Mtu => mtu::MtuPlanner,
        pids: Pids => pids::PidsPlanner,
        upgrade: Upgrade => upgrade::UpgradePlanner,
        agent_update: AgentUpdate => agent_update::AgentUpdatePlanner,
    }
    // These kinds have a variant of `Job`.
    with_tasks {
        Mtu => mtu::MtuPlanner,
    }
    // These kinds have a variant of `RolloutRequest`.
    in_apply_files {
        mtu: Mtu => mtu::MtuPlanner,
        upgrade: Upgrade => upgrade::UpgradePlanner,
    }
}
