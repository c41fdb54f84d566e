//! Holds the records of added clusters, and the work that their controllers are to do.

use std::collections::BTreeMap;

use sluice_api::cluster::ClusterRecord;
use sluice_api::name::{ClusterName, NodeId};
use sluice_api::node::{DrainStage, NodeRecord};
use sluice_api::protocol::{Order, Report, StepState};
use sluice_api::rollout::Rollout;
use sluice_api::task::TaskOrder;
use sluice_openshift::node::NodeEvent;
use tokio::sync::{mpsc, watch};

/// These channels lead from the engine to the clusters' controllers. They carry only what is already durable.
#[derive(Clone, Default)]
pub struct Channels {
    pub clusters: watch::Sender<BTreeMap<ClusterName, ClusterRecord>>,
    pub drains: watch::Sender<BTreeMap<NodeId, DrainStage>>,
    pub task_orders: watch::Sender<BTreeMap<ClusterName, TaskOrder>>,
    /// Events are a courtesy, and are dropped when an API cannot keep up.
    pub notices: watch::Sender<BTreeMap<ClusterName, mpsc::Sender<NodeEvent>>>,
}

#[derive(Clone, Default)]
pub struct Clusters {
    pub records: BTreeMap<ClusterName, ClusterRecord>,
    drains: BTreeMap<NodeId, DrainStage>,
    task_orders: BTreeMap<ClusterName, TaskOrder>,
    notices: Vec<(ClusterName, NodeEvent)>,
    pub is_published: bool,
}

impl Clusters {
    pub fn note_drain(&mut self, node: &NodeId, stage: Option<DrainStage>) {
        let before = match stage {
            Some(stage) => self.drains.insert(node.clone(), stage),
            None => self.drains.remove(node),
        };
        if before == stage {
            return;
        }
        self.is_published = false;
        match stage {
            Some(DrainStage::Evicting) => {
                self.notify(node, "Draining", "Sluice is draining the node for a disruptive step".into())
            }
            None => self.notify(node, "DrainEnded", "Sluice no longer holds the node drained".into()),
            Some(_) => (),
        }
    }

    pub fn note_task_order(&mut self, rollout: &Rollout) {
        let had =
            self.task_orders.extract_if(.., |_, task_order| task_order.rollout == rollout.id).count() > 0;
        let task_order = sluice_gate::task_order(rollout).filter(|_| rollout.end.is_none());
        self.is_published &= !had && task_order.is_none();
        self.task_orders.extend(task_order.map(|task_order| (task_order.cluster.clone(), task_order)));
    }

    /// Notes an Event for a step that the report ends. The `record` is the one from before the report.
    pub fn note_report(&mut self, record: &NodeRecord, report: &Report) {
        let Some(Order { rollout, step, .. }) =
            record.order.as_deref().filter(|it| it.generation == report.generation)
        else {
            return;
        };
        match &report.step {
            Some(StepState::Done) => self.notify(
                &record.id,
                "StepFinished",
                format!("Rollout {rollout}: finished step \"{step}\""),
            ),
            Some(StepState::Failed { reason } | StepState::Rejected { reason }) => {
                self.notify(
                    &record.id,
                    "StepFailed",
                    format!("Rollout {rollout}: step \"{step}\" failed: {reason}"),
                );
            }
            _ => (),
        }
    }

    fn notify(&mut self, node: &NodeId, reason: &'static str, message: String) {
        if self.records.contains_key(&node.cluster) {
            let notice =
                NodeEvent { node: node.name.clone(), is_warning: reason == "StepFailed", reason, message };
            self.notices.push((node.cluster.clone(), notice));
        }
    }

    pub fn publish(&mut self, channels: &Channels) {
        if !std::mem::replace(&mut self.is_published, true) {
            channels.drains.send_replace(self.drains.clone());
            channels.task_orders.send_replace(self.task_orders.clone());
            channels.clusters.send_replace(self.records.clone());
        }
        // With no controller listening, there is no API to tell.
        for (cluster, notice) in self.notices.drain(..) {
            drop(channels.notices.borrow().get(&cluster).map(|task| task.try_send(notice)));
        }
    }
}
