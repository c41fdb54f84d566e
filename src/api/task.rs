//! A task is work on a whole cluster or pool, which the coordinator does through the cluster's API.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::kinds::Job;
use crate::kinds::mtu::operator::InspectionResult;
use crate::name::{ClusterName, NodeName, PoolName, RolloutId};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub name: String,
    /// The gate carries the job and never looks inside.
    pub job: Job,
    /// The task disrupts this pool. A task with no pool is harmless.
    pub pool: Option<PoolName>,
    #[serde(with = "humantime_serde")]
    pub deadline: Duration,
    /// This much of a maintenance window must be left for a pool's task to go on.
    #[serde(with = "humantime_serde")]
    pub needs: Duration,
    /// A task of an undo reverses the forward task at this position, and is passed by unless that one began.
    pub undoes: Option<usize>,
}

/// A rollout's tasks run one at a time, and this records how far they have got.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct TaskProgress {
    /// This many tasks of the present plan are finished.
    pub done: usize,
    /// This is the furthest forward task that ever began.
    pub reached: Option<usize>,
    /// This is set while the next task may run. A pause or the end of a window clears it again.
    pub running_since: Option<Timestamp>,
    pub last_ended_at: Option<Timestamp>,
    pub failure: Option<String>,
    /// Later tasks use what the inspection has found.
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

/// A task order tells the coordinator to carry out a rollout's next task.
#[derive(Debug, Clone, PartialEq)]
pub struct TaskOrder {
    pub cluster: ClusterName,
    pub rollout: RolloutId,
    pub undoing: bool,
    pub position: usize,
    pub job: Job,
    pub inspection: InspectionResult,
    /// If this is not set, the task is held, and whatever it has set going has to stop.
    pub running_since: Option<Timestamp>,
}
