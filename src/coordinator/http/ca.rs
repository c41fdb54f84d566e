//! These routes show and rotate the CA, and move a context to the new one.

use axum::Json;
use axum::extract::State;
use sluice_api::ca::{CaStatus, Renewal, RenewalRequest, RotationOptions};
use sluice_api::refusal::Refusal;

use super::agents::requested_key;
use super::error::Reply;
use super::extract::{Api, Body};
use super::user::User;
use crate::authority::fingerprint;
use crate::engine::unavailable;
use crate::state::audit::AuditEvent;

pub async fn status(State(api): State<Api>, user: User) -> Reply<CaStatus> {
    user.read(move |state, _| state.ca_status(&api.pki.first)).await
}

pub async fn rotate(
    State(api): State<Api>,
    user: User,
    Body(request): Body<RotationOptions>,
) -> Reply<CaStatus> {
    let pki = api.pki.clone();
    let rotate = user.change(AuditEvent::new("ca rotate", "").with(&request), move |state, _| {
        state.rotate_ca(&pki.first, request.force)?;
        state.ca_status(&pki.first)
    });
    let status = rotate.await?;
    api.pki.refresh(&api.engine).await.map_err(|error| unavailable(format!("{error:#}")))?;
    Ok(status)
}

pub async fn finish(
    State(api): State<Api>,
    user: User,
    Body(request): Body<RotationOptions>,
) -> Reply<CaStatus> {
    let callers_ca = user.caller().and_then(|it| it.ca);
    user.change(AuditEvent::new("ca finish", "").with(&request), move |state, _| {
        state.finish_rotation(callers_ca, request.force)?;
        state.ca_status(&api.pki.first)
    })
    .await
}

pub async fn renew_context(
    State(api): State<Api>,
    user: User,
    Body(request): Body<RenewalRequest>,
) -> Reply<Renewal> {
    let key = requested_key(&request.csr)?;
    let key_id = Some(fingerprint(&key)).filter(|it| Some(*it) == user.key());
    let key_id = key_id.ok_or_else(|| {
        Refusal::invalid("the request is for another key", "Sign it with the context's own.")
    })?;
    let authority = api.pki.authority();
    let ca = authority.fingerprint();
    let Json((name, lifetime, trust)) = user
        .change(AuditEvent::new("context renew", ""), move |state, _| {
            state.renew_context(key_id, ca, &api.pki.first)
        })
        .await?;
    Ok(Json(Renewal {
        certificate: authority.issue_context(&key, &name, lifetime).map_err(unavailable)?,
        trust,
    }))
}
