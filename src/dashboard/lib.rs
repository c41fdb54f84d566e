//! The dashboard shows the fleet, and acts with its user's own context. `sluice dashboard` serves it on loopback, and a
//! coordinator can serve it to a team.
//!
//! Every view is HTML made here, where maud escapes all text. The script only fetches it again and patches the page.

mod actions;
mod forms;
mod guard;
mod limits;
mod listing;
mod local;
mod node;
mod nodes;
mod overview;
mod parts;
mod pools;
mod rollouts;
mod session;
mod skew;
mod starts;
mod timeline;
mod view;

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Router, middleware};

pub use self::guard::{Guard, Reach};
pub use self::local::Dashboard;
pub use self::session::Session;
use self::view::ViewError;

/// `resume` makes the session of a user whom the guard has let in.
pub fn router<U: Clone + Send + 'static>(
    guard: Arc<Guard<U>>,
    resume: impl Fn(U) -> anyhow::Result<Arc<Session>> + Clone + Send + Sync + 'static,
) -> Router {
    let asset =
        |kind: &'static str, text: &'static str| get(async move || ([(header::CONTENT_TYPE, kind)], text));
    let (reach, opening, closing) = (guard.reach, guard.clone(), guard.clone());
    let require_session = move |mut request: Request, next: Next| {
        let session = guard.user(request.headers()).map(&resume);
        async move {
            match session {
                Some(Ok(session)) => drop(request.extensions_mut().insert(session)),
                Some(Err(error)) => return ViewError::from(error).into_response(),
                None => return (StatusCode::UNAUTHORIZED, reach.way_in()).into_response(),
            }
            next.run(request).await
        }
    };
    Router::new()
        .route("/view/", get(overview::show))
        .route("/view/context", get(overview::context))
        .route("/view/rollouts", get(rollouts::list))
        .route("/view/rollouts/{id}", get(rollouts::show))
        .route("/view/nodes", get(nodes::list))
        .route("/view/nodes/{cluster}/{name}", get(node::show))
        .route("/view/pools", get(pools::list))
        .route("/view/limits", get(limits::list))
        .route("/view/skew", get(skew::show))
        .route("/csv/{id}", get(rollouts::csv))
        .route("/act/steer", post(actions::steer))
        .route("/act/limit", post(limits::change))
        .route("/act/start", post(starts::change))
        .route_layer(middleware::from_fn(require_session))
        .route(
            "/session",
            post(async move |headers: HeaderMap| opening.open_session(&headers))
                .delete(async move |headers: HeaderMap| closing.close_session(&headers)),
        )
        .route("/", asset("text/html; charset=utf-8", include_str!("assets/index.html")))
        .route("/page.css", asset("text/css", include_str!("assets/page.css")))
        .route("/page.js", asset("text/javascript", include_str!("assets/page.js")))
        .fallback(async || (StatusCode::NOT_FOUND, "There is no such view. Choose one above."))
        .layer(middleware::from_fn_with_state(reach, guard::keep_other_sites_out))
}
