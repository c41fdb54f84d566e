//! Which config covers which node.

use std::collections::BTreeMap;

use sluice_api::kinds::pids::{KubeletConfig, PidLimit};
use sluice_api::name::{ClusterName, ConfigName};
use sluice_api::refusal::Refusal;
use sluice_gate::Node;

type Named = BTreeMap<ConfigName, KubeletConfig>;

static NONE: Named = Named::new();

/// By cluster. Those with none cover their pools in every cluster.
#[derive(Clone, Default)]
pub struct Configs(BTreeMap<Option<ClusterName>, Named>);

impl Configs {
    pub fn of(&self, cluster: Option<&ClusterName>) -> &Named {
        self.0.get(&cluster.cloned()).unwrap_or(&NONE)
    }

    /// A copy of those that can cover the cluster's nodes. With no cluster, of all.
    pub fn around(&self, cluster: Option<&ClusterName>) -> Self {
        match cluster {
            Some(_) => Self([cluster, None].map(|scope| (scope.cloned(), self.of(scope).clone())).into()),
            None => self.clone(),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &KubeletConfig> {
        self.0.values().flat_map(Named::values)
    }

    /// With no `config` it is deleted. Gives what was there.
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

    /// A pool's own config wins, its cluster's before one that spans clusters. The cluster's covers workers only.
    /// A node keeps the config of its cluster's pool when a hand-set pool takes it only to pace rollouts.
    pub fn covering(&self, node: &Node) -> Option<&KubeletConfig> {
        let own = self.of(Some(&node.record.id.cluster));
        let by_pool = [own, self.of(None)].into_iter().find_map(|configs| {
            let mut pools = node.pool().into_iter().chain(&node.record.cluster_pools);
            pools.find_map(|pool| configs.values().find(|config| config.pools.contains(pool)))
        });
        by_pool.or(own.values().find(|config| config.pools.is_empty() && !node.record.is_control_plane()))
    }

    pub fn wanted(&self, node: &Node) -> Option<PidLimit> {
        self.covering(node).map(|config| config.pod_pids_limit)
    }

    /// One config a pool, and one for the cluster.
    pub fn check_overlap(&self, config: &KubeletConfig) -> Result<(), Refusal> {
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
}
