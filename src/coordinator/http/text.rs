//! These routes serve documents that are ready as text: the metrics and the OpenAPI document.

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};

use super::error::HttpError;
use super::extract::Api;
use super::user::User;
use crate::exporter::Exporter;

/// A text response has a media type and a body.
pub struct Text<T>(&'static str, T);

impl<T: IntoResponse> IntoResponse for Text<T> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, self.0)], self.1).into_response()
    }
}

pub async fn document(_: User) -> Result<Text<&'static str>, HttpError> {
    Ok(Text("application/json", include_str!("../../../docs/openapi.json")))
}

pub async fn metrics(State(api): State<Api>, _: User) -> Result<Text<String>, HttpError> {
    scrape(&api.exporter).await
}

pub async fn scrape(exporter: &Exporter) -> Result<Text<String>, HttpError> {
    Ok(Text("application/openmetrics-text; version=1.0.0; charset=utf-8", exporter.encode().await?))
}
