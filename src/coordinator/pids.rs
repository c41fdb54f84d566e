//! Keeps kubelet configs, and starts the rollouts that bring nodes to them.

use sluice_api::admin::ChangeReply;
use sluice_api::apply::UndoneConfig;
use sluice_api::kinds::pids::request::{ConfigVerb, CoveredNode, KubeletConfigRequest, KubeletConfigView};
use sluice_api::kinds::pids::{KubeletConfig, PidLimit, PidsChange, PidsFacts};
use sluice_api::name::{ClusterName, ConfigName, PoolName, RolloutId};
use sluice_api::refusal::{Refusal, RefusalKind, some_of};
use sluice_api::rollout::Rollout;
use sluice_gate::Node;
use sluice_planners::pids::configs::Configs;
use sluice_planners::pids::plan;

use crate::changes::Origin;
use crate::state::State;
use crate::store::{Record, Write};

fn scope(cluster: Option<&ClusterName>) -> String {
    cluster.map_or("the fleet as a whole".into(), |cluster| format!("cluster \"{cluster}\""))
}

impl State {
    /// The name may be left out where the cluster has only one config.
    pub fn find_kubelet_config(
        &self,
        cluster: Option<&ClusterName>,
        name: Option<&ConfigName>,
    ) -> Result<&KubeletConfig, Refusal> {
        let all = self.kubelet_configs.of(cluster);
        match (name, cluster) {
            (Some(name), _) => all.get(name),
            (None, None) => {
                let hint = "Give --cluster, or the --name of a config that spans clusters.";
                return Err(Refusal::invalid("no config was chosen", hint));
            }
            (None, _) if all.len() > 1 => {
                let error = format!("{} has several configs: {}", scope(cluster), some_of(all.keys()));
                return Err(Refusal::invalid(error, "Choose one with --name."));
            }
            (None, _) => all.values().next(),
        }
        .ok_or_else(|| {
            let which = name.map(|name| format!(" called \"{name}\"")).unwrap_or_default();
            let hint = "`sluice kubeletconfig list` shows those that exist, and `create` makes one.";
            Refusal::new(
                RefusalKind::NotFound,
                format!("{} has no kubelet config{which}", scope(cluster)),
                hint,
            )
        })
    }

    /// The config's name, and what it is to become.
    fn edited_config(
        &self,
        request: &KubeletConfigRequest,
    ) -> Result<(ConfigName, Option<KubeletConfig>), Refusal> {
        let cluster = request.cluster.as_ref();
        let pools =
            request.pools.as_ref().map(|pools| self.gate.resolve_pools(cluster, pools)).transpose()?;
        let config = match (request.verb, request.pod_pids_limit) {
            (ConfigVerb::Delete, _) => {
                return Ok((self.find_kubelet_config(cluster, request.name.as_ref())?.name.clone(), None));
            }
            (ConfigVerb::Create, None) => {
                return Err(Refusal::invalid("no limit was given", "Give --pod-pids-limit."));
            }
            (ConfigVerb::Create, Some(pod_pids_limit)) => {
                let pools = pools.unwrap_or_default();
                let name = request.name.clone().unwrap_or_else(|| ConfigName::after(pools.first()));
                if let Some(other) = self.kubelet_configs.of(cluster).get(&name) {
                    return Err(Refusal::conflict(
                        format!("{} already has the config \"{name}\"", scope(cluster)),
                        format!("Change it with `sluice kubeletconfig edit {}`.", other.flags()),
                    ));
                }
                KubeletConfig { cluster: cluster.cloned(), name, pod_pids_limit, pools }
            }
            (ConfigVerb::Edit, limit) => {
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
        if cluster.is_none() && config.pools.is_empty() {
            return Err(Refusal::invalid("no nodes were chosen", "Give --cluster, --pools or both."));
        }
        self.kubelet_configs.check_overlap(&config)?;
        Ok((config.name.clone(), Some(config)))
    }

    /// The change, the configs that bear on its nodes as they would then be, and its config's name.
    fn pids_change(
        &self,
        request: &KubeletConfigRequest,
    ) -> Result<(PidsChange, Configs, ConfigName), Refusal> {
        let (name, config) = self.edited_config(request)?;
        let (limit, mut after) = (
            config.as_ref().map(|config| config.pod_pids_limit),
            self.kubelet_configs.around(request.cluster.as_ref()),
        );
        let previous = after.set(request.cluster.as_ref(), &name, config);
        Ok((
            PidsChange { cluster: request.cluster.clone(), limit, config: Some(name.clone()), previous },
            after,
            name,
        ))
    }

    /// The nodes that the request would claim.
    pub fn pids_scope(&self, request: &KubeletConfigRequest) -> Result<Vec<&Node>, Refusal> {
        let (change, after, _) = self.pids_change(request)?;
        Ok(plan::scope(&self.gate, &change, [&self.kubelet_configs, &after]))
    }

    /// A rollout that has to end before the request can be made.
    pub fn pids_rival(&self, request: &KubeletConfigRequest) -> Result<Option<RolloutId>, Refusal> {
        let mut runs =
            self.pids_scope(request)?.into_iter().flat_map(|node| node.record.runs.keys().copied());
        Ok(runs.find(|id| self.gate.rollout(*id).is_ok_and(|it| it.claim.resource == plan::RESOURCE)))
    }

    pub fn change_kubelet_config(
        &mut self,
        request: &KubeletConfigRequest,
        by: &str,
    ) -> Result<ChangeReply<KubeletConfigRequest>, Refusal> {
        self.find_host()?;
        let (cluster, options) = (request.cluster.as_ref(), &request.options);
        let (change, after, name) = self.pids_change(request)?;
        let configs = [&self.kubelet_configs, &after];
        let (mut proposal, mut plan) =
            plan::plan(&self.gate, change, configs, options, self.config.step_deadline, by)?;
        plan.config = after.of(cluster).get(&name).cloned();
        if let Some(proposal) = &mut proposal {
            plan.warnings.extend(self.pace(proposal, options.pacing, Origin { by, name: None })?);
        }
        if options.dry_run {
            return Ok(ChangeReply { plan, rollout: None });
        }
        let (first_write, stored) =
            (self.writes.len(), self.set_kubelet_config(cluster, &name, plan.config.clone()));
        let rollout = proposal.map(|proposal| self.start(proposal)).transpose()?;
        // A config that outlived its rollout in a crash would reach every node unpaced, by catch-ups.
        stored.insert_with::<Rollout>(&mut self.writes, first_write);
        let path = KubeletConfig::path(cluster, &name);
        self.writes.extend(self.undone_configs.remove(&path).map(|_| Write::delete::<UndoneConfig>(&path)));
        Ok(ChangeReply { plan, rollout })
    }

    pub fn set_kubelet_config(
        &mut self,
        cluster: Option<&ClusterName>,
        name: &ConfigName,
        config: Option<KubeletConfig>,
    ) -> Write {
        let deletion = Write::delete::<KubeletConfig>(&KubeletConfig::path(cluster, name));
        let write = config.as_ref().map_or(deletion, Write::put);
        self.kubelet_configs.set(cluster, name, config);
        write
    }

    /// Puts back what an undone change replaced, and notes what it was, so that no file applies it again.
    pub fn undo_kubelet_config(&mut self, change: &PidsChange) {
        let (cluster, Some(name)) = (change.cluster.as_ref(), &change.config) else { return };
        let tried =
            self.kubelet_configs.of(cluster).get(name).filter(|it| Some(*it) != change.previous.as_ref());
        if let Some(tried) = tried.cloned().map(UndoneConfig) {
            self.writes.push(Write::put(&tried));
            self.undone_configs.insert(tried.key(), tried);
        }
        let write = self.set_kubelet_config(cluster, name, change.previous.clone());
        self.writes.push(write);
    }

    /// A pool that went away would take its limit off running pods unasked.
    pub fn check_no_config_names(&self, is_leaving: impl Fn(&PoolName) -> bool) -> Result<(), Refusal> {
        for config in self.kubelet_configs.all() {
            if let Some(pool) = config.pools.iter().find(|pool| is_leaving(pool)) {
                return Err(Refusal::conflict(
                    format!("pool \"{pool}\" has its pod PID limit from the config \"{}\"", config.name),
                    format!(
                        "Give that other pools, or run `sluice kubeletconfig delete {}`.",
                        config.flags()
                    ),
                ));
            }
        }
        Ok(())
    }

    pub fn covered_by(&self, config: &KubeletConfig) -> Vec<&Node> {
        self.gate.nodes().filter(|node| self.kubelet_configs.covering(node) == Some(config)).collect()
    }

    pub fn kubelet_config_view(&self, config: &KubeletConfig) -> KubeletConfigView {
        let covered = self.covered_by(config);
        let node = |node: &&Node| CoveredNode {
            cluster: config.cluster.is_none().then(|| node.record.id.cluster.clone()),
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

    pub fn pids_drift(&self, node: &Node, facts: &PidsFacts) -> Option<String> {
        match facts.withdrawn {
            true => Some("its kubelet would not start with the pod PID limit".into()),
            false => (facts.wanted != self.kubelet_configs.wanted(node))
                .then(|| "it no longer has the pod PID limit".into()),
        }
    }

    pub fn pids_problem(&self, node: &Node) -> Option<String> {
        let facts = &node.record.facts.as_ref()?.pids;
        let wanted = self.kubelet_configs.wanted(node);
        if facts.withdrawn {
            return Some(
                "its kubelet would not start with the pod PID limit, and has its old configuration back"
                    .into(),
            );
        }
        (!facts.is_at(wanted) && node.record.runs.is_empty()).then(|| {
            let why = match node.record.is_ahead_in(plan::RESOURCE) {
                true => "it keeps what a change that the store does not hold gave it, until a `kubeletconfig` change covers it",
                false => facts.problem.as_deref().or(facts.failure.as_deref()).unwrap_or("see its last rollout"),
            };
            format!("it does not have the pod PID limit that its config asks for: {why}")
        })
    }
}
