//! Checks what every store must do. The tests in `integration/fleet` run these checks on each store.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::part::{ARCHIVED, archive_prefix};
use super::{BATCH, Part, Snapshot, Store, Write};
use crate::backend::Backend;
use crate::config::Config;

type Check = fn(&mut dyn Store) -> Result<()>;

/// Checks the empty store that a coordinator with these options would use.
pub fn check_store(state_dir: &Path, config: Option<&Path>) -> Result<()> {
    let backend = Backend::new(state_dir, &Config::load(config)?)?;
    let checks: [(&str, Check); 5] = [
        ("a part holds its own records and no others", parts_are_exact),
        ("the last write to a key wins, within a batch and across them", last_write_wins),
        ("keys and values come back as they were written", text_is_kept),
        ("more than one request can carry is stored, and read back whole", size_is_no_limit),
        ("an empty commit and a needless deletion change nothing", nothing_is_harmless),
    ];
    for (name, check) in checks {
        backend
            .with_exclusive_store(|store| check(store).and_then(|()| empty(store)))
            .map_err(|error| anyhow!("{name}: {error:#}"))?;
    }
    backend.with_exclusive_store(|store| store.commit(vec![put("a", "kept", "1")]))?;
    ensure!(
        backend.snapshot(&Part::All)? == holding(&[("a", "kept", "1")]),
        "a reader does not see a commit"
    );
    backend.with_exclusive_store(|store| expect(store, &[("a", "kept", "1")]))?;
    let second = backend.with_exclusive_store(|_| Ok(backend.with_exclusive_store(|_| Ok(()))))?;
    ensure!(second.is_err(), "it has let in two writers");
    Ok(())
}

fn put(kind: &str, key: &str, value: &str) -> Write {
    Write::raw(kind, key, Some(value.into()))
}

fn holding(records: &[(&str, &str, &str)]) -> Snapshot {
    let mut snapshot = Snapshot::default();
    records
        .iter()
        .for_each(|(kind, key, value)| snapshot.insert((*kind).into(), (*key).into(), (*value).into()));
    snapshot
}

fn expect(store: &mut dyn Store, records: &[(&str, &str, &str)]) -> Result<()> {
    ensure!(store.read(&Part::All)? == holding(records), "it holds something else");
    Ok(())
}

fn empty(store: &mut dyn Store) -> Result<()> {
    let deletions = store.read(&Part::All)?.deletions();
    store.commit(deletions)?;
    expect(store, &[])
}

fn last_write_wins(store: &mut dyn Store) -> Result<()> {
    let keys = || (0..3 * BATCH).map(|key| key.to_string());
    let mut writes = vec![put("a", "x", "1"), Write::raw("a", "x", None), put("a", "x", "2")];
    writes.extend(keys().map(|key| put("a", &key, "old")));
    writes.extend(keys().map(|key| Write::raw("a", &key, None)));
    writes.push(put("a", "0", "new"));
    store.commit(writes)?;
    expect(store, &[("a", "0", "new"), ("a", "x", "2")])
}

fn text_is_kept(store: &mut dyn Store) -> Result<()> {
    let records = [("a", "b/c", "\"é\\n'; --\""), ("ab", "c", "{}"), ("a", "b", "[]"), ("a", "-/x", "0")];
    store.commit(records.iter().map(|(kind, key, value)| put(kind, key, value)).collect())?;
    expect(store, &records)
}

fn size_is_no_limit(store: &mut dyn Store) -> Result<()> {
    let (large, keys) = ("x".repeat(700 << 10), Vec::from_iter((0..2500).map(|key| key.to_string())));
    let mut records: Vec<_> = keys.iter().map(|key| ("small", key.as_str(), "1")).collect();
    records.extend(keys[..4].iter().map(|key| ("large", key.as_str(), large.as_str())));
    store.commit(records.iter().map(|(kind, key, value)| put(kind, key, value)).collect())?;
    expect(store, &records)
}

fn nothing_is_harmless(store: &mut dyn Store) -> Result<()> {
    store.commit(vec![put("a", "x", "1")])?;
    store.commit(Vec::new())?;
    store.commit(vec![Write::raw("a", "y", None)])?;
    expect(store, &[("a", "x", "1")])
}

fn parts_are_exact(store: &mut dyn Store) -> Result<()> {
    let [nine, ten, eleven] = [archive_prefix(9), archive_prefix(10) + "-x", archive_prefix(11)];
    let records = [
        ("applied", "a", "1"),
        (ARCHIVED, &nine, "2"),
        (ARCHIVED, &ten, "3"),
        (ARCHIVED, &eleven, "4"),
        ("audit", "1", "5"),
    ];
    store.commit(records.iter().map(|(kind, key, value)| put(kind, key, value)).collect())?;
    let live = records.map(|(kind, key, value)| (kind, key, if kind == ARCHIVED { "" } else { value }));
    for (part, expected) in [
        (Part::Live, &live[..]),
        (Part::Archived(9..=10), &records[1..3]),
        (Part::Kind("audit"), &records[4..]),
    ] {
        ensure!(store.read(&part)? == holding(expected), "it holds something else");
    }
    Ok(())
}
