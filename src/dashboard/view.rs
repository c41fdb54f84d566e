//! A handler answers with a view, or with an error that the page shows in its place.

use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use maud::Markup;
use sluice_api::refusal::{Refusal, RefusalKind};

pub type View = Result<Html<String>, ViewError>;

pub fn view(markup: Markup) -> View {
    Ok(Html(markup.into_string()))
}

/// The error is sent as plain text, in the CLI's own words.
pub struct ViewError(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for ViewError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for ViewError {
    fn into_response(self) -> Response {
        let status = match self.0.downcast_ref::<Refusal>().map(|refusal| refusal.kind) {
            None | Some(RefusalKind::Unavailable) => StatusCode::BAD_GATEWAY,
            Some(_) => StatusCode::UNPROCESSABLE_ENTITY,
        };
        (status, format!("{:#}", self.0)).into_response()
    }
}
