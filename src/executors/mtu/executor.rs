//! Implements [`Executor`] for the MTU change.

use std::sync::{Mutex as StdMutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use sluice_api::diagnosis::Check;
use sluice_api::kinds::mtu::{MtuAction, NetworkFacts, PerNetwork};
use sluice_api::name::NodeId;
use sluice_api::protocol::{Order, StepState, SyncReply};
use sluice_host::monitor::Monitor;
use tokio::sync::Mutex;

use super::network::NodeNetwork;
use super::{diagnosis, hook, offline};
use crate::environment::Environment;
use crate::executor::{Executor, Freshness, MID_ROLLOUT, UninstallPlan, register_gauge};
use crate::journal::{Entry, StepRecord};

/// Cached facts expire, because the kernel makes a few changes with no event.
const CACHE_LIFE: Duration = Duration::from_mins(5);

pub struct MtuExecutor {
    network: NodeNetwork,
    cache: Mutex<Option<CachedFacts>>,
    /// This was the clamp of the last MTU change when the agent connected to the coordinator.
    clamp_at_connect: StdMutex<Option<PerNetwork<u32>>>,
}

/// The time, the event count and the step are taken just before the facts are read.
struct CachedFacts {
    at: Instant,
    events: u64,
    step: Option<StepRecord>,
    facts: NetworkFacts,
}

impl MtuExecutor {
    pub async fn until_pods_are_reconciled(&self) {
        self.network.until_reconciled().await;
    }
}

impl Executor for MtuExecutor {
    type Action = MtuAction;
    type Facts = NetworkFacts;

    fn new(environment: &Environment) -> Self {
        let network = NodeNetwork::new(environment.network.clone(), environment.journal.clone());
        Self { network, cache: Mutex::default(), clamp_at_connect: StdMutex::default() }
    }

    /// Reading every pod's link is most of an idle agent's work, so a quiet network is not read for each report.
    async fn survey(&self, freshness: Freshness) -> NetworkFacts {
        if freshness == Freshness::Fresh {
            return self.network.facts().await;
        }
        let mut cache = self.cache.lock().await;
        let (at, events, step) = (Instant::now(), self.network.events(), self.network.journal.read().step);
        let is_valid = |it: &CachedFacts| at - it.at < CACHE_LIFE && it.events == events && it.step == step;
        let cached = match cache.take().filter(is_valid) {
            Some(cached) => cached,
            None => CachedFacts { at, events, step, facts: self.network.facts().await },
        };
        cache.insert(cached).facts.clone()
    }

    async fn diagnose(&self) -> Vec<Check> {
        diagnosis::checks(&self.network).await
    }

    /// `keep_in_force` begins with whatever a crash or a reboot has left.
    async fn recover(&self) {}

    fn keep_in_force(&self) -> Result<impl Future<Output = Result<()>>> {
        let keep = self.network.keep_in_force(Monitor::open()?);
        Ok(async { tokio::try_join!(keep, self.network.remind_outside_hosts()).map(drop) })
    }

    async fn run(&self, node: &NodeId, order: &Order, action: &MtuAction) -> StepState {
        self.network.run(node, order, action).await
    }

    async fn revert(&self, order: &Order, action: &MtuAction) -> Result<()> {
        self.network.restore(order, action).await
    }

    async fn on_reply(&self, reply: &SyncReply) -> Result<()> {
        if reply.report_now || reply.forget_mtu {
            self.cache.lock().await.take();
        }
        if reply.forget_mtu {
            self.network.journal.update(Entry::forget_mtu)?;
        }
        Ok(())
    }

    /// A connection that was opened before a decrease would invite segments that no longer fit.
    fn needs_reconnect(&self) -> bool {
        let clamp = self.network.journal.read().mtu.map(|change| change.clamp);
        let mut last = self.clamp_at_connect.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut *last, clamp) != *last
    }

    async fn restore_at_boot(&self) -> Result<()> {
        let NodeNetwork { config, journal, .. } = &self.network;
        offline::restore_at_boot(config, journal).await.context("cannot restore the network")
    }

    async fn check_uninstall(&self) -> Result<()> {
        ensure!(self.network.open_change().is_none(), MID_ROLLOUT);
        Ok(())
    }

    fn plan_uninstall(&self, plan: &mut UninstallPlan) {
        let entry = self.network.journal.read();
        if entry.open_mtu().is_some() {
            plan.undone.push("The clamp of an unfinished MTU change.".into());
        }
        if entry.mtu.is_some() {
            plan.left.push("Links' MTUs, as they are now.".into());
        }
    }

    async fn uninstall(&self) -> Result<()> {
        let NodeNetwork { config, journal, .. } = &self.network;
        let unclamped = offline::remove_clamp(config, journal).await.context("cannot undo the clamp");
        unclamped.and(hook::remove(&config.root))
    }

    fn metrics(&self, facts: &NetworkFacts, registry: &mut Registry) {
        let help = "Whether senders are clamped for an MTU change";
        register_gauge(registry, "mtu_clamped", help, !facts.clamp.is_empty());
        let help = "Whether a link or a pod has left the MTU of the last change";
        register_gauge(registry, "mtu_drifted", help, !facts.drift().is_empty());
    }
}

pub fn size_metrics(facts: &NetworkFacts, registry: &mut Registry) {
    let (links, pods) = <(Family<[(&str, String); 1], Gauge>, Family<[(&str, u32); 1], Gauge>)>::default();
    for link in &facts.interfaces {
        links.get_or_create(&[("interface", link.name.escape_default().to_string())]).set(link.mtu.into());
    }
    for group in &facts.pods {
        pods.get_or_create(&[("mtu", group.mtu)]).set(group.count.try_into().unwrap_or(i64::MAX));
    }
    registry.register("interface_mtu_bytes", "The MTU of each link that a change would move", links);
    registry.register("pods", "Pods on this node's overlay, by MTU", pods);
}
