//! Opens the place where a fleet is kept, which is the state folder or etcd, with its CA and the key to its secrets.

use std::fs::{DirBuilder, Permissions, set_permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use sluice_os::{document, file};
use tokio::runtime::{Builder, Runtime};

use crate::authority::CaPem;
use crate::config::Config;
use crate::rotation::Rotation;
use crate::secrets::{self, Secrets};
use crate::store::etcd::{Etcd, Term};
use crate::store::sqlite::{self, Sqlite};
use crate::store::{Part, Record, Snapshot, Store, UNFINISHED};

const CAMPAIGN_INTERVAL: Duration = Duration::from_millis(250);

pub struct Backend {
    pub dir: PathBuf,
    pub etcd: Option<Etcd>,
    /// The key of the stored secrets is in this file, or else in the state folder.
    key_file: Option<PathBuf>,
    /// This runtime has a thread of its own, so that no storm of agents can starve the lease.
    pub runtime: Runtime,
}

impl Backend {
    pub fn new(dir: &Path, config: &Config) -> Result<Self> {
        let runtime =
            Builder::new_multi_thread().worker_threads(1).thread_name("control").enable_all().build()?;
        let credential =
            std::env::var_os("CREDENTIALS_DIRECTORY").map(|it| Path::new(&it).join(secrets::FILE));
        let key_file = config.secrets_key_file.clone().or(credential.filter(|it| it.exists()));
        Ok(Self {
            dir: dir.into(),
            etcd: config.etcd.as_ref().map(Etcd::new).transpose()?,
            key_file,
            runtime,
        })
    }

    pub fn existing_secrets(&self) -> Result<Secrets> {
        if let Some(path) = &self.key_file {
            return Secrets::read(path);
        }
        let secrets = Secrets::read(&self.dir.join(secrets::FILE))?;
        // A copy that was made by hand may be open to everyone.
        if secrets.path.metadata()?.mode() & 0o077 != 0
            && let Err(error) = set_permissions(&secrets.path, Permissions::from_mode(file::SECRET))
        {
            tracing::warn!(
                "other users can read {}, and that cannot be changed: {error}",
                secrets.path.display()
            );
        }
        Ok(secrets)
    }

    /// Makes a key in the state folder if there is none, and nothing has been encrypted yet.
    pub fn secrets(&self) -> Result<Secrets> {
        let own = self.dir.join(secrets::FILE);
        let is_needed = self.key_file.is_some()
            || own.try_exists()?
            || self.stored_ca()?.is_some_and(|ca| ca.is_encrypted())
            || secrets::has_encrypted_records(&self.snapshot(&Part::Live)?);
        if is_needed {
            return self.existing_secrets();
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        Secrets::create(&own)
    }

    /// A coordinator that has run has a key somewhere, and a backup under a new one would not open with it.
    pub fn secrets_for_backup(&self) -> Result<Secrets> {
        match self.etcd.is_none() && Sqlite::version(&self.dir)? >= secrets::FIRST_FORMAT {
            true => self.existing_secrets(),
            false => self.secrets(),
        }
    }

    pub fn decrypt_ca(&self, ca: CaPem) -> Result<CaPem> {
        if ca.is_encrypted() { ca.decrypted(&self.existing_secrets()?) } else { Ok(ca) }
    }

    /// Returns the CA as it is stored, unless no fleet is kept here.
    pub fn stored_ca(&self) -> Result<Option<CaPem>> {
        match &self.etcd {
            Some(etcd) => self.runtime.block_on(etcd.ca()),
            None => CaPem::read(&self.dir),
        }
    }

    /// Starts a fleet with this CA unless there is one, and returns the fleet's CA. The caller holds the folder's lock.
    pub fn init_ca(&self, ca: impl FnOnce() -> Result<CaPem>) -> Result<CaPem> {
        match (self.stored_ca()?, &self.etcd) {
            (Some(ca), None) => Ok(ca),
            (None, None) => ca().and_then(|ca| ca.write(&self.dir).map(|()| ca)),
            // Format 2 kept the key in clear.
            (found, Some(etcd)) => {
                let ca = match found {
                    Some(ca) if ca.is_encrypted() && !ca.must_be_encrypted(&self.existing_secrets()?) => ca,
                    Some(ca) => self.decrypt_ca(ca)?.encrypted(&self.secrets()?)?,
                    None => ca()?.encrypted(&self.secrets()?)?,
                };
                self.decrypt_ca(self.runtime.block_on(etcd.store_ca(ca))?)
            }
        }
    }

    /// Returns the CA that a rotation starts from, or a new one for a new fleet. With etcd, the folder gets its certificate and never its
    /// key.
    pub fn open_ca(&self) -> Result<CaPem> {
        let (dir, own) = (self.dir.display(), self.dir.join("ca.crt"));
        let Some(known) = document::read_if_present(&own)?.filter(|_| self.etcd.is_some()) else {
            let ca = self.init_ca(|| {
                self.snapshot(&Part::Kind(UNFINISHED))?.check_whole().and_then(|()| CaPem::generate())
            })?;
            return match own.try_exists()? {
                true => Ok(ca),
                false => file::replace(&own, ca.certificate.as_bytes(), file::PUBLIC).map(|()| ca),
            };
        };
        let hint = match self.dir.join(sqlite::FILE).try_exists()? {
            true => {
                "To move its fleet there, use `sluice backup` without --config and `sluice restore` with it."
            }
            false => {
                "Check `endpoints` and `prefix`, or use `sluice restore`. For a new fleet, take a new folder."
            }
        };
        let foreign = || anyhow!("{dir} belongs to a fleet that this etcd does not hold\n  {hint}");
        let first = self.stored_ca()?.ok_or_else(foreign)?;
        let has_had = |it: Rotation| {
            it.current.certificate == known || it.earlier.iter().any(|ca| ca.certificate == known)
        };
        ensure!(first.certificate == known || self.rotation()?.is_some_and(has_had), foreign());
        self.init_ca(|| Err(foreign()))
    }

    pub fn rotation(&self) -> Result<Option<Rotation>> {
        let mut snapshot = self.snapshot(&Part::Kind(Rotation::KIND))?;
        if !snapshot.0.is_empty() {
            self.existing_secrets()?.decrypt_records(&mut snapshot)?;
        }
        Ok(snapshot.take()?.pop())
    }

    pub fn snapshot(&self, part: &Part) -> Result<Snapshot> {
        match &self.etcd {
            Some(etcd) => self.runtime.block_on(etcd.snapshot(part)),
            None => Sqlite::snapshot(&self.dir, part),
        }
    }

    /// Runs work on the store while no coordinator can run beside it.
    pub fn with_exclusive_store<T>(&self, work: impl FnOnce(&mut dyn Store) -> Result<T>) -> Result<T> {
        let Some(etcd) = &self.etcd else {
            let lock = file::lock_dir(&self.dir)?;
            let result = work(&mut Sqlite::open(&self.dir)?)?;
            // Closing alone would leave the folder locked while a child that has just been forked shares the file.
            lock.unlock()?;
            return Ok(result);
        };
        let mut term = self.runtime.block_on(etcd.campaign("restore"))?.map_err(|holder| {
            anyhow!("the coordinator at {holder} is active on this etcd\n  Stop every coordinator first.")
        })?;
        let renewal = self.runtime.spawn(term.clone().keep_alive());
        let result = work(&mut term);
        renewal.abort();
        self.runtime.block_on(term.resign());
        result
    }
}

/// Returns when this coordinator has become the active one.
pub async fn stand_by(etcd: &Etcd, name: &str, ca: &CaPem) -> Result<Term> {
    let mut last_logged = String::new();
    loop {
        let message = match etcd.campaign(name).await {
            Ok(Ok(term)) => {
                // A newer coordinator, or a restore, may have been at work meanwhile.
                let is_same = etcd
                    .ca()
                    .await
                    .context("cannot take over")?
                    .is_some_and(|it| it.certificate == ca.certificate);
                ensure!(is_same, "etcd no longer holds the fleet that this coordinator started with");
                return Ok(term);
            }
            Ok(Err(holder)) => format!("standing by, since {holder} is active"),
            Err(_) if last_logged.starts_with("cannot") => last_logged.clone(),
            Err(error) => format!("cannot become active: {error:#}"),
        };
        if message != last_logged {
            tracing::info!("{message}");
            last_logged = message;
        }
        tokio::time::sleep(CAMPAIGN_INTERVAL).await;
    }
}
