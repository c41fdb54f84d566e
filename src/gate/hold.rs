//! A hold is the reason why a step may not start.

use std::time::Duration;

use jiff::Timestamp;
use sluice_api::name::{ClusterName, NodeId, PoolName};

/// Each variant is one of the gate's rules. A status lists the holds in this order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    /// The store has been restored, and some nodes have not said what they are doing.
    Restored,
    Halted,
    RolloutPaused,
    /// A task of the coordinator's comes first.
    Task,
    Paused(PoolName),
    Approval(PoolName),
    EarlierPool,
    /// This hold and the next name the earlier pool, and the time at which that pool stops holding this one.
    Staggered(PoolName, Timestamp),
    Soaking(PoolName, Timestamp),
    /// More of this pool's changed nodes are not known to be healthy than its budget covers.
    HealthUnverified(PoolName),
    /// Other clusters have gone on past an earlier pool that this stalled one has yet to finish.
    Stalled,
    Canaries(PoolName),
    /// The step next fits a maintenance window at this time.
    Window(PoolName, Timestamp),
    /// No window is as long as the step needs.
    ShortWindows(PoolName, Duration),
    RestOfPool,
    NoSlot(PoolName),
    /// As many nodes are in the step as it allows.
    ConcurrencyLimit,
    Barrier,
    Settling(Timestamp),
    /// The rollout asked for a pause here.
    PauseDue,
    /// The cluster's API cannot be read, so the gate does not know which nodes are unavailable.
    ApiUnreachable(ClusterName),
    CannotDrain(ClusterName),
    Updating,
    GoesLast,
    TwoPools,
    /// The node's labels have moved it since the rollout fixed its pool, and the new pool holds it.
    Moved(Box<Hold>),
    ControlPlanePeer(NodeId),
}

/// A hold's scope says which other nodes it applies to.
#[derive(PartialEq)]
pub enum HoldScope {
    Queue,
    /// The hold applies to the nodes in the queue that share the node's cluster.
    Cluster,
    Node,
}

impl Hold {
    /// Says whether only an alarm, or a change to the held pool or to its nodes, can end the hold.
    pub fn is_lifted_by_own_pool(&self) -> bool {
        use Hold::*;
        matches!(self, Paused(_) | Approval(_) | Canaries(_) | Window(..) | ShortWindows(..) | NoSlot(_))
    }

    pub fn scope(&self) -> HoldScope {
        use Hold::*;
        match self {
            Restored | Halted | RolloutPaused | Task | Paused(_) | Approval(_) | EarlierPool
            | Staggered(..) | Soaking(..) | HealthUnverified(_) | Canaries(_) | Window(..)
            | ShortWindows(..) | NoSlot(_) | ConcurrencyLimit => HoldScope::Queue,
            Barrier | Settling(_) | RestOfPool | PauseDue | Stalled | ApiUnreachable(_) | CannotDrain(_) => {
                HoldScope::Cluster
            }
            Updating | GoesLast | TwoPools | Moved(_) | ControlPlanePeer(_) => HoldScope::Node,
        }
    }
}
