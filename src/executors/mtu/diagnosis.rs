//! Checks what an MTU change assumes about this host.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::{AccessFlags, access};
use sluice_api::diagnosis::Check;
use sluice_api::kinds::mtu::{MtuAction, Network, NetworkFacts};
use sluice_api::refusal::some_of;
use sluice_host::ovnkube::Ovnkube;
use sluice_host::{program, sockets};
use sluice_os::{document, file};

use super::hook::HOOKS_DIR;
use super::network::NodeNetwork;
use super::{path_mtu, reload};

pub async fn checks(network: &NodeNetwork) -> Vec<Check> {
    let (facts, root) = (network.facts().await, &network.config.root);
    let links = Vec::from_iter(facts.interfaces.iter().map(|link| format!("{} at {}", link.name, link.mtu)));
    let mut checks = vec![
        Check::unless("mtu.links", facts.problem.clone(), &links.join(", "), "Correct that on the node."),
        Check::of(
            "mtu.route-cache",
            can_flush_routes(),
            "Run as root, with a /proc/sys that can be written.",
        ),
        Check::of("mtu.connections", can_list_connections(), "Install `ss`, which is in iproute."),
    ];
    if facts.problem.is_some() {
        checks.push(Check::skip("mtu.routes", "the other checks need the node's links"));
        return checks;
    }
    let listed = |what: &str, items: String| Some(format!("{what}: {items}")).filter(|_| !items.is_empty());
    let owners = facts.owners.iter().map(|owner| format!("{} for {}", owner.what, owner.link));
    let is_stray_clamp = !facts.clamp.is_empty() && network.open_change().is_none();
    checks.extend([
        Check::of("mtu.routes", routes(network, &facts).await, "Correct that on the node."),
        Check::unless(
            "mtu.routing-rules",
            listed("the clamp cannot reach these routing tables", some_of(&facts.other_tables)),
            "the clamp reaches every routing table",
            "Expect large packets on those routes to be lost during a change, or lower their senders' size first.",
        ),
        Check::unless(
            "mtu.owners",
            listed("these set an MTU at boot", some_of(owners)),
            "no MachineConfig or kernel argument sets an MTU",
            "Edit them to the new MTU before a change of the machine MTU, or give --force and edit them afterwards.",
        ),
        Check::unless(
            "mtu.setting",
            listed("these have drifted", some_of(facts.drift()))
                .or(is_stray_clamp.then(|| "a clamp is on, and no change is under way".into())),
            "nothing has drifted from the last change",
            "`sluice mtu set` brings the node back.",
        ),
        match facts.ovn {
            Some(_) => Check::of("mtu.ovnkube", ovnkube(&facts, root), "Look at this node's ovnkube-node pod."),
            None => Check::skip("mtu.ovnkube", "the overlay is not OVN-Kubernetes"),
        },
        match root.join("etc/crio").exists() {
            true => Check::of("mtu.new-pods", hooks(root), "Install curl, which the hook runs."),
            false => Check::skip("mtu.new-pods", "the container runtime is not CRI-O"),
        },
    ]);
    checks
}

fn can_flush_routes() -> Result<String> {
    access(path_mtu::FLUSH, AccessFlags::W_OK)
        .with_context(|| format!("{} cannot be written", path_mtu::FLUSH))?;
    Ok("the route cache can be flushed".into())
}

fn can_list_connections() -> Result<String> {
    Ok(format!("{} TCP connections are open on the host", sockets::established()?.len()))
}

/// Checks the host and every pod as a change to the present sizes would.
async fn routes(network: &NodeNetwork, facts: &NetworkFacts) -> Result<String> {
    let size = |on| Some((on, facts.sizes(on).max()?.try_into().ok()?));
    let to = [Network::Machine, Network::Overlay].into_iter().filter_map(size).collect();
    network.check_routes(&MtuAction { to, ..MtuAction::default() }).await?;
    Ok("every pod can be entered, and no route is in the clamp's way".into())
}

fn ovnkube(facts: &NetworkFacts, root: &Path) -> Result<String> {
    let config = Ovnkube::find().context("ovnkube is not running")?.config()?;
    ensure!(Ovnkube::is_serving(root), "ovnkube does not serve pods");
    reload::check_room(facts, config, facts.mtu(Network::Machine).unwrap_or_default())?;
    Ok(format!("ovnkube is configured for {config}"))
}

fn hooks(root: &Path) -> Result<String> {
    let mut files = file::list(&root.join("etc/crio/crio.conf.d"))?;
    files.insert(0, root.join("etc/crio/crio.conf"));
    let texts = files.iter().filter_map(|path| document::read_text(path).ok());
    let deciding =
        texts.rev().find(|text| text.lines().any(|line| line.trim_start().starts_with("hooks_dir")));
    ensure!(
        deciding.is_some_and(|text| text.contains(HOOKS_DIR)),
        "CRI-O does not read hooks from {HOOKS_DIR}\n  Add it to `hooks_dir`, or pods that start during a change can lose their first packets."
    );
    program::run(std::process::Command::new("curl").arg("--version"))?;
    Ok(format!("CRI-O reads hooks from {HOOKS_DIR}"))
}
