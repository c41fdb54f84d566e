//! The checks that every request passes: who is asking, and the limits of size and time.

use std::time::Duration;

use axum::Json;
use axum::extract::{DefaultBodyLimit, FromRequest, FromRequestParts, Request};
use axum::http::{StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::trust::{Fingerprint, Role};

use super::refusals::Intent;
use super::{Api, Reply};
use crate::audit::Deed;
use crate::engine::Engine;
use crate::enrolment::Caller;
use crate::state::State;

const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// In KiB, for an inventory or a folder of files to apply.
pub const LARGE: usize = 16 << 10;

impl FromRequestParts<Api> for Caller {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self, Refusal> {
        parts.extensions.get::<Option<Self>>().copied().flatten().ok_or_else(|| {
            Refusal::new(
                RefusalKind::Unauthenticated,
                "no client certificate was given",
                "Use a context, such as admin.toml.",
            )
        })
    }
}

/// A person's only way to the state. The role is checked in the same turn as the work.
pub struct User {
    engine: Engine,
    caller: Caller,
    intent: Intent,
}

impl FromRequestParts<Api> for User {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Refusal> {
        let intent = parts.extensions.get().cloned().unwrap_or_default();
        let user = Self {
            engine: api.engine.clone(),
            caller: Caller::from_request_parts(parts, api).await?,
            intent,
        };
        // Checked here too, so that nobody else's body is ever read.
        user.read(|_| Ok(())).await.map(|_| user)
    }
}

impl User {
    pub fn key(&self) -> Fingerprint {
        self.caller.key
    }

    /// `work` also gets the caller's name.
    pub async fn run<T: Send + 'static>(
        &self,
        role: Role,
        work: impl FnOnce(&mut State, &str) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        let caller = self.caller;
        self.engine
            .call(move |state| state.require(caller, role).and_then(|by| work(state, &by)))
            .await
            .map(Json)
    }

    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&State) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.run(Role::ReadOnly, |state, _| work(state)).await
    }

    /// For admins only, and on the record.
    pub async fn change<T: Send + 'static>(
        &self,
        deed: Deed,
        work: impl FnOnce(&mut State, &str) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.plan_or_change(false, deed, work).await
    }

    /// For a handler that has work to do before the change itself, none of which a refused caller may cause.
    pub async fn authorise(&self, dry_run: bool, deed: &Deed) -> Result<(), Refusal> {
        self.plan_or_change(dry_run, deed.clone(), |_, _| Ok(())).await.map(drop)
    }

    /// A read-only context may ask for a dry run.
    pub async fn plan_or_change<T: Send + 'static>(
        &self,
        dry_run: bool,
        deed: Deed,
        work: impl FnOnce(&mut State, &str) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        self.intent.set(&deed, dry_run);
        let role = if dry_run { Role::ReadOnly } else { Role::Admin };
        self.run(role, |state, by| state.audited(by, deed, |state| work(state, by))).await
    }
}

/// A JSON body of at most so many KiB.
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

/// axum's own, with refusals in the usual form.
macro_rules! from_url {
    ($($part:ident),*) => {$(
        pub struct $part<T>(pub T);

        impl<T: DeserializeOwned + Send> FromRequestParts<Api> for $part<T> {
            type Rejection = Refusal;

            async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Refusal> {
                let found = axum::extract::$part::from_request_parts(parts, api).await;
                let refuse = |error| Refusal::invalid(error, "/v1/openapi.json says what each route takes.");
                found.map(|it| Self(it.0)).map_err(|rejection| refuse(rejection.body_text()))
            }
        }
    )*};
}

from_url!(Path, Query);
