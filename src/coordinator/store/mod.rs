//! The store keeps the coordinator's durable state, as JSON records under a kind and a key.

#[cfg(feature = "rig")]
pub mod conformance;
pub mod etcd;
mod gateway;
mod messages;
pub mod part;
pub mod sqlite;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
pub use sluice_api::record::{Record, Snapshot, UNFINISHED, Write};

pub use self::part::Part;

/// Records of formats 2 and 3 are valid as they are. Format 4 keeps out coordinators that would ignore a context's
/// scope, trust a CA that has been retired, or find neither nodes' facts nor archived rollouts.
pub const VERSION: u32 = 4;
/// One transaction holds at most this many writes and bytes. etcd's own limits are 128 writes and 1.5 MiB.
const BATCH: usize = 100;
const BATCH_BYTES: usize = 1 << 20;

/// A batch holds values by kind and key. A deletion has no value.
pub type Batch = BTreeMap<(String, String), Option<String>>;

pub trait Store: Send {
    /// Reads the records as of one moment.
    fn read(&mut self, part: &Part) -> Result<Snapshot>;

    /// Writes all of the batch or none, and only while this is the active coordinator. An empty batch checks just that.
    /// Once a batch that `is_last` has been written, it and all before it are durable. Until then they may be dropped.
    fn write(&mut self, batch: &Batch, is_last: bool) -> Result<()>;

    /// Does the work that the last commit put off. Otherwise the next commit has to wait for it.
    fn checkpoint(&mut self) -> Result<()>;

    /// Leaves no trace of overwritten values, where the store can do that. etcd drops them when it is compacted.
    fn erase_old_values(&mut self) -> Result<()> {
        Ok(())
    }

    /// Stores the writes in order. After an error, some prefix of them has been stored.
    fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        let (mut batch, mut bytes, mut group) = (Batch::new(), 0, Vec::new());
        let mut writes = writes.into_iter().peekable();
        while let Some(Write { kind, key, value, joins_next }) = writes.next() {
            group.push(((kind, key), value.transpose()?));
            if joins_next && writes.peek().is_some() {
                continue;
            }
            let size: usize =
                group.iter().map(|((_, key), value)| key.len() + value.as_ref().map_or(0, String::len)).sum();
            if !batch.is_empty() && (batch.len() + group.len() > BATCH || bytes + size > BATCH_BYTES) {
                self.write(&std::mem::take(&mut batch), false)?;
                bytes = 0;
            }
            bytes += size;
            batch.extend(group.drain(..));
        }
        self.write(&batch, true)
    }
}

/// This coordinator is no longer the active one, or can no longer show that it is.
#[derive(Debug)]
pub struct LeadershipLost(pub String);

impl fmt::Display for LeadershipLost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for LeadershipLost {}

#[cfg(test)]
mod tests {
    use sluice_api::node::NodeRecord;
    use sluice_api::pool::Pool;
    use sluice_api::rollout::Rollout;

    use super::*;

    impl Store for Vec<Batch> {
        fn read(&mut self, _: &Part) -> Result<Snapshot> {
            Ok(Snapshot::default())
        }

        fn write(&mut self, batch: &Batch, _: bool) -> Result<()> {
            self.push(batch.clone());
            Ok(())
        }

        fn checkpoint(&mut self) -> Result<()> {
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
            let last = batches.pop().unwrap();
            assert!(
                last.keys()
                    .map(|(kind, _)| kind)
                    .filter(|kind| *kind != NodeRecord::KIND)
                    .eq([Pool::KIND, Rollout::KIND])
            );
        }
    }
}

#[test]
fn every_released_record_reads_whole() {
    use sluice_api::apply::{Applied, UndoneConfig};
    use sluice_api::kinds::{mtu::MtuSetting, pids::KubeletConfig};
    use sluice_api::trust::{Approval, KnownKey, Token};
    use sluice_api::{
        audit::AuditEntry, cluster::ClusterRecord, node::NodeRecord, pool::Pool, rollout::Rollout,
    };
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
