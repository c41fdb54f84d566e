//! A fleet in one file, from either store and into either.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::authority::{Authority, CaPem};
use super::backend::Backend;
use super::config::Config;
use super::state::State;
use super::store::{Record, Snapshot, UNFINISHED, VERSION, Write};
use crate::host::{document, file};
use crate::model::audit::AuditEntry;
use crate::model::node::NodeRecord;

const MAX_MIB: u64 = 2048;

#[derive(Serialize, Deserialize)]
struct Backup {
    /// That of the store's records.
    version: u32,
    made_at: Timestamp,
    ca: CaPem,
    records: BTreeMap<String, BTreeMap<String, Box<RawValue>>>,
}

#[derive(Serialize)]
pub struct Contents {
    pub made_at: Timestamp,
    /// How many of each kind.
    pub records: BTreeMap<String, usize>,
}

impl Backup {
    fn contents(&self) -> Contents {
        let records = self.records.iter().map(|(kind, records)| (kind.clone(), records.len()));
        Contents { made_at: self.made_at, records: records.collect() }
    }

    fn snapshot(&self) -> Snapshot {
        let texts = |records: &BTreeMap<String, Box<RawValue>>| {
            records.iter().map(|(key, value)| (key.clone(), value.get().to_owned())).collect()
        };
        Snapshot(self.records.iter().map(|(kind, records)| (kind.clone(), texts(records))).collect())
    }

    fn read(path: &Path) -> Result<Self> {
        let backup: Self =
            document::parse_versioned(path, &document::read_text_up_to(path, MAX_MIB)?, VERSION)?;
        Authority::new(&backup.ca)
            .and_then(|_| State::load(backup.snapshot(), Config::default(), Timestamp::now()))
            .with_context(|| format!("{} is damaged", path.display()))?;
        Ok(backup)
    }
}

/// Safe beside a running coordinator, since every moment of the store is a valid state.
pub fn back_up(state_dir: &Path, config: Option<&Path>, path: &Path) -> Result<Contents> {
    let backend = Backend::new(state_dir, &Config::load(config)?)?;
    let ca = backend.ca()?.context(
        "no fleet is kept there\n  Give the --state-dir and the --config that the coordinator runs with.",
    )?;
    ensure!(
        !path.try_exists()?
            || document::read_text_up_to(path, MAX_MIB)
                .is_ok_and(|text| serde_json::from_str::<Backup>(&text).is_ok()),
        "{} exists, and is not a backup\n  Choose another name.",
        path.display()
    );
    let mut backup = Backup { version: VERSION, made_at: Timestamp::now(), ca, records: BTreeMap::new() };
    let snapshot = backend.snapshot()?;
    snapshot.check_whole()?;
    for (kind, records) in snapshot.0 {
        let records = records.into_iter().map(|(key, text)| Ok((key, RawValue::from_string(text)?)));
        backup.records.insert(kind, records.collect::<Result<_>>().context("the store is damaged")?);
    }
    file::replace(&std::path::absolute(path)?, &serde_json::to_vec(&backup)?, file::SECRET)?;
    Ok(backup.contents())
}

/// Only into a store that is empty, or that holds an unfinished restore.
pub fn restore(state_dir: &Path, config: Option<&Path>, path: &Path) -> Result<Contents> {
    let backup = Backup::read(path)?;
    let backend = Backend::new(state_dir, &Config::load(config)?)?;
    let taken = "this store already holds a fleet\n  Restore into a new state folder, or under a new `prefix` in etcd.";
    ensure!(backend.ca()?.is_none_or(|ca| ca == backup.ca), taken);

    let mut snapshot = backup.snapshot();
    let nodes = snapshot.take::<NodeRecord>()?.into_iter();
    let mut writes: Vec<Write> =
        nodes.map(|node| Write::put(&NodeRecord { unconfirmed: true, ..node })).collect();
    for (kind, records) in snapshot.0 {
        writes.extend(records.into_iter().map(|(key, value)| Write::raw(&kind, &key, Some(value))));
    }
    let last = backup
        .records
        .get(AuditEntry::KIND)
        .into_iter()
        .flatten()
        .filter_map(|(id, _)| id.parse().ok())
        .max();
    writes.push(Write::put(&AuditEntry {
        id: last.map_or(1, |id: u64| id + 1),
        at: Timestamp::now(),
        by: "(local)".into(),
        action: "restore".into(),
        target: format!("the backup of {:.0}", backup.made_at),
        detail: String::new(),
        rollout: None,
    }));

    backend.alone(|store| {
        let mut found = store.read()?;
        ensure!(found.0.is_empty() || found.0.remove(UNFINISHED).is_some(), taken);
        // Before the CA, so that no coordinator can start on an empty fleet that its nodes would trust.
        store.commit(vec![Write::raw(UNFINISHED, "-", Some("{}".into()))])?;
        ensure!(backend.found(|| Ok(backup.ca.clone()))? == backup.ca, taken);
        let last = Write::raw(UNFINISHED, "-", None);
        store.commit(found.deletions().into_iter().chain(writes).chain([last]).collect())
    })?;
    Ok(backup.contents())
}

#[test]
fn every_released_format_reads_whole() {
    crate::fixtures::documents("backup").iter().for_each(crate::fixtures::assert_reads::<Backup>);
}
