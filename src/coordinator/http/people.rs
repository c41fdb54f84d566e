//! These routes serve tokens, contexts and the audit trail.

use axum::Json;
use axum::extract::State;
use sluice_api::admin::{ContextRequest, ContextView, NewContext, NewToken, RevokedContext, TokenRequest};
use sluice_api::audit::AuditEntry;
use sluice_api::name::ContextName;
use sluice_api::refusal::Refusal;

use super::agents::requested_key;
use super::error::Reply;
use super::extract::{Api, Body, Path, Query, User};
use super::paging::{Listing, Paging};
use crate::authority::fingerprint;
use crate::engine::unavailable;
use crate::state::audit::AuditEvent;

pub async fn create_token(user: User, Body(request): Body<TokenRequest>) -> Reply<NewToken> {
    user.change(AuditEvent::new("token create", "").with(&request), move |state, by| {
        state.create_token(&request, by)
    })
    .await
}

pub async fn contexts(user: User, paging: Query<Paging>) -> Listing<ContextView> {
    user.list(paging, |state, paging| {
        paging.page(state.context_views().into_iter(), |it| (it.name.clone(), it.fingerprint), Ok)
    })
    .await
}

pub async fn own_context(user: User) -> Reply<ContextView> {
    let key = user.key();
    user.read(move |state| {
        let own = state.context_views().into_iter().find(|view| Some(view.fingerprint) == key);
        own.ok_or_else(|| Refusal::unknown("context", "of this key"))
    })
    .await
}

pub async fn create_context(
    State(api): State<Api>,
    user: User,
    Body(request): Body<ContextRequest>,
) -> Reply<NewContext> {
    let (key, name, ttl) = (requested_key(&request.csr)?, request.name.clone(), request.ttl);
    let key_id = fingerprint(&key);
    let audit_event = AuditEvent::new("context create", &name)
        .with(&serde_json::json!({"role": request.role, "key": key_id}));
    let Json(context) =
        user.change(audit_event, move |state, by| state.create_context(&request, key_id, by)).await?;
    Ok(Json(NewContext {
        context,
        certificate: api.authority.issue_context(&key, &name, ttl).map_err(unavailable)?,
    }))
}

pub async fn revoke_context(user: User, Path(name): Path<ContextName>) -> Reply<RevokedContext> {
    user.change(AuditEvent::new("context revoke", &name), move |state, _| state.revoke_context(&name)).await
}

pub async fn audit(user: User, paging: Query<Paging>) -> Listing<AuditEntry> {
    user.list(paging, |state, paging| {
        paging.page(state.audit.entries.values(), |it| it.id, |it| Ok(it.clone()))
    })
    .await
}
