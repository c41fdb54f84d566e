//! Keys, tokens and approvals decide who may speak to the coordinator.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::grant::{Grant, Role, USER_PREFIX};
use crate::name::{ClusterPattern, Labels, NodeId, as_text};

/// A fingerprint is the SHA-256 of a public key's SubjectPublicKeyInfo, or of a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Fingerprint([u8; 32]);

impl Fingerprint {
    pub const LEAST: Self = Self([0; 32]);
    pub const GREATEST: Self = Self([0xff; 32]);

    pub fn of(bytes: &[u8]) -> Self {
        let mut sum = [0; 32];
        sum.copy_from_slice(digest(&SHA256, bytes).as_ref());
        Self(sum)
    }
}

impl FromStr for Fingerprint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut sum = [0; 32];
        hex::decode_to_slice(text.strip_prefix("sha256:").unwrap_or(text), &mut sum)
            .map_err(|_| "a fingerprint is sha256: and 64 hex digits, as `sluice status` prints it")?;
        Ok(Self(sum))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(self.0))
    }
}

as_text!(Fingerprint);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub hash: Fingerprint,
    pub expires_at: Timestamp,
    /// A token with no count may be used any number of times.
    pub uses_left: Option<u32>,
    /// A token with no cluster enrols only the first node of a cluster that is not known.
    #[serde(default)]
    pub cluster: Option<ClusterPattern>,
    /// Each node that the token enrols gets these labels, and may ask for no others.
    #[serde(default)]
    pub labels: Labels,
    /// This context made the token.
    #[serde(default)]
    pub issued_by: Option<String>,
}

/// An approval lets one key enrol under one name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Approval {
    pub node: NodeId,
    pub key: Fingerprint,
    pub labels: Labels,
    /// This context gave the approval. The coordinator fills it in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub issued_by: Option<String>,
}

/// A known key belongs to a context, or has been revoked.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownKey {
    pub key: Fingerprint,
    pub name: String,
    pub role: Role,
    /// With no grants listed, the key has its role over the whole fleet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<Grant>,
    /// This CA gave the key its last certificate. If none is named, it was the fleet's first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca: Option<Fingerprint>,
    #[serde(default)]
    pub issued_by: Option<String>,
    /// For a context that has been revoked, this is the time of the revocation.
    #[serde(default)]
    pub expires_at: Option<Timestamp>,
}

impl KnownKey {
    pub fn new(key: Fingerprint, name: impl Into<String>, role: Role) -> Self {
        Self { key, name: name.into(), role, grants: Vec::new(), ca: None, issued_by: None, expires_at: None }
    }

    pub fn grants(&self) -> Vec<Grant> {
        match self.grants.is_empty() || self.role == Role::Revoked {
            true => vec![Grant::over_fleet(self.role)],
            false => self.grants.clone(),
        }
    }

    pub fn is_login(&self) -> bool {
        self.name.starts_with(USER_PREFIX)
    }

    pub fn revoked(&self, at: Timestamp) -> Self {
        Self { role: Role::Revoked, expires_at: Some(at), ..self.clone() }
    }
}

crate::schema::schemas! {
    Fingerprint: {"type": "string", "description": "sha256: and 64 hex digits"},
}

crate::record::stored!(Token: "token" by hash);
crate::record::stored!(Approval: "approval" by node);
crate::record::stored!(KnownKey: "key" by key);
