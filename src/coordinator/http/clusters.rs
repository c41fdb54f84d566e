//! These routes add, list and remove clusters.

use axum::Json;
use sluice_api::admin::{ClusterRequest, ClusterView};
use sluice_api::cluster::ClusterRecord;
use sluice_api::name::ClusterName;
use sluice_api::refusal::Refusal;
use sluice_openshift::watch::Watch;

use super::error::Reply;
use super::extract::{Body, Path, Query};
use super::paging::{Listing, Paging};
use super::user::User;
use crate::principal::Principal;
use crate::state::State;
use crate::state::audit::AuditEvent;

/// The credentials are tried before they are kept, so bad ones never replace good ones.
pub async fn add(
    user: User,
    Path(name): Path<ClusterName>,
    Body(request): Body<ClusterRequest>,
) -> Reply<ClusterView> {
    let audit_event = AuditEvent::new("cluster add", &name);
    user.authorise(false, &audit_event).await?;
    let (ClusterRequest { access, node_pools, hypershift }, known_as) = (request, name.clone());
    let draft = move |state: &mut State, _: &Principal| {
        // New credentials for the cluster itself must not change where its pools come from.
        let (node_pools, hypershift) = match state.clusters.records.get(&known_as) {
            Some(old) if node_pools.is_none() && !hypershift => (old.node_pools.clone(), old.hypershift),
            _ => (node_pools, hypershift),
        };
        Ok(ClusterRecord { name: known_as, access, node_pools, hypershift, added_at: state.now })
    };
    let Json(record) = user.run(false, draft).await?;
    let (watch, seen) = Watch::open(&record).await.map_err(|error| {
        Refusal::invalid(
            format!("the coordinator cannot read cluster \"{name}\": {error:#}"),
            "It must reach the API from where it runs, and may list and watch Nodes, MachineConfigPools and KubeletConfigs.",
        )
    })?;
    let agents_name = ClusterName::of_api_server(&watch.server).filter(|usual| *usual != name);
    let add = move |state: &mut State, _: &Principal| {
        state.add_cluster(record, seen)?;
        let mut view = state.cluster_view(&name)?;
        view.warnings.extend(agents_name.filter(|_| state.gate.cluster(&name).next().is_none()).map(|usual| {
            format!("agents will call this cluster \"{usual}\" unless their configuration says `cluster = \"{name}\"`")
        }));
        Ok(view)
    };
    user.change(audit_event, add).await
}

pub async fn list(user: User, paging: Query<Paging>) -> Listing<ClusterView> {
    user.list(paging, |state, by, paging| {
        let names = state.clusters.records.keys().filter(|name| by.covers_cluster(&state.gate, name));
        paging.page(names.cloned(), Clone::clone, |name| state.cluster_view(&name))
    })
    .await
}

pub async fn remove(user: User, Path(name): Path<ClusterName>) -> Reply<ClusterView> {
    user.change(AuditEvent::new("cluster remove", &name), move |state, _| state.remove_cluster(&name)).await
}
