//! These routes show and change nodes and pools.

use sluice_api::admin::{
    ApproveRequest, ConfirmRequest, InventoryReply, LabelRequest, NodeFilter, NodeView, PauseRequest,
    PoolRequest, PoolView,
};
use sluice_api::name::{Labels, NodeId, NodeRef, PoolName};
use sluice_api::owner::Item;
use sluice_api::pool::{Pause, Pool};
use sluice_api::refusal::{Refusal, some_of};
use sluice_api::trust::Approval;
use sluice_gate::Event;

use super::error::Reply;
use super::extract::{Body, LARGE, Path, Query};
use super::paging::{Listing, Paging};
use super::user::User;
use crate::nodes::sort_key;
use crate::principal::Principal;
use crate::state::audit::AuditEvent;

const MAX_REASON: usize = 1000;

pub fn check_labels(by: &Principal, labels: &Labels) -> Result<(), Refusal> {
    by.check(!by.is_scoped() || labels.is_empty(), "a label can put a node into any pool, so it")
}

pub async fn nodes(user: User, paging: Query<Paging>, Query(filter): Query<NodeFilter>) -> Listing<NodeView> {
    user.list(paging, move |state, by, paging| {
        Ok(paging.fill(state.node_views(by, &filter, paging.after()?.as_ref()), sort_key))
    })
    .await
}

pub async fn node(user: User, Path(node): Path<NodeRef>) -> Reply<NodeView> {
    user.read(move |state, by| state.node_view(&state.resolve_for(by, &node)?)).await
}

pub async fn approve_node(
    user: User,
    Path(node): Path<NodeRef>,
    Body(request): Body<ApproveRequest>,
) -> Reply<NodeView> {
    user.change(AuditEvent::new("node approve", &node).with(&request), move |state, by| {
        let id = state.resolve_for(by, &node)?;
        check_labels(by, &request.labels)?;
        if by.is_scoped() {
            // A node also gets the labels that it asks for, and those of one that has yet to ask are not known.
            let asking = Vec::from_iter(state.trust.asking_as(&id, state.now));
            let has_asked = asking.iter().any(|(key, _)| request.fingerprint.is_none_or(|it| it == *key));
            by.check(has_asked, "a key that has yet to ask could bring any labels, so it")?;
            asking.iter().try_for_each(|(_, labels)| check_labels(by, labels))?;
        }
        state.approve(&id, request, &by.name)?;
        state.node_view(&id)
    })
    .await
}

pub async fn approve_all(user: User, Body(approvals): Body<Vec<Approval>, LARGE>) -> Reply<InventoryReply> {
    let audit_event =
        AuditEvent::new("node approve", some_of(approvals.iter().map(|approval| &approval.node)));
    user.change(audit_event, move |state, by| state.approve_all(approvals, &by.name)).await
}

pub async fn label_node(
    user: User,
    Path(node): Path<NodeRef>,
    Body(request): Body<LabelRequest>,
) -> Reply<NodeView> {
    user.change(AuditEvent::new("node label", &node).with(&request), move |state, _| {
        let id = state.resolve(&node)?;
        let labels = state.gate.node(&id)?.record.labels.edited(&request.set, &request.remove);
        let labels = labels.map_err(|error| Refusal::invalid(error, "Remove some first."))?;
        state.decide(Event::Relabel(id.clone(), labels))?;
        state.sessions.request_report(&id);
        state.node_view(&id)
    })
    .await
}

pub async fn remove_node(user: User, Path(node): Path<NodeRef>) -> Reply<NodeView> {
    user.change(AuditEvent::new("node remove", &node), move |state, by| {
        let view = state.node_view(&state.resolve_for(by, &node)?)?;
        state.remove_node(&view.id())?;
        Ok(view)
    })
    .await
}

pub async fn confirm_nodes(user: User, Body(request): Body<ConfirmRequest>) -> Reply<Vec<NodeId>> {
    let target = if request.nodes.is_empty() { "all".into() } else { some_of(&request.nodes) };
    user.change(AuditEvent::new("node confirm", target), move |state, _| {
        let named = state.resolve_all(&request.nodes)?;
        named.iter().try_for_each(|id| state.gate.node(id).map(drop))?;
        let nodes = state.gate.unconfirmed().filter(|id| named.is_empty() || named.contains(id));
        let nodes: Vec<NodeId> = nodes.cloned().collect();
        state.decide(Event::Confirm(nodes.clone())).map(|()| nodes)
    })
    .await
}

pub async fn pools(user: User, paging: Query<Paging>) -> Listing<PoolView> {
    user.list(paging, |state, by, paging| {
        let pools = state.gate.pools().filter(|it| by.sees_pool(&state.gate, &it.name));
        paging.page(pools, |it| it.name.clone(), |it| Ok(state.pool_view_for(by, it)))
    })
    .await
}

pub async fn set_pool(
    user: User,
    Path(name): Path<PoolName>,
    Body(request): Body<PoolRequest>,
) -> Reply<PoolView> {
    let audit_event = AuditEvent::new("pool set", &name).with(&request);
    user.change(audit_event, move |state, by| {
        by.check_pool(&state.gate, &name)?;
        by.check(!by.is_scoped() || request.selector.is_none(), "a selector can match any node, so it")?;
        state.set_pool(&name, request, None)
    })
    .await
}

pub async fn delete_pool(user: User, Path(name): Path<PoolName>) -> Reply<PoolView> {
    user.change(AuditEvent::new("pool delete", &name), move |state, _| state.delete_pool(&name, None)).await
}

pub async fn pause_pool(
    user: User,
    Path(name): Path<PoolName>,
    Body(request): Body<PauseRequest>,
) -> Reply<PoolView> {
    if request.reason.as_ref().is_some_and(|reason| reason.len() > MAX_REASON) {
        return Err(
            Refusal::invalid(format!("the reason is longer than {MAX_REASON} bytes"), "Shorten it.").into()
        );
    }
    user.change(AuditEvent::new("pool pause", &name).with(&request), move |state, by| {
        by.check_pool(&state.gate, &name)?;
        let pool = state.gate.pool(&name)?.clone();
        // Pausing again with no reason must not wipe out a colleague's.
        let kept = pool.pause.clone().filter(|old| request.reason.is_none() && old.by != Pause::BY_RESTORE);
        let pause = kept.unwrap_or(Pause { by: by.name.clone(), reason: request.reason, at: state.now });
        state.put_pool(Pool { pause: Some(pause), ..pool })
    })
    .await
}

pub async fn resume_pool(user: User, Path(name): Path<PoolName>) -> Reply<PoolView> {
    let audit_event = AuditEvent::new("pool resume", &name);
    user.change(audit_event, move |state, by| {
        by.check_pool(&state.gate, &name)?;
        let pool = state.gate.pool(&name)?.clone();
        if pool.pause.is_none() && pool.paused_by_object.is_some() {
            state.check_owner(&Item::Pool(name), None)?;
        }
        state.put_pool(Pool { pause: None, ..pool })
    })
    .await
}
