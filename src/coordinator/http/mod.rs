//! Lists the routes of the coordinator's API. `docs/openapi.json` is generated from this table, from the registered
//! kinds of change, and from the handlers' own types.

mod agents;
mod ca;
mod clusters;
mod diagnosis;
pub mod error;
pub mod extract;
mod fleet;
mod fresh_reports;
mod mtu;
#[cfg(test)]
mod openapi;
mod paging;
mod people;
mod pids;
mod refusals;
mod rollouts;
pub mod starts;
mod text;
pub mod user;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::{Extension, Router, middleware, routing};
use sluice_api::grant::Role::{Admin, Approver, Operator, Viewer};
use sluice_api::refusal::{Refusal, RefusalKind};
use sluice_api::request::ChangeRequest;
use sluice_planners::{KindVisitor, Planners, Registered};

use self::error::HttpError;
use self::extract::Api;
use self::user::Audience::{Fleet, NoContext, Scoped};
use crate::exporter::Exporter;

/// Only the test builds the OpenAPI document, so the program carries no code for it.
/// A route's operation id is the path of its handler, unless `as` gives another.
macro_rules! routes {
    ($($method:ident $path:literal [$audience:expr] $handler:path $(as $id:literal)?: $summary:literal,)*) => {
        fn routes() -> Router<Api> {
            Router::new()$(.route($path, routing::$method($handler).layer(Extension($audience))))*
        }

        #[test]
        fn the_committed_openapi_document_is_current() {
            let mut document = openapi::Document::new();
            $(
                let id = [$($id,)? stringify!($handler)][0].replace("::", "_");
                document.add($path, aide::axum::routing::$method($handler), &id, $summary);
            )*
            Planners::visit_kinds(&mut document);
            document.assert_is_committed();
        }
    };
}

routes! {
    post "/v1/agent/enrol" [NoContext] agents::enrol: "Enrol a node's key, or renew its certificate",
    post "/v1/agent/sync" [NoContext] agents::sync: "Report a node's state, and wait for its next order",
    post "/v1/agent/diagnosis" [NoContext] diagnosis::of_node: "Send the checks that a reply has asked for",
    post "/v1/login" [NoContext] people::log_in: "Trade a token of the hub cluster for a short-lived context",
    post "/v1/tokens" [Scoped(Admin)] people::create_token: "Make a join token",
    get "/v1/contexts" [Scoped(Viewer)] people::contexts: "List contexts",
    get "/v1/context" [Scoped(Viewer)] people::own_context: "Show the caller's own context",
    post "/v1/contexts" [Fleet(Admin)] people::create_context: "Issue a context's certificate",
    delete "/v1/contexts/{name}" [Fleet(Admin)] people::revoke_context: "Revoke a context",
    post "/v1/context/renew" [Scoped(Viewer)] ca::renew_context: "Have the current CA certify the caller's own key",
    post "/v1/dashboard/links" [Scoped(Viewer)] people::dashboard_link: "Make a link that lets one browser into the shared dashboard",
    get "/v1/ca" [Fleet(Viewer)] ca::status: "Show the CA, and who has yet to take it up",
    post "/v1/ca/rotate" [Fleet(Admin)] ca::rotate: "Make a new CA, and go on accepting the old one",
    post "/v1/ca/finish" [Fleet(Admin)] ca::finish: "Retire the old CA",
    get "/v1/audit" [Scoped(Viewer)] people::audit: "List who did what, oldest first",
    get "/v1/nodes" [Scoped(Viewer)] fleet::nodes: "List nodes, with those that wait for approval",
    get "/v1/nodes/{node}" [Scoped(Viewer)] fleet::node: "Show a node",
    delete "/v1/nodes/{node}" [Scoped(Admin)] fleet::remove_node: "Revoke a node's key, and free its name",
    post "/v1/nodes/{node}/approve" [Scoped(Admin)] fleet::approve_node: "Let a node enrol",
    post "/v1/nodes/{node}/labels" [Fleet(Admin)] fleet::label_node: "Set or remove a node's labels",
    post "/v1/approvals" [Fleet(Admin)] fleet::approve_all: "Let the nodes of an inventory enrol",
    post "/v1/confirmations" [Fleet(Admin)] fleet::confirm_nodes: "Go on without hearing from nodes after a restore",
    get "/v1/clusters" [Scoped(Viewer)] clusters::list: "List added clusters",
    post "/v1/clusters/{cluster}" [Fleet(Admin)] clusters::add: "Add a cluster, or replace its credentials",
    delete "/v1/clusters/{cluster}" [Fleet(Admin)] clusters::remove: "Stop following a cluster's API",
    get "/v1/clusters/{cluster}/diagnosis" [Scoped(Viewer)] diagnosis::of_cluster: "Check a cluster and its nodes",
    get "/v1/pools" [Scoped(Viewer)] fleet::pools: "List pools",
    post "/v1/pools/{pool}" [Scoped(Admin)] fleet::set_pool: "Make or change a pool",
    delete "/v1/pools/{pool}" [Fleet(Admin)] fleet::delete_pool: "Delete a pool",
    post "/v1/pools/{pool}/pause" [Scoped(Operator)] fleet::pause_pool: "Pause a pool",
    post "/v1/pools/{pool}/resume" [Scoped(Operator)] fleet::resume_pool: "Resume a pool",
    get "/v1/mtu" [Scoped(Viewer)] mtu::list as "starts_mtu_settings": "List the MTUs that late nodes are brought to",
    delete "/v1/mtu/{cluster}" [Scoped(Admin)] mtu::unset as "starts_unset_mtu": "Forget a cluster's MTU",
    get "/v1/kubeletconfigs" [Scoped(Viewer)] pids::list: "List kubelet configs",
    get "/v1/kubeletconfigs/{cluster}" [Scoped(Viewer)] pids::describe_only: "Show a cluster's only config",
    get "/v1/kubeletconfigs/{cluster}/{name}" [Scoped(Viewer)] pids::describe_named: "Show a config; the cluster is - if it has none",
    post "/v1/apply" [Fleet(Admin)] starts::apply: "Plan or apply pools, kubelet configs and rollouts together",
    get "/v1/rollouts" [Scoped(Viewer)] rollouts::list: "List rollouts, oldest first",
    get "/v1/rollouts/{id}" [Scoped(Viewer)] rollouts::show: "Show a rollout, and what it is waiting for",
    get "/v1/rollouts/{id}/report" [Scoped(Viewer)] rollouts::report: "Give a rollout's times and causes of failure",
    post "/v1/rollouts/{id}/approve" [Scoped(Approver)] rollouts::approve: "Let pools that need approval go on",
    post "/v1/rollouts/{id}/abort" [Scoped(Operator)] rollouts::abort: "Undo a rollout",
    post "/v1/rollouts/{id}/retry" [Scoped(Operator)] rollouts::retry: "Give failed nodes their step again",
    post "/v1/rollouts/{id}/skip" [Scoped(Operator)] rollouts::skip: "Go on without a node",
    get "/v1/openapi.json" [Scoped(Viewer)] text::document as "document": "Give this document",
    get "/metrics" [Fleet(Viewer)] text::metrics as "metrics": "Give Prometheus metrics",
}

/// This visitor adds the route that starts each kind of change.
struct ChangeRoutes(Router<Api>);

impl KindVisitor for ChangeRoutes {
    fn visit<P: Registered>(&mut self) {
        let path = format!("/v1/{}", P::Request::ROUTE);
        self.0 = std::mem::take(&mut self.0)
            .route(&path, routing::post(starts::change::<P>).layer(Extension(Scoped(Operator))));
    }
}

pub fn router(api: Api) -> Router {
    let unknown = || {
        HttpError(Refusal::new(
            RefusalKind::NotFound,
            "the coordinator has no such route",
            "It may be older than this client.",
        ))
    };
    let mut routes = ChangeRoutes(routes());
    Planners::visit_kinds(&mut routes);
    routes
        .0
        .fallback(async move || unknown())
        .method_not_allowed_fallback(async move || (StatusCode::METHOD_NOT_ALLOWED, unknown()))
        .layer(middleware::from_fn_with_state(api.clone(), refusals::record))
        .with_state(api)
}

/// This router serves a scraper that has no certificate.
pub fn metrics_router(exporter: Arc<Exporter>) -> Router {
    Router::new().route("/metrics", routing::get(async move || text::scrape(&exporter).await))
}
