//! Routes that start rollouts, and that follow and steer them.

use std::time::Duration;

use axum::Json;
use axum::extract::Path;
use tokio::time::{Instant, sleep};

use super::{Admin, Body, Reply};
use crate::coordinator::state::State;
use crate::gate::Event;
use crate::model::api::{MtuReply, MtuRequest, RolloutView, SkipRequest};
use crate::model::mtu::MtuSetting;
use crate::model::name::{ClusterName, NodeId, NodeRef};
use crate::model::node::Presence;
use crate::model::refusal::Refusal;
use crate::model::rollout::RolloutId;

/// How long a connected node gets to answer.
const ROLL_CALL: Duration = Duration::from_secs(5);

/// Has the cluster's nodes report afresh, so that a plan rests on what is true now. Those that do not are offline.
pub async fn roll_call(admin: &Admin, cluster: &ClusterName, excused: &[NodeRef]) -> Result<(), Refusal> {
    let cluster = cluster.clone();
    let members =
        move |state: &State| state.gate.cluster(&cluster).map(|node| node.record.id.clone()).collect();
    roll_call_of(admin, members, excused).await
}

pub async fn roll_call_of(
    admin: &Admin,
    choose: impl FnOnce(&State) -> Vec<NodeId> + Send + 'static,
    excused: &[NodeRef],
) -> Result<(), Refusal> {
    let call = move |state: &mut State, _| {
        let mut nodes = choose(state);
        nodes.retain(|id| state.gate.node(id).is_ok_and(|node| node.presence != Presence::Offline));
        nodes.iter().for_each(|node| state.sessions.call_on(node));
        Ok((nodes, state.now))
    };
    let Json((mut silent, since)) = admin.run(call).await?;
    let give_up_at = Instant::now() + ROLL_CALL;
    let mut is_over = silent.is_empty();
    while !is_over {
        sleep(Duration::from_millis(10)).await;
        let is_late = Instant::now() >= give_up_at;
        let check = move |state: &mut State, _| {
            silent.retain(|node| !state.sessions.heard_since(node, since));
            for node in silent.iter().filter(|_| is_late) {
                state.decide(Event::Offline(node.clone()))?;
            }
            Ok(silent)
        };
        Json(silent) = admin.run(check).await?;
        is_over = is_late || silent.iter().all(|node| excused.iter().any(|name| name.matches(node)));
    }
    Ok(())
}

pub async fn set_mtu(admin: Admin, Body(request): Body<MtuRequest>) -> Reply<MtuReply> {
    roll_call(&admin, &request.cluster, &request.skip).await?;
    admin.run(move |state, by| state.set_mtu(&request, &by)).await
}

pub async fn mtu_settings(admin: Admin) -> Reply<Vec<MtuSetting>> {
    admin.run(|state, _| Ok(state.mtu_settings.values().cloned().collect())).await
}

pub async fn unset_mtu(admin: Admin, Path(cluster): Path<ClusterName>) -> Reply<MtuSetting> {
    admin.run(move |state, _| state.unset_mtu(&cluster)).await
}

pub async fn list(admin: Admin) -> Reply<Vec<RolloutView>> {
    admin
        .run(|state, _| Ok(state.gate.rollouts().map(|rollout| state.gate.rollout_view(rollout)).collect()))
        .await
}

fn view(state: &State, id: RolloutId) -> Result<RolloutView, Refusal> {
    Ok(state.gate.rollout_view(state.gate.rollout(id)?))
}

pub async fn show(admin: Admin, Path(id): Path<RolloutId>) -> Reply<RolloutView> {
    admin.run(move |state, _| view(state, id)).await
}

pub async fn abort(admin: Admin, Path(id): Path<RolloutId>) -> Reply<RolloutView> {
    admin
        .run(move |state, by| state.decide(Event::Abort { rollout: id, by }).and_then(|()| view(state, id)))
        .await
}

pub async fn retry(admin: Admin, Path(id): Path<RolloutId>) -> Reply<RolloutView> {
    admin.run(move |state, _| state.decide(Event::Retry(id)).and_then(|()| view(state, id))).await
}

pub async fn skip(
    admin: Admin,
    Path(id): Path<RolloutId>,
    Body(request): Body<SkipRequest>,
) -> Reply<RolloutView> {
    let skip = move |state: &mut State, _| {
        // Other clusters may have a node of the same name.
        let members = state.gate.nodes().filter(|node| node.record.runs.contains_key(&id));
        let named: Vec<&NodeId> =
            members.map(|node| &node.record.id).filter(|it| request.node.matches(it)).collect();
        let node = if let [only] = named[..] { only.clone() } else { state.resolve(&request.node)? };
        state.decide(Event::Skip(id, node))?;
        view(state, id)
    };
    admin.run(skip).await
}
