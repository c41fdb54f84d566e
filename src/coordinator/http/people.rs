//! These routes serve tokens, contexts, logins and the audit trail.

use axum::extract::State;
use axum::{Extension, Json};
use sluice_api::admin::{
    ContextRequest, ContextView, DashboardLink, LoginRequest, NewContext, NewToken, RevokedContext,
    TokenRequest,
};
use sluice_api::audit::AuditEntry;
use sluice_api::refusal::{Refusal, RefusalKind};

use super::agents::requested_key;
use super::error::Reply;
use super::extract::{Api, Body, Intent, Path, Query};
use super::fleet::check_labels;
use super::paging::{Listing, Paging};
use super::user::User;
use crate::authority::fingerprint;
use crate::engine::unavailable;
use crate::state::audit::AuditEvent;
use crate::state::trust::Caller;

pub async fn create_token(user: User, Body(request): Body<TokenRequest>) -> Reply<NewToken> {
    user.change(AuditEvent::new("token create", "").with(&request), move |state, by| {
        // A token for a pattern, or for no cluster, could enrol nodes anywhere.
        let cluster = request.cluster.as_ref().and_then(|pattern| pattern.to_string().parse().ok());
        by.check(cluster.map_or(!by.is_scoped(), |it| by.names_cluster(&it)), "a cluster of this token")?;
        check_labels(by, &request.labels)?;
        state.create_token(&request, &by.name)
    })
    .await
}

pub async fn contexts(user: User, paging: Query<Paging>) -> Listing<ContextView> {
    user.list(paging, |state, by, paging| {
        let views = state.context_views().into_iter().filter(|it| !by.is_scoped() || it.name == by.name);
        paging.page(views, |it| (it.name.clone(), it.fingerprint), Ok)
    })
    .await
}

pub async fn own_context(user: User) -> Reply<ContextView> {
    let key = user.key();
    user.read(move |state, _| {
        let own = state.context_views().into_iter().find(|view| Some(view.fingerprint) == key);
        own.ok_or_else(|| Refusal::unknown("context", "of this key"))
    })
    .await
}

pub async fn dashboard_link(
    State(api): State<Api>,
    Extension(intent): Extension<Intent>,
    caller: Caller,
    user: User,
) -> Reply<DashboardLink> {
    // Every login asks, so a coordinator with no dashboard must not fill its audit trail with the answer.
    intent.set(&AuditEvent::new("dashboard", ""), true);
    let hint = "Start it with --dashboard-listen, or run `sluice dashboard` without --shared.";
    let dashboard = api.dashboard.ok_or(Refusal::new(
        RefusalKind::NotFound,
        "this coordinator serves no dashboard",
        hint,
    ))?;
    let Json(context) = own_context(user).await?;
    Ok(Json(DashboardLink { url: dashboard.link(caller, context).map_err(unavailable)? }))
}

pub async fn create_context(
    State(api): State<Api>,
    user: User,
    Body(request): Body<ContextRequest>,
) -> Reply<NewContext> {
    let (key, name, ttl) = (requested_key(&request.csr)?, request.name.clone(), request.ttl);
    let key_id = fingerprint(&key);
    let audit_event = AuditEvent::new("context create", &name)
        .with(&serde_json::json!({"role": request.role, "clusters": request.clusters, "pools": request.pools, "key": key_id}));
    let Json(context) =
        user.change(audit_event, move |state, by| state.create_context(&request, key_id, &by.name)).await?;
    Ok(Json(NewContext {
        context,
        certificate: api.pki.authority().issue_context(&key, &name.to_string(), ttl).map_err(unavailable)?,
    }))
}

pub async fn log_in(
    State(api): State<Api>,
    Extension(intent): Extension<Intent>,
    Body(request): Body<LoginRequest>,
) -> Reply<NewContext> {
    intent.set(&AuditEvent::new("login", ""), false);
    let key = requested_key(&request.csr)?;
    let (key_id, (name, grants)) = (fingerprint(&key), api.logins.review(request.token).await?);
    let audit_event =
        AuditEvent::new("login", "").with(&serde_json::json!({"grants": grants, "key": key_id}));
    let log_in = api.engine.call(move |state| {
        let context = state.audited(&name, audit_event, |state| state.log_in(&name, grants, key_id))?;
        Ok((context, state.config.login.ttl))
    });
    let (context, ttl) = log_in.await?;
    let certificate = api.pki.authority().issue_context(&key, &context.name, ttl).map_err(unavailable)?;
    Ok(Json(NewContext { context, certificate }))
}

pub async fn revoke_context(user: User, Path(name): Path<String>) -> Reply<RevokedContext> {
    user.change(AuditEvent::new("context revoke", &name), move |state, _| state.revoke_context(&name)).await
}

pub async fn audit(user: User, paging: Query<Paging>) -> Listing<AuditEntry> {
    user.list(paging, |state, by, paging| {
        let entries = state.audit.entries.values().filter(|it| !by.is_scoped() || it.by == by.name);
        paging.page(entries, |it| it.id, |it| Ok(it.clone()))
    })
    .await
}
