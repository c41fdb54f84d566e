//! Keeps the store in one SQLite file. The lock on the state folder keeps a second coordinator out.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, OpenFlags};
use sluice_os::{document, file};

use super::part::Span;
use super::{Batch, Part, Snapshot, Store, VERSION};

pub const FILE: &str = "sluice.db";

pub struct Sqlite {
    connection: Connection,
    path: PathBuf,
    /// All that can be read is known to be on disk. Another process may have died before it had synced.
    is_synced: bool,
}

impl Sqlite {
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        let failed = || format!("cannot open {}", path.display());
        OpenOptions::new().append(true).create(true).mode(file::SECRET).open(&path).with_context(failed)?;
        let (store, version) = Self::connect(dir)?;

        let mut setup = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;".to_owned();
        if version < VERSION {
            setup += &format!(
                "BEGIN;
                 CREATE TABLE IF NOT EXISTS records (kind TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (kind, key)) STRICT;
                 PRAGMA user_version = {VERSION};
                 COMMIT"
            );
        }
        store.connection.execute_batch(&setup).with_context(failed)?;
        Ok(store)
    }

    /// Reads the store without changing a record or its version, so it works beside a running coordinator.
    pub fn snapshot(dir: &Path, part: &Part) -> Result<Snapshot> {
        Self::connect(dir)?.0.read(part)
    }

    pub fn version(dir: &Path) -> Result<u32> {
        Ok(Self::connect(dir)?.1)
    }

    fn connect(dir: &Path) -> Result<(Self, u32)> {
        let path = dir.join(FILE);
        let failed = || format!("cannot open {}", path.display());
        let connection =
            Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_WRITE).with_context(failed)?;
        let version =
            connection.pragma_query_value(None, "user_version", |row| row.get(0)).with_context(failed)?;
        document::check_version(&path, version, VERSION)?;
        // A new file has version 0.
        ensure!(
            version != 1,
            "{} has format 1, and this sluice reads formats 2 to {VERSION}\n  \
             Start a coordinator of format 2 on it once, or take a new state folder.",
            path.display()
        );
        Ok((Self { connection, path, is_synced: false }, version))
    }
}

impl Store for Sqlite {
    fn read(&mut self, part: &Part) -> Result<Snapshot> {
        let mut read = || -> rusqlite::Result<Snapshot> {
            let (transaction, mut snapshot) = (self.connection.transaction()?, Snapshot::default());
            for Span { from, to, has_values } in part.spans() {
                let value = if has_values { "value" } else { "''" };
                let mut query = transaction.prepare(&format!(
                    "SELECT kind, key, {value} FROM records WHERE (kind, key) >= (?1, ?2) AND (kind, key) < (?3, ?4)"
                ))?;
                let mut rows = query.query((from.0, from.1, to.0, to.1))?;
                while let Some(row) = rows.next()? {
                    snapshot.insert(row.get(0)?, row.get(1)?, row.get(2)?);
                }
            }
            Ok(snapshot)
        };
        read().with_context(|| format!("cannot read {}", self.path.display()))
    }

    fn erase_old_values(&mut self) -> Result<()> {
        let erased = self.connection.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");
        erased.with_context(|| format!("cannot rewrite {}", self.path.display()))
    }

    /// One sync at the end of a commit covers all its batches, since the log is replayed in order.
    fn write(&mut self, batch: &Batch, is_last: bool) -> Result<()> {
        let was_synced = std::mem::take(&mut self.is_synced);
        let mut write = || -> rusqlite::Result<()> {
            if !(is_last && was_synced) {
                self.connection.pragma_update(
                    None,
                    "synchronous",
                    if is_last { "FULL" } else { "NORMAL" },
                )?;
            }
            let transaction = self.connection.transaction()?;
            if is_last && !was_synced {
                // A transaction that changes no page would sync nothing.
                transaction.pragma_update(None, "user_version", VERSION)?;
            }
            for ((kind, key), value) in batch {
                match value {
                    Some(value) => transaction
                        .prepare_cached(
                            "INSERT INTO records VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3",
                        )?
                        .execute((kind, key, value))?,
                    None => transaction
                        .prepare_cached("DELETE FROM records WHERE kind = ?1 AND key = ?2")?
                        .execute((kind, key))?,
                };
            }
            transaction.commit()
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))?;
        self.is_synced = is_last;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_format_that_is_too_old_or_too_new_is_refused_and_left_untouched() {
        for version in [1, 99] {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join(FILE);
            Connection::open(&path).unwrap().pragma_update(None, "user_version", version).unwrap();
            let before = std::fs::read(&path).unwrap();
            for error in [Sqlite::open(dir.path()).err(), Sqlite::snapshot(dir.path(), &Part::All).err()] {
                assert!(error.unwrap().to_string().contains(&format!("has format {version},")));
            }
            assert_eq!(std::fs::read(&path).unwrap(), before);
        }
    }
}
