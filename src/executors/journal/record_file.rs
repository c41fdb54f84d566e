//! Keeps a record in the agent's state folder, with the version of its format, so that it survives a power cut.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sluice_os::{document, file};
use tokio::sync::watch;

const KIND_SUFFIX: &str = ".record.json";

/// `T` is a struct, whose fields are stored beside a `version` field.
pub struct RecordFile<T> {
    path: PathBuf,
    version: u32,
    record: watch::Sender<T>,
}

#[derive(Serialize)]
struct WithVersion<'a, T> {
    version: u32,
    #[serde(flatten)]
    record: &'a T,
}

impl<T: Clone + Default + PartialEq + Serialize + DeserializeOwned> RecordFile<T> {
    /// Opens the record that a kind of change keeps for itself. An upgrade carries the file into the new stateroot,
    /// and uninstalling removes it. Two open copies do not see each other's writes.
    pub fn of_kind(state_dir: &Path, kind: &str, version: u32) -> Result<Self> {
        Self::load(state_dir.join(format!("{kind}{KIND_SUFFIX}")), version)
    }

    /// A missing file gives the default record, and a file of a newer version is refused.
    pub(super) fn load(path: PathBuf, version: u32) -> Result<Self> {
        let record = document::read_versioned(&path, version)?.unwrap_or_default();
        Ok(Self::new(path, version, record))
    }

    pub(super) fn new(path: PathBuf, version: u32, record: T) -> Self {
        Self { path, version, record: watch::Sender::new(record) }
    }

    pub fn read(&self) -> T {
        self.record.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<T> {
        self.record.subscribe()
    }

    /// The change is on disk before anyone can see it. On an error nothing has changed.
    pub fn update(&self, change: impl FnOnce(&mut T)) -> Result<()> {
        let mut record = self.read();
        change(&mut record);
        if record != *self.record.borrow() {
            let text = serde_json::to_vec_pretty(&WithVersion { version: self.version, record: &record })?;
            file::replace(&self.path, &text, file::SECRET)?;
            self.record.send_replace(record);
        }
        Ok(())
    }

    /// Makes the change in memory even if the disk is full. A restart must be able to arrive at the same change again.
    pub fn update_regardless(&self, change: impl Fn(&mut T)) {
        if let Err(error) = self.update(&change) {
            tracing::error!("{error:#}; going on from memory");
            self.record.send_modify(change);
        }
    }
}

/// Names the files of the kinds' own records. A record counts even if a crash has left only its `.new` file.
pub fn kind_record_names(state_dir: &Path) -> Result<BTreeSet<String>> {
    let paths = file::list(state_dir)?;
    let names = paths.iter().filter_map(|path| path.file_name()?.to_str());
    let names = names.map(|name| name.trim_end_matches(".new")).filter(|name| name.ends_with(KIND_SUFFIX));
    Ok(names.map(Into::into).collect())
}

#[test]
fn a_kinds_own_record_is_versioned_and_can_be_found() {
    #[derive(Clone, Default, PartialEq, Serialize, serde::Deserialize)]
    struct Sysctl {
        value: u32,
    }
    let dir = tempfile::tempdir().unwrap();
    let open = |version| RecordFile::<Sysctl>::of_kind(dir.path(), "sysctl", version);
    open(2).unwrap().update(|record| record.value = 7).unwrap();
    assert_eq!(open(2).unwrap().read().value, 7);
    assert!(open(1).err().unwrap().to_string().contains("has format 2"));
    for name in ["cut.record.json.new", "journal.json"] {
        std::fs::write(dir.path().join(name), "").unwrap();
    }
    let names = Vec::from_iter(kind_record_names(dir.path()).unwrap());
    assert_eq!(names, ["cut.record.json", "sysctl.record.json"]);
}
