//! Defines what agents and the coordinator say to each other. Unknown fields are ignored, so either may be newer.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ca::TrustUpdate;
use crate::kinds::{Action, Facts};
use crate::name::{Labels, NodeId, RolloutId};
use crate::schema::{DurationSchema, TimestampSchema};

/// The coordinator holds a sync request open for at most this long.
pub const LONG_POLL: Duration = Duration::from_secs(30);

/// An agent asks for heartbeats with this header. A coordinator on etcd then starts a held reply at once, with the same
/// header, and sends a space this often.
pub const HEARTBEAT_HEADER: &str = "sluice-heartbeat";
pub const HEARTBEAT: Duration = Duration::from_secs(3);

/// A reply that is due at once may take this long.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(10);
/// No agent rests between connections for longer than this, whatever it is told.
pub const LONGEST_REST: Duration = Duration::from_mins(10);

/// This request enrols a key, or renews the certificate of one that is enrolled.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct EnrolRequest {
    pub node: NodeId,
    /// The signing request proves that the caller holds the key. Nothing else in it is used.
    pub csr: String,
    pub labels: Labels,
    pub token: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum EnrolReply {
    Enrolled { certificate: String },
    Pending { reason: String },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Order {
    pub generation: u64,
    pub rollout: RolloutId,
    pub undoing: bool,
    pub step: String,
    pub action: Action,
    pub disruptive: bool,
    #[schemars(with = "TimestampSchema")]
    pub issued_at: Timestamp,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub deadline: Duration,
    #[serde(with = "humantime_serde")]
    #[schemars(with = "Option<DurationSchema>")]
    pub revert_after: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum StepState {
    Running,
    /// The step is carried out, and its undo timer is still running.
    Armed,
    Done,
    /// The step failed, and trying again may help.
    Failed {
        reason: String,
    },
    /// The change does not work here, and should be undone everywhere.
    Rejected {
        reason: String,
    },
}

/// A report holds a node's whole state.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Report {
    /// This is the generation of the last order that the node took, or 0.
    pub generation: u64,
    pub step: Option<StepState>,
    /// A step that worked may leave a remark here.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    pub facts: Arc<Facts>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SyncRequest {
    /// Each run of the agent picks a random session. With `sequence`, it tells a delayed request from a current one.
    pub session: u32,
    pub sequence: u64,
    /// If this is set, the coordinator may hold the request until it has something to say.
    pub wait: bool,
    /// An agent that sets this understands `come_back_in`.
    #[serde(default)]
    pub can_rest: bool,
    pub report: Report,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SyncReply {
    pub order: Option<Order>,
    /// The order may start this long after the request was sent, so no two clocks need agree.
    #[serde(with = "humantime_serde")]
    #[schemars(with = "DurationSchema")]
    pub start_within: Duration,
    /// The node may now disarm the undo timer of this generation.
    pub acknowledged: Option<u64>,
    /// The next report is to be made at once, with nothing taken from a cache.
    #[serde(rename = "roll_call")]
    pub report_now: bool,
    /// What the node's last MTU change left is no longer its cluster's setting.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub forget_mtu: bool,
    /// The node is to run its checks, and send them to `/v1/agent/diagnosis`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub diagnose: bool,
    /// The coordinator's CA has changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trust: Option<TrustUpdate>,
    /// The coordinator is short of connections. The next report is due then, or sooner if a step moves on.
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<DurationSchema>")]
    pub come_back_in: Option<Duration>,
}

#[test]
fn every_released_message_reads_whole() {
    use sluice_formats::{assert_reads, documents};
    for exchange in documents("protocol") {
        let [request, reply] = match exchange["route"].as_str().unwrap() {
            "/v1/agent/enrol" => [assert_reads::<EnrolRequest>, assert_reads::<EnrolReply>],
            _ => [assert_reads::<SyncRequest>, assert_reads::<SyncReply>],
        };
        request(&exchange["request"]);
        reply(&exchange["reply"]);
    }
}
