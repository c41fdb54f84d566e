//! Routes that add, list and remove clusters.

use axum::Json;
use axum::extract::Path;

use super::{Admin, Body, Reply};
use crate::cluster::watch::Watch;
use crate::coordinator::state::State;
use crate::host::kubelet;
use crate::model::api::{ClusterRequest, ClusterView};
use crate::model::cluster::ClusterRecord;
use crate::model::name::ClusterName;
use crate::model::refusal::Refusal;

/// The credentials are tried before they are kept, so bad ones never replace good ones.
pub async fn add(
    admin: Admin,
    Path(name): Path<ClusterName>,
    Body(request): Body<ClusterRequest>,
) -> Reply<ClusterView> {
    let (ClusterRequest { access, node_pools }, known_as) = (request, name.clone());
    let draft = move |state: &mut State, _| {
        // New credentials for the cluster itself must not change where its pools come from.
        let node_pools = node_pools.or_else(|| state.clusters.records.get(&known_as)?.node_pools.clone());
        Ok(ClusterRecord { name: known_as, access, node_pools, added_at: state.now })
    };
    let Json(record) = admin.run(draft).await?;
    let (watch, seen) = Watch::open(&record).await.map_err(|error| {
        Refusal::invalid(
            format!("the coordinator cannot read cluster \"{name}\": {error:#}"),
            "It must reach the API from where it runs, and may list and watch Nodes, MachineConfigPools and KubeletConfigs.",
        )
    })?;
    let agents_name = kubelet::cluster_name_at(&watch.server).filter(|usual| *usual != name);
    let add = move |state: &mut State, _| {
        state.add_cluster(record, seen)?;
        let mut view = state.cluster_view(&name)?;
        view.warnings.extend(agents_name.filter(|_| state.gate.cluster(&name).next().is_none()).map(|usual| {
            format!("agents will call this cluster \"{usual}\" unless their configuration says `cluster = \"{name}\"`")
        }));
        Ok(view)
    };
    admin.run(add).await
}

pub async fn list(admin: Admin) -> Reply<Vec<ClusterView>> {
    admin.run(|state, _| state.clusters.records.keys().map(|name| state.cluster_view(name)).collect()).await
}

pub async fn remove(admin: Admin, Path(name): Path<ClusterName>) -> Reply<ClusterView> {
    admin.run(move |state, _| state.remove_cluster(&name)).await
}
