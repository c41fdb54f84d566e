//! The routes. `docs/openapi.json` is generated from this table and from the handlers' own types.

mod agents;
mod clusters;
mod extract;
mod fleet;
#[cfg(test)]
mod openapi;
mod paging;
mod people;
mod pids;
mod refusals;
mod roll_call;
mod rollouts;
mod starts;

use std::sync::Arc;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router, middleware, routing};
use sluice_api::refusal::{Refusal, RefusalKind};

use self::extract::{Body, Path, Query, User};
use crate::authority::Authority;
use crate::engine::Engine;
use crate::metrics::Metrics;

type Reply<T> = Result<Json<T>, Refusal>;

#[derive(Clone)]
struct Api {
    engine: Engine,
    authority: Arc<Authority>,
    metrics: Arc<Metrics>,
}

macro_rules! routes {
    ($($method:ident $path:literal $handler:path: $summary:literal,)*) => {
        fn routes() -> Router<Api> {
            Router::new()$(.route($path, routing::$method($handler)))*
        }

        #[cfg(test)]
        fn describe(document: &mut openapi::Document) {
            $(document.add(stringify!($method), $path, stringify!($handler), $summary, $handler);)*
        }
    };
}

routes! {
    post "/v1/agent/enrol" agents::enrol: "Enrol a node's key, or renew its certificate",
    post "/v1/agent/sync" agents::sync: "Report a node's state, and wait for its next order",
    post "/v1/tokens" people::create_token: "Make a join token",
    get "/v1/contexts" people::contexts: "List contexts",
    get "/v1/context" people::own_context: "Show the caller's own context",
    post "/v1/contexts" people::create_context: "Issue a context's certificate",
    delete "/v1/contexts/{name}" people::revoke_context: "Revoke a context",
    get "/v1/audit" people::audit: "List who did what, oldest first",
    get "/v1/nodes" fleet::nodes: "List nodes, with those that wait for approval",
    get "/v1/nodes/{node}" fleet::node: "Show a node",
    delete "/v1/nodes/{node}" fleet::remove_node: "Revoke a node's key, and free its name",
    post "/v1/nodes/{node}/approve" fleet::approve_node: "Let a node enrol",
    post "/v1/nodes/{node}/labels" fleet::label_node: "Set or remove a node's labels",
    post "/v1/approvals" fleet::approve_all: "Let the nodes of an inventory enrol",
    post "/v1/confirmations" fleet::confirm_nodes: "Go on without hearing from nodes after a restore",
    get "/v1/clusters" clusters::list: "List added clusters",
    post "/v1/clusters/{cluster}" clusters::add: "Add a cluster, or replace its credentials",
    delete "/v1/clusters/{cluster}" clusters::remove: "Stop following a cluster's API",
    get "/v1/pools" fleet::pools: "List pools",
    post "/v1/pools/{pool}" fleet::set_pool: "Make or change a pool",
    delete "/v1/pools/{pool}" fleet::delete_pool: "Delete a pool",
    post "/v1/pools/{pool}/pause" fleet::pause_pool: "Pause a pool",
    post "/v1/pools/{pool}/resume" fleet::resume_pool: "Resume a pool",
    get "/v1/mtu" starts::mtu_settings: "List the MTUs that late nodes are brought to",
    post "/v1/mtu" starts::set_mtu: "Plan or start an MTU change",
    delete "/v1/mtu/{cluster}" starts::unset_mtu: "Forget a cluster's MTU",
    get "/v1/kubeletconfigs" pids::list: "List kubelet configs",
    post "/v1/kubeletconfigs" pids::change: "Plan or make a change to a kubelet config",
    get "/v1/kubeletconfigs/{cluster}" pids::describe_only: "Show a cluster's only config",
    get "/v1/kubeletconfigs/{cluster}/{name}" pids::describe_named: "Show a config; the cluster is - if it has none",
    post "/v1/upgrades" starts::upgrade: "Plan or start a stage of an upgrade",
    post "/v1/apply" starts::apply: "Plan or apply pools, kubelet configs and rollouts together",
    get "/v1/rollouts" rollouts::list: "List rollouts, oldest first",
    get "/v1/rollouts/{id}" rollouts::show: "Show a rollout, and what it is waiting for",
    get "/v1/rollouts/{id}/report" rollouts::report: "Give a rollout's times and causes of failure",
    post "/v1/rollouts/{id}/approve" rollouts::approve: "Let pools that need approval go on",
    post "/v1/rollouts/{id}/abort" rollouts::abort: "Undo a rollout",
    post "/v1/rollouts/{id}/retry" rollouts::retry: "Give failed nodes their step again",
    post "/v1/rollouts/{id}/skip" rollouts::skip: "Go on without a node",
    get "/v1/openapi.json" document: "Give this document",
    get "/metrics" metrics: "Give Prometheus metrics",
}

pub fn router(engine: Engine, authority: Arc<Authority>, metrics: Arc<Metrics>) -> Router {
    let unknown = || {
        Refusal::new(
            RefusalKind::NotFound,
            "the coordinator has no such route",
            "It may be older than this client.",
        )
    };
    let api = Api { engine, authority, metrics };
    routes()
        .fallback(async move || unknown())
        .method_not_allowed_fallback(async move || (StatusCode::METHOD_NOT_ALLOWED, unknown()))
        .layer(middleware::from_fn_with_state(api.clone(), refusals::record))
        .with_state(api)
}

/// For a scraper that has no certificate.
pub fn metrics_router(metrics: Arc<Metrics>) -> Router {
    Router::new().route("/metrics", routing::get(async move || scrape(&metrics).await))
}

/// A body of the media type given.
struct Text<T>(&'static str, T);

impl<T: IntoResponse> IntoResponse for Text<T> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, self.0)], self.1).into_response()
    }
}

async fn document(_: User) -> Result<Text<&'static str>, Refusal> {
    Ok(Text("application/json", include_str!("../../../docs/openapi.json")))
}

async fn metrics(State(api): State<Api>, _: User) -> Result<Text<String>, Refusal> {
    scrape(&api.metrics).await
}

async fn scrape(metrics: &Metrics) -> Result<Text<String>, Refusal> {
    Ok(Text("application/openmetrics-text; version=1.0.0; charset=utf-8", metrics.encode().await?))
}
