//! The guard keeps other sites, and other people, from acting with a user's context.
//!
//! The one-time token buys a secret that the page sends in a header. A cookie would not do: browsers send those to
//! every port of a host, and with other sites' requests.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sluice_api::trust::Fingerprint;
use sluice_os::secret;

use crate::view::ViewError;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const LINK_LIFE: Duration = Duration::from_mins(10);
const SESSION_LIFE: Duration = Duration::from_hours(12);
/// A user's oldest links and sessions make room, so that no loop can fill the memory.
const MAX_PASSES: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// One user's own command serves the page, and their session ends with it.
    Loopback,
    /// A coordinator serves the page over TLS.
    Shared,
}

impl Reach {
    pub fn way_in(self) -> &'static str {
        match self {
            Self::Loopback => {
                "Open the link that `sluice dashboard` printed, or start that again for a new one."
            }
            Self::Shared => {
                "Run `sluice login` or `sluice dashboard --shared`, and open the link that it prints."
            }
        }
    }
}

/// A pass is a link that has yet to be used, or the session that a link has opened.
struct Pass<U> {
    /// Only hashes are compared, so the time that it takes tells nothing.
    hash: Fingerprint,
    is_link: bool,
    made_at: Instant,
    name: String,
    user: U,
}

pub struct Guard<U> {
    pub(crate) reach: Reach,
    passes: Mutex<Vec<Pass<U>>>,
}

fn bearer(headers: &HeaderMap) -> Option<Fingerprint> {
    headers.get(header::AUTHORIZATION)?.as_bytes().strip_prefix(b"Bearer ").map(Fingerprint::of)
}

impl<U: Clone> Guard<U> {
    pub fn new(reach: Reach) -> Self {
        Self { reach, passes: Mutex::default() }
    }

    fn passes(&self) -> MutexGuard<'_, Vec<Pass<U>>> {
        let mut passes = self.passes.lock().unwrap_or_else(PoisonError::into_inner);
        let life = |pass: &Pass<U>| if pass.is_link { LINK_LIFE } else { SESSION_LIFE };
        passes.retain(|pass| self.reach == Reach::Loopback || pass.made_at.elapsed() < life(pass));
        passes
    }

    fn issue(&self, is_link: bool, name: String, user: U) -> Result<String> {
        let (secret, mut passes) = (secret::new()?, self.passes());
        let is_alike = |pass: &Pass<U>| pass.name == name && pass.is_link == is_link;
        if passes.iter().filter(|pass| is_alike(pass)).count() >= MAX_PASSES {
            passes.iter().position(is_alike).map(|oldest| passes.remove(oldest));
        }
        passes.push(Pass {
            hash: Fingerprint::of(secret.as_bytes()),
            is_link,
            made_at: Instant::now(),
            name,
            user,
        });
        Ok(secret)
    }

    /// The token is in the URL's fragment, which a browser sends to no server and writes in no Referer.
    pub fn link(&self, origin: &str, name: String, user: U) -> Result<String> {
        Ok(format!("{origin}/#token={}", self.issue(true, name, user)?))
    }

    fn take(&self, headers: &HeaderMap, is_link: bool) -> Option<Pass<U>> {
        let hash = bearer(headers)?;
        self.passes().extract_if(.., |pass| (pass.hash, pass.is_link) == (hash, is_link)).next()
    }

    pub(crate) fn open_session(&self, headers: &HeaderMap) -> Response {
        let Some(Pass { name, user, .. }) = self.take(headers, true) else {
            let words = format!("This link has been used, or is no longer valid. {}", self.reach.way_in());
            return (StatusCode::UNAUTHORIZED, words).into_response();
        };
        self.issue(false, name, user).map_err(ViewError::from).into_response()
    }

    pub(crate) fn close_session(&self, headers: &HeaderMap) {
        self.take(headers, false);
    }

    pub(crate) fn user(&self, headers: &HeaderMap) -> Option<U> {
        let hash = bearer(headers)?;
        self.passes().iter().find(|pass| pass.hash == hash && !pass.is_link).map(|pass| pass.user.clone())
    }
}

/// A name that another site has pointed at loopback shows in Host, and under TLS the certificate rules it out. Any port
/// will do, since ssh may forward one.
fn is_from_own_page(reach: Reach, headers: &HeaderMap) -> bool {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let scheme = if reach == Reach::Shared { "https" } else { "http" };
    host.is_some_and(|host| {
        (reach == Reach::Shared || ["127.0.0.1", "localhost", "[::1]"].contains(&host.host()))
            && headers.get(header::ORIGIN).is_none_or(|origin| *origin == format!("{scheme}://{host}"))
    })
}

pub async fn keep_other_sites_out(State(reach): State<Reach>, request: Request, next: Next) -> Response {
    let mut response = match is_from_own_page(reach, request.headers()) {
        true => next.run(request).await,
        false => (StatusCode::FORBIDDEN, "Only the dashboard's own page may ask, by the name in its link.")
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
