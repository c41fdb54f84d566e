//! Durable state, as JSON records under a kind and a key.

#[cfg(feature = "rig")]
pub mod conformance;
pub mod etcd;
mod gateway;
pub mod sqlite;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use sluice_api::apply::{Applied, UndoneConfig};
use sluice_api::audit::AuditEntry;
use sluice_api::cluster::ClusterRecord;
use sluice_api::kinds::mtu::MtuSetting;
use sluice_api::kinds::pids::KubeletConfig;
use sluice_api::node::NodeRecord;
use sluice_api::pool::Pool;
use sluice_api::rollout::Rollout;
use sluice_api::trust::{Approval, KnownKey, Token};

/// Older records are valid as they are, and their secrets are encrypted when a coordinator opens them.
pub const VERSION: u32 = 3;
/// A record of this kind is in the store from a restore's first write until its last.
pub const UNFINISHED: &str = "restoring";
/// The most in one transaction. etcd's own limits are 128 writes and 1.5 MiB.
const BATCH: usize = 100;
const BATCH_BYTES: usize = 1 << 20;

/// By kind and key. A deletion has no value.
pub type Batch = BTreeMap<(String, String), Option<String>>;

pub trait Store: Send {
    /// Every record, as of one moment.
    fn read(&mut self) -> Result<Snapshot>;

    /// All or nothing, and only while this is the active coordinator. An empty batch checks just that.
    fn write(&mut self, batch: &Batch) -> Result<()>;

    /// Leaves no trace of overwritten values, where the store can do that. etcd drops them when it is compacted.
    fn erase_old_values(&mut self) -> Result<()> {
        Ok(())
    }

    /// In order. After an error, some prefix of the writes has been stored.
    fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        let (mut batch, mut bytes) = (Batch::new(), 0);
        for Write { kind, key, value, opens_batch } in writes {
            let value = value.transpose()?;
            let size = key.len() + value.as_ref().map_or(0, String::len);
            if !batch.is_empty() && (opens_batch || batch.len() == BATCH || bytes + size > BATCH_BYTES) {
                self.write(&std::mem::take(&mut batch))?;
                bytes = 0;
            }
            bytes += size;
            batch.insert((kind, key), value);
        }
        self.write(&batch)
    }
}

/// This coordinator is no longer the active one, or can no longer show that it is.
#[derive(Debug)]
pub struct Deposed(pub String);

impl fmt::Display for Deposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Deposed {}

/// JSON text, by kind and key.
#[derive(Debug, Default, PartialEq)]
pub struct Snapshot(pub BTreeMap<String, BTreeMap<String, String>>);

impl Snapshot {
    fn insert(&mut self, kind: String, key: String, value: String) {
        self.0.entry(kind).or_default().insert(key, value);
    }

    pub fn check_whole(&self) -> Result<()> {
        ensure!(
            !self.0.contains_key(UNFINISHED),
            "a restore into this store did not finish\n  Run `sluice restore` again."
        );
        Ok(())
    }

    pub fn deletions(&self) -> Vec<Write> {
        self.0
            .iter()
            .flat_map(|(kind, records)| records.keys().map(|key| Write::raw(kind, key, None)))
            .collect()
    }

    /// Passes over the records for a kind of change that only a newer coordinator knows. They stay in the store.
    pub fn take_applied(&mut self) -> Result<Vec<Applied>> {
        #[derive(Deserialize)]
        struct Outline {
            spec: Kinds,
        }
        #[derive(Deserialize)]
        struct Kinds {
            mtu: Option<IgnoredAny>,
            upgrade: Option<IgnoredAny>,
        }
        let is_unknown = |text: &str| {
            matches!(serde_json::from_str(text), Ok(Outline { spec: Kinds { mtu: None, upgrade: None } }))
        };
        for (name, _) in self
            .0
            .get_mut(Applied::KIND)
            .into_iter()
            .flat_map(|all| all.extract_if(.., |_, it| is_unknown(it)))
        {
            tracing::warn!("the applied rollout {name:?} is of a kind that this coordinator cannot read");
        }
        self.take()
    }

    pub fn take<R: Record>(&mut self) -> Result<Vec<R>> {
        let decode = |(key, value): (String, String)| {
            serde_json::from_str(&value)
                .with_context(|| format!("the record of {} {key} is damaged", R::KIND))
        };
        self.0.remove(R::KIND).into_iter().flatten().map(decode).collect()
    }
}

pub trait Record: Serialize + DeserializeOwned {
    const KIND: &'static str;

    fn key(&self) -> String;
}

macro_rules! records {
    ($($type:ty: $kind:literal by $($key:ident).+,)*) => {$(
        impl Record for $type {
            const KIND: &'static str = $kind;

            fn key(&self) -> String {
                self.$($key).+.to_string()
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
    AuditEntry: "audit" by id,
    Applied: "applied" by spec.name,
}

impl Record for KubeletConfig {
    const KIND: &'static str = "kubeletconfig";

    fn key(&self) -> String {
        Self::path(self.cluster.as_ref(), &self.name)
    }
}

impl Record for UndoneConfig {
    const KIND: &'static str = "undone";

    fn key(&self) -> String {
        self.0.key()
    }
}

pub struct Write {
    kind: String,
    key: String,
    /// Absent for a deletion. An encoding error is kept for the commit, which then fails as a whole.
    value: Option<serde_json::Result<String>>,
    opens_batch: bool,
}

impl Write {
    pub fn put<R: Record>(record: &R) -> Self {
        Self {
            kind: R::KIND.into(),
            key: record.key(),
            value: Some(serde_json::to_string(record)),
            opens_batch: false,
        }
    }

    pub fn delete<R: Record>(key: &impl ToString) -> Self {
        Self::raw(R::KIND, &key.to_string(), None)
    }

    pub fn raw(kind: &str, key: &str, value: Option<String>) -> Self {
        Self { kind: kind.into(), key: key.into(), value: value.map(Ok), opens_batch: false }
    }

    /// Puts it just before the first record of the kind, and in the same transaction. With none, it goes last.
    pub fn insert_with<R: Record>(self, writes: &mut Vec<Self>, from: usize) {
        let at = (from..writes.len()).find(|at| writes[*at].kind == R::KIND).unwrap_or(writes.len());
        writes.insert(at, Self { opens_batch: true, ..self });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Store for Vec<Batch> {
        fn read(&mut self) -> Result<Snapshot> {
            Ok(Snapshot::default())
        }

        fn write(&mut self, batch: &Batch) -> Result<()> {
            self.push(batch.clone());
            Ok(())
        }
    }

    #[test]
    fn a_write_that_goes_with_another_shares_its_transaction_wherever_batches_end() {
        for before in BATCH - 3..BATCH + 3 {
            let mut writes: Vec<Write> = (0..before).map(|key| Write::delete::<NodeRecord>(&key)).collect();
            writes.push(Write::delete::<Rollout>(&1));
            Write::delete::<Pool>(&"a").insert_with::<Rollout>(&mut writes, 0);
            let mut batches = Vec::new();
            batches.commit(writes).unwrap();
            assert!(batches.iter().all(|batch| batch.len() <= BATCH));
            assert!(batches.pop().unwrap().keys().map(|(kind, _)| kind).eq([Pool::KIND, Rollout::KIND]));
        }
    }
}

#[test]
fn every_released_record_reads_whole() {
    use sluice_formats::{assert_reads, documents};
    let mut records = documents("records");
    macro_rules! check {
        ($($type:ty),*) => {$(
            let own = records.extract_if(.., |record| record["kind"] == <$type>::KIND);
            assert!(own.map(|record| assert_reads::<$type>(&record["value"])).count() > 0, "{}", <$type>::KIND);
        )*};
    }
    check!(
        NodeRecord,
        Pool,
        Rollout,
        MtuSetting,
        ClusterRecord,
        Token,
        Approval,
        KnownKey,
        AuditEntry,
        Applied
    );
    check!(KubeletConfig, UndoneConfig);
    assert_eq!(records.first(), None);
}
