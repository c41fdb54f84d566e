//! Makes the host and its pods match the journal. Steps, restarts and new pods all come through here,
//! so each is safe to repeat.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fs::File;

use anyhow::{Context, Result};

use super::clamp::{self, Clamp};
use super::survey::{NetworkConfig, Pod, Stack, Survey};
use crate::host::monitor::Changes;
use crate::host::netlink::{Link, Netlink};
use crate::host::netns::{self, Finder};
use crate::journal::{Entry, Links, MtuRecord, Stage};
use crate::model::mtu::{Layer, Network};

pub struct Keeper {
    host: Netlink,
    config: NetworkConfig,
    finder: Finder,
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
        match (change.links, layer) {
            (Links::Untouched, _) => None,
            (Links::Resized, _) => Some(to.get()),
            (Links::Restored, Layer::Pod) => original.odd_pods.get(name).copied().or(original.pods),
            (Links::Restored, _) => {
                original.interfaces.iter().find(|link| link.name == name).map(|link| link.mtu)
            }
        }
    }
}

impl Keeper {
    pub fn new(config: NetworkConfig) -> Result<Self> {
        let finder = Finder::new(config.pod_namespace_dirs.clone());
        Ok(Self { host: Netlink::open()?, config, finder, done: BTreeMap::new() })
    }

    /// The next pass visits every pod.
    pub fn start_over(&mut self) {
        self.done.clear();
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
        let survey = Survey::take(&self.host).await?;
        let stack = match change {
            Some(change) => present_links(&survey, change),
            None => survey.stack(&self.config)?,
        };
        // If someone has changed the overlay by other means since, the old size no longer applies.
        let overlay_mtu = stack.iter().find(|(layer, _)| *layer != Layer::Nic).map(|(_, link)| link.mtu);
        let wanted = Wanted { change, newborn_mtu: entry.pod_mtu.filter(|mtu| Some(*mtu) == overlay_mtu) };

        let clamped = self.clamp_host(&survey, &stack, &wanted).await;
        // A lower link must be able to carry the one above it at every moment,
        // so links grow from the NIC up and shrink from the pods down.
        let moves =
            || stack.iter().filter_map(|(layer, link)| Some((*link, wanted.mtu(*layer, &link.name)?)));
        // No link grows without the clamp, but nothing may keep links from going back.
        let may_grow = clamped.is_ok() || change.is_some_and(|change| change.links == Links::Restored);
        for (link, mtu) in moves().filter(|(link, mtu)| may_grow && *mtu > link.mtu) {
            grow(&self.host, link, mtu, clamp::forget_ipv4_path_mtus).await?;
        }
        let pods = self.tend_pods(&survey.pods(&stack), &wanted).await;
        for (link, mtu) in moves().rev().filter(|(link, mtu)| *mtu < link.mtu) {
            self.host.set_mtu(link, mtu).await?;
        }
        clamped.and(pods)
    }

    async fn clamp_host(&self, survey: &Survey, stack: &Stack<'_>, wanted: &Wanted<'_>) -> Result<()> {
        if wanted.change.is_none() {
            return Ok(());
        }
        let limits =
            stack.iter().filter_map(|(layer, link)| Some((link.index, wanted.clamp(layer.network())?)));
        Clamp { limits: limits.collect(), exempt_ports: survey.tunnel_ports() }.enforce(&self.host).await?;
        if wanted.is_releasing() {
            clamp::forget_ipv4_path_mtus()?;
            clamp::forget_ipv6_path_mtus(&self.host).await?;
        }
        Ok(())
    }

    async fn tend_pods(&mut self, pods: &[Pod<'_>], wanted: &Wanted<'_>) -> Result<()> {
        let was_done = std::mem::take(&mut self.done);
        let mut outcome = Ok(());
        for pod in pods {
            let is_new = !was_done.contains_key(&pod.port.index);
            let mtu = wanted.mtu(Layer::Pod, &pod.port.name).or(wanted.newborn_mtu.filter(|_| is_new));
            let has_work = mtu.is_some_and(|mtu| mtu != pod.port.mtu)
                || (is_new
                    && (mtu.is_some() || wanted.is_releasing() || wanted.clamp(Network::Overlay).is_some()));
            let result = if has_work { self.tend_pod(pod, mtu, wanted).await } else { Ok(()) };
            if result.is_ok() {
                self.done.insert(pod.port.index, pod.namespace);
            }
            outcome = outcome.and(result.with_context(|| format!("in the pod on {}", pod.port.name)));
        }
        outcome
    }

    async fn tend_pod(&mut self, pod: &Pod<'_>, mtu: Option<u32>, wanted: &Wanted<'_>) -> Result<()> {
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
                self.host.set_mtu(pod.port, mtu).await?;
            }
            match mtu.cmp(&inner.mtu) {
                Ordering::Greater => grow(&inside, &inner, mtu, forget).await?,
                Ordering::Less => inside.set_mtu(&inner, mtu).await?,
                Ordering::Equal => (),
            }
            if mtu < pod.port.mtu {
                self.host.set_mtu(pod.port, mtu).await?;
            }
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
async fn grow(netlink: &Netlink, link: &Link, mtu: u32, forget: impl Fn() -> Result<()>) -> Result<()> {
    forget()?;
    netlink.set_mtu(link, mtu).await?;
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
