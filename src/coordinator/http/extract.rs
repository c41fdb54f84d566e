//! These extractors make the checks that every request passes: who is asking, and the limits of size and time.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Json;
use axum::extract::{DefaultBodyLimit, FromRequest, FromRequestParts, Request};
use axum::http::{StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;
use sluice_api::refusal::{Refusal, RefusalKind};

use super::error::HttpError;
use crate::dashboard::SharedDashboard;
use crate::engine::Engine;
use crate::exporter::Exporter;
use crate::login::Logins;
use crate::pki::Pki;
use crate::state::audit::AuditEvent;
use crate::state::trust::Caller;

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// An inventory, or a folder of files to apply, may have this many KiB.
pub const LARGE: usize = 16 << 10;

#[derive(Clone)]
pub struct Api {
    pub engine: Engine,
    pub pki: Arc<Pki>,
    pub exporter: Arc<Exporter>,
    pub logins: Arc<Logins>,
    pub dashboard: Option<SharedDashboard>,
}

/// A handler leaves here what it was asked for, and whether that was a dry run, in case it is refused.
#[derive(Clone, Default)]
pub struct Intent(Arc<OnceLock<(AuditEvent, bool)>>);

impl Intent {
    pub fn set(&self, audit_event: &AuditEvent, dry_run: bool) {
        self.0.get_or_init(|| (audit_event.clone(), dry_run));
    }

    pub fn get(&self) -> Option<&(AuditEvent, bool)> {
        self.0.get()
    }
}

impl FromRequestParts<Api> for Caller {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self, HttpError> {
        parts.extensions.get::<Option<Self>>().copied().flatten().ok_or_else(|| {
            Refusal::new(
                RefusalKind::Unauthenticated,
                "no client certificate was given",
                "Use a context, such as admin.toml.",
            )
            .into()
        })
    }
}

/// A body is JSON of at most `KIB` KiB.
pub struct Body<T, const KIB: usize = 256>(pub T);

impl<T: DeserializeOwned, const KIB: usize> FromRequest<Api> for Body<T, KIB> {
    type Rejection = Response;

    async fn from_request(mut request: Request, api: &Api) -> Result<Self, Response> {
        DefaultBodyLimit::max(KIB << 10).apply(&mut request);
        let (status, error) = if request.body().size_hint().lower() > (KIB << 10) as u64 {
            (StatusCode::PAYLOAD_TOO_LARGE, "the request's body is too large".into())
        } else {
            match tokio::time::timeout(BODY_TIMEOUT, Json::from_request(request, api)).await {
                Ok(Ok(Json(body))) => return Ok(Self(body)),
                Ok(Err(rejection)) => (rejection.status(), rejection.body_text()),
                Err(_) => (StatusCode::REQUEST_TIMEOUT, "the request's body came too slowly".into()),
            }
        };
        let hint = format!("Send JSON of at most {KIB} KiB within {} s.", BODY_TIMEOUT.as_secs());
        Err((status, Json(Refusal::invalid(error, hint))).into_response())
    }
}

/// Wraps axum's own extractors, so that their rejections are refusals in the usual form.
macro_rules! from_url {
    ($($part:ident),*) => {$(
        pub struct $part<T>(pub T);

        impl<T: DeserializeOwned + Send> FromRequestParts<Api> for $part<T> {
            type Rejection = HttpError;

            async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, HttpError> {
                let found = axum::extract::$part::from_request_parts(parts, api).await;
                let refuse = |error| Refusal::invalid(error, "/v1/openapi.json says what each route takes.");
                found.map(|it| Self(it.0)).map_err(|rejection| refuse(rejection.body_text()).into())
            }
        }
    )*};
}

from_url!(Path, Query);
