//! The agenda lists the rollouts, and their clusters, that are worth another look.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use sluice_api::name::{ClusterName, PoolName, RolloutId};

use crate::hold::Hold;

#[derive(Debug, Clone, Default)]
pub struct Agenda {
    pub due: BTreeSet<RolloutId>,
    /// Rollouts wait for a slot by pool, and by whether the node that waits is counted as unavailable already.
    pub slot_waiters: BTreeMap<(PoolName, bool), BTreeSet<RolloutId>>,
    pub alarms: BTreeSet<(Timestamp, RolloutId, Option<ClusterName>)>,
    /// These clusters may have stalled or recovered. `None` stands for all of the rollout's.
    pub changed_clusters: BTreeMap<RolloutId, BTreeSet<Option<ClusterName>>>,
}

impl Agenda {
    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(at, ..)| *at)
    }

    pub fn set_alarm(&mut self, at: Timestamp, rollout: RolloutId) {
        self.alarms.insert((at, rollout, None));
    }

    pub fn set_cluster_alarm(&mut self, at: Timestamp, rollout: RolloutId, cluster: &ClusterName) {
        self.alarms.insert((at, rollout, Some(cluster.clone())));
    }

    /// Notes what will end the hold, where no change to the rollout's own nodes or to a pool would.
    pub fn wake_when_lifted(
        &mut self,
        hold: &Hold,
        rollout: RolloutId,
        cluster: &ClusterName,
        is_down: bool,
    ) {
        match hold {
            Hold::Moved(hold) => self.wake_when_lifted(hold, rollout, cluster, is_down),
            Hold::NoSlot(pool) => {
                self.slot_waiters.entry((pool.clone(), is_down)).or_default().insert(rollout);
            }
            // A queue that waits for its turn stays awake, so it needs only another look at its rollout.
            Hold::Settling(at) | Hold::Soaking(_, at) | Hold::Staggered(_, at) => {
                self.set_cluster_alarm(*at, rollout, cluster)
            }
            Hold::Window(_, at) => self.set_alarm(*at, rollout),
            _ => (),
        }
    }
}
