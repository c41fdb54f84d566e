//! Changes the network while no agent runs: early in a boot, and on uninstalling.

use anyhow::Result;
use sluice_api::kinds::mtu::Network;
use sluice_host::netlink::Netlink;

use super::network::retry_briefly;
use super::reconciler::Reconciler;
use crate::environment::NetworkConfig;
use crate::journal::Journal;
use crate::journal::mtu::{ClampState, ResizeState};

/// Puts back the clamp and the link sizes of a change that a reboot interrupted, or the machine MTU of a finished
/// one that the host has forgotten. Links that do not exist yet are left to the agent.
pub async fn restore_at_boot(config: &NetworkConfig, journal: &Journal) -> Result<()> {
    let mut entry = journal.read();
    if entry.open_mtu().is_none() {
        entry.mtu = entry.kept_mtu().cloned();
    }
    let Some(change) = &mut entry.mtu else { return Ok(()) };
    if change.clamp_state == ClampState::Released {
        let to = change.left().remove(&Network::Machine);
        let Some((top, to)) = change.original.top().zip(to) else { return Ok(()) };
        // A size that the link never had before is somebody's own choice, and is left alone.
        let (links, past) = (Netlink::open()?.links().await?, change.original.past_sizes());
        if !links.iter().any(|link| link.name == top.name && link.mtu != to.get() && past.contains(&link.mtu))
        {
            return Ok(());
        }
        change.to.remove(&Network::Overlay);
        change.clamp_state = ClampState::Releasing;
    }
    retry_briefly(async || Reconciler::new(config.clone())?.reconcile_network(&entry).await).await
}

/// Removes the clamp of an unfinished change, with no barrier. Links keep the sizes that they have.
pub async fn remove_clamp(config: &NetworkConfig, journal: &Journal) -> Result<()> {
    let mut entry = journal.read();
    let Some(change) = entry.mtu.as_mut().filter(|change| change.clamp_state != ClampState::Released) else {
        return Ok(());
    };
    (change.clamp_state, change.links, entry.pod_mtu) = (ClampState::Releasing, ResizeState::Untouched, None);
    change.overlay_links = None;
    retry_briefly(async || Reconciler::new(config.clone())?.reconcile_network(&entry).await).await
}
