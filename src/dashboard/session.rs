//! A session holds the user's context, with which every view reads and acts.

use std::sync::Arc;

use sluice_api::admin::ContextView;
use sluice_api::grant::Role;
use sluice_client::Client;

pub struct Session {
    pub client: Client,
    pub context: ContextView,
}

impl Session {
    /// The role only decides which buttons are shown, since the coordinator checks every request.
    pub fn has(&self, role: Role) -> bool {
        self.context.role.includes(role) || self.context.grants.iter().any(|grant| grant.role.includes(role))
    }
}

pub type Shared = axum::Extension<Arc<Session>>;
