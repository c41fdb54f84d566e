//! The MTU steps on a node. Each writes the wanted state to the journal, then has the keeper make it so.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::clamp;
use super::keeper::Keeper;
use super::survey::{NetworkConfig, Survey};
use super::{check, probe};
use crate::host::icmp::SMALLEST;
use crate::host::monitor::{Changes, Monitor};
use crate::host::netlink::Netlink;
use crate::journal::{Entry, Journal, Links, MtuRecord, Original, Stage};
use crate::model::mtu::{MtuAction, MtuStep, Network, NetworkFacts, PerNetwork};
use crate::model::name::NodeId;
use crate::model::protocol::{Order, StepState};

/// How long a step keeps trying, since a pod that is half made or half deleted fails for a moment.
const PERSISTENCE: Duration = Duration::from_secs(3);
/// The kernel drops some IPv4 routes without an event, so a clamp is also checked at intervals.
const RECHECK: Duration = Duration::from_secs(30);

pub struct NodeNetwork {
    node: NodeId,
    config: NetworkConfig,
    journal: Arc<Journal>,
    keeper: Mutex<Keeper>,
    events: AtomicU64,
}

impl NodeNetwork {
    pub fn new(node: NodeId, config: NetworkConfig, journal: Arc<Journal>) -> Result<Self> {
        let keeper = Mutex::new(Keeper::new(config.clone())?);
        Ok(Self { node, journal, keeper, config, events: AtomicU64::default() })
    }

    /// Grows whenever a link, address, route or rule changes, here or in a pod.
    pub fn events(&self) -> u64 {
        self.events.load(Relaxed)
    }

    fn open_change(&self) -> Option<MtuRecord> {
        self.journal.read().mtu.filter(|change| change.stage != Stage::Released)
    }

    fn config(&self) -> NetworkConfig {
        self.open_change()
            .map_or(self.config.clone(), |change| self.config.pinned_to(&change.original.interfaces))
    }

    /// Whatever goes wrong is itself a fact to report.
    pub async fn facts(&self) -> NetworkFacts {
        let read = async {
            let host = Netlink::open()?;
            let survey = Survey::take(&host).await?;
            let mut facts = survey.facts(&host, &survey.stack(&self.config())?).await;
            match self.open_change() {
                Some(change) => facts.clamp = change.clamp,
                // Left by an agent whose journal is gone. Reporting it gets it released.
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

    pub async fn run(&self, order: &Order, action: &MtuAction) -> StepState {
        let result = match action.step {
            MtuStep::Check => self.check(action).await,
            MtuStep::Clamp => self.clamp(order, action).await,
            MtuStep::Resize => self.resize(order).await,
            MtuStep::Probe => self.probe(action).await,
            MtuStep::Restore => self.restore(order).await,
            MtuStep::Release => self.release().await,
            MtuStep::Unknown => Err(anyhow!("this agent does not know the step; upgrade it")),
        };
        let Err(error) = result else { return StepState::Done };
        let reason = format!("{error:#}");
        match action.step == MtuStep::Check || error.is::<probe::TooLarge>() {
            true => StepState::Rejected { reason },
            false => StepState::Failed { reason },
        }
    }

    async fn check(&self, action: &MtuAction) -> Result<()> {
        let facts = self.facts().await;
        check::fits(&self.node, &facts, &action.to)?;
        // Later steps cannot do without this, and a read-only /proc/sys forbids it.
        clamp::forget_ipv4_path_mtus()?;
        persist(async || self.check_routes(action).await).await?;
        // Blocked ICMP should stop the change now, and not undo it days later.
        let sizes = probe_sizes(action, &facts).into_keys().map(|network| (network, SMALLEST)).collect();
        probe::probe(&self.node.name, &facts, &action.peers, &sizes).await
    }

    async fn check_routes(&self, action: &MtuAction) -> Result<()> {
        let host = Netlink::open()?;
        let survey = Survey::take(&host).await?;
        let stack = survey.stack(&self.config())?;
        let moved = stack
            .iter()
            .filter_map(|(layer, link)| Some((link.index, action.to.get(&layer.network())?.get())));
        clamp::check_routes(&survey.routes, &moved.collect())?;
        let Some(mtu) = action.to.get(&Network::Overlay) else { return Ok(()) };
        for pod in survey.pods(&stack) {
            let name = &pod.port.name;
            let Some(namespace) = self.keeper.lock().await.namespace_of(&pod).await else {
                if host.link(pod.port.index, None).await.is_err() {
                    continue;
                }
                bail!("the namespace of the pod on {name} cannot be found; see network.pod_namespace_dirs");
            };
            let routes = Netlink::open_in(&namespace)?.routes().await?;
            clamp::check_routes(&routes, &[(pod.inner_index, mtu.get())].into())
                .with_context(|| format!("in the pod on {name}"))?;
        }
        Ok(())
    }

    async fn clamp(&self, order: &Order, action: &MtuAction) -> Result<()> {
        // The sizes to go back to are taken once. An undo or a repeat must not take the new ones for them.
        let begun = self.journal.read().mtu.filter(|change| {
            change.rollout == order.rollout
                && change.to == action.to
                && (order.undoing || change.stage == Stage::Clamped)
        });
        let change = match begun {
            Some(change) => MtuRecord { stage: Stage::Clamped, ..change },
            None => self.begin(order, action).await?,
        };
        self.journal.update(|entry| entry.mtu = Some(change))?;
        self.enforce().await
    }

    async fn begin(&self, order: &Order, action: &MtuAction) -> Result<MtuRecord> {
        let host = Netlink::open()?;
        let survey = Survey::take(&host).await?;
        let stack = survey.stack(&self.config())?;
        let facts = survey.facts(&host, &stack).await;
        let usual = facts
            .pods
            .iter()
            .max_by_key(|pods| pods.count)
            .map(|pods| pods.mtu)
            .or(facts.mtu(Network::Overlay));
        let odd = survey.pods(&stack).into_iter().filter(|pod| Some(pod.port.mtu) != usual);
        let odd_pods: BTreeMap<String, u32> = odd.map(|pod| (pod.port.name.clone(), pod.port.mtu)).collect();
        // A node that joined late may have smaller links than any that the plan knew of.
        let clamp =
            action.clamp.iter().map(|(on, limit)| (*on, facts.sizes(*on).fold(*limit, u32::min))).collect();
        Ok(MtuRecord {
            rollout: order.rollout,
            to: action.to.clone(),
            clamp,
            stage: Stage::Clamped,
            links: Links::Untouched,
            original: Original {
                interfaces: facts.interfaces,
                pods: usual,
                odd_pods,
                pod_mtu: self.journal.read().pod_mtu,
            },
        })
    }

    async fn resize(&self, order: &Order) -> Result<()> {
        let change =
            self.open_change().filter(|it| it.rollout == order.rollout && it.stage == Stage::Clamped);
        let change = change.context("the journal holds no clamp for this rollout, so no link may move")?;
        // An interface that has vanished must fail the step, where the keeper would wait for it.
        Survey::take(&Netlink::open()?).await?.stack(&self.config())?;
        self.journal.update(|entry| entry.mtu = Some(MtuRecord { links: Links::Resized, ..change }))?;
        self.enforce().await
    }

    async fn probe(&self, action: &MtuAction) -> Result<()> {
        let facts = self.facts().await;
        if let Some(problem) = facts.problem {
            bail!(problem);
        }
        probe::probe(&self.node.name, &facts, &action.peers, &probe_sizes(action, &facts)).await
    }

    /// Also the node's own emergency undo, which a full disk must not stop.
    pub async fn restore(&self, order: &Order) -> Result<()> {
        self.journal.update_regardless(|entry| {
            if let Some(change) =
                entry.mtu.as_mut().filter(|it| it.rollout == order.rollout && it.links == Links::Resized)
            {
                (change.links, change.stage) = (Links::Restored, Stage::Clamped);
            }
        });
        self.enforce().await
    }

    async fn release(&self) -> Result<()> {
        if self.open_change().is_none() {
            return Ok(());
        }
        self.journal.update(|entry| set_stage(entry, Stage::Releasing))?;
        self.enforce().await?;
        self.journal.update(|entry| set_stage(entry, Stage::Released))
    }

    async fn enforce(&self) -> Result<()> {
        self.keeper.lock().await.start_over();
        persist(async || self.keeper.lock().await.pass(&self.journal.read()).await).await
    }

    /// Keeps the network as the journal says while routes change and pods are born, beginning with
    /// whatever a crash or a reboot has left.
    pub async fn follow(&self, monitor: Monitor) -> Result<()> {
        let mut changes = Changes { everywhere: true, ..Changes::default() };
        let mut last_error = None;
        loop {
            let mut keeper = self.keeper.lock().await;
            let clamped = self.open_change().is_some();
            if keeper.note(&std::mem::take(&mut changes), clamped) || last_error.is_some() {
                let error = keeper.pass(&self.journal.read()).await.err().map(|error| format!("{error:#}"));
                let is_repeat = error.is_some() && error == last_error;
                if let Some(error) = error.as_ref().filter(|_| !is_repeat) {
                    tracing::warn!("cannot keep the network as ordered, and will try again: {error}");
                }
                last_error = error;
                drop(keeper);
                if is_repeat {
                    // A failing pass may cause events of its own.
                    sleep(Duration::from_millis(250)).await;
                }
            } else {
                drop(keeper);
            }
            let quiet = if last_error.is_some() { Duration::from_secs(2) } else { RECHECK };
            match timeout(quiet, monitor.wait(&mut changes)).await {
                Ok(result) => {
                    result.context("cannot read network events")?;
                    self.events.fetch_add(1, Relaxed);
                }
                Err(_) => changes.host = self.open_change().is_some(),
            }
        }
    }
}

/// Puts back the clamp and the link sizes of a change that a reboot interrupted. Links that do not exist yet
/// are left to the agent.
pub async fn restore_after_boot(config: &NetworkConfig, journal: &Journal) -> Result<()> {
    let entry = journal.read();
    if !is_mid_change(&entry) {
        return Ok(());
    }
    Keeper::new(config.clone())?.pass(&entry).await
}

pub fn is_mid_change(entry: &Entry) -> bool {
    entry.mtu.as_ref().is_some_and(|change| change.stage != Stage::Released)
}

/// Removes the clamp of an unfinished change, with no barrier. Links keep the sizes that they have.
pub async fn abandon(config: &NetworkConfig, journal: &Journal) -> Result<()> {
    let mut entry = journal.read();
    let Some(change) = entry.mtu.as_mut().filter(|change| change.stage != Stage::Released) else {
        return Ok(());
    };
    (change.stage, change.links, entry.pod_mtu) = (Stage::Releasing, Links::Untouched, None);
    persist(async || Keeper::new(config.clone())?.pass(&entry).await).await
}

fn set_stage(entry: &mut Entry, stage: Stage) {
    let Some(change) = &mut entry.mtu else { return };
    change.stage = stage;
    if let (Stage::Released, Some(to)) = (stage, change.to.get(&Network::Overlay)) {
        entry.pod_mtu = match change.links {
            Links::Resized => Some(to.get()),
            Links::Restored | Links::Untouched => change.original.pod_mtu,
        };
    }
}

/// The machine network is probed even when only the overlay changes: a tunnel may fragment what a switch would drop.
fn probe_sizes(action: &MtuAction, facts: &NetworkFacts) -> PerNetwork<u32> {
    let mut sizes: PerNetwork<u32> = action.to.iter().map(|(network, mtu)| (*network, mtu.get())).collect();
    if let Some(overlay) = sizes.get(&Network::Overlay).copied() {
        sizes.entry(Network::Machine).or_insert(overlay + facts.overhead);
    }
    sizes
}

async fn persist(attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    let give_up_at = Instant::now() + PERSISTENCE;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < give_up_at => sleep(Duration::from_millis(50)).await,
            result => return result,
        }
    }
}
