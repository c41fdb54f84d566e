//! The store in one SQLite file. The lock on the state folder keeps a second coordinator out.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rusqlite::Connection;

use super::{BATCH, Record, Write};
use crate::host::file;

const VERSION: u32 = 1;

pub struct Store {
    connection: Connection,
    path: PathBuf,
}

impl Store {
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join("sluice.db");
        let failed = || format!("cannot open {}", path.display());
        OpenOptions::new().append(true).create(true).mode(file::SECRET).open(&path).with_context(failed)?;
        let connection = Connection::open(&path).with_context(failed)?;
        let version =
            connection.pragma_query_value(None, "user_version", |row| row.get(0)).with_context(failed)?;
        file::check_version(&path, version, VERSION)?;
        // FULL, because an order must be durable before it is sent.
        connection
            .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            .with_context(failed)?;
        if version == 0 {
            let schema = format!(
                "BEGIN;
                 CREATE TABLE records (kind TEXT, key TEXT, value TEXT NOT NULL, PRIMARY KEY (kind, key)) STRICT;
                 PRAGMA user_version = {VERSION};
                 COMMIT"
            );
            connection.execute_batch(&schema).with_context(failed)?;
        }
        Ok(Self { connection, path })
    }

    pub fn load<R: Record>(&self) -> Result<Vec<R>> {
        let load = || -> Result<Vec<R>> {
            let mut query = self.connection.prepare("SELECT key, value FROM records WHERE kind = ?1")?;
            let rows =
                query.query_map([R::KIND], |row| Ok((row.get::<_, String>(0)?, row.get::<_, String>(1)?)))?;
            rows.map(|row| {
                let (key, value) = row?;
                serde_json::from_str(&value)
                    .with_context(|| format!("the record of {} {key} is damaged", R::KIND))
            })
            .collect()
        };
        load().with_context(|| format!("cannot read {}", self.path.display()))
    }

    /// Commits in order. After an error, some prefix of the writes has been stored.
    pub fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        let mut writes = writes.into_iter().peekable();
        let mut commit = || -> Result<()> {
            while writes.peek().is_some() {
                let transaction = self.connection.transaction()?;
                for Write { kind, key, value } in writes.by_ref().take(BATCH) {
                    match value {
                        Some(value) => transaction
                            .prepare_cached("INSERT OR REPLACE INTO records VALUES (?1, ?2, ?3)")?
                            .execute((kind, key, value?))?,
                        None => transaction
                            .prepare_cached("DELETE FROM records WHERE kind = ?1 AND key = ?2")?
                            .execute((kind, key))?,
                    };
                }
                transaction.commit()?;
            }
            Ok(())
        };
        commit().with_context(|| format!("cannot write {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::pool::Pool;

    #[test]
    fn writes_apply_in_order_across_batches_and_survive_reopening() {
        let dir = tempfile::tempdir().unwrap();
        let pool = |n: usize| Pool::new(format!("p{n}").parse().unwrap());
        let puts = (0..250).map(|n| Write::put(&pool(n)));
        let deletions = (1..250).map(|n| Write::delete::<Pool>(&pool(n).name));
        Store::open(dir.path()).unwrap().commit(puts.chain(deletions).collect()).unwrap();
        assert_eq!(Store::open(dir.path()).unwrap().load::<Pool>().unwrap(), [pool(0)]);
    }

    #[test]
    fn a_newer_format_is_refused_and_left_untouched() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("sluice.db");
        Connection::open(&path).unwrap().execute_batch("PRAGMA user_version = 2").unwrap();
        let before = std::fs::read(&path).unwrap();
        assert!(Store::open(dir.path()).err().unwrap().to_string().contains("format 2"));
        assert_eq!(std::fs::read(&path).unwrap(), before);
    }
}
