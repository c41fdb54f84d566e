//! Clusters that have been added: their records, and what the tasks that follow them need to know.

use std::collections::BTreeMap;

use sluice_api::admin::ClusterView;
use sluice_api::cluster::{ClusterRecord, Observation};
use sluice_api::name::{ClusterName, NodeId};
use sluice_api::node::{DrainStage, NodeRecord};
use sluice_api::protocol::{Order, Report, StepState};
use sluice_api::refusal::Refusal;
use sluice_api::rollout::Rollout;
use sluice_api::task::TaskOrder;
use sluice_gate::Event;
use sluice_openshift::node::Notice;
use tokio::sync::{mpsc, watch};

use crate::state::State;
use crate::store::Write;

/// From the engine to the cluster tasks. It carries only what is already durable.
#[derive(Clone, Default)]
pub struct Channels {
    pub clusters: watch::Sender<BTreeMap<ClusterName, ClusterRecord>>,
    pub drains: watch::Sender<BTreeMap<NodeId, DrainStage>>,
    pub task_orders: watch::Sender<BTreeMap<ClusterName, TaskOrder>>,
    /// Events are a courtesy, and are dropped when an API cannot keep up.
    pub notices: watch::Sender<BTreeMap<ClusterName, mpsc::Sender<Notice>>>,
}

#[derive(Clone, Default)]
pub struct Clusters {
    pub records: BTreeMap<ClusterName, ClusterRecord>,
    drains: BTreeMap<NodeId, DrainStage>,
    task_orders: BTreeMap<ClusterName, TaskOrder>,
    notices: Vec<(ClusterName, Notice)>,
    is_published: bool,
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

    /// Called with the record from before the report.
    pub fn note_report(&mut self, record: &NodeRecord, report: &Report) {
        let Some(Order { rollout, step, .. }) =
            record.order.as_ref().filter(|it| it.generation == report.generation)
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
                Notice { node: node.name.clone(), is_warning: reason == "StepFailed", reason, message };
            self.notices.push((node.cluster.clone(), notice));
        }
    }

    pub fn publish(&mut self, channels: &Channels) {
        if !std::mem::replace(&mut self.is_published, true) {
            channels.drains.send_replace(self.drains.clone());
            channels.task_orders.send_replace(self.task_orders.clone());
            channels.clusters.send_replace(self.records.clone());
        }
        // With no task listening, there is no API to tell.
        for (cluster, notice) in self.notices.drain(..) {
            drop(channels.notices.borrow().get(&cluster).map(|task| task.try_send(notice)));
        }
    }
}

impl State {
    /// Nothing is known of a cluster until its task has read it.
    pub fn load_clusters(&mut self, records: Vec<ClusterRecord>) -> Result<(), Refusal> {
        for node in self.gate.nodes() {
            self.clusters.note_drain(&node.record.id, node.record.drain.as_ref().map(|drain| drain.stage));
        }
        self.gate.rollouts().for_each(|rollout| self.clusters.note_task_order(rollout));
        for record in records {
            self.decide(Event::ClusterUnreachable(
                record.name.clone(),
                "the coordinator has only just started".into(),
            ))?;
            self.clusters.records.insert(record.name.clone(), record);
        }
        Ok(())
    }

    /// Adding a cluster again replaces its credentials.
    pub fn add_cluster(&mut self, record: ClusterRecord, seen: Observation) -> Result<(), Refusal> {
        self.writes.push(Write::put(&record));
        self.clusters.records.insert(record.name.clone(), record.clone());
        self.clusters.is_published = false;
        self.see_cluster(&record, Ok(seen))
    }

    /// News from a task whose record has been replaced or removed is dropped.
    pub fn see_cluster(
        &mut self,
        record: &ClusterRecord,
        seen: Result<Observation, String>,
    ) -> Result<(), Refusal> {
        let name = &record.name;
        if self.clusters.records.get(name) != Some(record) {
            return Ok(());
        }
        let status = self.gate.cluster_status(name);
        match seen {
            Ok(seen) if status.is_some_and(|status| status.problem.is_none() && status.seen == seen) => {
                Ok(())
            }
            Ok(seen) => {
                self.decide(Event::Observe(name.clone(), seen))?;
                self.call_on_laggards(Some(name));
                Ok(())
            }
            Err(problem) => {
                if status.is_none_or(|status| status.problem.as_ref() != Some(&problem)) {
                    tracing::warn!("cannot read the API of cluster {name}: {problem}");
                }
                self.decide(Event::ClusterUnreachable(name.clone(), problem))
            }
        }
    }

    pub fn remove_cluster(&mut self, name: &ClusterName) -> Result<ClusterView, Refusal> {
        let view = self.cluster_view(name)?;
        if let Some(node) = self.gate.cluster(name).find(|node| node.record.drain.is_some()) {
            return Err(Refusal::conflict(
                format!("node {} is drained, and only this cluster's API can uncordon it", node.record.id),
                "Let its rollout finish or abort it, or remove the node with `sluice node remove`.",
            ));
        }
        if let Some(id) = self.gate.claimant(name) {
            return Err(Refusal::conflict(
                format!("rollout {id} has work left in cluster \"{name}\", which only its API can do"),
                format!(
                    "Let it finish or abort it. If the cluster is gone for good: sluice rollout skip {id} {name}"
                ),
            ));
        }
        self.check_no_config_names(|pool| {
            self.gate.pool(pool).is_ok_and(|it| it.cluster.as_ref() == Some(name))
        })?;
        self.decide(Event::ForgetCluster(name.clone()))?;
        self.writes.push(Write::delete::<ClusterRecord>(name));
        self.clusters.records.remove(name);
        self.clusters.is_published = false;
        Ok(view)
    }

    pub fn cluster_view(&self, name: &ClusterName) -> Result<ClusterView, Refusal> {
        let (record, status) = self
            .clusters
            .records
            .get(name)
            .zip(self.gate.cluster_status(name))
            .ok_or_else(|| Refusal::unknown("cluster", name))?;
        Ok(ClusterView {
            name: name.clone(),
            connected: status.problem.is_none(),
            problem: status.problem.clone(),
            nodes: status.seen.nodes.len(),
            without_agent: self.gate.nodes_without_agent(name).into_iter().map(|id| id.name).collect(),
            pools: status.seen.pools.iter().map(|pool| pool.name.clone()).collect(),
            added_at: record.added_at,
            warnings: Vec::new(),
        })
    }
}
