//! `sluice dashboard` serves a page on loopback that shows the fleet, and acts with the user's own context.
//!
//! Every view is HTML made here, where maud escapes all text. The script only fetches it again and patches the page.

mod actions;
mod guard;
mod limits;
mod nodes;
mod overview;
mod parts;
mod pools;
mod rollouts;
mod session;
mod skew;
mod view;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::http::{StatusCode, header};
use axum::routing::{get, post};
use axum::{Router, middleware};
use sluice_client::Client;
use tokio::net::TcpListener;

use self::guard::Guard;
use self::session::Session;

pub struct Dashboard {
    listener: TcpListener,
    router: Router,
    /// The token is in the URL's fragment, which a browser sends to no server and writes in no Referer.
    pub url: String,
}

impl Dashboard {
    pub async fn open(client: Client, port: u16) -> Result<Self> {
        let session = Arc::new(Session { context: client.own_context().await?, client });
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.map_err(|error| {
            anyhow::anyhow!(
                "cannot listen on port {port}: {error}\n  Choose another --port, or leave it out."
            )
        })?;
        let (guard, token) = Guard::new()?;
        let url = format!("http://{}/#token={token}", listener.local_addr()?);
        Ok(Self { listener, router: router(session, Arc::new(guard)), url })
    }

    pub async fn serve(self) -> Result<()> {
        axum::serve(self.listener, self.router).await.context("cannot serve the dashboard")
    }
}

fn router(session: Arc<Session>, guard: Arc<Guard>) -> Router {
    let asset =
        |kind: &'static str, text: &'static str| get(async move || ([(header::CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/view/", get(overview::show))
        .route("/view/context", get(overview::context))
        .route("/view/rollouts", get(rollouts::list))
        .route("/view/rollouts/{id}", get(rollouts::show))
        .route("/view/nodes", get(nodes::list))
        .route("/view/nodes/{cluster}/{name}", get(nodes::show))
        .route("/view/pools", get(pools::list))
        .route("/view/limits", get(limits::list))
        .route("/view/skew", get(skew::show))
        .route("/csv/{id}", get(rollouts::csv))
        .route("/act/steer", post(actions::steer))
        .route("/act/limit", post(limits::change))
        .route_layer(middleware::from_fn_with_state(guard.clone(), guard::require_session))
        .with_state(session)
        .route("/session", post(guard::open_session).with_state(guard))
        .route("/", asset("text/html; charset=utf-8", include_str!("assets/index.html")))
        .route("/page.css", asset("text/css", include_str!("assets/page.css")))
        .route("/page.js", asset("text/javascript", include_str!("assets/page.js")))
        .fallback(async || (StatusCode::NOT_FOUND, "There is no such view. Choose one above."))
        .layer(middleware::from_fn(guard::keep_other_sites_out))
}
