//! Defines what the journal records of the pod PID limit.

use serde::{Deserialize, Serialize};
use sluice_api::kinds::pids::{PidLimit, PidsMax};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PidsRecord {
    /// `None` asks for the platform's own limit.
    pub limit: Option<PidLimit>,
    /// The kubelet's files are to state this limit. It differs from `limit` if the kubelet would not start with that.
    pub for_kubelet: Option<PidLimit>,
    /// The kubelet last started successfully with this limit.
    pub proven: Option<PidLimit>,
    pub run: Option<KubeletRun>,
    /// All pods were set to this limit after the kubelet had loaded it.
    pub swept: Option<PidsMax>,
    /// This is set from the order until `limit` has been read back from the kubelet's unit and from the pods.
    #[serde(default)]
    pub pending: Option<PendingLimit>,
}

impl PidsRecord {
    /// Returns the last limit that was read back.
    pub fn applied(&self) -> Option<PidLimit> {
        self.pending.map_or(self.limit, |pending| pending.previous)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct PendingLimit {
    pub previous: Option<PidLimit>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KubeletRun {
    pub boot_id: String,
    pub started_at: u64,
    pub loaded: PidsMax,
}
