//! A principal is a caller with a role. It says which part of the fleet that role covers.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use sluice_api::grant::{Grant, Role};
use sluice_api::name::{ClusterName, ClusterPattern, NodeId, PoolName, RolloutId};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::rollout::Rollout;
use sluice_gate::{Gate, Node};

pub struct Principal {
    /// What the caller does is recorded under this name.
    pub name: String,
    /// With no scope, the role covers the whole fleet.
    scope: Option<Scope>,
}

#[derive(Default)]
struct Scope {
    clusters: Vec<ClusterPattern>,
    pools: BTreeSet<PoolName>,
    /// This takes a pass over the fleet, which most requests do without.
    share: OnceCell<Share>,
}

/// A share sums up the nodes that are in a scope.
#[derive(Default)]
pub struct Share {
    pub pools: BTreeMap<PoolName, PoolShare>,
    clusters: BTreeMap<ClusterName, usize>,
    rollouts: BTreeSet<RolloutId>,
}

#[derive(Default, Clone, Copy)]
pub struct PoolShare {
    pub nodes: usize,
    pub unavailable: usize,
}

impl Scope {
    fn names_cluster(&self, cluster: &ClusterName) -> bool {
        self.clusters.iter().any(|pattern| pattern.matches(cluster))
    }

    /// A node that two pools select is in scope only if both are, or its cluster is.
    fn has(&self, node: &Node) -> bool {
        self.names_cluster(&node.record.id.cluster)
            || (!node.pools.is_empty() && node.pools.iter().all(|pool| self.pools.contains(pool)))
    }

    fn share(&self, gate: &Gate) -> &Share {
        self.share.get_or_init(|| {
            let mut share = Share::default();
            for node in gate.nodes().filter(|node| self.has(node)) {
                let record = &node.record;
                *share.clusters.entry(record.id.cluster.clone()).or_default() += 1;
                share.rollouts.extend(record.runs.keys().chain(record.history.iter().map(|it| &it.rollout)));
                for pool in &node.pools {
                    let counts = share.pools.entry(pool.clone()).or_default();
                    counts.nodes += 1;
                    counts.unavailable += usize::from(node.is_down());
                }
            }
            share
        })
    }
}

impl Principal {
    pub fn over_fleet(name: String) -> Self {
        Self { name, scope: None }
    }

    /// Joins the scopes of the grants that include the role. There is no principal if none does.
    pub fn with_role(name: String, grants: &[Grant], role: Role) -> Option<Self> {
        let grants = Vec::from_iter(grants.iter().filter(|grant| grant.role.includes(role)));
        let scope = grants.iter().all(|grant| grant.is_scoped()).then(|| Scope {
            clusters: grants.iter().flat_map(|grant| grant.clusters.iter().flatten()).cloned().collect(),
            pools: grants.iter().flat_map(|grant| grant.pools.iter().flatten()).cloned().collect(),
            ..Scope::default()
        });
        (!grants.is_empty()).then_some(Self { name, scope })
    }

    pub fn is_scoped(&self) -> bool {
        self.scope.is_some()
    }

    fn holds(&self, test: impl FnOnce(&Scope) -> bool) -> bool {
        self.scope.as_ref().is_none_or(test)
    }

    /// The refusal reads the same whether or not the thing exists.
    pub fn check(&self, is_covered: bool, what: impl Display) -> Result<(), Refusal> {
        let error = || format!("{what} is outside the scope of \"{}\"", self.name);
        let hint = "`sluice context show` says what your roles cover.";
        if is_covered { Ok(()) } else { Err(Refusal::new(RefusalKind::Forbidden, error(), hint)) }
    }

    pub fn share(&self, gate: &Gate) -> Option<&Share> {
        self.scope.as_ref().map(|scope| scope.share(gate))
    }

    /// Such a cluster is in scope with every node that it will ever have.
    pub fn names_cluster(&self, cluster: &ClusterName) -> bool {
        self.holds(|scope| scope.names_cluster(cluster))
    }

    pub fn covers_node(&self, gate: &Gate, id: &NodeId) -> bool {
        self.holds(|scope| {
            gate.node(id).map_or_else(|_| scope.names_cluster(&id.cluster), |it| scope.has(it))
        })
    }

    /// A scope of pools covers a cluster only if it has all of the cluster's Nodes, so each must have an agent.
    pub fn covers_cluster(&self, gate: &Gate, cluster: &ClusterName) -> bool {
        self.holds(|scope| {
            scope.names_cluster(cluster)
                || (scope.share(gate).clusters.get(cluster) == Some(&gate.cluster(cluster).count())
                    && gate.nodes_without_agent(cluster).is_empty())
        })
    }

    /// With no cluster given, a setting spans the fleet.
    pub fn covers_setting(&self, gate: &Gate, cluster: Option<&ClusterName>) -> bool {
        cluster.map_or(!self.is_scoped(), |cluster| self.covers_cluster(gate, cluster))
    }

    pub fn covers_pool(&self, gate: &Gate, name: &PoolName) -> bool {
        self.holds(|scope| {
            scope.pools.contains(name)
                || gate.pool(name).is_ok_and(|pool| match &pool.cluster {
                    Some(cluster) => self.covers_cluster(gate, cluster),
                    None => scope
                        .share(gate)
                        .pools
                        .get(name)
                        .is_some_and(|it| it.nodes == gate.pool_view(pool).nodes),
                })
        })
    }

    pub fn check_pool(&self, gate: &Gate, name: &PoolName) -> Result<(), Refusal> {
        self.check(self.covers_pool(gate, name), format_args!("pool \"{name}\", or a node of it,"))
    }

    /// Says whether the rollout can touch nothing outside the scope. It must be open, as it then knows its nodes.
    pub fn covers_rollout(&self, gate: &Gate, rollout: &Rollout) -> bool {
        self.holds(|scope| {
            rollout.end.is_none()
                && self.sees_rollout(gate, rollout)
                && rollout.claim.clusters.iter().all(|cluster| self.covers_cluster(gate, cluster))
                && gate.members(rollout.id).all(|(node, _)| scope.has(node))
        })
    }

    pub fn sees_cluster(&self, gate: &Gate, cluster: &ClusterName) -> bool {
        self.holds(|scope| scope.names_cluster(cluster) || scope.share(gate).clusters.contains_key(cluster))
    }

    pub fn sees_pool(&self, gate: &Gate, name: &PoolName) -> bool {
        self.holds(|scope| scope.share(gate).pools.contains_key(name)) || self.covers_pool(gate, name)
    }

    pub fn sees_rollout(&self, gate: &Gate, rollout: &Rollout) -> bool {
        self.holds(|scope| {
            rollout.started_by == self.name
                || scope.share(gate).rollouts.contains(&rollout.id)
                || rollout.pools.iter().any(|pool| scope.pools.contains(pool))
                || rollout.claim.clusters.iter().any(|cluster| scope.names_cluster(cluster))
        })
    }
}
