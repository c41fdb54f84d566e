//! Implements [`Executor`] for the pod PID limit.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use sluice_api::diagnosis::Check;
use sluice_api::kinds::pids::{PidsAction, PidsFacts, PidsStep, check};
use sluice_api::name::NodeId;
use sluice_api::protocol::{Order, StepState, SyncReply};
use sluice_api::refusal::some_of;
use sluice_host::systemd::Systemd;
use tokio::time::{Instant, sleep};

use super::diagnosis;
use super::reconciler::{PidsReconciler, RETRY_POLL};
use crate::environment::Environment;
use crate::executor::{Executor, Freshness, NO_REVERT, UninstallPlan, register_gauge};

const KUBELET_START: Duration = Duration::from_mins(15);
/// A node that is still up after this long is not going to reboot.
const SHUTDOWN: Duration = Duration::from_mins(20);

pub struct PidsExecutor {
    reconciler: PidsReconciler,
}

impl Executor for PidsExecutor {
    type Action = PidsAction;
    type Facts = PidsFacts;

    fn new(environment: &Environment) -> Self {
        Self { reconciler: PidsReconciler::new(environment.root.clone(), environment.journal.clone()) }
    }

    async fn survey(&self, freshness: Freshness) -> PidsFacts {
        if freshness == Freshness::Fresh {
            self.reconciler.forget_usage().await;
        }
        self.reconciler.facts().await
    }

    async fn diagnose(&self) -> Vec<Check> {
        diagnosis::checks(&self.reconciler.facts_within(Duration::MAX).await, &self.reconciler.root)
    }

    /// `keep_in_force` begins with whatever a crash or a reboot has left.
    async fn recover(&self) {}

    fn keep_in_force(&self) -> Result<impl Future<Output = Result<()>>> {
        Ok(self.reconciler.keep_in_force())
    }

    async fn run(&self, node: &NodeId, order: &Order, action: &PidsAction) -> StepState {
        let result = match action.step {
            PidsStep::Apply => {
                self.reconciler.forget_usage().await;
                if let Err(refusal) = check::fits(
                    node,
                    &self.reconciler.facts_within(Duration::MAX).await,
                    action.limit,
                    action.force,
                ) {
                    return StepState::Rejected { reason: refusal.to_string() };
                }
                self.reconciler.apply(action.limit).await
            }
            PidsStep::Reboot => self.reboot(order).await,
            PidsStep::Unknown => Err(anyhow!("this agent does not know the step; upgrade it")),
        };
        self.reconciler.forget_usage().await;
        result.map_or_else(|error| StepState::Failed { reason: format!("{error:#}") }, |()| StepState::Done)
    }

    async fn revert(&self, _: &Order, _: &PidsAction) -> Result<()> {
        bail!(NO_REVERT)
    }

    async fn on_reply(&self, reply: &SyncReply) -> Result<()> {
        if reply.report_now {
            self.reconciler.forget_usage().await;
        }
        Ok(())
    }

    fn needs_reconnect(&self) -> bool {
        false
    }

    /// The override of the kubelet's unit is under /run, so each boot has to write it again.
    async fn restore_at_boot(&self) -> Result<()> {
        self.reconciler.reconcile().await.map(drop).context("cannot restore the pod PID limit")
    }

    async fn check_uninstall(&self) -> Result<()> {
        if self.reconciler.journal.read().pids.is_some() {
            let facts = self.reconciler.facts().await;
            let over = facts.platform.map(|limit| check::pods_over(&facts, limit)).unwrap_or_default();
            ensure!(
                over.is_empty(),
                "pods use more PIDs than the platform's limit, to which they would return: {}\n  \
                 They could then start no process or thread. Move them first, or add --force.",
                some_of(over)
            );
        }
        Ok(())
    }

    fn plan_uninstall(&self, plan: &mut UninstallPlan) {
        if self.reconciler.journal.read().pids.is_some() {
            plan.undone.push("The pod PID limit, in the kubelet's files and on running pods.".into());
            plan.left.push(
                "The PID limit that the running kubelet has loaded. New pods get it until the kubelet restarts."
                    .into(),
            );
        }
    }

    /// Returns the kubelet's files and the running pods to the platform's limit.
    async fn uninstall(&self) -> Result<()> {
        self.reconciler.journal.update_regardless(|entry| {
            if let Some(record) = &mut entry.pids {
                (record.limit, record.for_kubelet) = (None, None);
            }
        });
        self.reconciler.reconcile().await.map(drop).context("cannot undo the pod PID limit")
    }

    fn metrics(&self, facts: &PidsFacts, registry: &mut Registry) {
        let count = |count: u64| i64::try_from(count).ok();
        for (name, help, value) in [
            (
                "pod_pids_limit",
                "The limit that pods are to have; -1 is none",
                facts.effective().map(i64::from),
            ),
            (
                "pod_pids_limit_loaded",
                "The limit that the running kubelet has loaded",
                facts.loaded.map(i64::from),
            ),
            (
                "pod_pids_limit_overridden",
                "Whether Sluice has set the limit",
                Some(facts.wanted.is_some().into()),
            ),
            (
                "pod_pids_limit_failed",
                "Whether the last limit that was ordered is not wholly in force",
                Some(facts.failure.is_some().into()),
            ),
            (
                "pods_near_pids_limit",
                "Pods at four fifths of their limit or more",
                count(facts.usage.pods_near_limit as u64),
            ),
            (
                "pod_forks_refused",
                "Forks refused in pods that are still running",
                count(facts.usage.refused_forks),
            ),
        ] {
            if let Some(value) = value {
                register_gauge(registry, name, help, value);
            }
        }
        let ceilings = Family::<[(&str, &str); 1], Gauge>::default();
        for (source, ceiling) in facts.effective().into_iter().flat_map(|limit| facts.ceilings_below(limit)) {
            ceilings.get_or_create(&[("source", source)]).set(ceiling.into());
        }
        registry.register("pod_pids_lower_ceiling", "A ceiling that pods meet before their limit", ceilings);
    }
}

impl PidsExecutor {
    /// This step runs twice: first to ask for the reboot, and after the reboot to wait for the kubelet.
    async fn reboot(&self, order: &Order) -> Result<()> {
        let boot_id = sluice_os::boot_id(&self.reconciler.root)?;
        let asked_in =
            self.reconciler.journal.read().reboot.filter(|(generation, _)| *generation == order.generation);
        if asked_in.is_none_or(|(_, asked_in)| asked_in == boot_id) {
            self.reconciler.journal.update(|entry| entry.reboot = Some((order.generation, boot_id)))?;
            Systemd::connect(&self.reconciler.root).await?.reboot().await?;
            sleep(SHUTDOWN).await;
            bail!("the node was asked to reboot, and has not");
        }
        let give_up_at = Instant::now() + KUBELET_START;
        loop {
            let facts = self.reconciler.facts().await;
            match facts.loaded {
                Some(_) if facts.withdrawn => {
                    bail!("the kubelet would not start with the limit, and has its old configuration back")
                }
                Some(loaded) if Some(loaded) == facts.effective() => {
                    return self.reconciler.reconcile().await.map(drop);
                }
                Some(loaded) => bail!(
                    "the kubelet came back with a limit of {loaded}; check that Sluice's early-boot unit is enabled"
                ),
                None => ensure!(Instant::now() < give_up_at, "the kubelet has not started since the reboot"),
            }
            sleep(RETRY_POLL).await;
        }
    }
}
