//! Holds what both strategies take from a request, and the plan that each gives back.

use std::time::Duration;

use sluice_api::kinds::mtu::request::{MtuPlanView, MtuRequest};
use sluice_api::kinds::mtu::{Mtu, Network, PerNetwork};
use sluice_api::name::{ClusterName, PoolName};
use sluice_api::refusal::{Refusal, some_of};
use sluice_gate::{Gate, Proposal};

/// No other rollout that needs the whole node may run beside an MTU change.
pub const RESOURCE: &str = "node";

const LONGEST_CONNECTION_WAIT: Duration = Duration::from_hours(1);
const MAX_PROBES: usize = 16;

pub struct Plan {
    /// There is no proposal when every node already has the wanted MTUs.
    pub proposal: Option<Proposal>,
    /// The nodes of these clusters have the wanted MTUs already.
    pub settled: Vec<ClusterName>,
    pub view: MtuPlanView,
}

pub fn targets(request: &MtuRequest) -> PerNetwork<Mtu> {
    let asked = [(Network::Machine, request.spec.machine), (Network::Overlay, request.spec.overlay)];
    asked.into_iter().filter_map(|(network, mtu)| Some((network, mtu?))).collect()
}

pub fn check(request: &MtuRequest) -> Result<(), Refusal> {
    if targets(request).is_empty() {
        return Err(Refusal::invalid("no MTU was given", "Give --machine, --overlay or both."));
    }
    if request.spec.probe.len() > MAX_PROBES || request.spec.connection_wait > Some(LONGEST_CONNECTION_WAIT) {
        let error = "there are too many hosts to probe, or the wait for connections is too long";
        return Err(Refusal::invalid(error, format!("The limits are {MAX_PROBES} hosts and 1h.")));
    }
    Ok(())
}

pub(super) fn pause_before(
    gate: &Gate,
    request: &MtuRequest,
    pools: &[PoolName],
) -> Result<Vec<PoolName>, Refusal> {
    let pause_before = gate.resolve_pools(request.spec.cluster.as_ref(), &request.spec.pause_before)?;
    if let Some(stray) = pause_before.iter().find(|pool| !pools.contains(pool)) {
        let error = format!("--pause-before names \"{stray}\", which is not part of this change");
        return Err(Refusal::invalid(error, format!("Its pools are: {}.", some_of(pools))));
    }
    Ok(pause_before)
}
