//! The points at which each kind of change meets the coordinator. A new kind adds an arm to each.

use super::state::State;
use crate::gate::{Event, Node, Proposal};
use crate::model::api::RolloutView;
use crate::model::name::{ClusterName, NodeId};
use crate::model::protocol::Order;
use crate::model::refusal::Refusal;
use crate::model::rollout::{Action, Change, Rollout};
use crate::{mtu, pids};

impl State {
    pub fn start(&mut self, proposal: Proposal) -> Result<RolloutView, Refusal> {
        let id = self.gate.next_rollout_id();
        self.decide(Event::Start(proposal))?;
        Ok(self.gate.rollout_view(self.gate.rollout(id)?))
    }

    /// The order with the details that are known only when it is sent.
    pub fn brief(&self, node: &Node, stored: &Order) -> Order {
        let mut order = stored.clone();
        match &mut order.action {
            Action::Mtu(action) => action.peers = mtu::peers::peers(&self.gate, stored, node, action),
            Action::Pids(action) => {
                action.limit = pids::plan::wanted(self.kubelet_configs(&node.record.id.cluster), node)
            }
            Action::Upgrade(_) | Action::Unknown => (),
        }
        order
    }

    /// Called before the rollout's own record is written, since a rollout that has turned or ended does so only once.
    pub fn leave_settings(&mut self, rollout: &Rollout) {
        match &rollout.change {
            Change::Mtu(change) if rollout.end.is_some() => self.leave_mtu_setting(rollout, change),
            Change::Pids(change) if rollout.undo.is_some() && rollout.end.is_none() => {
                if let Some(name) = &change.config {
                    self.put_kubelet_config(&change.cluster, name, change.previous.clone());
                }
            }
            Change::Mtu(_) | Change::Pids(_) | Change::Upgrade(_) => (),
        }
    }

    /// The one-node rollouts that would bring a node to its settings, and that no other rollout stands in the way of.
    fn catch_ups(&self, node: &Node) -> Vec<Proposal> {
        let cluster = &node.record.id.cluster;
        let proposals = [
            mtu::settings::catch_up(node, self.mtu_settings.get(cluster), self.config.mtu_timing()),
            pids::plan::catch_up(&self.gate, node, self.kubelet_configs(cluster), self.config.step_deadline),
        ];
        proposals
            .into_iter()
            .flatten()
            .filter(|proposal| self.gate.check_claim(&proposal.claim, [node]).is_ok())
            .collect()
    }

    /// Only on a fresh report, so that a node that has just died gets none.
    pub fn catch_up(&mut self, id: &NodeId) -> Result<(), Refusal> {
        self.catch_ups(self.gate.node(id)?)
            .into_iter()
            .try_for_each(|proposal| self.decide(Event::Start(proposal)))
    }

    /// Asks for that report from the cluster's nodes that are behind.
    pub fn call_on_laggards(&mut self, cluster: &ClusterName) {
        let behind = self.gate.cluster(cluster).filter(|node| !self.catch_ups(node).is_empty());
        let behind: Vec<NodeId> = behind.map(|node| node.record.id.clone()).collect();
        behind.iter().for_each(|node| self.sessions.call_on(node));
    }
}
