//! Backs a fleet up into one file from either store, and restores it into either.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sluice_api::audit::AuditEntry;
use sluice_api::grant::Role;
use sluice_api::name::PoolName;
use sluice_api::node::NodeRecord;
use sluice_api::pool::{Pause, Pool};
use sluice_api::trust::{Approval, KnownKey, Token};
use sluice_os::{document, file};

use crate::authority::{Authority, CaPem};
use crate::backend::Backend;
use crate::config::Config;
use crate::secrets::Secrets;
use crate::state::State;
use crate::store::{Part, Record, Snapshot, UNFINISHED, VERSION, Write};

const MAX_MIB: u64 = 2048;

#[derive(Serialize, Deserialize)]
struct Backup {
    /// A backup has the version of the store's records.
    version: u32,
    made_at: Timestamp,
    ca: CaPem,
    records: BTreeMap<String, BTreeMap<String, Box<RawValue>>>,
}

#[derive(Serialize)]
pub struct Contents {
    pub made_at: Timestamp,
    /// This counts the records of each kind.
    pub records: BTreeMap<String, usize>,
    /// The backup's secrets are encrypted with the key in this file.
    pub secrets_key: PathBuf,
}

impl Backup {
    fn contents(&self, secrets: &Secrets) -> Contents {
        let records = self.records.iter().map(|(kind, records)| (kind.clone(), records.len()));
        Contents { made_at: self.made_at, records: records.collect(), secrets_key: secrets.path.clone() }
    }

    fn snapshot(&self) -> Snapshot {
        let texts = |records: &BTreeMap<String, Box<RawValue>>| {
            records.iter().map(|(key, value)| (key.clone(), value.get().to_owned())).collect()
        };
        Snapshot(self.records.iter().map(|(kind, records)| (kind.clone(), texts(records))).collect())
    }

    /// Gives the CA and the records in clear, once it is known that a coordinator could start on them.
    fn open(&self, path: &Path, backend: &Backend) -> Result<(CaPem, Snapshot)> {
        let (ca, mut snapshot) = (backend.decrypt_ca(self.ca.clone())?, self.snapshot());
        if self.ca.is_encrypted() {
            backend.existing_secrets()?.decrypt_records(&mut snapshot)?;
        }
        Authority::new(&ca, &[])
            .and_then(|_| State::load(Snapshot(snapshot.0.clone()), Config::default(), Timestamp::now()))
            .with_context(|| format!("{} is damaged", path.display()))?;
        Ok((ca, snapshot))
    }
}

/// A backup is safe beside a running coordinator, since every moment of the store is a valid state.
pub fn back_up(state_dir: &Path, config: Option<&Path>, path: &Path) -> Result<Contents> {
    let backend = Backend::new(state_dir, &Config::load(config)?)?;
    let ca = backend.stored_ca()?.context(
        "no fleet is kept there\n  Give the --state-dir and the --config that the coordinator runs with.",
    )?;
    ensure!(
        !path.try_exists()?
            || document::read_text_up_to(path, MAX_MIB)
                .is_ok_and(|text| serde_json::from_str::<Backup>(&text).is_ok()),
        "{} exists, and is not a backup\n  Choose another name.",
        path.display()
    );
    let (made_at, mut snapshot) = (Timestamp::now(), backend.snapshot(&Part::All)?);
    snapshot.check_whole()?;
    // Decrypting first shows that the one key opens all of it.
    let (ca, secrets) = (backend.decrypt_ca(ca)?, backend.secrets_for_backup()?);
    secrets.decrypt_records(&mut snapshot)?;
    secrets.encrypt_records(&mut snapshot)?;
    let mut backup =
        Backup { version: VERSION, made_at, ca: ca.encrypted(&secrets)?, records: BTreeMap::new() };
    for (kind, records) in snapshot.0 {
        let records = records.into_iter().map(|(key, text)| Ok((key, RawValue::from_string(text)?)));
        backup.records.insert(kind, records.collect::<Result<_>>().context("the store is damaged")?);
    }
    file::replace(&std::path::absolute(path)?, &serde_json::to_vec(&backup)?, file::SECRET)?;
    Ok(backup.contents(&secrets))
}

/// Revokes every context, token and approval, and pauses every pool, because a backup cannot show what was revoked or
/// paused after it was made.
fn revoke_and_pause_all(snapshot: &mut Snapshot, made_at: Timestamp) -> Result<Vec<Write>> {
    let now = Timestamp::now();
    snapshot.take::<Token>()?;
    snapshot.take::<Approval>()?;
    let keys = snapshot.take::<KnownKey>()?.into_iter();
    let keys = keys.map(|known| if known.role == Role::Revoked { known } else { known.revoked(now) });
    let mut pools = snapshot.take::<Pool>()?;
    if !pools.iter().any(|pool| pool.name == PoolName::fallback()) {
        pools.push(Pool::new(PoolName::fallback()));
    }
    let reason = format!("it may have been paused, or nodes of it removed, since the backup of {made_at:.0}");
    for pool in &mut pools {
        pool.pause.get_or_insert(Pause {
            by: Pause::BY_RESTORE.into(),
            reason: Some(reason.clone()),
            at: now,
        });
    }
    Ok(keys.map(|known| Write::put(&known)).chain(pools.iter().map(Write::put)).collect())
}

/// Restores only into a store that is empty, or that holds an unfinished restore. With `is_up_to_date`, the
/// administrator promises that nothing has changed since the backup.
pub fn restore(
    state_dir: &Path,
    config: Option<&Path>,
    path: &Path,
    is_up_to_date: bool,
) -> Result<Contents> {
    let backup: Backup =
        document::parse_versioned(path, &document::read_text_up_to(path, MAX_MIB)?, VERSION)?;
    let backend = Backend::new(state_dir, &Config::load(config)?)?;
    let (ca, mut snapshot) = backup.open(path, &backend)?;
    let taken = "this store already holds a fleet\n  Restore into a new state folder, or under a new `prefix` in etcd.";
    ensure!(backend.stored_ca()?.is_none_or(|found| found.certificate == ca.certificate), taken);

    let nodes = snapshot.take::<NodeRecord>()?.into_iter();
    let mut writes: Vec<Write> =
        nodes.map(|node| Write::put(&NodeRecord { unconfirmed: true, ..node })).collect();
    if !is_up_to_date {
        writes.extend(revoke_and_pause_all(&mut snapshot, backup.made_at)?);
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
        detail: if is_up_to_date { r#"{"up_to_date":true}"#.into() } else { String::new() },
        rollout: None,
        refused: None,
        omitted: 0,
    }));

    backend.with_exclusive_store(|store| {
        let mut found = store.read(&Part::All)?;
        ensure!(found.0.is_empty() || found.0.remove(UNFINISHED).is_some(), taken);
        let secrets = backend.secrets()?;
        secrets.encrypt_records(&mut snapshot)?;
        for (kind, records) in snapshot.0 {
            writes.extend(records.into_iter().map(|(key, value)| Write::raw(&kind, &key, Some(value))));
        }
        // The marker is stored before the CA, so that no coordinator can start on an empty fleet that its nodes would
        // trust.
        store.commit(vec![Write::raw(UNFINISHED, "-", Some("{}".into()))])?;
        ensure!(backend.init_ca(|| Ok(ca.clone()))? == ca, taken);
        if !is_up_to_date {
            // admin.toml is revoked with the other contexts, and a coordinator that finds none makes a new one.
            file::remove(&state_dir.join("admin.toml"))?;
        }
        let last = Write::raw(UNFINISHED, "-", None);
        store.commit(found.deletions().into_iter().chain(writes).chain([last]).collect())?;
        Ok(backup.contents(&secrets))
    })
}

#[test]
fn every_released_format_reads_whole() {
    sluice_formats::documents("backup").iter().for_each(sluice_formats::assert_reads::<Backup>);
}
