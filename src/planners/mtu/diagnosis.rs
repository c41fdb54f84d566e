//! Checks what an MTU change assumes about a cluster's operators, and that they agree with its nodes.

use std::collections::BTreeMap;

use sluice_api::diagnosis::{Check, DiagnosedNode};
use sluice_api::kinds::mtu::operator::{NetworkOperator, Operators};
use sluice_api::kinds::mtu::{Network, Strategy};
use sluice_api::refusal::some_of;
use sluice_openshift::objects::Objects;
use sluice_openshift::operators;

use super::operator;

pub async fn checks(api: &Objects, nodes: &[DiagnosedNode]) -> Vec<Check> {
    // The rights for a migration are meant to be there only during one, so they have a check of their own.
    let read = async {
        let missing = operators::missing_right(api, Strategy::Live).await?;
        let plain = operators::read(api, None).await?;
        let full = operators::read(api, Some(Strategy::Live)).await?;
        anyhow::Ok((missing, Operators { network: plain.network, ..full }))
    };
    let (missing, found) = match read.await {
        Ok(read) => read,
        Err(error) => {
            return vec![Check::fail(
                "mtu.operator",
                &format!("{error:#}"),
                "Grant the rights in rbac.yaml.",
            )];
        }
    };
    let policies = found.policies.iter().filter(|policy| {
        let of_policy = nodes.iter().filter(|node| policy.nodes.contains(&node.name.to_string()));
        of_policy
            .flat_map(|it| it.facts.network.links_of(Network::Machine))
            .any(|link| link.name == policy.link)
    });
    let policies = some_of(policies.map(|it| format!("{} gives {} MTU {}", it.what, it.link, it.mtu)));
    let mut checks = vec![Check::unless(
        "mtu.policies",
        Some(policies).filter(|it| !it.is_empty()),
        "no nmstate or SR-IOV policy sets the MTU of a node's uplink",
        "Edit it to the new MTU before a change of the machine MTU, or give --force and edit it afterwards.",
    )];
    let Some(network) = &found.network else {
        checks.push(Check::skip(
            "mtu.operator",
            "the cluster has no OVN-Kubernetes under the network operator",
        ));
        return checks;
    };
    let state = format!("overlay MTU {}, with {} bytes for the tunnel", network.mtu, network.overhead);
    let way_out = "Put that right; `oc get network.operator cluster -o yaml` shows its state.";
    checks.extend([
        Check::unless("mtu.operator", network.obstacle.clone(), &state, way_out),
        agreement(network, nodes),
        pools(&found),
    ]);
    match missing {
        Some(missing) => {
            checks.push(Check::skip("mtu.migration", &format!("{missing}, for a change of the overlay")))
        }
        None => checks.extend(migration(&found, nodes)),
    }
    checks
}

fn agreement(network: &NetworkOperator, nodes: &[DiagnosedNode]) -> Check {
    let mut by_sizes = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        let sizes = [Network::Machine, Network::Overlay].map(|on| node.facts.network.mtu(on).unwrap_or(0));
        by_sizes.entry(sizes).or_default().push(&node.name);
    }
    let fits =
        |[machine, overlay]: &[u32; 2]| *overlay == network.mtu && overlay + network.overhead <= *machine;
    let groups =
        by_sizes.iter().map(|([machine, overlay], on)| format!("{machine} and {overlay} on {}", some_of(on)));
    let found = format!("the machine and overlay MTUs are {}", Vec::from_iter(groups).join("; "));
    match by_sizes.len() {
        0 => Check::skip("mtu.sizes", "no node has reported its MTUs"),
        1 if by_sizes.keys().all(fits) => Check::pass("mtu.sizes", found),
        _ => {
            let fault = format!("{found}, and the operator has {}", network.mtu);
            Check::fail("mtu.sizes", &fault, "`sluice mtu set` brings them all to one size.")
        }
    }
}

fn pools(found: &Operators) -> Check {
    let unwell = found.pools.iter().filter(|pool| pool.is_degraded || !(pool.is_updated || pool.is_paused));
    let fault = match some_of(unwell.map(|pool| &pool.name)) {
        _ if found.pools.is_empty() => Some("no MachineConfigPool has counted its nodes".into()),
        unwell if unwell.is_empty() => None,
        unwell => Some(format!("these MachineConfigPools are Degraded or updating: {unwell}")),
    };
    let found = format!("{} MachineConfigPools are updated or paused", found.pools.len());
    Check::unless("mtu.pools", fault, &found, "Wait until `oc get mcp` shows them updated and not degraded.")
}

fn migration(found: &Operators, nodes: &[DiagnosedNode]) -> [Check; 2] {
    let guard = match found.takes_policy {
        true => "a nodeDisruptionPolicy will keep a live change from rebooting nodes",
        false => "every pool will be paused during a live change, since no nodeDisruptionPolicy can cover it",
    };
    let machine = nodes.iter().filter_map(|node| node.facts.network.mtu(Network::Machine)).min();
    let (all, following) = (found.secondary_networks.len(), found.overlay_networks().len());
    let networks = operator::check_secondary_networks(found, machine)
        .map(|()| format!("{following} of {all} secondary and user-defined networks follow the overlay"));
    [Check::pass("mtu.migration", guard.into()), Check::of("mtu.networks", networks, "")]
}
