//! What is done to the network while no agent runs: early in a boot, and on uninstalling.

use anyhow::Result;
use sluice_api::kinds::mtu::Network;
use sluice_host::netlink::Netlink;

use super::keeper::Keeper;
use super::steps::persist;
use super::survey::NetworkConfig;
use crate::journal::{Entry, Journal, Links, Stage};

/// Puts back the clamp and the link sizes of a change that a reboot interrupted, or the machine MTU of a finished
/// one that the host has forgotten. Links that do not exist yet are left to the agent.
pub async fn restore_after_boot(config: &NetworkConfig, journal: &Journal) -> Result<()> {
    let mut entry = journal.read();
    if !is_mid_change(&entry) {
        entry.mtu = entry.kept_mtu().cloned();
    }
    let Some(change) = &mut entry.mtu else { return Ok(()) };
    if change.stage == Stage::Released {
        let to = change.left().remove(&Network::Machine);
        let Some((top, to)) = change.original.top().zip(to) else { return Ok(()) };
        // Any size but an old one is somebody's own choice.
        let (links, past) = (Netlink::open()?.links().await?, change.original.past_sizes());
        if !links.iter().any(|link| link.name == top.name && link.mtu != to.get() && past.contains(&link.mtu))
        {
            return Ok(());
        }
        change.to.remove(&Network::Overlay);
        change.stage = Stage::Releasing;
    }
    persist(async || Keeper::new(config.clone())?.pass(&entry).await).await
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
    change.overlay_links = None;
    persist(async || Keeper::new(config.clone())?.pass(&entry).await).await
}
