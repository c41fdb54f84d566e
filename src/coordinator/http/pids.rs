//! These routes list and describe kubelet configs.

use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::kinds::pids::request::KubeletConfigView;
use sluice_api::name::{ClusterName, ConfigName};
use sluice_api::owner::Owned;
use sluice_api::refusal::Refusal;

use super::error::Reply;
use super::extract::{Path, Query};
use super::fresh_reports::request_reports;
use super::paging::{Listing, Paging};
use super::user::User;

pub async fn list(user: User, paging: Query<Paging>) -> Listing<Owned<KubeletConfig>> {
    user.list(paging, |state, by, paging| {
        paging.page(
            state
                .planners
                .pids
                .configs()
                .all()
                .filter(|it| by.covers_setting(&state.gate, it.cluster.as_ref())),
            |it| (it.cluster.clone(), it.name.clone()),
            |it| Ok(state.owned(&it.item(), it.clone())),
        )
    })
    .await
}

async fn describe(
    user: User,
    cluster: Option<ClusterName>,
    name: Option<ConfigName>,
) -> Reply<KubeletConfigView> {
    let config = user
        .read(move |state, by| {
            by.check(by.covers_setting(&state.gate, cluster.as_ref()), "that config")?;
            state.planners.pids.configs().find(cluster.as_ref(), name.as_ref()).cloned()
        })
        .await?
        .0;
    let asked = config.clone();
    request_reports(&user, &[], usize::MAX, move |state| {
        Ok(state.planners.pids.covered_by(&state.gate, &asked))
    })
    .await?;
    user.read(move |state, _| {
        let view = state.planners.pids.view(&state.gate, &config);
        Ok(KubeletConfigView { config: state.owned(&config.item(), config), ..view })
    })
    .await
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
