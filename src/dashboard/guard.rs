//! The guard keeps other sites, and other users of this machine, from acting with the user's context.
//!
//! The one-time token buys a secret that the page sends in a header. A cookie would not do: browsers send those to
//! every port of a host, and with other sites' requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sluice_api::trust::Fingerprint;
use sluice_os::secret;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const SPENT: &str =
    "This link has been used, or is not this dashboard's. Start `sluice dashboard` again for a new one.";

pub struct Guard {
    token: String,
    is_spent: AtomicBool,
    secret: String,
}

impl Guard {
    /// Returns the guard and its one-time token.
    pub fn new() -> Result<(Self, String)> {
        let token = secret::new()?;
        Ok((Self { token: token.clone(), is_spent: AtomicBool::new(false), secret: secret::new()? }, token))
    }
}

/// Hashes are compared, so the time that it takes tells nothing.
fn has_bearer(headers: &HeaderMap, expected: &str) -> bool {
    let given = headers.get(header::AUTHORIZATION).and_then(|it| it.as_bytes().strip_prefix(b"Bearer "));
    given.is_some_and(|given| Fingerprint::of(given) == Fingerprint::of(expected.as_bytes()))
}

pub async fn open_session(State(guard): State<Arc<Guard>>, headers: HeaderMap) -> Response {
    match has_bearer(&headers, &guard.token) && !guard.is_spent.swap(true, Ordering::SeqCst) {
        true => guard.secret.clone().into_response(),
        false => (StatusCode::UNAUTHORIZED, SPENT).into_response(),
    }
}

pub async fn require_session(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    match has_bearer(request.headers(), &guard.secret) {
        true => next.run(request).await,
        false => (StatusCode::UNAUTHORIZED, "Open the link that `sluice dashboard` printed.").into_response(),
    }
}

/// A name that another site has pointed at loopback shows in Host. Any port will do, since ssh may forward one.
fn is_from_own_page(headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    host.is_some_and(|host| {
        ["127.0.0.1", "localhost", "[::1]"].contains(&host.host())
            && headers.get(header::ORIGIN).is_none_or(|origin| *origin == format!("http://{host}"))
    })
}

pub async fn keep_other_sites_out(request: Request, next: Next) -> Response {
    let mut response = match is_from_own_page(request.headers()) {
        true => next.run(request).await,
        false => (StatusCode::FORBIDDEN, "Only the dashboard's own page may ask, by a loopback name.")
            .into_response(),
    };
    for (name, value) in [
        ("content-security-policy", POLICY),
        ("cache-control", "no-store"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "same-origin"),
        ("x-content-type-options", "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
