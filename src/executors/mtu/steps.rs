//! The MTU steps on a node. Each writes the wanted state to the journal, then has the keeper make it so.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sluice_api::kinds::mtu::check::{self, overlay_moves};
use sluice_api::kinds::mtu::{Layer, MtuAction, MtuStep, Network, NetworkFacts, PerNetwork};
use sluice_api::name::NodeId;
use sluice_api::protocol::{Order, StepState};
use sluice_host::icmp::SMALLEST;
use sluice_host::monitor::{Changes, Monitor};
use sluice_host::netlink::Netlink;
use sluice_host::retry::keep_trying;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::keeper::Keeper;
use super::owners::Owners;
use super::profiles::Profiles;
use super::survey::{self, NetworkConfig, Survey};
use super::{clamp, connections, probe, reload};
use crate::journal::{Entry, Journal, Links, MtuRecord, Original, Stage};

/// How long a step keeps trying, since a pod that is half made or half deleted fails for a moment.
const PERSISTENCE: Duration = Duration::from_secs(3);
/// The kernel drops some IPv4 routes without an event, so a clamp is also checked at intervals.
const RECHECK: Duration = Duration::from_secs(30);

pub struct NodeNetwork {
    node: NodeId,
    config: NetworkConfig,
    journal: Arc<Journal>,
    keeper: Mutex<Keeper>,
    owners: Mutex<Owners>,
    events: AtomicU64,
}

impl NodeNetwork {
    pub fn new(node: NodeId, config: NetworkConfig, journal: Arc<Journal>) -> Result<Self> {
        let keeper = Mutex::new(Keeper::new(config.clone())?);
        Ok(Self { node, journal, keeper, config, owners: Mutex::default(), events: AtomicU64::default() })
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
            let (host, root) = (Netlink::open()?, &self.config.root);
            let survey = Survey::take(&host, &self.config).await?;
            let stack = survey.stack(&self.config())?;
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
                        // Half way through, links differ in ways that say nothing of what they must keep.
                        let before = change.original.interfaces.iter().find(|it| it.name == link.name);
                        link.floor = before.and_then(|it| it.floor.clone());
                    }
                    facts.clamp = change.clamp;
                }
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
            MtuStep::Resize => self.resize(order, action).await,
            MtuStep::Reload => self.reload(order, action).await,
            MtuStep::Probe => self.probe(action).await,
            MtuStep::Restore => self.restore(order, action).await,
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
        check::fits(&self.node, &facts, &action.to, action.force)?;
        if facts.ovn.is_some() && !action.ovnkube.is_empty() {
            reload::configured(&action.ovnkube)?;
        } else {
            ensure!(
                !overlay_moves(&facts, &action.to),
                "its overlay is OVN-Kubernetes, which this plan does not allow for"
            );
        }
        // Later steps cannot do without this, and a read-only /proc/sys forbids it.
        clamp::forget_ipv4_path_mtus()?;
        persist(async || self.check_routes(action).await).await?;
        // Blocked ICMP should stop the change now, and not undo it days later.
        let sizes = probe_sizes(action, &facts).into_keys().map(|network| (network, SMALLEST)).collect();
        probe::probe(&self.node.name, &facts, action, &sizes).await
    }

    async fn check_routes(&self, action: &MtuAction) -> Result<()> {
        let host = Netlink::open()?;
        let survey = Survey::take(&host, &self.config).await?;
        let stack = survey.stack(&self.config())?;
        let overlay = stack.last().map(|(_, port)| port.mtu).filter(|_| survey::is_ovn(&stack));
        let follows = action.ovnkube.iter().flat_map(|it| [it.mtu, it.routable.unwrap_or(it.mtu)]);
        let follows: Vec<u32> = follows.chain(overlay.filter(|_| !action.ovnkube.is_empty())).collect();
        let moved = stack
            .iter()
            .filter_map(|(layer, link)| Some((link.index, action.to.get(&layer.network())?.get())));
        clamp::check_routes(&survey.routes, &moved.collect(), &follows)?;
        let Some(mtu) = action.to.get(&Network::Overlay) else { return Ok(()) };
        for pod in survey.pods(&stack)? {
            let name = &pod.port.name;
            let Some(namespace) = self.keeper.lock().await.namespace_of(&pod).await else {
                if host.link(pod.port.index, None).await.is_err() {
                    continue;
                }
                bail!("the namespace of the pod on {name} cannot be found; see network.pod_namespace_dirs");
            };
            let routes = Netlink::open_in(&namespace)?.routes().await?;
            clamp::check_routes(&routes, &[(pod.inner_index, mtu.get())].into(), &follows)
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
            Some(change) => MtuRecord { stage: Stage::Clamped, is_forgotten: false, ..change },
            None => self.begin(order, action).await?,
        };
        self.journal.update(|entry| {
            entry.earlier_mtu = entry.kept_mtu().filter(|kept| kept.rollout != change.rollout).cloned();
            entry.mtu = Some(change);
        })?;
        self.enforce().await?;
        if let Some(patience) = action.connection_wait {
            let note = connections::outwait(&self.config(), action, patience).await;
            self.note(
                note.unwrap_or_else(|error| Some(format!("open connections were not checked: {error:#}"))),
            );
        }
        Ok(())
    }

    fn note(&self, note: Option<String>) {
        note.iter().for_each(|note| tracing::warn!("{note}"));
        self.journal
            .update_regardless(|entry| entry.step.iter_mut().for_each(|step| step.note = note.clone()));
    }

    async fn begin(&self, order: &Order, action: &MtuAction) -> Result<MtuRecord> {
        let host = Netlink::open()?;
        let survey = Survey::take(&host, &self.config).await?;
        let stack = survey.stack(&self.config())?;
        let facts = survey.facts(&host, &stack, &self.config.root).await?;
        let usual = facts
            .pods
            .iter()
            .max_by_key(|pods| pods.count)
            .map(|pods| pods.mtu)
            .or(facts.mtu(Network::Overlay));
        let odd = survey.pods(&stack)?.into_iter().filter(|pod| Some(pod.port.mtu) != usual);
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
            overlay_links: None,
            is_forgotten: false,
            original: Original {
                siblings: BTreeMap::new(),
                profiles: BTreeMap::new(),
                live: BTreeSet::new(),
                is_ovn: facts.ovn.is_some(),
                older_sizes: self
                    .journal
                    .read()
                    .kept_mtu()
                    .map(|it| it.original.past_sizes())
                    .unwrap_or_default(),
                interfaces: facts.interfaces,
                pods: usual,
                odd_pods,
                pod_mtu: self.journal.read().pod_mtu,
            },
        })
    }

    fn clamped_for(&self, order: &Order) -> Result<MtuRecord> {
        let change =
            self.open_change().filter(|it| it.rollout == order.rollout && it.stage == Stage::Clamped);
        change.context("the journal holds no clamp for this rollout, so no link may move")
    }

    async fn sound_facts(&self) -> Result<NetworkFacts> {
        let facts = self.facts().await;
        facts.problem.clone().map_or(Ok(facts), |problem| Err(anyhow!(problem)))
    }

    async fn resize(&self, order: &Order, action: &MtuAction) -> Result<()> {
        let mut change = self.clamped_for(order)?;
        // An interface that has vanished must fail the step, where the keeper would wait for it.
        let facts = self.sound_facts().await?;
        let machine = action.own_sizes().get(&Network::Machine).copied();
        let profiles = Profiles::open(&self.config.root).await?.filter(|_| machine.is_some());
        if let Some(machine) = machine.filter(|_| change.links != Links::Resized) {
            if let Some(config) = facts.ovn.as_ref().and_then(|ovn| ovn.config) {
                let shrinks = facts.mtu(Network::Machine) > Some(machine.get());
                shrinks.then(|| reload::check_room(&facts, config, machine.get())).transpose()?;
            }
            self.note_surroundings(&mut change, profiles.as_ref()).await?;
        }
        let networks = [Network::Machine, Network::Overlay].into_iter().filter(|on| action.covers(*on));
        let mut resized = change.clone();
        networks.for_each(|network| resized.set_links(network, Links::Resized));
        if let Some(profiles) = &profiles {
            // The keeper acts on the journal at once, so it hears of the new sizes only after this.
            self.journal.update(|entry| entry.mtu = Some(change))?;
            profiles.pin_siblings(&resized.original).await?;
        }
        self.journal.update(|entry| entry.mtu = Some(resized.clone()))?;
        self.enforce().await?;
        let Some(profiles) = &profiles else { return Ok(()) };
        let unsaved = profiles.follow(&resized).await?.join(", ");
        self.note((!unsaved.is_empty()).then(|| {
            format!("NetworkManager stores no profile of Sluice's to edit for {unsaved}, so the agent sets it at each boot")
        }));
        // NetworkManager may have moved a link in its turn.
        self.enforce().await
    }

    /// What else the resize will touch or rely on. It may be days since the clamp.
    async fn note_surroundings(&self, change: &mut MtuRecord, profiles: Option<&Profiles<'_>>) -> Result<()> {
        let survey = Survey::take(&Netlink::open()?, &self.config).await?;
        let stack = survey.stack(&self.config())?;
        let MtuRecord { to, original, .. } = change;
        let live = stack.iter().filter(|(layer, link)| *layer == Layer::Nic && link.is_live);
        original.live = live.map(|(_, link)| link.name.clone()).collect();
        for sibling in survey.siblings(&stack) {
            let parent =
                sibling.parent.and_then(|index| survey.numbered(index)).context("a link has vanished")?;
            let own = original.interfaces.iter().find(|link| link.name == parent.name);
            let target = own.zip(to.get(&Network::Machine)).map_or(parent.mtu, |(link, to)| link.target(*to));
            ensure!(
                sibling.mtu <= target,
                "{} has come to need MTU {} of {}",
                sibling.name,
                sibling.mtu,
                parent.name
            );
            if target > parent.mtu {
                original.siblings.insert(sibling.name.clone(), sibling.mtu);
            }
        }
        if let Some(profiles) = profiles {
            // What an earlier try has found is what there was at first.
            let mut sizes = profiles.sizes(original).await?;
            sizes.append(&mut original.profiles);
            original.profiles = sizes;
        }
        Ok(())
    }

    async fn reload(&self, order: &Order, action: &MtuAction) -> Result<()> {
        let facts = self.sound_facts().await?;
        if facts.ovn.is_none() {
            return Ok(());
        }
        // On the way back the keeper would fight ovnkube over its port. A later step restores the overlay.
        self.journal.update(|entry| {
            if let Some(change) = entry.mtu.as_mut().filter(|it| order.undoing && it.rollout == order.rollout)
                && change.links_of(Network::Overlay) == Links::Resized
            {
                change.set_links(Network::Overlay, Links::Untouched);
            }
        })?;
        reload::reload(&self.config, &facts, &action.ovnkube).await
    }

    async fn probe(&self, action: &MtuAction) -> Result<()> {
        let facts = self.sound_facts().await?;
        probe::probe(&self.node.name, &facts, action, &probe_sizes(action, &facts)).await
    }

    /// Also the node's own emergency undo, which a full disk must not stop.
    pub async fn restore(&self, order: &Order, action: &MtuAction) -> Result<()> {
        self.journal.update_regardless(|entry| {
            let Some(change) = entry.mtu.as_mut().filter(|it| it.rollout == order.rollout) else { return };
            for network in [Network::Machine, Network::Overlay].into_iter().filter(|on| action.covers(*on)) {
                // ovnkube moves its port and new pods without Sluice, and a resize may have got as far as profiles.
                let may_have_moved = match network {
                    Network::Overlay => change.original.is_ovn,
                    Network::Machine => !change.original.profiles.is_empty(),
                };
                if may_have_moved || change.links_of(network) == Links::Resized {
                    change.set_links(network, Links::Restored);
                    change.stage = Stage::Clamped;
                }
            }
        });
        self.enforce().await?;
        let change =
            self.open_change().filter(|it| it.links == Links::Restored && action.covers(Network::Machine));
        let Some(change) = change.filter(|it| !it.original.profiles.is_empty()) else { return Ok(()) };
        if let Some(profiles) = Profiles::open(&self.config.root).await? {
            profiles.follow(&change).await?;
        }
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

fn set_stage(entry: &mut Entry, stage: Stage) {
    let Some(change) = &mut entry.mtu else { return };
    change.stage = stage;
    if let (Stage::Released, Some(to)) = (stage, change.to.get(&Network::Overlay)) {
        entry.pod_mtu = match change.links_of(Network::Overlay) {
            // Its pods are born right.
            _ if change.original.is_ovn => None,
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
    sizes.retain(|network, _| action.covers(*network));
    sizes
}

pub(super) async fn persist(attempt: impl AsyncFn() -> Result<()>) -> Result<()> {
    keep_trying(PERSISTENCE, Duration::from_millis(50), attempt).await
}
