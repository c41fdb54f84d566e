//! Serves the dashboard to a team. A browser's session stands for the context that asked for its link, and each of its
//! requests passes through the API as that context's own. So roles, scopes, expiry and revocation hold as for the CLI.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::http::{Request, Response};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use sluice_api::admin::ContextView;
use sluice_client::{Client, Endpoint};
use sluice_dashboard::{Guard, Reach, Session};

use crate::state::trust::Caller;

#[derive(Clone)]
pub struct DashboardOptions {
    pub listen: SocketAddr,
    /// Browsers reach the dashboard here. The default is the first advertised host, with the port that is listened on.
    pub url: Option<Endpoint>,
}

/// Links and sessions are kept in memory alone, and end with the coordinator's term.
#[derive(Clone)]
pub struct SharedDashboard {
    url: String,
    guard: Arc<Guard<(Caller, ContextView)>>,
}

async fn call(api: Router, caller: Caller, request: reqwest::Request) -> Result<reqwest::Response> {
    let mut request = Request::<reqwest::Body>::try_from(request)?;
    request.extensions_mut().insert(Some(caller));
    let (head, body) = TowerToHyperService::new(api).call(request).await?.into_parts();
    Ok(Response::from_parts(head, axum::body::to_bytes(body, usize::MAX).await?).into())
}

impl SharedDashboard {
    pub fn new(url: Endpoint) -> Self {
        Self { url: url.into(), guard: Guard::new(Reach::Shared).into() }
    }

    pub fn link(&self, caller: Caller, context: ContextView) -> Result<String> {
        self.guard.link(&self.url, context.name.clone(), (caller, context))
    }

    pub fn router(&self, api: Router) -> Router {
        sluice_dashboard::router(self.guard.clone(), move |(caller, context)| {
            let api = api.clone();
            let client =
                Client::in_process(Box::new(move |request| Box::pin(call(api.clone(), caller, request))))?;
            Ok(Session { client, context }.into())
        })
    }
}
