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

use crate::store::{Batch, Record, Snapshot, Store, Write};

pub const FILE: &str = "secrets.key";
/// Stores have had a key since this format.
pub const FIRST_FORMAT: u32 = 3;
const PREFIX: &str = "aes-256-gcm:";
const KEY_BYTES: usize = 32;
/// Records of this kind hold credentials. Each is stored as one JSON string, which is its ciphertext.
const SECRET_KIND: &str = ClusterRecord::KIND;

pub fn is_encrypted(text: &str) -> bool {
    text.starts_with(PREFIX)
}

fn ciphertext_in(record: &str) -> Option<String> {
    serde_json::from_str(record).ok()
}

pub fn has_encrypted_records(snapshot: &Snapshot) -> bool {
    snapshot.0.get(SECRET_KIND).is_some_and(|all| all.values().any(|record| ciphertext_in(record).is_some()))
}

#[derive(Clone)]
pub struct Secrets {
    pub path: PathBuf,
    key: Arc<LessSafeKey>,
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
        let key = hex::decode(text.trim()).ok().and_then(|bytes| UnboundKey::new(&AES_256_GCM, &bytes).ok());
        let key =
            key.with_context(|| format!("{shown} is not a key: it must hold {} hex digits", 2 * KEY_BYTES))?;
        Ok(Self { path: path.into(), key: Arc::new(LessSafeKey::new(key)) })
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

    pub fn decrypt(&self, name: &str, text: &str) -> Result<String> {
        let open = || {
            let mut bytes = BASE64_STANDARD.decode(text.strip_prefix(PREFIX)?).ok()?;
            let (nonce, rest) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
            let clear =
                self.key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), rest).ok()?;
            String::from_utf8(clear.to_vec()).ok()
        };
        open().with_context(|| {
            format!(
                "{} does not decrypt {name}\n  It is another fleet's key, or the data is damaged. Put this fleet's {FILE} in its place.",
                self.path.display()
            )
        })
    }

    fn encrypt_record(&self, key: &str, record: &str) -> Result<String> {
        Ok(serde_json::to_string(&self.encrypt(&format!("{SECRET_KIND}/{key}"), record)?)?)
    }

    /// The snapshot must be in clear.
    pub fn encrypt_records(&self, snapshot: &mut Snapshot) -> Result<()> {
        for (key, record) in snapshot.0.get_mut(SECRET_KIND).into_iter().flatten() {
            ensure!(
                ciphertext_in(record).is_none(),
                "the record of {SECRET_KIND} {key} is encrypted already"
            );
            *record = self.encrypt_record(key, record)?;
        }
        Ok(())
    }

    /// Decrypts the records in place. Returns the writes that would encrypt those that were in clear, as format 2 kept
    /// them.
    pub fn decrypt_records(&self, snapshot: &mut Snapshot) -> Result<Vec<Write>> {
        let mut writes = Vec::new();
        for (key, record) in snapshot.0.get_mut(SECRET_KIND).into_iter().flatten() {
            match ciphertext_in(record) {
                Some(text) => *record = self.decrypt(&format!("{SECRET_KIND}/{key}"), &text)?,
                None => writes.push(Write::raw(SECRET_KIND, key, Some(self.encrypt_record(key, record)?))),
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
    fn read(&mut self) -> Result<Snapshot> {
        let mut snapshot = self.store.read()?;
        let writes = self.secrets.decrypt_records(&mut snapshot)?;
        if !writes.is_empty() {
            self.store.commit(writes)?;
            self.store.erase_old_values()?;
        }
        Ok(snapshot)
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        if !batch.keys().any(|(kind, _)| kind == SECRET_KIND) {
            return self.store.write(batch);
        }
        let mut batch = batch.clone();
        for ((_, key), record) in batch.iter_mut().filter(|((kind, _), _)| kind == SECRET_KIND) {
            *record = record.as_deref().map(|record| self.secrets.encrypt_record(key, record)).transpose()?;
        }
        self.store.write(&batch)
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
