//! Encrypts the secrets in the store and in backups, with a key that is kept outside both.

use std::io::Write as _;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use sluice_api::cluster::ClusterRecord;
use sluice_os::{document, secret};
use tempfile::NamedTempFile;

use crate::rotation::Rotation;
use crate::store::{Batch, Part, Record, Snapshot, Store, Write};

pub const FILE: &str = "secrets.key";
/// Stores have had a key since this format.
pub const FIRST_FORMAT: u32 = 3;
const PREFIX: &str = "aes-256-gcm:";
const KEY_BYTES: usize = 32;
/// Records of these kinds hold credentials. Each is stored as one JSON string, which is its ciphertext.
const SECRET_KINDS: [&str; 2] = [ClusterRecord::KIND, Rotation::KIND];

pub fn is_encrypted(text: &str) -> bool {
    text.starts_with(PREFIX)
}

fn ciphertext_in(record: &str) -> Option<String> {
    serde_json::from_str(record).ok()
}

pub fn has_encrypted_records(snapshot: &Snapshot) -> bool {
    let records = SECRET_KINDS.iter().filter_map(|kind| snapshot.0.get(*kind));
    records.flat_map(|all| all.values()).any(|record| ciphertext_in(record).is_some())
}

fn secret_records(snapshot: &mut Snapshot) -> impl Iterator<Item = (&String, &String, &mut String)> {
    let kinds = snapshot.0.iter_mut().filter(|(kind, _)| SECRET_KINDS.contains(&kind.as_str()));
    kinds.flat_map(|(kind, records)| records.iter_mut().map(move |(key, record)| (kind, key, record)))
}

fn open(key: &LessSafeKey, name: &str, text: &str) -> Option<String> {
    let mut bytes = BASE64_STANDARD.decode(text.strip_prefix(PREFIX)?).ok()?;
    let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
    let clear = key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), rest).ok()?;
    String::from_utf8(clear.to_vec()).ok()
}

#[derive(Clone)]
pub struct Secrets {
    pub path: PathBuf,
    /// The file's first key encrypts. The others only decrypt, which lets the key be rotated.
    key: Arc<LessSafeKey>,
    others: Arc<[LessSafeKey]>,
}

impl Secrets {
    pub fn read(path: &Path) -> Result<Self> {
        let shown = path.display();
        let text = document::read_if_present(path)?.with_context(|| {
            format!(
                "{shown} is missing, and the fleet's secrets cannot be read without it\n  \
                 Copy {FILE} there from the fleet's other coordinators, or from where it was kept with the backups. \
                 If the coordinator has it elsewhere, give the same --config or credential."
            )
        })?;
        let parse =
            |word: &str| UnboundKey::new(&AES_256_GCM, &hex::decode(word).ok()?).ok().map(LessSafeKey::new);
        let keys: Option<Vec<_>> = text.split_whitespace().map(parse).collect();
        let mut keys = keys.into_iter().flatten();
        let key = keys.next().with_context(|| {
            format!("{shown} is not a key: each line must hold {} hex digits", 2 * KEY_BYTES)
        })?;
        Ok(Self { path: path.into(), key: key.into(), others: keys.collect() })
    }

    /// Makes a key, and never replaces one. The file belongs to the folder's owner, even if root makes it for a backup.
    pub fn create(path: &Path) -> Result<Self> {
        let write = || -> Result<()> {
            let dir = std::fs::File::open(std::path::absolute(path)?.with_file_name(""))?;
            let mut file = NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
            if dir.metadata()?.uid() != file.as_file().metadata()?.uid() && nix::unistd::geteuid().is_root() {
                std::os::unix::fs::fchown(&file, Some(dir.metadata()?.uid()), None)?;
            }
            writeln!(file, "{}", hex::encode(secret::random::<KEY_BYTES>()?))?;
            file.as_file().sync_all()?;
            file.persist_noclobber(path)?;
            Ok(dir.sync_all()?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))?;
        Self::read(path)
    }

    /// `name` says what the text is, and the result decrypts under no other name.
    pub fn encrypt(&self, name: &str, text: &str) -> Result<String> {
        let (nonce, mut bytes) = (secret::random::<NONCE_LEN>()?, text.as_bytes().to_vec());
        self.key
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut bytes)
            .map_err(|_| anyhow!("cannot encrypt {name}"))?;
        Ok(PREFIX.to_owned() + &BASE64_STANDARD.encode([&nonce[..], &bytes].concat()))
    }

    pub fn is_under_first_key(&self, name: &str, text: &str) -> bool {
        open(&self.key, name, text).is_some()
    }

    pub fn decrypt(&self, name: &str, text: &str) -> Result<String> {
        [&*self.key].into_iter().chain(&*self.others).find_map(|key| open(key, name, text)).with_context(|| {
            format!(
                "{} does not decrypt {name}\n  It is another fleet's key, or the data is damaged. Put this fleet's {FILE} in its place.",
                self.path.display()
            )
        })
    }

    fn encrypt_record(&self, kind: &str, key: &str, record: &str) -> Result<String> {
        Ok(serde_json::to_string(&self.encrypt(&format!("{kind}/{key}"), record)?)?)
    }

    /// The snapshot must be in clear.
    pub fn encrypt_records(&self, snapshot: &mut Snapshot) -> Result<()> {
        for (kind, key, record) in secret_records(snapshot) {
            ensure!(ciphertext_in(record).is_none(), "the record of {kind} {key} is encrypted already");
            *record = self.encrypt_record(kind, key, record)?;
        }
        Ok(())
    }

    /// Decrypts the records in place. Returns the writes that would put under the first key those that were under
    /// another, or in clear, as format 2 kept them.
    pub fn decrypt_records(&self, snapshot: &mut Snapshot) -> Result<Vec<Write>> {
        let mut writes = Vec::new();
        for (kind, key, record) in secret_records(snapshot) {
            let (name, stored) = (format!("{kind}/{key}"), ciphertext_in(record));
            if let Some(text) = &stored {
                *record = self.decrypt(&name, text)?;
            }
            if !stored.is_some_and(|text| self.is_under_first_key(&name, &text)) {
                writes.push(Write::raw(kind, key, Some(self.encrypt_record(kind, key, record)?)));
            }
        }
        Ok(writes)
    }
}

/// This store's secret records are in clear only in memory.
pub struct Encrypted {
    pub store: Box<dyn Store>,
    pub secrets: Secrets,
}

impl Store for Encrypted {
    fn read(&mut self, part: &Part) -> Result<Snapshot> {
        let mut snapshot = self.store.read(part)?;
        let writes = self.secrets.decrypt_records(&mut snapshot)?;
        if !writes.is_empty() {
            let count = writes.len();
            self.store.commit(writes)?;
            tracing::info!(
                "{count} records are now encrypted under the first key in {}",
                self.secrets.path.display()
            );
            self.store.erase_old_values()?;
        }
        Ok(snapshot)
    }

    fn write(&mut self, batch: &Batch, is_last: bool) -> Result<()> {
        if !batch.keys().any(|(kind, _)| SECRET_KINDS.contains(&kind.as_str())) {
            return self.store.write(batch, is_last);
        }
        let mut batch = batch.clone();
        for ((kind, key), record) in
            batch.iter_mut().filter(|((kind, _), _)| SECRET_KINDS.contains(&kind.as_str()))
        {
            *record =
                record.as_deref().map(|record| self.secrets.encrypt_record(kind, key, record)).transpose()?;
        }
        self.store.write(&batch, is_last)
    }

    fn checkpoint(&mut self) -> Result<()> {
        self.store.checkpoint()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_opens_only_with_its_key_and_under_its_name() {
        let dir = tempfile::tempdir().unwrap();
        let [ours, theirs] = ["a", "b"].map(|name| Secrets::create(&dir.path().join(name)).unwrap());
        let text = ours.encrypt("cluster/x", "token").unwrap();
        assert_ne!(text, ours.encrypt("cluster/x", "token").unwrap());
        assert_eq!(ours.decrypt("cluster/x", &text).unwrap(), "token");
        assert!(ours.decrypt("cluster/y", &text).is_err() && theirs.decrypt("cluster/x", &text).is_err());
        assert!(Secrets::create(&ours.path).is_err(), "a key is never replaced");

        let typed =
            format!("\u{feff} {}\r\n", std::fs::read_to_string(&ours.path).unwrap().trim().to_uppercase());
        std::fs::write(&theirs.path, typed).unwrap();
        assert_eq!(Secrets::read(&theirs.path).unwrap().decrypt("cluster/x", &text).unwrap(), "token");
    }
}
