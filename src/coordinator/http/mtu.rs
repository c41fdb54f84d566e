//! These routes list and forget clusters' MTU settings.

use sluice_api::kinds::mtu::MtuSetting;
use sluice_api::name::ClusterName;
use sluice_api::owner::{Item, Owned};

use super::error::Reply;
use super::extract::{Path, Query};
use super::paging::{Listing, Paging};
use super::user::User;
use crate::state::audit::AuditEvent;

pub async fn list(user: User, paging: Query<Paging>) -> Listing<Owned<MtuSetting>> {
    user.list(paging, |state, by, paging| {
        paging.page(
            state.planners.mtu.settings().filter(|it| by.sees_cluster(&state.gate, &it.cluster)),
            |it| it.cluster.clone(),
            |it| Ok(state.owned(&Item::Mtu(it.cluster.clone()), it.clone())),
        )
    })
    .await
}

pub async fn unset(user: User, Path(cluster): Path<ClusterName>) -> Reply<MtuSetting> {
    user.change(AuditEvent::new("mtu unset", &cluster), move |state, by| {
        by.check(by.covers_cluster(&state.gate, &cluster), Item::Mtu(cluster.clone()))?;
        state.check_owner(&Item::Mtu(cluster.clone()), None)?;
        let (setting, updates) = state.planners.mtu.unset(&state.gate, &cluster)?;
        state.wake_cluster(&cluster);
        state.carry_out(updates, state.writes.len()).map(|()| setting)
    })
    .await
}
