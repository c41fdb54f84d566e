//! Defines what the coordinator says about its CA while that is being replaced.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::name::NodeId;
use crate::schema::TimestampSchema;
use crate::trust::Fingerprint;

/// A client gets this over a connection that it has verified with a CA that it trusts already.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TrustUpdate {
    /// The client is to trust this certificate, which is in PEM.
    pub add: String,
    /// It is to stop trusting the CAs that have these keys.
    pub retire: Vec<Fingerprint>,
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RotationOptions {
    /// The request goes ahead even though nodes or contexts have yet to take up the current CA.
    pub force: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Lag {
    /// The node is online, and will hear at its next report.
    Learning,
    /// The node has not been heard from since the CA changed.
    Offline,
    /// The node's agent is too old to be told. It goes on working and trusting an old CA, for three rotations.
    AgentTooOld,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct LaggingNode {
    pub node: NodeId,
    pub why: Lag,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CaStatus {
    pub fingerprint: Fingerprint,
    pub certificate: String,
    /// Until a rotation is finished, the certificates of this CA are accepted too.
    pub previous: Option<Fingerprint>,
    #[schemars(with = "Option<TimestampSchema>")]
    pub rotated_at: Option<Timestamp>,
    /// These nodes lack the current CA, or still trust one that is retired.
    pub nodes: Vec<LaggingNode>,
    /// These contexts have a certificate from an old CA.
    pub contexts: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RenewalRequest {
    /// The signing request must be for the caller's own key.
    pub csr: String,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Renewal {
    pub certificate: String,
    pub trust: TrustUpdate,
}
