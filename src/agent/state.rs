//! Holds what the agent's tasks share.

use std::sync::Arc;

use sluice_api::host::HostFacts;
use sluice_api::kinds::Facts;
use sluice_api::name::NodeId;
use sluice_api::trust::Fingerprint;
use sluice_executors::journal::Journal;
use sluice_executors::{Executors, Freshness};
use tokio::sync::watch;

pub struct Agent {
    pub node: NodeId,
    pub fingerprint: Fingerprint,
    pub boot_id: String,
    pub host: HostFacts,
    pub journal: Arc<Journal>,
    pub executors: Executors,
    pub trusted_cas: watch::Sender<Vec<Fingerprint>>,
    pub connection: watch::Sender<ConnectionStatus>,
}

#[derive(Debug, Clone, Default)]
pub struct ConnectionStatus {
    pub enrolled: bool,
    pub connected: bool,
    pub problem: Option<String>,
}

impl Agent {
    pub async fn facts(&self, freshness: Freshness) -> Facts {
        let facts = self.executors.survey(self.boot_id.clone(), self.host.clone(), freshness).await;
        Facts { trusted_cas: self.trusted_cas.borrow().clone(), ..facts }
    }
}
