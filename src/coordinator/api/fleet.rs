//! Routes for tokens, nodes and pools.

use axum::extract::Path;

use super::{Admin, Body, Reply};
use crate::coordinator::state::State;
use crate::gate::Event;
use crate::model::api::{
    ApproveRequest, InventoryReply, LabelRequest, NewToken, NodeView, PauseRequest, PoolRequest, PoolView,
    TokenRequest,
};
use crate::model::limit::Limit;
use crate::model::name::{NodeRef, PoolName};
use crate::model::pool::{Pause, Pool};
use crate::model::refusal::Refusal;
use crate::model::trust::Approval;

const MAX_REASON: usize = 1000;

pub async fn create_token(admin: Admin, Body(request): Body<TokenRequest>) -> Reply<NewToken> {
    admin.run(move |state, _| state.create_token(&request)).await
}

pub async fn nodes(admin: Admin) -> Reply<Vec<NodeView>> {
    admin.run(|state, _| Ok(state.node_views())).await
}

pub async fn node(admin: Admin, Path(node): Path<NodeRef>) -> Reply<NodeView> {
    admin.run(move |state, _| state.node_view(&state.resolve(&node)?)).await
}

pub async fn approve_node(
    admin: Admin,
    Path(node): Path<NodeRef>,
    Body(request): Body<ApproveRequest>,
) -> Reply<NodeView> {
    let approve = move |state: &mut State, _| {
        let id = state.resolve(&node)?;
        state.approve(&id, request)?;
        state.node_view(&id)
    };
    admin.run(approve).await
}

pub async fn approve_all(admin: Admin, Body(approvals): Body<Vec<Approval>>) -> Reply<InventoryReply> {
    admin.run(move |state, _| state.approve_all(approvals)).await
}

pub async fn label_node(
    admin: Admin,
    Path(node): Path<NodeRef>,
    Body(request): Body<LabelRequest>,
) -> Reply<NodeView> {
    let label = move |state: &mut State, _| {
        let id = state.resolve(&node)?;
        let labels = state.gate.node(&id)?.record.labels.edited(&request.set, &request.remove);
        state.decide(Event::Relabel(
            id.clone(),
            labels.map_err(|error| Refusal::invalid(error, "Remove some first."))?,
        ))?;
        state.sessions.call_on(&id);
        state.node_view(&id)
    };
    admin.run(label).await
}

pub async fn remove_node(admin: Admin, Path(node): Path<NodeRef>) -> Reply<NodeView> {
    let remove = move |state: &mut State, _| {
        let view = state.node_view(&state.resolve(&node)?)?;
        state.remove_node(&view.id())?;
        Ok(view)
    };
    admin.run(remove).await
}

pub async fn pools(admin: Admin) -> Reply<Vec<PoolView>> {
    admin.run(|state, _| Ok(state.gate.pools().map(|pool| state.gate.pool_view(pool)).collect())).await
}

fn put_pool(state: &mut State, pool: Pool) -> Result<PoolView, Refusal> {
    state.decide(Event::SetPool(pool.clone()))?;
    Ok(state.gate.pool_view(&pool))
}

pub async fn set_pool(
    admin: Admin,
    Path(name): Path<PoolName>,
    Body(request): Body<PoolRequest>,
) -> Reply<PoolView> {
    let set = move |state: &mut State, _| {
        let old = state.gate.pool(&name).cloned().unwrap_or(Pool::new(name.clone()));
        let seen = old.cluster.as_ref().and_then(|cluster| state.clusters.records.get(cluster));
        if let Some(cluster) = seen.filter(|it| {
            request.selector.is_some() || (request.max_unavailable.is_some() && it.node_pools.is_none())
        }) {
            return Err(Refusal::invalid(
                format!(
                    "pool \"{name}\" takes its nodes and its maxUnavailable from cluster \"{}\"",
                    cluster.name
                ),
                "Change them there, or make a pool of another name, which will take precedence.",
            ));
        }
        let pool = Pool {
            drain: request.drain.unwrap_or(old.drain),
            selector: request.selector.unwrap_or(old.selector),
            max_unavailable: request.max_unavailable.unwrap_or(old.max_unavailable),
            max_failures: request.max_failures.unwrap_or(old.max_failures),
            ..old
        };
        if matches!(pool.max_unavailable, Limit::Count(0) | Limit::Percent(0)) {
            let hint = format!("Give 1 or more. To hold the pool, run `sluice pool pause {name}`.");
            return Err(Refusal::invalid("with a max_unavailable of 0 no node could ever change", hint));
        }
        match (name == PoolName::fallback(), pool.selector.is_empty() && pool.cluster.is_none()) {
            (true, false) => Err(Refusal::invalid(
                "pool \"default\" takes no selector: it holds the nodes that no other pool selects",
                "Choose another name.",
            )),
            (false, true) => Err(Refusal::invalid(
                format!("pool \"{name}\" has no selector"),
                format!("Say which labels its nodes have, such as --selector pool={name}."),
            )),
            _ => put_pool(state, pool),
        }
    };
    admin.run(set).await
}

pub async fn delete_pool(admin: Admin, Path(name): Path<PoolName>) -> Reply<PoolView> {
    let delete = move |state: &mut State, _| {
        let view = state.gate.pool_view(state.gate.pool(&name)?);
        state.check_no_config_names(|pool| *pool == name)?;
        state.decide(Event::DeletePool(name)).map(|()| view)
    };
    admin.run(delete).await
}

pub async fn pause_pool(
    admin: Admin,
    Path(name): Path<PoolName>,
    Body(request): Body<PauseRequest>,
) -> Reply<PoolView> {
    let pause = move |state: &mut State, by| {
        if request.reason.as_ref().is_some_and(|reason| reason.len() > MAX_REASON) {
            return Err(Refusal::invalid(
                format!("the reason is longer than {MAX_REASON} bytes"),
                "Shorten it.",
            ));
        }
        let pool = state.gate.pool(&name)?.clone();
        // Pausing again with no reason must not wipe out a colleague's.
        let kept = pool.pause.clone().filter(|_| request.reason.is_none());
        let pause = kept.unwrap_or(Pause { by, reason: request.reason, at: state.now });
        put_pool(state, Pool { pause: Some(pause), ..pool })
    };
    admin.run(pause).await
}

pub async fn resume_pool(admin: Admin, Path(name): Path<PoolName>) -> Reply<PoolView> {
    admin.run(move |state, _| put_pool(state, Pool { pause: None, ..state.gate.pool(&name)?.clone() })).await
}
