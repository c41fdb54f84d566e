//! What the requests of all kinds of change have in common.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A request that plans a rollout and, unless it is a dry run, starts it.
pub trait ChangeRequest: Clone + Serialize + DeserializeOwned + JsonSchema + Send + Sync + 'static {
    /// The request is posted to `/v1/ROUTE`.
    const ROUTE: &str;

    /// What the coordinator says that it will do.
    type Plan: Serialize + DeserializeOwned + JsonSchema + Send + 'static;

    fn is_dry_run(&self) -> bool;
}
