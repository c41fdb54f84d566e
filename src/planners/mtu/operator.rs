//! Reads a cluster's operators, checks that they allow a change, and says what they have to do for it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use sluice_api::cluster::Access;
use sluice_api::kinds::mtu::operator::{Migration, NetworkOperator, Operators, RebootGuard};
use sluice_api::kinds::mtu::request::MtuRequest;
use sluice_api::kinds::mtu::{Mtu, Network, NetworkFacts, Owner, PerNetwork, Strategy, check};
use sluice_api::name::ClusterName;
use sluice_api::refusal::Refusal;
use sluice_gate::Gate;
use sluice_openshift::objects::Objects;
use sluice_openshift::{access, operators};
use tokio::time::{Instant, timeout_at};

use super::members::{self, Member};
use super::phases::Ovn;
use crate::planner::AddedClusters;

const READ_TIMEOUT: Duration = Duration::from_secs(15);
const READ_AT_ONCE: usize = 32;

#[derive(Default)]
pub struct Readings {
    /// These clusters have yet to be read. One with a strategy is also checked for the rights that it needs.
    chosen: BTreeMap<ClusterName, (Access, Option<Strategy>)>,
    /// Each added cluster that was chosen has its operators here, or the reason why they could not be read.
    operators: BTreeMap<ClusterName, Result<Operators, String>>,
}

impl Readings {
    /// A faulty request chooses no cluster, and its plan says what is wrong with it.
    pub(super) fn choose(&mut self, gate: &Gate, added: &AddedClusters, request: &MtuRequest) {
        let spec = &request.spec;
        let migrates = spec.cluster.is_some() && (spec.overlay.is_some() || spec.strategy == Strategy::Mco);
        for name in members::clusters(gate, request).unwrap_or_default() {
            let Some(record) = added.get(&name) else { continue };
            let (_, strategy) = self.chosen.entry(name).or_insert((record.access.clone(), None));
            *strategy = strategy.or(migrates.then_some(spec.strategy));
        }
    }

    pub(super) async fn read(&mut self) {
        let give_up_at = Instant::now() + READ_TIMEOUT;
        let reads =
            std::mem::take(&mut self.chosen).into_iter().map(|(name, (credentials, strategy))| async move {
                let read = async {
                    operators::read(&Objects(access::connect(&credentials).await?.0), strategy).await
                };
                let read = match Instant::now() < give_up_at {
                    true => timeout_at(give_up_at, read).await.ok(),
                    false => None,
                };
                let late = Err("its API did not answer in time".into());
                (name, read.map_or(late, |it| it.map_err(|error| format!("{error:#}"))))
            });
        self.operators = stream::iter(reads).buffer_unordered(READ_AT_ONCE).collect().await;
    }
}

/// Gives the cluster's operators, or refuses if they are not ready for a migration.
pub(super) fn ready<'a>(
    readings: &'a Readings,
    cluster: &ClusterName,
) -> Result<(&'a Operators, &'a NetworkOperator), Refusal> {
    let refuse = |why: &str, hint: &str| {
        Refusal::conflict(
            format!("the network operator of cluster \"{cluster}\" cannot be driven: {why}"),
            hint,
        )
    };
    let add = format!("Run `sluice cluster add {cluster} --kubeconfig FILE`.");
    let operators =
        readings.operators.get(cluster).ok_or_else(|| refuse("the cluster has not been added", &add))?;
    let operators = operators
        .as_ref()
        .map_err(|why| refuse(why, "Try again when its API answers, with the rights in rbac.yaml."))?;
    let network = operators.network.as_ref().filter(|_| !operators.pools.is_empty());
    let network = network.ok_or_else(|| {
        let why = "it has no OVN-Kubernetes under that operator, or no MachineConfigPools";
        refuse(why, "Only a live change of the machine MTU is possible there.")
    })?;
    match &network.obstacle {
        Some(why) => Err(refuse(
            why,
            "Put that right first; `oc get network.operator cluster -o yaml` shows its state.",
        )),
        None => Ok((operators, network)),
    }
}

/// Applies the network operator's own limits. A size that is not known is not checked.
pub(super) fn check_sizes(
    cluster: &ClusterName,
    network: &NetworkOperator,
    overlay: u32,
    machine: Option<u32>,
) -> Result<(), Refusal> {
    let (overhead, least) = (network.overhead, Mtu::MIN_IPV6);
    if network.has_ipv6 && overlay < least {
        let error = format!("overlay MTU {overlay} is below {least}, and cluster \"{cluster}\" uses IPv6");
        return Err(Refusal::invalid(error, format!("Use --overlay {least} or more.")));
    }
    let Some(machine) = machine.filter(|machine| overlay + overhead > *machine) else { return Ok(()) };
    let what = if overhead > 100 { "Geneve with IPsec" } else { "Geneve" };
    Err(Refusal::invalid(
        format!("overlay MTU {overlay} does not fit machine MTU {machine} on cluster \"{cluster}\""),
        format!(
            "{what} needs {overhead} bytes. Use --overlay {} or less, or --machine {} or more.",
            machine.saturating_sub(overhead),
            overlay + overhead
        ),
    ))
}

/// A network with an MTU of its own keeps it, so the machine network must still carry that in a tunnel.
pub(super) fn check_secondary_networks(operators: &Operators, machine: Option<u32>) -> Result<(), Refusal> {
    let overhead = operators.network.as_ref().map_or(0, |network| network.overhead);
    let tunnelled = operators.secondary_networks.iter().filter(|it| it.is_tunnelled);
    match tunnelled.filter_map(|it| Some((it.mtu?, &it.name))).max().zip(machine) {
        Some(((mtu, name), machine)) if mtu.saturating_add(overhead) > machine => Err(Refusal::conflict(
            format!("the network {name} has its own MTU of {mtu}, which does not fit machine MTU {machine}"),
            format!(
                "Make it anew with MTU {} or less, or use --machine {} or more.",
                machine.saturating_sub(overhead),
                mtu.saturating_add(overhead)
            ),
        )),
        _ => Ok(()),
    }
}

/// A localnet network that states no MTU grows with the overlay, but over a path of its own that no probe takes.
pub(super) fn check_localnets(operators: &Operators, must_not_grow: bool) -> Result<(), Refusal> {
    match operators.secondary_networks.iter().find(|it| must_not_grow && it.mtu.is_none() && !it.is_tunnelled)
    {
        Some(network) => Err(Refusal::conflict(
            format!("the localnet network {} states no MTU, so it would grow with the overlay", network.name),
            "Give it an `mtu`, or add --force if its bridge and its switches carry the new size.",
        )),
        None => Ok(()),
    }
}

/// Names the cluster's secondary and user-defined networks that have the overlay's MTU.
pub(super) fn overlay_networks(readings: &Readings, cluster: Option<&ClusterName>) -> BTreeSet<String> {
    let operators = cluster.and_then(|it| readings.operators.get(it)?.as_ref().ok());
    operators.map(Operators::overlay_networks).unwrap_or_default()
}

/// Describes the overlay change for nodes whose cluster's operator has the MTU already.
pub(super) fn catching_up(facts: &[&NetworkFacts], to: u32) -> Ovn {
    let from = facts.iter().flat_map(|it| it.sizes(Network::Overlay)).min().unwrap_or(to);
    Ovn { migration: Migration { from, to, machine: None }, guard: None }
}

/// Checks one cluster's members against its operators. It gives what an overlay change takes, and adds warnings.
pub(super) fn check_cluster(
    readings: &Readings,
    members: &[Member],
    to: &PerNetwork<Mtu>,
    force: bool,
    warnings: &mut Vec<String>,
) -> Result<Option<Ovn>, Refusal> {
    let Some(cluster) = members.first().map(|member| &member.node.record.id.cluster) else { return Ok(None) };
    let facts: Vec<&NetworkFacts> = members.iter().map(|member| member.facts).collect();
    let operators = readings.operators.get(cluster).and_then(|read| read.as_ref().ok());
    for Member { node, facts, .. } in members {
        let id = &node.record.id;
        let policies =
            operators.iter().flat_map(|it| &it.policies).filter(|it| it.nodes.contains(&id.name.to_string()));
        let policies =
            policies.map(|it| Owner { what: it.what.clone(), link: it.link.clone(), mtu: Some(it.mtu) });
        match check::check_owners(id, facts, &Vec::from_iter(policies.chain(facts.owners.clone())), to) {
            Err(refusal) if force => warnings.push(format!("{}, which may put its own back", refusal.error)),
            checked => checked?,
        }
    }
    if operators.is_none() && to.contains_key(&Network::Machine) && facts.iter().any(|it| it.ovn.is_some()) {
        let why = readings
            .operators
            .get(cluster)
            .and_then(|it| it.as_ref().err())
            .map_or("it has not been added", |it| it);
        warnings
            .push(format!("cluster \"{cluster}\" was not checked for nmstate and SR-IOV policies: {why}"));
    }

    let now = facts.iter().filter_map(|it| it.mtu(Network::Machine)).min();
    let machine = to.get(&Network::Machine).map(|mtu| mtu.get()).or(now);
    if let Some(operators) = operators.filter(|_| machine < now) {
        check_secondary_networks(operators, machine)?;
        let unread = operators.networks_unread.iter();
        warnings.extend(
            unread.map(|why| format!("the secondary networks of \"{cluster}\" were not checked: {why}")),
        );
    }
    let Some(overlay) =
        to.get(&Network::Overlay).filter(|_| facts.iter().any(|it| check::overlay_moves(it, to)))
    else {
        let network = operators.and_then(|it| it.network.as_ref());
        return network.map_or(Ok(()), |it| check_sizes(cluster, it, it.mtu, machine)).map(|()| None);
    };
    let (overlay, (operators, network)) = (overlay.get(), ready(readings, cluster)?);
    check_sizes(cluster, network, overlay, machine)?;
    check_localnets(operators, network.mtu < overlay && !force)?;
    if let Some(member) =
        members.iter().find(|it| it.facts.ovn.as_ref().is_some_and(|ovn| ovn.config.is_none()))
    {
        return Err(Refusal::conflict(
            format!("ovnkube is not running on node {}", member.node.record.id),
            "Bring it back first. If br-ex is too small for it, change the machine MTU alone.",
        ));
    }
    if network.mtu == overlay {
        return Ok(Some(catching_up(&facts, overlay)));
    }
    // Such a pool would never take the migration's unit off its nodes again, so the change could not end.
    if let Some(pool) = operators.pools.iter().find(|pool| pool.is_degraded) {
        let hint = "Wait until `oc get mcp` shows that it is not degraded.";
        return Err(Refusal::conflict(format!("MachineConfigPool {} is Degraded", pool.name), hint));
    }
    // A node that reboots runs the operator's script, which does nothing if its links have this size already.
    let meanwhile =
        if network.mtu < overlay { machine } else { now.max(Some(network.mtu + network.overhead)) };
    Ok(Some(Ovn {
        migration: Migration { from: network.mtu, to: overlay, machine: meanwhile },
        guard: Some(if operators.takes_policy { RebootGuard::Policy } else { RebootGuard::Pause }),
    }))
}
