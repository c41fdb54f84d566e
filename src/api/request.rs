//! Defines what the requests of all kinds of change have in common.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A change request plans a rollout and, unless it is a dry run, starts it.
pub trait ChangeRequest: Clone + Serialize + DeserializeOwned + JsonSchema + Send + Sync + 'static {
    /// The request is posted to `/v1/ROUTE`.
    const ROUTE: &str;

    /// The plan says what the coordinator will do.
    type Plan: Serialize + DeserializeOwned + JsonSchema + Send + 'static;

    fn is_dry_run(&self) -> bool;
}
