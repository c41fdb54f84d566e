//! Makes the host and its pods match the journal. Steps, restarts and new pods all come through here,
//! so each is safe to repeat.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result};
use sluice_api::kinds::mtu::{Layer, Network};
use sluice_host::monitor::Changes;
use sluice_host::netlink::{Link, Netlink};
use sluice_host::netns::{self, Finder};
use sluice_host::ovs::GENEVE_PORT;

use super::clamp::{self, Clamp};
use super::links::{self, Resets};
use super::survey::{MANAGEMENT_PORT, NetworkConfig, Pod, Stack, Survey};
use crate::journal::{Entry, Links, MtuRecord, Stage};

pub struct Keeper {
    host: Netlink,
    config: NetworkConfig,
    finder: Finder,
    resets: Resets,
    /// The namespace of each pod that is as the journal wants it, by the index of its veth.
    done: BTreeMap<u32, i32>,
}

/// What the journal asks of the network now.
struct Wanted<'a> {
    change: Option<&'a MtuRecord>,
    newborn_mtu: Option<u32>,
}

impl Wanted<'_> {
    fn clamp(&self, network: Network) -> Option<u32> {
        self.change.filter(|change| change.stage == Stage::Clamped)?.clamp.get(&network).copied()
    }

    fn is_releasing(&self) -> bool {
        self.change.is_some_and(|change| change.stage == Stage::Releasing)
    }

    fn mtu(&self, layer: Layer, name: &str) -> Option<u32> {
        let change = self.change?;
        let (to, original) = (change.to.get(&layer.network())?, &change.original);
        let before = original.interfaces.iter().find(|link| link.name == name);
        match (change.links_of(layer.network()), layer) {
            (Links::Untouched, _) => None,
            (Links::Resized, _) => Some(before.map_or(to.get(), |link| link.target(*to))),
            (Links::Restored, Layer::Pod) => original.odd_pods.get(name).copied().or(original.pods),
            (Links::Restored, _) => before.map(|link| link.mtu),
        }
    }

    /// The MTU that ovnkube gave to routes during the migration, once it is time to take that off.
    fn route_mtu_to_lift(&self) -> Option<u32> {
        let change = self.change.filter(|change| change.original.is_ovn && self.is_releasing())?;
        Some(change.original.pods?.min(change.to.get(&Network::Overlay)?.get()))
    }
}

impl Keeper {
    pub fn new(config: NetworkConfig) -> Result<Self> {
        let finder = Finder::new(config.pod_namespace_dirs.clone());
        Ok(Self { host: Netlink::open()?, config, finder, resets: Resets::default(), done: BTreeMap::new() })
    }

    /// The next pass visits every pod.
    pub fn start_over(&mut self) {
        self.done.clear();
        self.resets = Resets::default();
    }

    /// Marks the pods that need another look, and says whether a pass is needed at all.
    pub fn note(&mut self, changes: &Changes, clamped: bool) -> bool {
        let before = self.done.len();
        // After a change only newborn pods are Sluice's business.
        if clamped {
            self.done.retain(|_, namespace| !changes.everywhere && !changes.namespaces.contains(namespace));
        }
        changes.host || changes.everywhere || self.done.len() < before
    }

    /// Goes on past a pod that fails, and returns the first error.
    pub async fn pass(&mut self, entry: &Entry) -> Result<()> {
        let change = entry.mtu.as_ref().filter(|change| change.stage != Stage::Released);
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
        let newborn_mtu = entry.pod_mtu.filter(|mtu| Some(*mtu) == overlay.map(|(_, link)| link.mtu));
        let wanted = Wanted { change, newborn_mtu };

        let clamped = self.clamp_host(&survey, &stack, &wanted).await;
        let Some(change) = change else { return self.tend_pods(&survey, &stack, &wanted).await };
        let mut moves: Vec<(Layer, &Link, u32)> = stack
            .iter()
            .filter_map(|(layer, link)| Some((*layer, *link, wanted.mtu(*layer, &link.name)?)))
            .collect();
        // A lower link must be able to carry the one above it at every moment, so links grow from the NIC up and
        // shrink from the pods down. But a bond would resize all its members at once, so they always go before it.
        moves.sort_by_key(|(layer, link, _)| (*layer, *layer == Layer::Nic && !link.is_backup));
        // No link grows without the clamp, but nothing may keep links from going back.
        let may_grow = clamped.is_ok() || change.links == Links::Restored;
        for (_, link, mtu) in moves.iter().filter(|(_, link, mtu)| may_grow && *mtu > link.mtu) {
            let set = self.resets.set(&self.host, &survey, change, link, *mtu);
            grow(set, clamp::forget_ipv4_path_mtus).await?;
        }
        let pods = self.tend_pods(&survey, &stack, &wanted).await;
        let (lower, upper) = moves.split_at(moves.partition_point(|(layer, ..)| *layer <= Layer::Bond));
        for (_, link, mtu) in upper.iter().rev().chain(lower).filter(|(_, link, mtu)| *mtu < link.mtu) {
            self.resets.set(&self.host, &survey, change, link, *mtu).await?;
        }
        for (name, mtu) in change.original.siblings.iter().filter(|_| change.links == Links::Resized) {
            // One that has risen with its parent.
            let parent = |link: &Link| survey.numbered(link.parent?).map(|parent| parent.mtu);
            if let Some(link) = survey.named(name).filter(|it| it.mtu > *mtu && parent(it) == Some(it.mtu)) {
                links::set(&self.host, &survey, link, *mtu).await?;
            }
        }
        clamped.and(pods)
    }

    async fn clamp_host(&self, survey: &Survey, stack: &Stack<'_>, wanted: &Wanted<'_>) -> Result<()> {
        let Some(change) = wanted.change else { return Ok(()) };
        let mut exempt_ports = survey.tunnel_ports();
        // Even while Open vSwitch does not answer.
        exempt_ports.extend(change.original.is_ovn.then_some(GENEVE_PORT));
        let limits =
            stack.iter().filter_map(|(layer, link)| Some((link.index, wanted.clamp(layer.network())?)));
        Clamp { limits: limits.collect(), exempt_ports }.enforce(&self.host).await?;
        if let Some((mtu, port)) = wanted.route_mtu_to_lift().zip(survey.named(MANAGEMENT_PORT)) {
            clamp::lift_route_mtus(&self.host, port.index, mtu).await?;
        }
        if wanted.is_releasing() {
            clamp::forget_ipv4_path_mtus()?;
            clamp::forget_ipv6_path_mtus(&self.host).await?;
        }
        Ok(())
    }

    async fn tend_pods(&mut self, survey: &Survey, stack: &Stack<'_>, wanted: &Wanted<'_>) -> Result<()> {
        let pods = survey.pods(stack)?;
        let was_done = std::mem::take(&mut self.done);
        let mut outcome = Ok(());
        for pod in &pods {
            let is_new = !was_done.contains_key(&pod.port.index);
            let mtu = wanted.mtu(Layer::Pod, &pod.port.name).or(wanted.newborn_mtu.filter(|_| is_new));
            let has_work = mtu.is_some_and(|mtu| mtu != pod.port.mtu)
                || (is_new
                    && (mtu.is_some() || wanted.is_releasing() || wanted.clamp(Network::Overlay).is_some()));
            let result = if has_work { self.tend_pod(survey, pod, mtu, wanted).await } else { Ok(()) };
            if result.is_ok() {
                self.done.insert(pod.port.index, pod.namespace);
            }
            outcome = outcome.and(result.with_context(|| format!("in the pod on {}", pod.port.name)));
        }
        outcome
    }

    async fn tend_pod(
        &mut self,
        survey: &Survey,
        pod: &Pod<'_>,
        mtu: Option<u32>,
        wanted: &Wanted<'_>,
    ) -> Result<()> {
        let Some(namespace) = self.finder.open(&self.host, pod.namespace).await else {
            tracing::info!("passing over {}: its namespace has no name and no process", pod.port.name);
            return Ok(());
        };
        let inside = Netlink::open_in(&namespace)?;
        let forget = || netns::within(&namespace, clamp::forget_ipv4_path_mtus);
        if wanted.change.is_some() {
            let limits = wanted.clamp(Network::Overlay).map(|limit| (pod.inner_index, limit));
            Clamp { limits: limits.into_iter().collect(), ..Clamp::default() }.enforce(&inside).await?;
        }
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
        if let Some(mtu) = wanted.route_mtu_to_lift() {
            clamp::lift_route_mtus(&inside, pod.inner_index, mtu).await?;
        }
        if wanted.is_releasing() {
            forget()?;
            clamp::forget_ipv6_path_mtus(&inside).await?;
        }
        Ok(())
    }

    pub async fn namespace_of(&mut self, pod: &Pod<'_>) -> Option<File> {
        self.finder.open(&self.host, pod.namespace).await
    }
}

/// A learned IPv4 path MTU that equals its link's rises with the link, and then overrides the clamp.
/// So they are forgotten first, and again in case one was learned in between.
async fn grow(set: impl Future<Output = Result<()>>, forget: impl Fn() -> Result<()>) -> Result<()> {
    forget()?;
    set.await?;
    forget()
}

/// Those of the change's links that exist now. Early in a boot the overlay may not.
fn present_links<'a>(survey: &'a Survey, change: &MtuRecord) -> Stack<'a> {
    change
        .original
        .interfaces
        .iter()
        .filter_map(|link| Some((link.layer, survey.named(&link.name)?)))
        .collect()
}
