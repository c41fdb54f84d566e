//! Routes that start rollouts, each from what its nodes report just then.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep, timeout_at};

use super::extract::LARGE;
use super::paging::{Listing, Paging};
use super::{Body, Path, Query, Reply, User};
use crate::cluster::objects::Objects;
use crate::cluster::{access, operators};
use crate::coordinator::changes::Origin;
use crate::coordinator::history::Deed;
use crate::coordinator::state::State;
use crate::gate::{Event, Node};
use crate::model::api::{MtuReply, MtuRequest, UpgradeReply};
use crate::model::apply::{ApplyRequest, Effect, ItemOutcome, Wanted};
use crate::model::mtu::{MtuSetting, Strategy};
use crate::model::name::{ClusterName, NodeId, NodeRef};
use crate::model::node::Presence;
use crate::model::refusal::{Refusal, some_of};
use crate::model::trust::Role;
use crate::model::upgrade::UpgradeRequest;
use crate::mtu::plan::Readings;
use crate::{mtu, upgrade};

/// How long the last connected nodes get to answer, once the others have.
const ROLL_CALL: Duration = Duration::from_secs(5);
/// Well within the time that the CLI waits for an answer.
const LONGEST_ROLL_CALL: Duration = Duration::from_secs(20);

const READING: Duration = Duration::from_secs(15);
const READ_AT_ONCE: usize = 32;

/// Has nodes report afresh, so that a plan rests on what is true now. Those that do not are offline.
/// A node that is resting cannot be asked, and its last report stands.
pub async fn roll_call(
    user: &User,
    excused: &[NodeRef],
    choose: impl FnOnce(&State) -> Result<Vec<&Node>, Refusal> + Send + 'static,
) -> Result<(), Refusal> {
    let call = user.run(Role::ReadOnly, |state, _| {
        let nodes =
            choose(state)?.into_iter().filter(|node| node.presence != Presence::Offline && !node.is_resting);
        let nodes: Vec<NodeId> = nodes.map(|node| node.record.id.clone()).collect();
        nodes.iter().for_each(|node| state.sessions.call_on(node));
        Ok((nodes, state.now))
    });
    let Json((mut silent, since)) = call.await?;
    let (began, mut last_answer) = (Instant::now(), Instant::now());
    let mut is_over = silent.is_empty();
    while !is_over {
        sleep(Duration::from_millis(10 + silent.len() as u64 / 100)).await;
        let (is_late, before) = (last_answer.elapsed() >= ROLL_CALL, silent.len());
        let check = user.run(Role::ReadOnly, move |state, _| {
            silent.retain(|node| !state.sessions.heard_since(node, since));
            for node in silent.iter().filter(|_| is_late) {
                // One that is unheard since a takeover may be resting, and must keep its place in every rollout.
                if state.gate.node(node).is_ok_and(|node| node.presence == Presence::Online) {
                    state.decide(Event::Offline(node.clone()))?;
                }
            }
            Ok(silent)
        });
        Json(silent) = check.await?;
        if silent.len() < before {
            last_answer = Instant::now();
        }
        is_over = is_late
            || began.elapsed() >= LONGEST_ROLL_CALL
            || silent.iter().all(|node| excused.iter().any(|name| name.matches(node)));
    }
    Ok(())
}

/// From each added cluster that the requests cover. What is wrong with a request is for its plan to say.
async fn read_operators(user: &User, requests: Vec<MtuRequest>) -> Result<Readings, Refusal> {
    let list = user.read(move |state| {
        let mut wanted = BTreeMap::new();
        for request in &requests {
            let drives =
                request.cluster.is_some() && (request.overlay.is_some() || request.strategy == Strategy::Mco);
            for name in mtu::members::clusters(&state.gate, request).unwrap_or_default() {
                let Some(record) = state.clusters.records.get(&name) else { continue };
                let (_, strategy) = wanted.entry(name).or_insert((record.access.clone(), None));
                *strategy = strategy.or(drives.then_some(request.strategy));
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

pub async fn set_mtu(user: User, Body(request): Body<MtuRequest>) -> Reply<MtuReply> {
    let asked = request.clone();
    let called = roll_call(&user, &request.skip, move |state| {
        let clusters = mtu::members::clusters(&state.gate, &asked)?;
        Ok(clusters
            .iter()
            .flat_map(|it| state.gate.cluster(it))
            .filter(|_| asked.strategy == Strategy::Live)
            .collect())
    });
    let ((), readings) = tokio::try_join!(called, read_operators(&user, vec![request.clone()]))?;
    let target = request.cluster.as_ref().map_or_else(|| some_of(&request.pools), ToString::to_string);
    let deed = Deed::new("mtu set", target).with(&request);
    user.plan_or_change(request.dry_run, deed, move |state, by| {
        state.set_mtu(&request, &readings, Origin { by, name: None })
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
    user.change(Deed::new("mtu unset", &cluster), move |state, _| state.unset_mtu(&cluster)).await
}

pub async fn upgrade(user: User, Body(request): Body<UpgradeRequest>) -> Reply<UpgradeReply> {
    let asked = request.clone();
    roll_call(&user, &[], move |state| {
        upgrade::plan::select(&state.gate, &asked, &state.resolve_all(&asked.nodes)?)
    })
    .await?;
    let target = some_of(
        request.pools.iter().map(ToString::to_string).chain(request.nodes.iter().map(ToString::to_string)),
    );
    let deed = Deed::new(format!("upgrade {}", request.action.verb), target).with(&request);
    user.plan_or_change(request.dry_run, deed, move |state, by| {
        state.upgrade(&request, Origin { by, name: None })
    })
    .await
}

pub async fn apply(user: User, Body(request): Body<ApplyRequest, LARGE>) -> Reply<Vec<ItemOutcome>> {
    let (ApplyRequest { manifest, dry_run }, role) = (request, Role::ReadOnly);
    let asked = manifest.clone();
    // A pipeline may apply the same files every minute, and that must not stir the fleet.
    let Json(is_quiet) = user
        .run(role, move |state, by| {
            let tried = state.rehearsal().apply(&asked, &Readings::new(), by);
            Ok(tried.is_ok_and(|all| !all.iter().any(ItemOutcome::rests_on_reports)))
        })
        .await?;
    let mut readings = Readings::new();
    if !is_quiet {
        let wanted = manifest.rollouts.iter().filter_map(|spec| spec.request().ok());
        let requests =
            wanted.filter_map(|it| if let Wanted::Mtu(request) = it { Some(request) } else { None });
        let called = roll_call(&user, &[], |state| Ok(state.gate.nodes().collect()));
        ((), readings) = tokio::try_join!(called, read_operators(&user, requests.collect()))?;
    }
    user.run(if dry_run { role } else { Role::Admin }, move |state, by| {
        let tried = state.rehearsal().apply(&manifest, &readings, by)?;
        if dry_run {
            return Ok(tried);
        }
        let changed = || tried.iter().filter(|it| matches!(it.effect, Effect::Created | Effect::Changed));
        let deed = Deed::new("apply", some_of(changed().map(|it| format!("{} {}", it.kind, it.name))));
        let deed = deed.with(&changed().map(|it| &it.after).collect::<Vec<_>>());
        state.audited(by, deed, |state| state.apply(&manifest, &readings, by))
    })
    .await
}
