//! The routes, and the checks that every request passes.

mod agents;
mod clusters;
mod fleet;
mod pids;
mod rollouts;
mod upgrades;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, FromRequest, FromRequestParts, Request};
use axum::http::{StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use serde::de::DeserializeOwned;

use super::authority::Authority;
use super::engine::Engine;
use super::enrolment::Caller;
use super::state::State;
use crate::model::refusal::{Refusal, RefusalKind};

const MAX_BODY: usize = 256 << 10;
const MAX_INVENTORY: usize = 16 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

type Reply<T> = Result<Json<T>, Refusal>;

#[derive(Clone)]
struct Api {
    engine: Engine,
    authority: Arc<Authority>,
}

pub fn router(engine: Engine, authority: Arc<Authority>) -> Router {
    Router::new()
        .route("/v1/agent/enrol", post(agents::enrol))
        .route("/v1/agent/sync", post(agents::sync))
        .route("/v1/tokens", post(fleet::create_token))
        .route("/v1/nodes", get(fleet::nodes))
        .route("/v1/nodes/{node}", get(fleet::node).delete(fleet::remove_node))
        .route("/v1/nodes/{node}/approve", post(fleet::approve_node))
        .route("/v1/nodes/{node}/labels", post(fleet::label_node))
        .route("/v1/approvals", post(fleet::approve_all).layer(DefaultBodyLimit::max(MAX_INVENTORY)))
        .route("/v1/clusters", get(clusters::list))
        .route("/v1/clusters/{cluster}", post(clusters::add).delete(clusters::remove))
        .route("/v1/pools", get(fleet::pools))
        .route("/v1/pools/{pool}", post(fleet::set_pool).delete(fleet::delete_pool))
        .route("/v1/pools/{pool}/pause", post(fleet::pause_pool))
        .route("/v1/pools/{pool}/resume", post(fleet::resume_pool))
        .route("/v1/mtu", get(rollouts::mtu_settings).post(rollouts::set_mtu))
        .route("/v1/mtu/{cluster}", delete(rollouts::unset_mtu))
        .route("/v1/kubeletconfigs", get(pids::list).post(pids::change))
        .route("/v1/kubeletconfigs/{cluster}", get(pids::describe_only))
        .route("/v1/kubeletconfigs/{cluster}/{name}", get(pids::describe_named))
        .route("/v1/upgrades", post(upgrades::start))
        .route("/v1/rollouts", get(rollouts::list))
        .route("/v1/rollouts/{id}", get(rollouts::show))
        .route("/v1/rollouts/{id}/abort", post(rollouts::abort))
        .route("/v1/rollouts/{id}/retry", post(rollouts::retry))
        .route("/v1/rollouts/{id}/skip", post(rollouts::skip))
        .fallback(async || {
            Refusal::new(
                RefusalKind::NotFound,
                "the coordinator has no such route",
                "It may be older than this client.",
            )
        })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(Api { engine, authority })
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.kind {
            RefusalKind::Invalid => StatusCode::BAD_REQUEST,
            RefusalKind::NotFound => StatusCode::NOT_FOUND,
            RefusalKind::Conflict => StatusCode::CONFLICT,
            RefusalKind::Unauthenticated => StatusCode::UNAUTHORIZED,
            RefusalKind::Forbidden => StatusCode::FORBIDDEN,
            RefusalKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, Json(self)).into_response()
    }
}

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

/// An administrator's only way to the state. The role is checked in the same turn as the work.
struct Admin {
    engine: Engine,
    caller: Caller,
}

impl FromRequestParts<Api> for Admin {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Refusal> {
        let admin =
            Self { engine: api.engine.clone(), caller: Caller::from_request_parts(parts, api).await? };
        // Checked here too, so that nobody else's body is ever read.
        admin.run(|_, _| Ok(())).await.map(|_| admin)
    }
}

impl Admin {
    /// `work` also gets the caller's name.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut State, String) -> Result<T, Refusal> + Send + 'static,
    ) -> Reply<T> {
        let caller = self.caller;
        self.engine
            .call(move |state| state.require_admin(caller).and_then(|by| work(state, by)))
            .await
            .map(Json)
    }
}

/// A JSON body, within the limits of size and time.
struct Body<T>(T);

impl<T: DeserializeOwned> FromRequest<Api> for Body<T> {
    type Rejection = Response;

    async fn from_request(request: Request, api: &Api) -> Result<Self, Response> {
        let (status, error) = match tokio::time::timeout(BODY_TIMEOUT, Json::from_request(request, api)).await
        {
            Ok(Ok(Json(body))) => return Ok(Self(body)),
            Ok(Err(rejection)) => (rejection.status(), rejection.body_text()),
            Err(_) => (StatusCode::REQUEST_TIMEOUT, "the request's body came too slowly".into()),
        };
        let hint =
            format!("Send JSON of at most {} KiB within {} s.", MAX_BODY >> 10, BODY_TIMEOUT.as_secs());
        Err((status, Json(Refusal::invalid(error, hint))).into_response())
    }
}
