//! Defines the messages of etcd's v3 API that Sluice uses, as its JSON gateway spells them. The gateway writes 64-bit
//! numbers as text, and leaves out whatever is zero or empty.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Keys and values travel in base64.
#[derive(Default)]
pub struct Bytes(pub String);

impl From<&str> for Bytes {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(Error::custom)?;
        String::from_utf8(bytes).map(Self).map_err(Error::custom)
    }
}

#[derive(Default, Serialize)]
pub struct RangeRequest {
    pub key: Bytes,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range_end: Option<Bytes>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<usize>,
    /// A request with no revision reads the latest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revision: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub count_only: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keys_only: bool,
}

impl RangeRequest {
    pub fn key(key: &str) -> Self {
        Self { key: key.into(), ..Self::default() }
    }

    pub fn between(first: &str, past_last: &str, revision: Option<String>) -> Self {
        Self { range_end: Some(past_last.into()), revision, ..Self::key(first) }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RangeReply {
    pub header: Revision,
    pub kvs: Vec<KeyValue>,
    pub more: bool,
    pub count: String,
}

impl RangeReply {
    pub fn first_value(self) -> Option<String> {
        self.kvs.into_iter().next().map(|pair| pair.value.0)
    }
}

/// This is both the header of a reply and the request for a compaction.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Revision {
    pub revision: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct KeyValue {
    pub key: Bytes,
    pub value: Bytes,
}

#[derive(Serialize)]
pub struct TxnRequest {
    pub compare: [Compare; 1],
    pub success: Vec<Operation>,
    pub failure: [Operation; 1],
}

#[derive(Serialize)]
#[serde(tag = "target", rename_all = "UPPERCASE")]
pub enum Compare {
    Value { key: Bytes, value: Bytes },
    Create { key: Bytes, create_revision: &'static str },
}

#[derive(Serialize)]
pub enum Operation {
    #[serde(rename = "request_range")]
    Range(RangeRequest),
    #[serde(rename = "request_put")]
    Put { key: Bytes, value: Bytes, lease: String },
    #[serde(rename = "request_delete_range")]
    Delete { key: Bytes },
}

impl Operation {
    /// Puts the value, or deletes the key if there is no value.
    pub fn write(key: &str, value: Option<&str>, lease: &str) -> Self {
        match value {
            Some(value) => Self::Put { key: key.into(), value: value.into(), lease: lease.into() },
            None => Self::Delete { key: key.into() },
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TxnReply {
    pub succeeded: bool,
    pub responses: Vec<OperationReply>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct OperationReply {
    pub response_range: RangeReply,
}

#[derive(Serialize)]
pub struct GrantRequest {
    #[serde(rename = "TTL")]
    pub seconds: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    #[serde(rename = "ID")]
    pub id: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
pub enum KeepAliveReply {
    Answered {
        result: TimeToLive,
    },
    /// A member with no leader puts its error in a reply whose status is 200.
    Failed(serde_json::Value),
}

#[derive(Deserialize)]
pub struct TimeToLive {
    /// A lease that has run out has none.
    #[serde(rename = "TTL")]
    pub seconds: Option<String>,
}

#[derive(Deserialize)]
pub struct ErrorReply {
    pub message: String,
    code: u8,
}

impl ErrorReply {
    /// Says whether the request would fail on any member. The codes are gRPC's for invalid, not found, denied,
    /// exhausted, out of range and not authenticated. A member that is only busy says "exhausted" too.
    pub fn is_permanent(&self) -> bool {
        [3, 5, 7, 8, 11, 16].contains(&self.code) && !self.message.contains("too many requests")
    }
}

#[test]
fn a_busy_member_is_asked_again_and_a_full_one_is_not() {
    let is_permanent = |message: &str| ErrorReply { message: message.into(), code: 8 }.is_permanent();
    assert!(!is_permanent("etcdserver: too many requests"));
    assert!(is_permanent("etcdserver: mvcc: database space exceeded"));
}
