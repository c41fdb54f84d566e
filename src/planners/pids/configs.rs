//! Holds the kubelet configs, checks edits to them, and says which one covers a node.

use std::collections::BTreeMap;

use sluice_api::kinds::pids::request::{ConfigVerb, KubeletConfigRequest};
use sluice_api::kinds::pids::{KubeletConfig, PidLimit};
use sluice_api::name::{ClusterName, ConfigName};
use sluice_api::refusal::{Refusal, RefusalKind, some_of};
use sluice_gate::{Gate, Node};

type Named = BTreeMap<ConfigName, KubeletConfig>;

static NONE: Named = Named::new();

/// Configs are kept by cluster. Those with no cluster cover their pools in every cluster.
#[derive(Clone, Default)]
pub struct Configs(BTreeMap<Option<ClusterName>, Named>);

impl Configs {
    pub fn of(&self, cluster: Option<&ClusterName>) -> &Named {
        self.0.get(&cluster.cloned()).unwrap_or(&NONE)
    }

    /// Copies the configs that can cover the cluster's nodes. With no cluster, it copies them all.
    pub fn copy_for(&self, cluster: Option<&ClusterName>) -> Self {
        match cluster {
            Some(_) => Self([cluster, None].map(|scope| (scope.cloned(), self.of(scope).clone())).into()),
            None => self.clone(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &KubeletConfig> {
        self.0.values().flat_map(Named::values)
    }

    /// Replaces a config, or deletes it if none is given. The result is the config that was there.
    pub fn set(
        &mut self,
        cluster: Option<&ClusterName>,
        name: &ConfigName,
        config: Option<KubeletConfig>,
    ) -> Option<KubeletConfig> {
        let named = self.0.entry(cluster.cloned()).or_default();
        match config {
            Some(config) => named.insert(name.clone(), config),
            None => named.remove(name),
        }
    }

    /// A config that names the node's pool wins, and one of its own cluster wins over one that spans clusters.
    /// A config that names no pool covers workers only.
    /// A node keeps the config of its cluster's pool when a hand-set pool takes it only to pace rollouts.
    pub fn covering(&self, node: &Node) -> Option<&KubeletConfig> {
        let own = self.of(Some(&node.record.id.cluster));
        let by_pool = [own, self.of(None)].into_iter().find_map(|configs| {
            let mut pools = node.pool().into_iter().chain(&node.record.cluster_pools);
            pools.find_map(|pool| configs.values().find(|config| config.pools.contains(pool)))
        });
        by_pool.or(own.values().find(|config| config.pools.is_empty() && !node.record.is_control_plane()))
    }

    pub fn limit_for(&self, node: &Node) -> Option<PidLimit> {
        self.covering(node).map(|config| config.pod_pids_limit)
    }

    /// A pool may have one config, and so may the cluster as a whole.
    fn check_overlap(&self, config: &KubeletConfig) -> Result<(), Refusal> {
        for other in self.of(config.cluster.as_ref()).values().filter(|other| other.name != config.name) {
            let shared = match (config.pools.iter().find(|pool| other.pools.contains(pool)), &config.cluster)
            {
                (Some(pool), _) => format!("pool \"{pool}\""),
                (None, Some(cluster)) if config.pools.is_empty() && other.pools.is_empty() => {
                    format!("cluster \"{cluster}\"")
                }
                (None, _) => continue,
            };
            return Err(Refusal::conflict(
                format!("{shared} already has the config \"{}\"", other.name),
                format!("Change it with `sluice kubeletconfig edit {}`.", other.flags()),
            ));
        }
        Ok(())
    }

    /// Finds a config. Its name may be left out where the cluster has only one config.
    pub fn find(
        &self,
        cluster: Option<&ClusterName>,
        name: Option<&ConfigName>,
    ) -> Result<&KubeletConfig, Refusal> {
        let all = self.of(cluster);
        match (name, cluster) {
            (Some(name), _) => all.get(name),
            (None, None) => {
                let hint = "Give --cluster, or the --name of a config that spans clusters.";
                return Err(Refusal::invalid("no config was chosen", hint));
            }
            (None, _) if all.len() > 1 => {
                let error =
                    format!("{} has several configs: {}", describe_scope(cluster), some_of(all.keys()));
                return Err(Refusal::invalid(error, "Choose one with --name."));
            }
            (None, _) => all.values().next(),
        }
        .ok_or_else(|| {
            let which = name.map(|name| format!(" called \"{name}\"")).unwrap_or_default();
            let hint = "`sluice kubeletconfig list` shows those that exist, and `create` makes one.";
            Refusal::new(
                RefusalKind::NotFound,
                format!("{} has no kubelet config{which}", describe_scope(cluster)),
                hint,
            )
        })
    }

    /// Checks a request, and gives its config's name and what that config is to become.
    pub fn edited(
        &self,
        gate: &Gate,
        request: &KubeletConfigRequest,
    ) -> Result<(ConfigName, Option<KubeletConfig>), Refusal> {
        let cluster = request.cluster.as_ref();
        let pools = request.pools.as_ref().map(|pools| gate.resolve_pools(cluster, pools)).transpose()?;
        let config = match (request.verb, request.pod_pids_limit) {
            (ConfigVerb::Delete, _) => {
                return Ok((self.find(cluster, request.name.as_ref())?.name.clone(), None));
            }
            (ConfigVerb::Create, None) => {
                return Err(Refusal::invalid("no limit was given", "Give --pod-pids-limit."));
            }
            (ConfigVerb::Create, Some(pod_pids_limit)) => {
                let pools = pools.unwrap_or_default();
                let name = request.name.clone().unwrap_or_else(|| ConfigName::after(pools.first()));
                if let Some(other) = self.of(cluster).get(&name) {
                    return Err(Refusal::conflict(
                        format!("{} already has the config \"{name}\"", describe_scope(cluster)),
                        format!("Change it with `sluice kubeletconfig edit {}`.", other.flags()),
                    ));
                }
                KubeletConfig { cluster: cluster.cloned(), name, pod_pids_limit, pools }
            }
            (ConfigVerb::Edit, limit) => {
                let old = self.find(cluster, request.name.as_ref())?.clone();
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
        self.check_overlap(&config)?;
        Ok((config.name.clone(), Some(config)))
    }
}

fn describe_scope(cluster: Option<&ClusterName>) -> String {
    cluster.map_or("the fleet as a whole".into(), |cluster| format!("cluster \"{cluster}\""))
}
