//! Reads the node's network, and keeps it as the journal says between and during steps.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use sluice_api::kinds::mtu::{Layer, Network, NetworkFacts};
use sluice_host::monitor::{Monitor, NetworkEvents};
use sluice_host::netlink::Netlink;
use sluice_host::retry::keep_trying;
use tokio::sync::{Mutex, MutexGuard, OnceCell, watch};
use tokio::time::sleep;

use super::clamp;
use super::owners::OwnerCache;
use super::profiles::Profiles;
use super::reconciler::Reconciler;
use super::survey::Survey;
use crate::environment::NetworkConfig;
use crate::journal::Journal;
use crate::journal::mtu::MtuRecord;

/// A step retries for this long, since a pod that is half made or half deleted fails for a moment.
const RETRY_FOR: Duration = Duration::from_secs(3);
/// The kernel drops some IPv4 routes without an event, so a clamp is also checked at intervals.
const RECHECK: Duration = Duration::from_secs(30);

pub struct NodeNetwork {
    pub config: NetworkConfig,
    pub journal: Arc<Journal>,
    reconciler: OnceCell<Mutex<Reconciler>>,
    owners: Mutex<OwnerCache>,
    events: AtomicU64,
    /// This counts the requests for a pass.
    requested: watch::Sender<u64>,
    /// The last pass began after this many requests.
    served: watch::Sender<u64>,
}

impl NodeNetwork {
    pub fn new(config: NetworkConfig, journal: Arc<Journal>) -> Self {
        Self {
            config,
            journal,
            reconciler: OnceCell::new(),
            owners: Mutex::default(),
            events: AtomicU64::default(),
            requested: watch::Sender::default(),
            served: watch::Sender::default(),
        }
    }

    /// The reconciler is made on first use, because it opens a netlink socket.
    pub async fn reconciler(&self) -> Result<MutexGuard<'_, Reconciler>> {
        let open = async || Reconciler::new(self.config.clone()).map(Mutex::new);
        Ok(self.reconciler.get_or_try_init(open).await?.lock().await)
    }

    /// The count grows whenever a link, address, route or rule changes, on the host or in a pod.
    pub fn events(&self) -> u64 {
        self.events.load(Relaxed)
    }

    pub fn open_change(&self) -> Option<MtuRecord> {
        self.journal.read().open_mtu().cloned()
    }

    /// During a change, the configuration names the interfaces that the change began with.
    pub fn pinned_config(&self) -> NetworkConfig {
        self.open_change()
            .map_or(self.config.clone(), |change| self.config.pinned_to(&change.original.interfaces))
    }

    /// An error is reported as a fact, in `problem`.
    pub async fn facts(&self) -> NetworkFacts {
        let read = async {
            let (host, root) = (Netlink::open()?, &self.config.root);
            let survey = Survey::take(&host, &self.config).await?;
            let stack = survey.stack(&self.pinned_config())?;
            let mut facts = survey.facts(&host, &stack, root).await?;
            let links = facts.links_of(Network::Machine).map(|link| link.name.clone()).collect();
            facts.owners = self.owners.lock().await.of(root, links)?;
            facts.left_at = self.journal.read().mtu_left();
            let has_switch = stack.iter().any(|(layer, _)| *layer == Layer::Gateway) || facts.ovn.is_some();
            let switch = if has_switch { survey.switch()?.check_running() } else { Ok(()) };
            facts.problem = switch.and(Profiles::open(root).await).err().map(|error| format!("{error:#}"));
            match self.open_change() {
                Some(change) => {
                    for link in &mut facts.interfaces {
                        // Links differ half way through a change, so each keeps the floor that was recorded at the
                        // start.
                        let before = change.original.interfaces.iter().find(|it| it.name == link.name);
                        link.floor = before.and_then(|it| it.floor.clone());
                    }
                    facts.clamp = change.clamp;
                }
                // An agent whose journal is gone has left this clamp. Reporting it gets it released.
                None if clamp::is_on(&host).await? => {
                    facts.clamp.extend(facts.mtu(Network::Machine).map(|mtu| (Network::Machine, mtu)));
                }
                None => (),
            }
            anyhow::Ok(facts)
        };
        read.await.unwrap_or_else(|error| NetworkFacts {
            problem: Some(format!("{error:#}")),
            ..Default::default()
        })
    }

    pub async fn enforce(&self) -> Result<()> {
        self.reconciler().await?.invalidate_all();
        retry_briefly(async || self.reconciler().await?.reconcile(&self.journal.read()).await).await
    }

    /// Returns after a pass that has seen everything that happened before the call.
    pub async fn until_reconciled(&self) {
        self.requested.send_modify(|count| *count += 1);
        let own = *self.requested.borrow();
        // The wait cannot fail, since `self` holds the sender.
        drop(self.served.subscribe().wait_for(|served| *served >= own).await);
    }

    /// Keeps the network as the journal says while routes change and pods start. The first pass repairs whatever a
    /// crash or a reboot has left.
    pub async fn keep_in_force(&self, monitor: Monitor) -> Result<()> {
        let mut changes = NetworkEvents { everywhere: true, ..NetworkEvents::default() };
        let (mut last_error, mut has_missed_a_pod) = (None, false);
        let mut requests = self.requested.subscribe();
        loop {
            let mut reconciler = self.reconciler().await?;
            let requested = *requests.borrow_and_update();
            if requested > *self.served.borrow() {
                monitor.take_queued(&mut changes).context("cannot read network events")?;
                self.events.fetch_add(1, Relaxed);
                changes.host = true;
            }
            let clamped = self.open_change().is_some();
            if reconciler.invalidate(&std::mem::take(&mut changes), clamped) || last_error.is_some() {
                let error =
                    reconciler.reconcile(&self.journal.read()).await.err().map(|error| format!("{error:#}"));
                let is_repeat = error.is_some() && error == last_error;
                if let Some(error) = error.as_ref().filter(|_| !is_repeat) {
                    tracing::warn!("cannot keep the network as ordered, and will try again: {error}");
                }
                (last_error, has_missed_a_pod) = (error, reconciler.has_missed_a_pod());
                drop(reconciler);
                self.served.send_replace(requested);
                if is_repeat {
                    // A failing pass may cause events of its own.
                    sleep(Duration::from_millis(250)).await;
                }
            } else {
                drop(reconciler);
            }
            let is_urgent = last_error.is_some() || (clamped && has_missed_a_pod);
            let quiet = if is_urgent { Duration::from_secs(2) } else { RECHECK };
            tokio::select! {
                result = monitor.wait(&mut changes) => {
                    result.context("cannot read network events")?;
                    self.events.fetch_add(1, Relaxed);
                }
                _ = requests.changed() => (),
                () = sleep(quiet) => changes.host = self.open_change().is_some() || has_missed_a_pod,
            }
        }
    }
}

pub async fn retry_briefly(attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    keep_trying(RETRY_FOR, Duration::from_millis(50), attempt).await
}
