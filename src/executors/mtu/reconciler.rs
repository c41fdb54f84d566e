//! Makes the host and its pods match the journal. Steps, restarts and new pods all come through here,
//! so each is safe to repeat.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result};
use sluice_api::kinds::mtu::{Layer, Network};
use sluice_host::monitor::NetworkEvents;
use sluice_host::netlink::{Link, Netlink};
use sluice_host::netns;
use sluice_host::netns_finder::NamespaceFinder;
use sluice_host::ovs::GENEVE_PORT;

use super::clamp::Clamp;
use super::links::{self, NicResets};
use super::survey::{MANAGEMENT_PORT, Pod, Stack, Survey};
use super::{hook, path_mtu};
use crate::environment::NetworkConfig;
use crate::journal::Entry;
use crate::journal::mtu::{ClampState, MtuRecord, ResizeState};

pub struct Reconciler {
    host: Netlink,
    config: NetworkConfig,
    finder: NamespaceFinder,
    resets: NicResets,
    /// This maps the veth index of each pod that already matches the journal to the pod's namespace.
    done: BTreeMap<u32, i32>,
    /// The last pass could not open some pod's namespace.
    has_missed_a_pod: bool,
}

/// This is what the journal asks of the network now.
struct DesiredNetwork<'a> {
    change: Option<&'a MtuRecord>,
    new_pod_mtu: Option<u32>,
}

impl DesiredNetwork<'_> {
    fn clamp(&self, network: Network) -> Option<u32> {
        self.change.filter(|change| change.clamp_state == ClampState::Clamped)?.clamp.get(&network).copied()
    }

    fn is_releasing(&self) -> bool {
        self.change.is_some_and(|change| change.clamp_state == ClampState::Releasing)
    }

    fn mtu(&self, layer: Layer, name: &str) -> Option<u32> {
        let change = self.change?;
        let (to, original) = (change.to.get(&layer.network())?, &change.original);
        let before = original.interfaces.iter().find(|link| link.name == name);
        match (change.links_of(layer.network()), layer) {
            (ResizeState::Untouched, _) => None,
            (ResizeState::Resized, _) => Some(before.map_or(to.get(), |link| link.target(*to))),
            (ResizeState::Restored, Layer::Pod) => original.odd_pods.get(name).copied().or(original.pods),
            (ResizeState::Restored, _) => before.map(|link| link.mtu),
        }
    }

    fn pod_mtu(&self, pod: &Pod, is_new: bool) -> Option<u32> {
        let is_covered = self.change.map_or(pod.network.is_none(), |change| change.covers(pod.network));
        self.mtu(Layer::Pod, &pod.port.name).or(self.new_pod_mtu.filter(|_| is_new)).filter(|_| is_covered)
    }

    /// Returns the MTU that ovnkube gave to routes during the migration, once it is time to remove it.
    fn route_mtu_to_lift(&self) -> Option<u32> {
        let change = self.change.filter(|change| change.original.is_ovn && self.is_releasing())?;
        Some(change.original.pods?.min(change.to.get(&Network::Overlay)?.get()))
    }
}

impl Reconciler {
    pub fn new(config: NetworkConfig) -> Result<Self> {
        let finder = NamespaceFinder::new(config.pod_namespace_dirs.clone());
        Ok(Self {
            host: Netlink::open()?,
            config,
            finder,
            resets: NicResets::default(),
            done: BTreeMap::new(),
            has_missed_a_pod: false,
        })
    }

    /// A namespace gets its name or its first process with no event, so such a pod has to be looked for again.
    pub fn has_missed_a_pod(&self) -> bool {
        self.has_missed_a_pod
    }

    /// Makes the next pass visit every pod.
    pub fn invalidate_all(&mut self) {
        self.done.clear();
        self.resets = NicResets::default();
    }

    /// Marks the pods that need another look, and says whether a pass is needed at all.
    pub fn invalidate(&mut self, changes: &NetworkEvents, clamped: bool) -> bool {
        let before = self.done.len();
        // Once a change is over, Sluice touches only new pods.
        if clamped {
            self.done.retain(|_, namespace| !changes.everywhere && !changes.namespaces.contains(namespace));
        }
        changes.host || changes.everywhere || self.done.len() < before
    }

    /// Goes on past a pod that fails, and returns the first error.
    pub async fn reconcile(&mut self, entry: &Entry) -> Result<()> {
        // The hook goes in first. A pod that started without it is then old enough for this pass to see.
        hook::keep_or_warn(&self.config, entry);
        self.reconcile_network(entry).await
    }

    /// Leaves the hook alone, which is of no use while no agent runs.
    pub async fn reconcile_network(&mut self, entry: &Entry) -> Result<()> {
        self.has_missed_a_pod = false;
        let change = entry.open_mtu();
        if change.is_none() && entry.pod_mtu.is_none() {
            return Ok(());
        }
        let survey = Survey::take(&self.host, &self.config).await?;
        let stack = match change {
            Some(change) => present_links(&survey, change),
            None => survey.stack(&self.config)?,
        };
        // If someone has changed the overlay by other means since, the old size no longer applies.
        let overlay = stack.iter().find(|(layer, _)| layer.network() == Network::Overlay);
        let new_pod_mtu = entry.pod_mtu.filter(|mtu| Some(*mtu) == overlay.map(|(_, link)| link.mtu));
        let desired = DesiredNetwork { change, new_pod_mtu };

        let clamped = self.clamp_host(&survey, &stack, &desired).await;
        let Some(change) = change else { return self.reconcile_pods(&survey, &stack, &desired).await };
        let mut moves: Vec<(Layer, &Link, u32)> = stack
            .iter()
            .filter_map(|(layer, link)| Some((*layer, *link, desired.mtu(*layer, &link.name)?)))
            .collect();
        // A lower link must be able to carry the one above it at every moment, so links grow from the NIC up and
        // shrink from the pods down. But a bond would resize all its members at once, so they always go before it.
        moves.sort_by_key(|(layer, link, _)| (*layer, *layer == Layer::Nic && !link.is_backup));
        // No link grows without the clamp, but nothing may keep links from going back.
        let may_grow = clamped.is_ok() || change.links == ResizeState::Restored;
        for (_, link, mtu) in moves.iter().filter(|(_, link, mtu)| may_grow && *mtu > link.mtu) {
            let set = self.resets.set(&self.host, &survey, change, link, *mtu);
            grow(set, path_mtu::forget_ipv4).await?;
        }
        let pods = self.reconcile_pods(&survey, &stack, &desired).await;
        let (lower, upper) = moves.split_at(moves.partition_point(|(layer, ..)| *layer <= Layer::Bond));
        for (_, link, mtu) in upper.iter().rev().chain(lower).filter(|(_, link, mtu)| *mtu < link.mtu) {
            self.resets.set(&self.host, &survey, change, link, *mtu).await?;
        }
        for (name, mtu) in change.original.siblings.iter().filter(|_| change.links == ResizeState::Resized) {
            // A sibling that has grown with its parent goes back to its own size.
            let parent = |link: &Link| survey.link_by_index(link.parent?).map(|parent| parent.mtu);
            if let Some(link) =
                survey.link_by_name(name).filter(|it| it.mtu > *mtu && parent(it) == Some(it.mtu))
            {
                links::set(&self.host, &survey, link, *mtu).await?;
            }
        }
        clamped.and(pods)
    }

    async fn clamp_host(
        &self,
        survey: &Survey,
        stack: &Stack<'_>,
        desired: &DesiredNetwork<'_>,
    ) -> Result<()> {
        let Some(change) = desired.change else { return Ok(()) };
        let mut exempt_ports = survey.tunnel_ports();
        // OVN's tunnel port stays exempt even while Open vSwitch does not answer.
        exempt_ports.extend(change.original.is_ovn.then_some(GENEVE_PORT));
        let limits =
            stack.iter().filter_map(|(layer, link)| Some((link.index, desired.clamp(layer.network())?)));
        Clamp { limits: limits.collect(), exempt_ports }.enforce_from(&self.host, &survey.routes).await?;
        if let Some((mtu, port)) = desired.route_mtu_to_lift().zip(survey.link_by_name(MANAGEMENT_PORT)) {
            path_mtu::lift_route_mtus(&self.host, port.index, mtu).await?;
        }
        if desired.is_releasing() {
            path_mtu::forget_ipv4()?;
            path_mtu::forget_ipv6(&self.host).await?;
        }
        Ok(())
    }

    async fn reconcile_pods(
        &mut self,
        survey: &Survey,
        stack: &Stack<'_>,
        desired: &DesiredNetwork<'_>,
    ) -> Result<()> {
        let pods = survey.pods_on_any_network(stack)?;
        let was_done = std::mem::take(&mut self.done);
        let mut outcome = Ok(());
        for ports in pods.chunk_by(|a, b| a.namespace == b.namespace) {
            let is_new = ports.iter().any(|pod| !was_done.contains_key(&pod.port.index));
            let sizes = Vec::from_iter(ports.iter().map(|pod| (pod, desired.pod_mtu(pod, is_new))));
            let has_work = (is_new && (desired.is_releasing() || desired.clamp(Network::Overlay).is_some()))
                || sizes.iter().any(|(pod, mtu)| mtu.is_some_and(|mtu| is_new || mtu != pod.port.mtu));
            let name = &ports[0].port.name;
            let result = match has_work {
                false => Ok(()),
                true => match self.namespace_of(&ports[0]).await {
                    Some(namespace) => self.reconcile_pod(survey, &sizes, &namespace, desired).await,
                    None => {
                        tracing::debug!("the namespace of the pod on {name} cannot be found yet");
                        self.has_missed_a_pod = true;
                        continue;
                    }
                },
            };
            if result.is_ok() {
                self.done.extend(ports.iter().map(|pod| (pod.port.index, pod.namespace)));
            }
            outcome = outcome.and(result.with_context(|| format!("in the pod on {name}")));
        }
        outcome
    }

    /// `ports` holds each port of one pod, with the MTU that it is to have.
    async fn reconcile_pod(
        &self,
        survey: &Survey,
        ports: &[(&Pod<'_>, Option<u32>)],
        namespace: &File,
        desired: &DesiredNetwork<'_>,
    ) -> Result<()> {
        let inside = Netlink::open_in(namespace)?;
        let forget = || netns::within(namespace, path_mtu::forget_ipv4);
        if let Some(change) = desired.change {
            let covered = ports.iter().filter(|(pod, _)| change.covers(pod.network));
            let limits =
                covered.filter_map(|(pod, _)| Some((pod.inner_index, desired.clamp(Network::Overlay)?)));
            Clamp { limits: limits.collect(), ..Clamp::default() }.enforce(&inside).await?;
        }
        for &(pod, mtu) in ports {
            if let Some(mtu) = mtu {
                let inner =
                    inside.link(pod.inner_index, None).await.context("cannot read its end of the veth")?;
                if mtu > pod.port.mtu {
                    links::set(&self.host, survey, pod.port, mtu).await?;
                }
                match mtu.cmp(&inner.mtu) {
                    Ordering::Greater => grow(inside.set_mtu(&inner, mtu), forget).await?,
                    Ordering::Less => inside.set_mtu(&inner, mtu).await?,
                    Ordering::Equal => (),
                }
                if mtu < pod.port.mtu {
                    links::set(&self.host, survey, pod.port, mtu).await?;
                }
            }
            // ovnkube marks the routes of every network, even of one that has an MTU of its own.
            if let Some(mtu) = desired.route_mtu_to_lift() {
                path_mtu::lift_route_mtus(&inside, pod.inner_index, mtu).await?;
            }
        }
        if desired.is_releasing() {
            forget()?;
            path_mtu::forget_ipv6(&inside).await?;
        }
        Ok(())
    }

    pub async fn namespace_of(&mut self, pod: &Pod<'_>) -> Option<File> {
        self.finder.open(&self.host, pod.namespace).await
    }
}

/// A learned IPv4 path MTU that equals its link's MTU rises with the link, and then overrides the clamp. So path MTUs
/// are forgotten before the link grows, and again in case one was learned in between.
async fn grow(set: impl Future<Output = Result<()>>, forget: impl Fn() -> Result<()>) -> Result<()> {
    forget()?;
    set.await?;
    forget()
}

/// Returns those of the change's links that exist now. Early in a boot the overlay may not exist.
fn present_links<'a>(survey: &'a Survey, change: &MtuRecord) -> Stack<'a> {
    change
        .original
        .interfaces
        .iter()
        .filter_map(|link| Some((link.layer, survey.link_by_name(&link.name)?)))
        .collect()
}
