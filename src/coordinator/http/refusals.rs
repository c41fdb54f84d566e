//! Puts refused requests into the audit trail, whichever check or handler refused them.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use sluice_api::refusal::Refusal;

use super::extract::{Api, Intent};
use crate::state::audit::AuditEvent;
use crate::state::trust::Caller;

/// A read or a dry run is recorded only if it was refused for who asked.
pub async fn record(State(api): State<Api>, mut request: Request, next: Next) -> Response {
    // A clone of the URI would pin the connection's read buffer for the whole of a long poll.
    let path = request.uri().path().to_owned();
    let (method, intent) = (request.method().clone(), Intent::default());
    let caller = request.extensions().get::<Option<Caller>>().copied().flatten();
    let address = request.extensions().get::<IpAddr>().copied();
    request.extensions_mut().insert(intent.clone());
    let response = next.run(request).await;

    let (status, intent) = (response.status(), intent.get());
    let is_change = method != Method::GET && intent.is_none_or(|(_, dry_run)| !dry_run);
    let is_denied = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
    if !(is_denied || (is_change && status.is_client_error())) {
        return response;
    }
    let audit_event =
        intent.map_or_else(|| AuditEvent::new(method.as_str(), path), |(audit_event, _)| audit_event.clone());
    // A body that cannot be parsed leaves only its status, since the parser's words could quote a credential.
    let why =
        response.extensions().get::<Refusal>().map_or_else(|| status.to_string(), |it| it.error.clone());
    let recorded = api.engine.call(move |state| {
        let by_address = || format!("({})", address.map_or("unknown".into(), |it| it.to_string()));
        let by = caller.and_then(|caller| state.trust.owner_of(&caller.key)).unwrap_or_else(by_address);
        state.audit_refusal(&by, &audit_event, &why);
        Ok(())
    });
    // The engine has logged it if the store failed, and the refusal stands all the same.
    drop(recorded.await);
    response
}
