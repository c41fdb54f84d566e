//! These extractors make the checks that every request passes: who is asking, and the limits of size and time.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::Json;
use axum::extract::{DefaultBodyLimit, FromRequest, FromRequestParts, Request};
use axum::http::{StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;
use sluice_api::owner::Owner;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::trust::{Fingerprint, Role};

use super::error::{HttpError, Reply};
use crate::authority::Authority;
use crate::engine::Engine;
use crate::exporter::Exporter;
use crate::state::State;
use crate::state::audit::AuditEvent;
use crate::state::trust::Caller;

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// An inventory, or a folder of files to apply, may have this many KiB.
pub const LARGE: usize = 16 << 10;

#[derive(Clone)]
pub struct Api {
    pub engine: Engine,
    pub authority: Arc<Authority>,
    pub exporter: Arc<Exporter>,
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

/// A `User` is a person's only way to the state. The role is checked in the same turn as the work.
pub struct User {
    engine: Engine,
    identity: Identity,
    intent: Intent,
}

#[derive(Clone)]
enum Identity {
    Context(Caller),
    /// An object of the hub cluster acts as an admin. The hub's own RBAC has decided who may write it.
    Object(String),
}

impl FromRequestParts<Api> for User {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, HttpError> {
        let intent = parts.extensions.get().cloned().unwrap_or_default();
        let user = Self {
            engine: api.engine.clone(),
            identity: Identity::Context(Caller::from_request_parts(parts, api).await?),
            intent,
        };
        // The role is checked here too, so that no body is ever read from a caller who has none.
        user.read(|_| Ok(())).await.map(|_| user)
    }
}

impl User {
    pub fn for_object(engine: Engine, object: String) -> Self {
        Self { engine, identity: Identity::Object(object), intent: Intent::default() }
    }

    pub fn key(&self) -> Option<Fingerprint> {
        match &self.identity {
            Identity::Context(caller) => Some(caller.key),
            Identity::Object(_) => None,
        }
    }

    pub fn as_owner(&self) -> Option<Owner> {
        match &self.identity {
            Identity::Context(_) => None,
            Identity::Object(object) => Some(Owner::Object(object.clone())),
        }
    }

    /// Runs `work` if the caller has the role, and passes it the caller's name.
    pub async fn run<T: Send + 'static>(
        &self,
        role: Role,
        work: impl FnOnce(&mut State, &str) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        let identity = self.identity.clone();
        self.engine
            .call(move |state| match identity {
                Identity::Context(caller) => state.require(caller, role).and_then(|by| work(state, &by)),
                Identity::Object(object) => work(state, &object),
            })
            .await
            .map(Json)
            .map_err(HttpError)
    }

    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&State) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.run(Role::ReadOnly, |state, _| work(state)).await
    }

    /// Only an admin may make a change, and it goes into the audit trail.
    pub async fn change<T: Send + 'static>(
        &self,
        audit_event: AuditEvent,
        work: impl FnOnce(&mut State, &str) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.plan_or_change(false, audit_event, work).await
    }

    /// Checks the role early, for a handler whose preparations a refused caller must not set off.
    pub async fn authorise(&self, dry_run: bool, audit_event: &AuditEvent) -> Result<(), HttpError> {
        self.plan_or_change(dry_run, audit_event.clone(), |_, _| Ok(())).await.map(drop)
    }

    /// A read-only context may ask for a dry run.
    pub async fn plan_or_change<T: Send + 'static>(
        &self,
        dry_run: bool,
        audit_event: AuditEvent,
        work: impl FnOnce(&mut State, &str) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.intent.set(&audit_event, dry_run);
        let role = if dry_run { Role::ReadOnly } else { Role::Admin };
        self.run(role, |state, by| state.audited(by, audit_event, |state| work(state, by))).await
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
