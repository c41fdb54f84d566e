//! Drains a node before a disruptive step. The gate records what is wanted, and the coordinator makes it so.

use sluice_api::name::{NodeId, RolloutId};
use sluice_api::node::DrainStage;
use sluice_api::pool::Pool;
use sluice_api::rollout::Step;

use crate::hold::Hold;
use crate::node::Node;
use crate::state::Gate;

impl Gate {
    /// Says whether the node has yet to be drained for the step.
    pub(super) fn must_drain(&self, node: &Node, rollout: RolloutId, step: &Step) -> Result<bool, Hold> {
        let is_asked = node.record.runs.get(&rollout).is_some_and(|run| {
            self.pools.get(&run.pool).is_some_and(|pool| pool.drain)
                || (step.drain_if_network_lost && run.loses_network)
        });
        if !step.disruptive || step.keeps_pods || !(step.drain || is_asked) {
            return Ok(false);
        }
        // If someone has lifted the cordon since, pods may be back.
        if node.record.drain.is_some() {
            return Ok(self.observed_node(&node.record.id).is_some_and(|seen| seen.schedulable));
        }
        let cluster = &node.record.id.cluster;
        let status = self.clusters.get(cluster).ok_or_else(|| Hold::CannotDrain(cluster.clone()))?;
        // A cluster of one has nowhere to move its pods to.
        Ok(status.problem.is_some() || status.seen.nodes.len() > 1)
    }

    /// Returns the pool whose options the node's drain obeys. A pool that its cluster no longer has gets the strict
    /// defaults.
    pub fn drain_pool(&self, id: &NodeId) -> Option<Pool> {
        let record = &self.nodes.get(id)?.record;
        let name = &record.runs.get(&record.drain.as_ref()?.rollout)?.pool;
        Some(self.pools.get(name).cloned().unwrap_or_else(|| Pool::new(name.clone())))
    }

    /// A node whose window closes during its drain gets its pods back, and is not left empty until the next.
    pub(super) fn lift_late_drains(&mut self, id: RolloutId) {
        let Some((rollout, tally)) = self.open(id) else { return };
        let verdicts = tally.draining.iter().filter_map(|((pool, position), nodes)| {
            Some((self.check_window(rollout, rollout.steps().nth(*position)?, pool, self.now), nodes))
        });
        let (mut late, mut last_starts) = (Vec::new(), Vec::new());
        for (verdict, nodes) in verdicts {
            match verdict {
                Ok(last_start) => last_starts.extend(last_start),
                Err(_) => late.extend(nodes.iter().cloned()),
            }
        }
        last_starts.into_iter().for_each(|at| self.agenda.set_alarm(at, id));
        for node in late {
            self.edit(&node, |node| {
                node.record.drain.iter_mut().for_each(|it| it.stage = DrainStage::Uncordoning)
            });
        }
    }

    /// News of a stage that has been overtaken is dropped.
    pub(super) fn note_drain(&mut self, id: &NodeId, stage: DrainStage, obstacle: Option<String>) {
        self.edit(id, |node| {
            let Some(drain) = node.record.drain.as_mut().filter(|drain| drain.stage == stage) else { return };
            match (&obstacle, stage) {
                (Some(_), _) => (),
                (None, DrainStage::Uncordoning) => node.record.drain = None,
                (None, _) => drain.stage = DrainStage::Drained,
            }
            node.drain_obstacle = obstacle;
        });
    }
}
