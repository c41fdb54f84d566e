//! Keeps NetworkManager's profiles in step with the kernel, so that a Reapply or a reboot changes no MTU.
//!
//! configure-ovs rebuilds br-ex at each boot from the link beneath it, whose stored profile is not the active one.
//! So every profile of each link is given the MTU, wherever it is kept.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use sluice_api::kinds::mtu::{Interface, Layer, Network};
use sluice_host::network_manager::{NetworkManager, Profile, Storage};

use super::owners;
use crate::journal::mtu::{MtuRecord, OriginalNetwork, ResizeState};

pub struct Profiles<'a> {
    manager: NetworkManager,
    root: &'a Path,
}

fn machine_links(original: &OriginalNetwork) -> impl Iterator<Item = &Interface> {
    original.interfaces.iter().filter(|link| link.layer.network() == Network::Machine)
}

impl<'a> Profiles<'a> {
    pub async fn open(root: &'a Path) -> Result<Option<Self>> {
        Ok(NetworkManager::connect(root).await?.map(|manager| Self { manager, root }))
    }

    pub async fn sizes(&self, original: &OriginalNetwork) -> Result<BTreeMap<String, u32>> {
        let mut sizes = BTreeMap::new();
        for link in machine_links(original).map(|link| &link.name).chain(original.siblings.keys()) {
            sizes.extend(self.manager.profiles_of(link).await?.into_iter().map(|it| (it.uuid, it.mtu)));
        }
        Ok(sizes)
    }

    /// A VLAN whose profile has no MTU follows its parent, so this comes before any link grows.
    pub async fn pin_siblings(&self, original: &OriginalNetwork) -> Result<()> {
        for (name, mtu) in &original.siblings {
            let profiles = self.manager.profiles_of(name).await?;
            let is_managed = !profiles.is_empty();
            self.save(name, profiles, |profile| if profile.mtu == 0 { *mtu } else { profile.mtu }).await?;
            if is_managed {
                self.reapply(name, *mtu).await;
            }
        }
        Ok(())
    }

    /// Saves the sizes, which the kernel must already have. It returns the links that NetworkManager will forget at the
    /// next boot.
    pub async fn update(&self, change: &MtuRecord) -> Result<Vec<String>> {
        let (original, mut unsaved) = (&change.original, Vec::new());
        let Some(to) = change.to.get(&Network::Machine) else { return Ok(unsaved) };
        let is_undo = change.links == ResizeState::Restored;
        // A profile that a later boot generated has a new UUID, and so no recorded MTU.
        let earlier =
            |profile: &Profile, otherwise| original.profiles.get(&profile.uuid).copied().unwrap_or(otherwise);
        let has_bond = machine_links(original).any(|link| link.layer == Layer::Bond);
        for link in
            machine_links(original).filter(|link| link.target(*to) != link.mtu || link.floor.is_none())
        {
            let (name, mtu) = (&link.name, if is_undo { link.mtu } else { link.target(*to) });
            let follows_bond = has_bond && link.layer == Layer::Nic;
            let profiles = self.manager.profiles_of(name).await?;
            let is_managed = !profiles.is_empty();
            let wanted = |profile: &Profile| match (follows_bond && profile.mtu == 0, is_undo) {
                (true, _) => 0,
                (false, true) => earlier(profile, mtu),
                (false, false) => mtu,
            };
            let is_stored = self.save(name, profiles, wanted).await?;
            unsaved
                .extend((!is_stored && !follows_bond && link.layer != Layer::Gateway).then(|| name.clone()));
            // NetworkManager recomputes a VLAN's MTU from the running connection whenever the parent's MTU changes.
            if link.layer == Layer::Vlan && is_managed {
                self.reapply(name, mtu).await;
            }
        }
        for name in original.siblings.keys().filter(|_| is_undo) {
            self.save(name, self.manager.profiles_of(name).await?, |profile| earlier(profile, profile.mtu))
                .await?;
        }
        Ok(unsaved)
    }

    /// Saves the profiles, and says whether any of them will survive a reboot.
    async fn save(
        &self,
        link: &str,
        profiles: Vec<Profile>,
        wanted: impl Fn(&Profile) -> u32,
    ) -> Result<bool> {
        let theirs = owners::machine_config_files(self.root)?;
        let is_on_disk =
            |profile: &Profile| profile.file.starts_with("/etc") && !theirs.contains(&profile.file);
        let mut is_stored = profiles.iter().any(is_on_disk);
        for profile in profiles {
            let mtu = wanted(&profile);
            if mtu == profile.mtu {
                continue;
            }
            let storage = if theirs.contains(&profile.file) {
                Storage::Memory
            } else if profile.is_generated && !std::mem::replace(&mut is_stored, true) {
                Storage::Disk
            } else {
                Storage::AsItIs
            };
            let saved = self.manager.save_mtu(profile, mtu, storage).await;
            saved.with_context(|| format!("cannot save the MTU of {link}"))?;
        }
        Ok(is_stored)
    }

    /// A Reapply may fail, or succeed and do nothing. The reconciler sets the link either way.
    async fn reapply(&self, link: &str, mtu: u32) {
        if let Err(error) = self.manager.reapply_mtu(link, mtu).await {
            tracing::info!("the running connection of {link} keeps its old MTU: {error:#}");
        }
    }
}
