//! Edits NetworkManager's profiles over the system bus. Nothing here activates a connection.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use zbus::{Connection, DynamicType, Message, OwnedObjectPath, OwnedVariant};

use crate::bus;

const NAME: &str = "org.freedesktop.NetworkManager";
const ROOT: &str = "/org/freedesktop/NetworkManager";
const ENABLED: &str = "etc/systemd/system/multi-user.target.wants/NetworkManager.service";
const TIMEOUT: Duration = Duration::from_secs(10);
const WIRED: &str = "802-3-ethernet";

const NO_REAPPLY: u32 = 0x40;
const PRESERVE_EXTERNAL_IP: u32 = 0x1;
const GENERATED: u32 = 0x2;
const EXTERNAL: u32 = 0x8;

type Settings = HashMap<String, HashMap<String, OwnedVariant>>;

pub struct NetworkManager(Connection);

pub struct Profile {
    path: OwnedObjectPath,
    settings: Settings,
    pub uuid: String,
    /// A profile that states no MTU has 0.
    pub mtu: u32,
    pub file: PathBuf,
    /// NetworkManager generated the profile for a NIC that had none, and will do so again at each boot.
    pub is_generated: bool,
}

#[derive(Clone, Copy)]
pub enum Storage {
    AsItIs = 0,
    Disk = 0x1,
    Memory = 0x2,
}

fn value<T: TryFrom<OwnedVariant>>(settings: &Settings, group: &str, key: &str) -> Option<T> {
    settings.get(group)?.get(key)?.try_clone().ok()?.try_into().ok()
}

/// Some settings come in an old and a new form. The old is dropped, since it would win and lacks such things as a
/// route's table.
fn with_mtu(mut settings: Settings, mtu: u32) -> Settings {
    for group in settings.values_mut() {
        for (old, new) in [("addresses", "address-data"), ("routes", "route-data"), ("dns", "dns-data")] {
            if group.contains_key(new) {
                group.remove(old);
            }
        }
    }
    settings.entry(WIRED.into()).or_default().insert("mtu".into(), mtu.into());
    settings
}

impl NetworkManager {
    /// A host that does not use NetworkManager gives `None`. Connecting never starts NetworkManager.
    pub async fn connect(root: &Path) -> Result<Option<Self>> {
        if root.join(ENABLED).symlink_metadata().is_err() {
            return Ok(None);
        }
        let bus = bus::connect(root, "NetworkManager", TIMEOUT).await?;
        let broker = Some("org.freedesktop.DBus");
        let reply = bus.call_method(broker, "/org/freedesktop/DBus", broker, "NameHasOwner", &NAME).await?;
        ensure!(reply.body().deserialize::<bool>()?, "NetworkManager is not running");
        Ok(Some(Self(bus)))
    }

    async fn call(
        &self,
        object: &str,
        interface: &str,
        method: &str,
        arguments: &(impl Serialize + DynamicType),
    ) -> Result<Message> {
        let interface = format!("{NAME}{interface}");
        let reply = self.0.call_method(Some(NAME), object, Some(interface.as_str()), method, arguments).await;
        reply.with_context(|| format!("NetworkManager refused {method}"))
    }

    async fn get<T: TryFrom<OwnedVariant>>(&self, object: &str, interface: &str, name: &str) -> Result<T> {
        bus::property(&self.0, NAME, object, interface, name).await
    }

    /// Finds the device of this kernel link, and skips an Open vSwitch bridge or port of the same name.
    async fn device(&self, link: &str) -> Result<Option<OwnedObjectPath>> {
        const OVS_PORT_AND_BRIDGE: [u32; 2] = [25, 26];
        let devices: Vec<OwnedObjectPath> =
            self.call(ROOT, "", "GetDevices", &()).await?.body().deserialize()?;
        for device in devices {
            // A pod's veth may have gone since the listing.
            let name = self.get::<String>(device.as_str(), "Device", "Interface").await;
            if name.is_ok_and(|name| name == link)
                && !OVS_PORT_AND_BRIDGE.contains(&self.get(device.as_str(), "Device", "DeviceType").await?)
            {
                return Ok(Some(device));
            }
        }
        Ok(None)
    }

    /// Lists the profiles that are for this link and no other, active or not.
    pub async fn profiles_of(&self, link: &str) -> Result<Vec<Profile>> {
        let available: Vec<OwnedObjectPath> = match self.device(link).await? {
            Some(device) => self.get(device.as_str(), "Device", "AvailableConnections").await?,
            None => Vec::new(),
        };
        let all = self.call(&format!("{ROOT}/Settings"), ".Settings", "ListConnections", &()).await?;
        let mut profiles = Vec::new();
        for path in all.body().deserialize::<Vec<OwnedObjectPath>>()? {
            let reply = self.call(path.as_str(), ".Settings.Connection", "GetSettings", &()).await?;
            let settings: Settings = reply.body().deserialize()?;
            let text = |key| value::<String>(&settings, "connection", key).unwrap_or_default();
            let (kind, name, uuid) = (text("type"), text("interface-name"), text("uuid"));
            let is_bound =
                kind == "vlan" || settings.get(WIRED).is_some_and(|it| it.contains_key("mac-address"));
            let is_its_own = name == link || (is_bound && available.contains(&path));
            if !is_its_own || ![WIRED, "bond", "vlan", "macvlan", "ovs-interface"].contains(&kind.as_str()) {
                continue;
            }
            let flags: u32 = self.get(path.as_str(), "Settings.Connection", "Flags").await?;
            let file: String = self.get(path.as_str(), "Settings.Connection", "Filename").await?;
            // Editing a profile that only mirrors an external link would make NetworkManager take that link over.
            if flags & EXTERNAL == 0 {
                let (mtu, is_generated) =
                    (value(&settings, WIRED, "mtu").unwrap_or(0), flags & GENERATED != 0);
                profiles.push(Profile { path, settings, uuid, mtu, file: file.into(), is_generated });
            }
        }
        Ok(profiles)
    }

    /// The saved MTU takes effect at the next Reapply or boot. The running connection is left as it is.
    pub async fn save_mtu(&self, profile: Profile, mtu: u32, storage: Storage) -> Result<()> {
        let options = HashMap::<String, OwnedVariant>::new();
        let arguments = (with_mtu(profile.settings, mtu), storage as u32 | NO_REAPPLY, options);
        self.call(profile.path.as_str(), ".Settings.Connection", "Update2", &arguments).await.map(drop)
    }

    /// Changes the MTU of the running connection and nothing else, keeping addresses and routes that others added.
    pub async fn reapply_mtu(&self, link: &str, mtu: u32) -> Result<()> {
        let Some(device) = self.device(link).await? else { return Ok(()) };
        let applied = self.call(device.as_str(), ".Device", "GetAppliedConnection", &0_u32).await?;
        let (settings, version): (Settings, u64) = applied.body().deserialize()?;
        if value(&settings, WIRED, "mtu").unwrap_or(0) == mtu {
            return Ok(());
        }
        let arguments = (with_mtu(settings, mtu), version, PRESERVE_EXTERNAL_IP);
        self.call(device.as_str(), ".Device", "Reapply", &arguments).await.map(drop)
    }
}
