//! Routes that start rollouts, each from what its nodes report just then.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use futures_util::{StreamExt, stream};
use sluice_api::admin::ChangeReply;
use sluice_api::apply::{ApplyRequest, Effect, ItemOutcome};
use sluice_api::kinds::RolloutRequest;
use sluice_api::kinds::mtu::request::MtuRequest;
use sluice_api::kinds::mtu::{MtuSetting, Strategy};
use sluice_api::kinds::upgrade::request::UpgradeRequest;
use sluice_api::name::ClusterName;
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::trust::Role;
use sluice_openshift::objects::Objects;
use sluice_openshift::{access, operators};
use sluice_planners::mtu::plan::Readings;
use sluice_planners::{mtu, upgrade};
use tokio::time::{Instant, timeout_at};

use super::extract::LARGE;
use super::paging::{Listing, Paging};
use super::roll_call::{Absentees, roll_call};
use super::{Body, Path, Query, Reply, User};
use crate::audit::Deed;
use crate::changes::Origin;

const READING: Duration = Duration::from_secs(15);
const READ_AT_ONCE: usize = 32;

/// From each added cluster that the requests cover. What is wrong with a request is for its plan to say.
async fn read_operators(user: &User, requests: Vec<MtuRequest>) -> Result<Readings, Refusal> {
    let list = user.read(move |state| {
        let mut wanted = BTreeMap::new();
        for request in &requests {
            let drives = request.spec.cluster.is_some()
                && (request.spec.overlay.is_some() || request.spec.strategy == Strategy::Mco);
            for name in mtu::members::clusters(&state.gate, request).unwrap_or_default() {
                let Some(record) = state.clusters.records.get(&name) else { continue };
                let (_, strategy) = wanted.entry(name).or_insert((record.access.clone(), None));
                *strategy = strategy.or(drives.then_some(request.spec.strategy));
            }
        }
        Ok(wanted)
    });
    let (Json(wanted), give_up_at) = (list.await?, Instant::now() + READING);
    let reads = wanted.into_iter().map(|(name, (credentials, drives))| async move {
        let read = async { operators::read(&Objects(access::connect(&credentials).await?.0), drives).await };
        let read = match Instant::now() < give_up_at {
            true => timeout_at(give_up_at, read).await.ok(),
            false => None,
        };
        (
            name,
            read.map_or(Err("its API did not answer in time".into()), |it| {
                it.map_err(|error| format!("{error:#}"))
            }),
        )
    });
    Ok(stream::iter(reads).buffer_unordered(READ_AT_ONCE).collect().await)
}

pub async fn set_mtu(user: User, Body(request): Body<MtuRequest>) -> Reply<ChangeReply<MtuRequest>> {
    let target = request.spec.cluster.as_ref().map_or_else(|| some_of(&request.pools), ToString::to_string);
    let (deed, dry_run) = (Deed::new("mtu set", target).with(&request), request.dry_run);
    user.authorise(dry_run, &deed).await?;
    let asked = request.clone();
    let called = roll_call(&user, &request.spec.skip, move |state| {
        let clusters = mtu::members::clusters(&state.gate, &asked)?;
        Ok(clusters
            .iter()
            .flat_map(|it| state.gate.cluster(it))
            .filter(|_| asked.spec.strategy == Strategy::Live)
            .collect())
    });
    let (absent, readings) = tokio::try_join!(called, read_operators(&user, vec![request.clone()]))?;
    user.plan_or_change(dry_run, deed, move |state, by| {
        absent.plan_without(state, dry_run, |state| {
            state.set_mtu(&request, &readings, Origin { by, name: None })
        })
    })
    .await
}

pub async fn mtu_settings(user: User, paging: Query<Paging>) -> Listing<MtuSetting> {
    user.list(paging, |state, paging| {
        paging.page(state.mtu_settings.values(), |it| it.cluster.clone(), |it| Ok(it.clone()))
    })
    .await
}

pub async fn unset_mtu(user: User, Path(cluster): Path<ClusterName>) -> Reply<MtuSetting> {
    user.change(Deed::new("mtu unset", &cluster), move |state, _| {
        let setting = state.unset_mtu(&cluster)?;
        state.reconcile_cluster(&cluster).map(|()| setting)
    })
    .await
}

pub async fn upgrade(user: User, Body(request): Body<UpgradeRequest>) -> Reply<ChangeReply<UpgradeRequest>> {
    let target = some_of(
        request.pools.iter().map(ToString::to_string).chain(request.nodes.iter().map(ToString::to_string)),
    );
    let deed = Deed::new(format!("upgrade {}", request.action.verb), target).with(&request);
    let (asked, dry_run) = (request.clone(), request.dry_run);
    user.authorise(dry_run, &deed).await?;
    let absent = roll_call(&user, &[], move |state| {
        upgrade::select(&state.gate, &asked, &state.resolve_all(&asked.nodes)?)
    })
    .await?;
    user.plan_or_change(dry_run, deed, move |state, by| {
        absent.plan_without(state, dry_run, |state| state.upgrade(&request, Origin { by, name: None }))
    })
    .await
}

pub async fn apply(user: User, Body(request): Body<ApplyRequest, LARGE>) -> Reply<Vec<ItemOutcome>> {
    let (ApplyRequest { manifest, dry_run }, role) = (request, Role::ReadOnly);
    user.authorise(dry_run, &Deed::new("apply", "")).await?;
    let asked = manifest.clone();
    // A pipeline may apply the same files every minute, and that must not stir the fleet.
    let Json(is_quiet) = user
        .run(role, move |state, by| {
            let tried = state.rehearsal().apply(&asked, &Readings::new(), by);
            Ok(tried.is_ok_and(|all| !all.iter().any(ItemOutcome::depends_on_reports)))
        })
        .await?;
    let (mut absent, mut readings) = (Absentees::default(), Readings::new());
    if !is_quiet {
        let wanted = manifest.rollouts.iter().filter_map(|spec| spec.request().ok());
        let requests =
            wanted.filter_map(|it| if let RolloutRequest::Mtu(request) = it { Some(request) } else { None });
        let called = roll_call(&user, &[], |state| Ok(state.gate.nodes().collect()));
        (absent, readings) = tokio::try_join!(called, read_operators(&user, requests.collect()))?;
    }
    user.run(if dry_run { role } else { Role::Admin }, move |state, by| {
        absent.plan_without(state, dry_run, |state| {
            let tried = state.rehearsal().apply(&manifest, &readings, by)?;
            if dry_run {
                return Ok(tried);
            }
            let changed = || tried.iter().filter(|it| matches!(it.effect, Effect::Created | Effect::Changed));
            let deed = Deed::new("apply", some_of(changed().map(|it| format!("{} {}", it.kind, it.name))));
            let deed = deed.with(&changed().map(|it| &it.after).collect::<Vec<_>>());
            state.audited(by, deed, |state| state.apply(&manifest, &readings, by))
        })
    })
    .await
}
