//! A node in the gate is its stored record, together with what is known of it only in memory.

use std::collections::BTreeMap;
use std::fmt;

use sluice_api::cluster::Unavailable;
use sluice_api::name::{PoolName, RolloutId};
use sluice_api::node::{NodeRecord, Presence};

#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    pub record: NodeRecord,
    pub presence: Presence,
    pub is_resting: bool,
    /// The node's last report said that a step is running.
    pub(super) is_busy: bool,
    /// These pools select the node. With more than one, it gets no orders.
    pub pools: Vec<PoolName>,
    /// This is what the cluster's API last showed.
    pub unavailable: Option<Unavailable>,
    /// The cluster's API has shown the node Ready in this boot, and not NotReady since.
    pub(super) ready_in: Option<String>,
    /// The node's cluster has been added, and its API cannot be read.
    pub(super) is_unobserved: bool,
    /// The cluster's API has no Node of this name.
    pub(super) is_deleted: bool,
    pub drain_obstacle: Option<String>,
    pub(super) run_status: BTreeMap<RolloutId, RunStatus>,
}

/// This part of a node's run is never stored.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct RunStatus {
    pub(super) drift: Option<String>,
    /// The pool's soak has run its time, and the node has yet to show that it is still there.
    pub(super) owes_report: bool,
    pub(super) is_stalled: bool,
}

impl Node {
    pub fn pool(&self) -> Option<&PoolName> {
        match self.pools.as_slice() {
            [only] => Some(only),
            _ => None,
        }
    }

    pub fn drift(&self, rollout: RolloutId) -> Option<&String> {
        self.run_status.get(&rollout)?.drift.as_ref()
    }

    pub(super) fn owes_report(&self, rollout: RolloutId) -> bool {
        self.run_status.get(&rollout).is_some_and(|status| status.owes_report)
    }

    pub(super) fn is_stalled(&self, rollout: RolloutId) -> bool {
        self.run_status.get(&rollout).is_some_and(|status| status.is_stalled)
    }

    pub(super) fn is_in_disruptive_step(&self) -> bool {
        self.record.order.as_ref().is_some_and(|order| order.disruptive)
    }

    /// Says whether the node is a worker that has left its cluster. A lost member of the control plane still weakens
    /// etcd.
    pub fn is_gone(&self) -> bool {
        self.is_deleted && self.presence == Presence::Offline && !self.record.is_control_plane()
    }

    /// Says whether the node counts against `max_unavailable`. A node that is not heard from may be down.
    pub fn is_down(&self) -> bool {
        let holds_slot = self.record.runs.values().any(|run| run.holds_slot);
        if self.is_gone() {
            return holds_slot;
        }
        let skipped_by_name = self.record.skipped_by_name && !self.record.is_control_plane();
        ((self.presence != Presence::Online || self.unavailable.is_some()) && !skipped_by_name)
            || self.record.in_unknown_step
            // A running step counts even past its deadline, when a failure within the budget has given the slot back.
            || (self.is_busy && self.is_in_disruptive_step())
            || self.record.drain.is_some()
            || holds_slot
    }

    pub(super) fn health_concern(&self, rollout: RolloutId) -> Option<HealthConcern<'_>> {
        match (self.presence, self.drift(rollout)) {
            (Presence::Offline, _) => Some(HealthConcern::Offline),
            (_, Some(how)) => Some(HealthConcern::Drifted(how)),
            _ if self.unavailable == Some(Unavailable::NotReady) => Some(HealthConcern::NotReady),
            (Presence::Unknown, _) => Some(HealthConcern::AwaitingReport),
            _ if self.owes_report(rollout) => Some(HealthConcern::AwaitingReport),
            _ => self.is_unobserved.then_some(HealthConcern::Unobserved),
        }
    }
}

/// A concern is the reason why a changed node is not known to be healthy.
pub enum HealthConcern<'a> {
    Offline,
    Drifted(&'a str),
    NotReady,
    AwaitingReport,
    Unobserved,
}

impl fmt::Display for HealthConcern<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Offline => f.write_str("it went offline after the change"),
            Self::Drifted(how) => write!(f, "it drifted after the change: {how}"),
            Self::NotReady => f.write_str("it is NotReady after the change"),
            Self::AwaitingReport => f.write_str("it has yet to report"),
            Self::Unobserved => f.write_str("its cluster's API cannot be read"),
        }
    }
}
