//! Starts MTU rollouts, and keeps the settings that they leave.

use std::sync::Arc;

use sluice_api::admin::ChangeReply;
use sluice_api::kinds::Facts;
use sluice_api::kinds::mtu::request::MtuRequest;
use sluice_api::kinds::mtu::{Mtu, MtuChange, MtuSetting, PerNetwork, describe};
use sluice_api::name::ClusterName;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::rollout::Rollout;
use sluice_gate::Node;
use sluice_planners::mtu::{plan, settings};

use crate::changes::Origin;
use crate::state::State;
use crate::store::Write;

impl State {
    pub fn set_mtu(
        &mut self,
        request: &MtuRequest,
        readings: &plan::Readings,
        origin: Origin,
    ) -> Result<ChangeReply<MtuRequest>, Refusal> {
        self.find_host()?;
        let plan::Plan { mut proposal, settled, mut view } =
            plan::plan(&self.gate, request, readings, self.config.mtu_timing(), origin.by)?;
        if let Some(proposal) = &mut proposal {
            view.warnings.extend(self.pace(proposal, request.pacing, origin)?);
        }
        if request.dry_run {
            return Ok(ChangeReply { plan: view, rollout: None });
        }
        let rollout = proposal.map(|proposal| self.start(proposal)).transpose()?;
        // Their nodes got here by other means. An older setting must not pull them back.
        for cluster in settled {
            if self.mtu_settings.contains_key(&cluster) || self.is_mtu_in_doubt(&cluster) {
                self.extend_mtu_setting(&cluster, plan::targets(request));
                self.reconcile_cluster(&cluster)?;
            }
        }
        Ok(ChangeReply { plan: view, rollout })
    }

    pub fn unset_mtu(&mut self, cluster: &ClusterName) -> Result<MtuSetting, Refusal> {
        let setting = self.mtu_settings.remove(cluster).ok_or_else(|| {
            let error = format!("cluster \"{cluster}\" has no MTU setting");
            Refusal::new(RefusalKind::NotFound, error, "`sluice mtu list` shows those that exist.")
        })?;
        self.writes.push(Write::delete::<MtuSetting>(cluster));
        self.gate.cluster(cluster).for_each(|node| self.sessions.wake(&node.record.id));
        Ok(setting)
    }

    /// Once MachineConfigs have begun to decide the MTU, no live catch-up may.
    pub fn drop_mtu_setting(&mut self, rollout: &Rollout) {
        let has_begun = rollout.undo.is_none() && rollout.end.is_none() && rollout.tasks.reached > Some(0);
        for cluster in rollout.claim.clusters.iter().filter(|_| has_begun) {
            // Having none is just as good.
            drop(self.unset_mtu(cluster));
        }
    }

    pub fn must_forget_mtu(&self, node: &Node) -> bool {
        let cluster = &node.record.id.cluster;
        settings::must_forget(&self.gate, node, self.mtu_settings.get(cluster))
            && !self.is_mtu_in_doubt(cluster)
    }

    pub fn has_drifted(&self, node: &Node) -> bool {
        let (facts, setting) = (node.record.facts.as_ref(), self.mtu_settings.get(&node.record.id.cluster));
        let is_off = |(facts, setting): (&Arc<Facts>, &MtuSetting)| {
            facts.network.problem.is_none() && !facts.network.settled_at(&setting.mtu)
        };
        node.record.runs.is_empty() && facts.zip(setting).is_some_and(is_off)
    }

    pub fn leave_mtu_setting(&mut self, rollout: &Rollout, change: &MtuChange) {
        for cluster in &rollout.claim.clusters {
            if let Some(setting) = settings::left_by(rollout, change, cluster, self.mtu_settings.get(cluster))
            {
                self.put_mtu_setting(setting);
            }
        }
    }

    /// For sizes that the cluster's nodes have reached by no rollout that this store holds.
    pub fn extend_mtu_setting(&mut self, cluster: &ClusterName, sizes: PerNetwork<Mtu>) {
        let old = self.mtu_settings.get(cluster);
        let none = MtuSetting { cluster: cluster.clone(), mtu: PerNetwork::new(), rollout: 0, force: false };
        let mut setting = old.cloned().unwrap_or(none);
        setting.mtu.extend(sizes);
        if old != Some(&setting) {
            self.put_mtu_setting(setting);
        }
    }

    fn put_mtu_setting(&mut self, setting: MtuSetting) {
        self.writes.push(Write::put(&setting));
        self.mtu_settings.insert(setting.cluster.clone(), setting);
    }

    pub fn mtu_problem(&self, node: &Node) -> Option<String> {
        let network = &node.record.facts.as_ref()?.network;
        if let Some(problem) = &network.problem {
            return Some(format!("its MTU cannot be changed: {problem}"));
        }
        let setting = self.mtu_settings.get(&node.record.id.cluster)?;
        self.has_drifted(node).then(|| {
            format!(
                "it is not at its cluster's MTU ({}); `sluice mtu set` brings it there",
                describe(&setting.mtu)
            )
        })
    }
}
