//! Routes for kubelet configs.

use axum::extract::Path;

use super::rollouts::roll_call;
use super::{Admin, Body, Reply};
use crate::model::api::{KubeletConfigReply, KubeletConfigRequest, KubeletConfigView};
use crate::model::name::{ClusterName, ConfigName};
use crate::model::pids::KubeletConfig;

pub async fn list(admin: Admin) -> Reply<Vec<KubeletConfig>> {
    admin
        .run(|state, _| {
            Ok(state.kubelet_configs.values().flat_map(|configs| configs.values().cloned()).collect())
        })
        .await
}

pub async fn change(admin: Admin, Body(request): Body<KubeletConfigRequest>) -> Reply<KubeletConfigReply> {
    roll_call(&admin, &request.cluster, &[]).await?;
    admin.run(move |state, by| state.change_kubelet_config(&request, &by)).await
}

async fn describe(admin: Admin, cluster: ClusterName, name: Option<ConfigName>) -> Reply<KubeletConfigView> {
    roll_call(&admin, &cluster, &[]).await?;
    admin
        .run(move |state, _| {
            Ok(state.kubelet_config_view(state.find_kubelet_config(&cluster, name.as_ref())?))
        })
        .await
}

pub async fn describe_only(admin: Admin, Path(cluster): Path<ClusterName>) -> Reply<KubeletConfigView> {
    describe(admin, cluster, None).await
}

pub async fn describe_named(
    admin: Admin,
    Path((cluster, name)): Path<(ClusterName, ConfigName)>,
) -> Reply<KubeletConfigView> {
    describe(admin, cluster, Some(name)).await
}
