//! Tasks: work on a whole cluster or pool, which the coordinator does through the cluster's API.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::kinds::Job;
use crate::kinds::mtu::operator::InspectionResult;
use crate::name::{ClusterName, NodeName, PoolName, RolloutId};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub name: String,
    /// The gate carries it and never looks inside.
    pub job: Job,
    /// It disrupts this pool. With none, it is harmless.
    pub pool: Option<PoolName>,
    #[serde(with = "humantime_serde")]
    pub deadline: Duration,
    /// How much of a window must be left for a pool's task to go on.
    #[serde(with = "humantime_serde")]
    pub needs: Duration,
    /// In an undo: the forward task that this one answers. It is passed by unless that one began.
    pub undoes: Option<usize>,
}

/// A rollout's way through its tasks, which run one at a time.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskProgress {
    /// How many tasks of the present plan are finished.
    pub done: usize,
    /// The furthest forward task that ever began.
    pub reached: Option<usize>,
    /// Set while the next one may run. A pause or the end of a window takes it away again.
    pub running_since: Option<Timestamp>,
    pub last_ended_at: Option<Timestamp>,
    pub failure: Option<String>,
    /// What earlier tasks have found out, for later ones.
    #[serde(rename = "findings")]
    pub inspection: InspectionResult,
}

#[derive(Debug, Clone, PartialEq)]
pub enum TaskStatus {
    Waiting(String),
    Done(Option<InspectionResult>),
    Failed(String),
    /// The change cannot work on this node, and is to be undone.
    Rejected(NodeName, String),
}

/// A rollout's next task, as the coordinator is to carry it out.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskOrder {
    pub cluster: ClusterName,
    pub rollout: RolloutId,
    pub undoing: bool,
    pub position: usize,
    pub job: Job,
    pub inspection: InspectionResult,
    /// With none, the task is held, and whatever it has set going is to stop.
    pub running_since: Option<Timestamp>,
}
