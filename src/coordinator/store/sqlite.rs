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
/// A commit of more batches than this puts off its checkpoint. It is durable without one, so a large rollout's
/// first orders need not wait.
const LARGE_COMMIT: usize = 10;

pub struct Sqlite {
    connection: Connection,
    path: PathBuf,
    /// All that can be read is known to be on disk. Another process may have died before it had synced.
    is_synced: bool,
    /// This counts the batches of the open transaction, or else of the last one until its checkpoint.
    batches: usize,
}

impl Sqlite {
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        let failed = || format!("cannot open {}", path.display());
        OpenOptions::new().append(true).create(true).mode(file::SECRET).open(&path).with_context(failed)?;
        let (store, version) = Self::connect(dir)?;

        // Without a limit, the log would keep the size of the largest commit.
        let mut setup =
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608;"
                .to_owned();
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
        Ok((Self { connection, path, is_synced: false, batches: 0 }, version))
    }

    /// Drops the batches of a commit that never reached its last.
    fn roll_back(&self) -> rusqlite::Result<()> {
        if self.connection.is_autocommit() { Ok(()) } else { self.connection.execute_batch("ROLLBACK") }
    }
}

impl Store for Sqlite {
    fn read(&mut self, part: &Part) -> Result<Snapshot> {
        let mut read = || -> rusqlite::Result<Snapshot> {
            self.roll_back()?;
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

    fn checkpoint(&mut self) -> Result<()> {
        if !self.connection.is_autocommit() || std::mem::take(&mut self.batches) <= LARGE_COMMIT {
            return Ok(());
        }
        // The number is SQLite's default.
        let copied = self.connection.execute_batch("PRAGMA wal_autocheckpoint = 1000; PRAGMA wal_checkpoint");
        copied.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// All the batches of a commit share one transaction. Each by itself would copy the same pages again, and a large
    /// rollout's start would mostly wait for checkpoints.
    fn write(&mut self, batch: &Batch, is_last: bool) -> Result<()> {
        self.checkpoint()?;
        let (connection, was_synced) = (&self.connection, std::mem::take(&mut self.is_synced));
        let batches = &mut self.batches;
        let mut write = || -> rusqlite::Result<()> {
            if connection.is_autocommit() {
                connection.prepare_cached("BEGIN")?.execute(())?;
            }
            *batches += 1;
            if is_last && *batches > LARGE_COMMIT {
                connection.pragma_update(None, "wal_autocheckpoint", 0)?;
            }
            if is_last && !was_synced {
                // A transaction that changes no page would sync nothing.
                connection.pragma_update(None, "user_version", VERSION)?;
            }
            for ((kind, key), value) in batch {
                match value {
                    Some(value) => connection
                        .prepare_cached(
                            "INSERT INTO records VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET value = ?3",
                        )?
                        .execute((kind, key, value))?,
                    None => connection
                        .prepare_cached("DELETE FROM records WHERE kind = ?1 AND key = ?2")?
                        .execute((kind, key))?,
                };
            }
            if is_last {
                connection.prepare_cached("COMMIT")?.execute(())?;
            }
            Ok(())
        };
        write()
            .or_else(|error| self.roll_back().and(Err(error)))
            .with_context(|| format!("cannot write {}", self.path.display()))?;
        self.is_synced = is_last;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{BATCH, Write};

    #[test]
    fn a_commit_that_fails_late_leaves_nothing_behind_and_the_next_one_works() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = Sqlite::open(dir.path()).unwrap();
        let writes = |count: usize, size: usize| {
            Vec::from_iter((0..count).map(|key| Write::raw("a", &key.to_string(), Some("x".repeat(size)))))
        };
        store.connection.pragma_update(None, "max_page_count", 100).unwrap();
        let error = store.commit(writes(10 * BATCH, 1000)).unwrap_err();
        assert!(format!("{error:#}").contains("full"), "{error:#}");
        assert_eq!(store.read(&Part::All).unwrap(), Snapshot::default());

        let mut unencodable = writes(3 * BATCH, 1);
        unencodable[2 * BATCH + 1].value = Some(serde_json::from_str("?"));
        store.commit(unencodable).unwrap_err();
        assert_eq!(store.read(&Part::All).unwrap(), Snapshot::default());

        store.commit(writes(2 * BATCH, 1)).unwrap();
        assert_eq!(Sqlite::snapshot(dir.path(), &Part::All).unwrap().0["a"].len(), 2 * BATCH);
    }

    #[test]
    fn the_log_stays_small_though_large_commits_put_off_their_checkpoints() {
        let dir = tempfile::tempdir().unwrap();
        let mut store = Sqlite::open(dir.path()).unwrap();
        let size = |name: &str| std::fs::metadata(dir.path().join(name)).unwrap().len();
        let mut commit = |count: usize, letter: char| {
            let value = letter.to_string().repeat(10_000);
            let writes = (0..count).map(|key| Write::raw("a", &key.to_string(), Some(value.clone())));
            store.commit(writes.collect()).unwrap();
        };
        commit(12 * BATCH, 'a');
        assert!(size(FILE) < 1 << 20);
        assert_eq!(Sqlite::snapshot(dir.path(), &Part::All).unwrap().0["a"].len(), 12 * BATCH);
        for letter in 'b'..='d' {
            commit(12 * BATCH, letter);
            assert!(size("sluice.db-wal") < 20 << 20);
        }
        commit(1, 'z');
        assert!(size("sluice.db-wal") <= 8 << 20);

        commit(24 * BATCH, 'e');
        assert!(size(FILE) < 20 << 20);
        store.checkpoint().unwrap();
        assert!(size(FILE) > 20 << 20);
    }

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
