//! Runs the MTU steps. Each writes the desired state to the journal, and then has the reconciler apply it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use sluice_api::kinds::mtu::check::{self, overlay_moves};
use sluice_api::kinds::mtu::{Layer, MtuAction, MtuStep, Network, NetworkFacts, PerNetwork};
use sluice_api::name::NodeId;
use sluice_api::protocol::{Order, StepState};
use sluice_host::icmp::SMALLEST;
use sluice_host::netlink::Netlink;
use sluice_host::retry::keep_trying;
use sluice_host::sockets;

use super::network::{NodeNetwork, retry_briefly};
use super::profiles::Profiles;
use super::survey::{self, Pod, Stack, Survey};
use super::{clamp, hook, path_mtu, probe, reload};
use crate::journal::Entry;
use crate::journal::mtu::{ClampState, MtuRecord, OriginalNetwork, ResizeState};

/// After a restart, ovnkube and ovn-controller get this long to program the node's flows.
const OVN_FLOWS_TIMEOUT: Duration = Duration::from_secs(60);

impl NodeNetwork {
    pub async fn run(&self, node: &NodeId, order: &Order, action: &MtuAction) -> StepState {
        let result = match action.step {
            MtuStep::Check => self.check(node, action).await,
            MtuStep::Clamp => self.clamp(order, action).await,
            MtuStep::Resize => self.resize(order, action).await,
            MtuStep::Reload => self.reload(order, action).await,
            MtuStep::Probe => self.probe(node, action).await,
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

    async fn check(&self, node: &NodeId, action: &MtuAction) -> Result<()> {
        let facts = self.facts().await;
        check::fits(node, &facts, &action.to, action.force)?;
        if facts.ovn.is_some() && !action.ovnkube.is_empty() {
            reload::configured(&action.ovnkube)?;
        } else {
            ensure!(
                !overlay_moves(&facts, &action.to),
                "its overlay is OVN-Kubernetes, which this plan does not allow for"
            );
        }
        // Later steps must flush the route cache, so a read-only /proc/sys has to fail the check.
        path_mtu::forget_ipv4()?;
        if facts.shrinks_to(&action.to) {
            sockets::established().context("open connections cannot be listed")?;
        }
        retry_briefly(async || self.check_routes(action).await).await?;
        // Blocked ICMP should stop the change now, and not undo it days later.
        let sizes = probe_sizes(action, &facts).into_keys().map(|network| (network, SMALLEST)).collect();
        probe::probe(&node.name, &facts, action, &sizes).await
    }

    pub async fn check_routes(&self, action: &MtuAction) -> Result<()> {
        let host = Netlink::open()?;
        let survey = Survey::take(&host, &self.config).await?;
        let stack = survey.stack(&self.pinned_config())?;
        let overlay = stack.last().map(|(_, port)| port.mtu).filter(|_| survey::is_ovn(&stack));
        let follows = action.ovnkube.iter().flat_map(|it| [it.mtu, it.routable.unwrap_or(it.mtu)]);
        let follows: Vec<u32> = follows.chain(overlay.filter(|_| !action.ovnkube.is_empty())).collect();
        let moved = stack
            .iter()
            .filter_map(|(layer, link)| Some((link.index, action.to.get(&layer.network())?.get())));
        clamp::check_routes(&survey.routes, &moved.collect(), &follows)?;
        let Some(mtu) = action.to.get(&Network::Overlay) else { return Ok(()) };
        for pod in pods_to_resize(&survey, &stack, action)? {
            let name = &pod.port.name;
            let Some(namespace) = self.reconciler().await?.namespace_of(&pod).await else {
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
        // The original sizes are recorded once, so that an undo or a repeat cannot mistake the new sizes for them.
        let begun = self.journal.read().mtu.filter(|change| {
            change.rollout == order.rollout
                && change.to == action.to
                && (order.undoing || change.clamp_state == ClampState::Clamped)
        });
        let change = match begun {
            Some(change) => MtuRecord { clamp_state: ClampState::Clamped, is_forgotten: false, ..change },
            None => self.begin(order, action).await?,
        };
        self.journal.update(|entry| {
            entry.earlier_mtu = entry.kept_mtu().filter(|kept| kept.rollout != change.rollout).cloned();
            entry.mtu = Some(change);
        })?;
        self.enforce().await?;
        reload::remove_saved_sizes(&self.config.root)?;
        if let Some(patience) = action.connection_wait {
            self.note(self.tell_outside_hosts(action, patience).await?);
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
        let stack = survey.stack(&self.pinned_config())?;
        let facts = survey.facts(&host, &stack, &self.config.root).await?;
        let usual = facts
            .pods
            .iter()
            .max_by_key(|pods| pods.count)
            .map(|pods| pods.mtu)
            .or(facts.mtu(Network::Overlay));
        let odd =
            pods_to_resize(&survey, &stack, action)?.into_iter().filter(|pod| Some(pod.port.mtu) != usual);
        let odd_pods: BTreeMap<String, u32> = odd.map(|pod| (pod.port.name.clone(), pod.port.mtu)).collect();
        // A node that joined late may have smaller links than any that the plan knew of.
        let clamp =
            action.clamp.iter().map(|(on, limit)| (*on, facts.sizes(*on).fold(*limit, u32::min))).collect();
        Ok(MtuRecord {
            rollout: order.rollout,
            to: action.to.clone(),
            clamp,
            clamp_state: ClampState::Clamped,
            links: ResizeState::Untouched,
            overlay_links: None,
            is_forgotten: false,
            overlay_networks: action.overlay_networks.clone(),
            original: OriginalNetwork {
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
        let change = self
            .open_change()
            .filter(|it| it.rollout == order.rollout && it.clamp_state == ClampState::Clamped);
        change.context("the journal holds no clamp for this rollout, so no link may move")
    }

    async fn facts_or_error(&self) -> Result<NetworkFacts> {
        let facts = self.facts().await;
        facts.problem.clone().map_or(Ok(facts), |problem| Err(anyhow!(problem)))
    }

    async fn resize(&self, order: &Order, action: &MtuAction) -> Result<()> {
        let mut change = self.clamped_for(order)?;
        // An interface that has vanished must fail the step, where the reconciler would wait for it.
        let facts = self.facts_or_error().await?;
        let machine = action.own_sizes().get(&Network::Machine).copied();
        let profiles = Profiles::open(&self.config.root).await?.filter(|_| machine.is_some());
        if let Some(machine) = machine.filter(|_| change.links != ResizeState::Resized) {
            if let Some(config) = facts.ovn.as_ref().and_then(|ovn| ovn.config) {
                let shrinks = facts.mtu(Network::Machine) > Some(machine.get());
                shrinks.then(|| reload::check_room(&facts, config, machine.get())).transpose()?;
            }
            self.record_dependents(&mut change, profiles.as_ref()).await?;
        }
        let networks = [Network::Machine, Network::Overlay].into_iter().filter(|on| action.covers(*on));
        let mut resized = change.clone();
        networks.for_each(|network| resized.set_links(network, ResizeState::Resized));
        if let Some(profiles) = &profiles {
            // The reconciler acts on the journal at once, so the new sizes go in only after the siblings are pinned.
            self.journal.update(|entry| entry.mtu = Some(change))?;
            profiles.pin_siblings(&resized.original).await?;
        }
        self.journal.update(|entry| entry.mtu = Some(resized.clone()))?;
        self.enforce().await?;
        let Some(profiles) = &profiles else { return Ok(()) };
        let unsaved = profiles.update(&resized).await?.join(", ");
        self.note((!unsaved.is_empty()).then(|| {
            format!("NetworkManager stores no profile of Sluice's to edit for {unsaved}, so the agent sets it at each boot")
        }));
        // NetworkManager may have changed a link's MTU when its profiles changed.
        self.enforce().await
    }

    /// Records the carriers, siblings and profiles that the resize depends on. The clamp may be days old by now.
    async fn record_dependents(&self, change: &mut MtuRecord, profiles: Option<&Profiles<'_>>) -> Result<()> {
        let survey = Survey::take(&Netlink::open()?, &self.config).await?;
        let stack = survey.stack(&self.pinned_config())?;
        let MtuRecord { to, original, .. } = change;
        let live = stack.iter().filter(|(layer, link)| *layer == Layer::Nic && link.is_live);
        original.live = live.map(|(_, link)| link.name.clone()).collect();
        for sibling in survey.siblings(&stack) {
            let parent = sibling
                .parent
                .and_then(|index| survey.link_by_index(index))
                .context("a link has vanished")?;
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
            // Sizes that an earlier try recorded win, since that try may have changed the profiles.
            let mut sizes = profiles.sizes(original).await?;
            sizes.append(&mut original.profiles);
            original.profiles = sizes;
        }
        Ok(())
    }

    async fn reload(&self, order: &Order, action: &MtuAction) -> Result<()> {
        let facts = self.facts_or_error().await?;
        if facts.ovn.is_none() {
            return Ok(());
        }
        // On the way back the reconciler would fight ovnkube over its port. A later step restores the overlay.
        self.journal.update(|entry| {
            if let Some(change) = entry.mtu.as_mut().filter(|it| order.undoing && it.rollout == order.rollout)
                && change.links_of(Network::Overlay) == ResizeState::Resized
            {
                change.set_links(Network::Overlay, ResizeState::Untouched);
            }
        })?;
        reload::reload(&self.config, &facts, &action.ovnkube).await
    }

    async fn probe(&self, node: &NodeId, action: &MtuAction) -> Result<()> {
        let facts = self.facts_or_error().await?;
        let mut sizes = probe_sizes(action, &facts);
        let has_ovn_paths = facts.ovn.is_some() && sizes.remove(&Network::Overlay).is_some();
        probe::probe(&node.name, &facts, action, &sizes).await?;
        if !has_ovn_paths {
            return Ok(());
        }
        // The wire carries the size, so a fault in the overlay may only be a flow that OVN has yet to program.
        let attempt = async || {
            let facts = self.facts_or_error().await?;
            let probed = probe::probe(&node.name, &facts, action, &probe_sizes(action, &facts)).await;
            probed.inspect_err(|error| tracing::info!("OVN may not be ready yet: {error:#}"))
        };
        keep_trying(OVN_FLOWS_TIMEOUT, Duration::from_secs(1), attempt).await
    }

    /// This is also the node's own emergency undo, so a full disk must not stop it.
    pub async fn restore(&self, order: &Order, action: &MtuAction) -> Result<()> {
        self.journal.update_regardless(|entry| {
            let Some(change) = entry.mtu.as_mut().filter(|it| it.rollout == order.rollout) else { return };
            for network in [Network::Machine, Network::Overlay].into_iter().filter(|on| action.covers(*on)) {
                // ovnkube moves its port and new pods without Sluice, and a resize may have got as far as profiles.
                let may_have_moved = match network {
                    Network::Overlay => change.original.is_ovn,
                    Network::Machine => !change.original.profiles.is_empty(),
                };
                if may_have_moved || change.links_of(network) == ResizeState::Resized {
                    change.set_links(network, ResizeState::Restored);
                    change.clamp_state = ClampState::Clamped;
                }
            }
        });
        self.enforce().await?;
        let change = self
            .open_change()
            .filter(|it| it.links == ResizeState::Restored && action.covers(Network::Machine));
        let Some(change) = change.filter(|it| !it.original.profiles.is_empty()) else { return Ok(()) };
        if let Some(profiles) = Profiles::open(&self.config.root).await? {
            profiles.update(&change).await?;
        }
        self.enforce().await
    }

    async fn release(&self) -> Result<()> {
        if self.open_change().is_none() {
            return Ok(());
        }
        self.journal.update(|entry| set_clamp_state(entry, ClampState::Releasing))?;
        self.enforce().await?;
        reload::remove_saved_sizes(&self.config.root)?;
        self.journal.update(|entry| set_clamp_state(entry, ClampState::Released))?;
        hook::keep_or_warn(&self.config, &self.journal.read());
        Ok(())
    }
}

fn pods_to_resize<'a>(survey: &'a Survey, stack: &Stack, action: &MtuAction) -> Result<Vec<Pod<'a>>> {
    let mut pods = survey.pods_on_any_network(stack)?;
    pods.retain(|pod| pod.network.is_none_or(|name| action.overlay_networks.contains(name)));
    Ok(pods)
}

fn set_clamp_state(entry: &mut Entry, state: ClampState) {
    let Some(change) = &mut entry.mtu else { return };
    change.clamp_state = state;
    if let (ClampState::Released, Some(to)) = (state, change.to.get(&Network::Overlay)) {
        entry.pod_mtu = match change.links_of(Network::Overlay) {
            // OVN-Kubernetes gives new pods the right MTU by itself.
            _ if change.original.is_ovn => None,
            ResizeState::Resized => Some(to.get()),
            ResizeState::Restored | ResizeState::Untouched => change.original.pod_mtu,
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
