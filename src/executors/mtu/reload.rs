//! Does a node's part in the network operator's migration: it restarts ovnkube, so that it takes its new MTUs.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sluice_api::kinds::mtu::operator::OvnkubeConfig;
use sluice_api::kinds::mtu::{Network, NetworkFacts};
use sluice_host::netlink::Netlink;
use sluice_host::ovnkube::Ovnkube;
use sluice_host::retry::keep_trying;
use sluice_openshift::resources::machine_config::MIGRATION_SCRIPT;
use sluice_os::file;

use super::survey::MANAGEMENT_PORT;
use crate::environment::NetworkConfig;

/// The kubelet brings a ConfigMap's change to a pod within a minute and a half.
const CONFIG_TIMEOUT: Duration = Duration::from_secs(120);
const START_TIMEOUT: Duration = Duration::from_secs(150);
const POLL: Duration = Duration::from_millis(250);

fn running() -> Result<Ovnkube> {
    Ovnkube::find().context("ovnkube is not running")
}

/// Returns the running ovnkube, provided that its configuration file states one of `wanted`.
pub fn configured(wanted: &[OvnkubeConfig]) -> Result<(Ovnkube, OvnkubeConfig)> {
    let ovnkube = running()?;
    let (found, first) = (ovnkube.config()?, wanted.first().context("the step names no MTU for ovnkube")?);
    ensure!(wanted.contains(&found), "ovnkube's configuration has {found}, and not {first}");
    Ok((ovnkube, found))
}

/// ovnkube does not start on a link that is too small for its tunnels, and any container may be restarted.
pub fn check_room(facts: &NetworkFacts, config: OvnkubeConfig, machine: u32) -> Result<()> {
    let (needs, link) =
        (config.mtu + facts.overhead, facts.main_link(Network::Machine).map_or("", |it| &it.name));
    ensure!(
        needs <= machine,
        "ovnkube with {config} needs {needs} bytes of {link}, and would have {machine}"
    );
    Ok(())
}

pub async fn reload(config: &NetworkConfig, facts: &NetworkFacts, wanted: &[OvnkubeConfig]) -> Result<()> {
    let (old, sizes) = keep_trying(CONFIG_TIMEOUT, POLL, async || configured(wanted)).await?;
    check_room(facts, sizes, facts.mtu(Network::Machine).unwrap_or_default())?;
    let stopped = (!old.has_read_its_config()?).then_some(old.pid);
    if stopped.is_some() {
        tracing::info!("restarting ovnkube, for {sizes}");
        old.stop()?;
    }
    let has_started = async || {
        ensure!(Some(running()?.pid) != stopped, "ovnkube does not stop");
        ensure!(Ovnkube::is_serving(&config.root), "ovnkube does not serve pods");
        let host = Netlink::open()?;
        let port = host.links().await?.into_iter().find(|link| link.name == MANAGEMENT_PORT);
        let port = port.filter(|port| port.mtu == sizes.mtu || stopped.is_none());
        let port = port.with_context(|| format!("ovnkube has not given {MANAGEMENT_PORT} its MTU"))?;
        // Some releases of ovnkube take the port's addresses off when they start.
        let addresses = host.addresses().await?;
        for ip in facts.addresses.get(&Network::Overlay).into_iter().flatten() {
            let is_back = addresses.iter().any(|address| address.link == port.index && address.ip == *ip);
            ensure!(is_back, "ovnkube has not given {MANAGEMENT_PORT} its address {ip} back");
        }
        Ok(())
    };
    keep_trying(START_TIMEOUT, POLL, has_started).await.context("after its restart")
}

/// A node that boots during a migration saves its links' sizes, and the next migration's script would take them for
/// the present ones. OpenShift removes them only at the first boot with no migration, which a live change never causes.
pub fn remove_saved_sizes(root: &Path) -> Result<()> {
    match root.join(MIGRATION_SCRIPT.trim_start_matches('/')).exists() {
        true => Ok(()),
        false => file::remove(&root.join("etc/cno/mtu-migration")),
    }
}
