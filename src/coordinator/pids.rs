//! Keeps kubelet configs, and starts the rollouts that bring nodes to them.

use super::state::State;
use super::store::Write;
use crate::gate::Node;
use crate::model::api::{
    CoveredNode, KubeletConfigPlan, KubeletConfigReply, KubeletConfigRequest, KubeletConfigView,
    RolloutOptions, Verb,
};
use crate::model::name::{ClusterName, ConfigName, PoolName};
use crate::model::pids::{KubeletConfig, PidLimit, PidsChange};
use crate::model::refusal::{Refusal, RefusalKind, some_of};
use crate::pids::plan::{self, Configs};

static NONE: Configs = Configs::new();

impl State {
    pub fn kubelet_configs(&self, cluster: &ClusterName) -> &Configs {
        self.kubelet_configs.get(cluster).unwrap_or(&NONE)
    }

    /// The name may be left out where the cluster has only one config.
    pub fn find_kubelet_config(
        &self,
        cluster: &ClusterName,
        name: Option<&ConfigName>,
    ) -> Result<&KubeletConfig, Refusal> {
        let all = self.kubelet_configs(cluster);
        match name {
            Some(name) => all.get(name),
            None if all.len() > 1 => {
                let error = format!("cluster \"{cluster}\" has several configs: {}", some_of(all.keys()));
                return Err(Refusal::invalid(error, "Choose one with --name."));
            }
            None => all.values().next(),
        }
        .ok_or_else(|| {
            let which = name.map(|name| format!(" called \"{name}\"")).unwrap_or_default();
            let hint = "`sluice kubeletconfig list` shows those that exist, and `create` makes one.";
            Refusal::new(
                RefusalKind::NotFound,
                format!("cluster \"{cluster}\" has no kubelet config{which}"),
                hint,
            )
        })
    }

    /// The config's name, and what it is to become.
    fn edited_config(
        &self,
        request: &KubeletConfigRequest,
    ) -> Result<(ConfigName, Option<KubeletConfig>), Refusal> {
        let cluster = &request.cluster;
        let pools =
            request.pools.as_ref().map(|pools| self.gate.resolve_pools(cluster, pools)).transpose()?;
        let config = match (request.verb, request.pod_pids_limit) {
            (Verb::Delete, _) => {
                return Ok((self.find_kubelet_config(cluster, request.name.as_ref())?.name.clone(), None));
            }
            (Verb::Create, None) => {
                return Err(Refusal::invalid("no limit was given", "Give --pod-pids-limit."));
            }
            (Verb::Create, Some(pod_pids_limit)) => {
                let pools = pools.unwrap_or_default();
                let name = request.name.clone().unwrap_or_else(|| ConfigName::after(pools.first()));
                if self.kubelet_configs(cluster).contains_key(&name) {
                    return Err(Refusal::conflict(
                        format!("cluster \"{cluster}\" already has the config \"{name}\""),
                        format!(
                            "Change it with `sluice kubeletconfig edit --cluster {cluster} --name {name}`."
                        ),
                    ));
                }
                KubeletConfig { cluster: cluster.clone(), name, pod_pids_limit, pools }
            }
            (Verb::Edit, limit) => {
                let old = self.find_kubelet_config(cluster, request.name.as_ref())?.clone();
                KubeletConfig {
                    pod_pids_limit: limit.unwrap_or(old.pod_pids_limit),
                    pools: pools.unwrap_or(old.pools),
                    ..old
                }
            }
        };
        if let Some(limit) =
            request.pod_pids_limit.filter(|limit| *limit > PidLimit::USUAL_MAX && !request.allow_high_limit)
        {
            return Err(Refusal::invalid(
                format!("a pod PID limit of {limit} is above the usual maximum of {}", PidLimit::USUAL_MAX),
                "A few such pods can use up a node's PIDs. If that is acceptable, add --allow-high-limit.",
            ));
        }
        plan::check_overlap(self.kubelet_configs(cluster), &config)?;
        Ok((config.name.clone(), Some(config)))
    }

    pub fn change_kubelet_config(
        &mut self,
        request: &KubeletConfigRequest,
        by: &str,
    ) -> Result<KubeletConfigReply, Refusal> {
        self.find_host()?;
        let (cluster, options): (_, &RolloutOptions) = (&request.cluster, &request.options);
        let (name, config) = self.edited_config(request)?;
        let (before, mut after) = (self.kubelet_configs(cluster), self.kubelet_configs(cluster).clone());
        let previous = after.remove(&name);
        after.extend(config.clone().map(|config| (name.clone(), config)));
        let limit = config.as_ref().map(|config| config.pod_pids_limit);
        let change = PidsChange { cluster: cluster.clone(), limit, config: Some(name.clone()), previous };
        let (proposal, plan) =
            plan::plan(&self.gate, change, [before, &after], options, self.config.step_deadline, by)?;

        let mut reply =
            KubeletConfigReply { plan: KubeletConfigPlan { config: config.clone(), ..plan }, rollout: None };
        if !options.dry_run {
            // The config goes first: if the rollout is lost in a crash, its nodes still catch up.
            self.put_kubelet_config(cluster, &name, config);
            if let Some(proposal) = proposal {
                reply.rollout = Some(self.start(proposal)?);
            }
        }
        Ok(reply)
    }

    pub fn put_kubelet_config(
        &mut self,
        cluster: &ClusterName,
        name: &ConfigName,
        config: Option<KubeletConfig>,
    ) {
        let configs = self.kubelet_configs.entry(cluster.clone()).or_default();
        configs.remove(name);
        self.writes.push(
            config.as_ref().map_or(Write::delete::<KubeletConfig>(&format!("{cluster}/{name}")), Write::put),
        );
        configs.extend(config.map(|config| (name.clone(), config)));
    }

    /// A pool that went away would take its limit off running pods unasked.
    pub fn check_no_config_names(&self, is_leaving: impl Fn(&PoolName) -> bool) -> Result<(), Refusal> {
        for KubeletConfig { cluster, name, pools, .. } in
            self.kubelet_configs.values().flat_map(Configs::values)
        {
            if let Some(pool) = pools.iter().find(|pool| is_leaving(pool)) {
                return Err(Refusal::conflict(
                    format!("pool \"{pool}\" has its pod PID limit from the config \"{name}\""),
                    format!(
                        "Give that other pools, or run `sluice kubeletconfig delete --cluster {cluster} --name {name}`."
                    ),
                ));
            }
        }
        Ok(())
    }

    pub fn kubelet_config_view(&self, config: &KubeletConfig) -> KubeletConfigView {
        let all = self.kubelet_configs(&config.cluster);
        let covered: Vec<&Node> = self
            .gate
            .cluster(&config.cluster)
            .filter(|node| plan::covering(all, node) == Some(config))
            .collect();
        let node = |node: &&Node| CoveredNode {
            node: node.record.id.name.clone(),
            pool: node.pool().cloned(),
            pids: node.record.facts.as_ref().map(|facts| facts.pids.clone()).unwrap_or_default(),
        };
        KubeletConfigView {
            config: config.clone(),
            nodes: covered.iter().map(node).collect(),
            conflicts: plan::conflicts(&self.gate, &covered),
        }
    }

    pub fn pids_problem(&self, node: &Node) -> Option<String> {
        let facts = &node.record.facts.as_ref()?.pids;
        let wanted = plan::wanted(self.kubelet_configs(&node.record.id.cluster), node);
        if facts.withdrawn {
            return Some(
                "its kubelet would not start with the pod PID limit, and has its old configuration back"
                    .into(),
            );
        }
        (facts.wanted != wanted && node.record.runs.is_empty()).then(|| {
            let why = facts.problem.as_deref().unwrap_or("see its last rollout");
            format!("it does not have the pod PID limit that its config asks for: {why}")
        })
    }
}
