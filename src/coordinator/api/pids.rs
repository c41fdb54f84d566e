//! Routes for kubelet configs.

use sluice_api::admin::ChangeReply;
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::kinds::pids::request::{KubeletConfigRequest, KubeletConfigView};
use sluice_api::name::{ClusterName, ConfigName};
use sluice_api::refusal::Refusal;

use super::paging::{Listing, Paging};
use super::roll_call::roll_call;
use super::{Body, Path, Query, Reply, User};
use crate::audit::Deed;

pub async fn list(user: User, paging: Query<Paging>) -> Listing<KubeletConfig> {
    user.list(paging, |state, paging| {
        paging.page(
            state.kubelet_configs.all(),
            |it| (it.cluster.clone(), it.name.clone()),
            |it| Ok(it.clone()),
        )
    })
    .await
}

pub async fn change(
    user: User,
    Body(request): Body<KubeletConfigRequest>,
) -> Reply<ChangeReply<KubeletConfigRequest>> {
    let target =
        request.cluster.as_ref().map(ToString::to_string).or(request.name.as_ref().map(ToString::to_string));
    let deed =
        Deed::new(format!("kubeletconfig {}", request.verb), target.unwrap_or_default()).with(&request);
    let (asked, dry_run) = (request.clone(), request.options.dry_run);
    user.authorise(dry_run, &deed).await?;
    let absent = roll_call(&user, &[], move |state| state.pids_scope(&asked)).await?;
    user.plan_or_change(dry_run, deed, move |state, by| {
        absent.plan_without(state, dry_run, |state| state.change_kubelet_config(&request, by))
    })
    .await
}

async fn describe(
    user: User,
    cluster: Option<ClusterName>,
    name: Option<ConfigName>,
) -> Reply<KubeletConfigView> {
    let config =
        user.read(move |state| state.find_kubelet_config(cluster.as_ref(), name.as_ref()).cloned()).await?.0;
    let asked = config.clone();
    roll_call(&user, &[], move |state| Ok(state.covered_by(&asked))).await?;
    user.read(move |state| Ok(state.kubelet_config_view(&config))).await
}

pub async fn describe_only(user: User, Path(cluster): Path<ClusterName>) -> Reply<KubeletConfigView> {
    describe(user, Some(cluster), None).await
}

pub async fn describe_named(
    user: User,
    Path((cluster, name)): Path<(String, ConfigName)>,
) -> Reply<KubeletConfigView> {
    let cluster = (cluster != KubeletConfig::EVERY_CLUSTER).then(|| cluster.parse()).transpose();
    let hint = "Write - for a config that spans clusters.";
    describe(user, cluster.map_err(|error: String| Refusal::invalid(error, hint))?, Some(name)).await
}
