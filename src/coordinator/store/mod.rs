//! Durable state, as JSON records under a kind and a key.

mod sqlite;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::sqlite::Store;
use crate::model::cluster::ClusterRecord;
use crate::model::mtu::MtuSetting;
use crate::model::node::NodeRecord;
use crate::model::pids::KubeletConfig;
use crate::model::pool::Pool;
use crate::model::rollout::Rollout;
use crate::model::trust::{Approval, KnownKey, Token};

/// The most writes in one transaction.
const BATCH: usize = 100;

pub trait Record: Serialize + DeserializeOwned {
    const KIND: &'static str;

    fn key(&self) -> String;
}

macro_rules! records {
    ($($type:ty: $kind:literal by $key:ident,)*) => {$(
        impl Record for $type {
            const KIND: &'static str = $kind;

            fn key(&self) -> String {
                self.$key.to_string()
            }
        }
    )*};
}

records! {
    NodeRecord: "node" by id,
    Pool: "pool" by name,
    Rollout: "rollout" by id,
    MtuSetting: "mtu" by cluster,
    ClusterRecord: "cluster" by name,
    Token: "token" by hash,
    Approval: "approval" by node,
    KnownKey: "key" by key,
}

impl Record for KubeletConfig {
    const KIND: &'static str = "kubeletconfig";

    fn key(&self) -> String {
        format!("{}/{}", self.cluster, self.name)
    }
}

pub struct Write {
    kind: &'static str,
    key: String,
    /// Absent for a deletion. An encoding error is kept for the commit, which then fails as a whole.
    value: Option<serde_json::Result<String>>,
}

impl Write {
    pub fn put<R: Record>(record: &R) -> Self {
        Self { kind: R::KIND, key: record.key(), value: Some(serde_json::to_string(record)) }
    }

    pub fn delete<R: Record>(key: &impl ToString) -> Self {
        Self { kind: R::KIND, key: key.to_string(), value: None }
    }
}
