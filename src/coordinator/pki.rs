//! Keeps the CA that signs, the server's certificates and the files in the state folder in line with the store.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use sluice_client::Endpoint;
use sluice_os::{document, file};
use tokio::sync::{Mutex, watch};

use crate::authority::{Authority, CaPem};
use crate::config::TlsConfig;
use crate::contact::write_admin_context;
use crate::engine::Engine;
use crate::rotation::Rotation;
use crate::state::trust::Caller;
use crate::tls::{Tls, certified};

/// The organisation's certificate is read again this often, so that it can be renewed with no restart.
const REFRESH: Duration = Duration::from_secs(10);

/// These settings stay the same for as long as the coordinator runs.
pub struct Site {
    pub dir: PathBuf,
    /// With etcd, the folder never holds the CA's key.
    pub holds_key: bool,
    pub names: Vec<String>,
    pub endpoints: Vec<Endpoint>,
    pub organisation: Option<TlsConfig>,
}

pub struct Pki {
    /// This is the CA for as long as the store has no record of a rotation.
    pub first: CaPem,
    site: Site,
    current: watch::Sender<Current>,
    refreshing: Mutex<()>,
}

struct Current {
    rotation: Option<Rotation>,
    /// This is the text of the organisation's certificate and of its key.
    organisation: Option<[String; 2]>,
    authority: Arc<Authority>,
    tls: Arc<Tls>,
    admin: Caller,
}

impl Site {
    fn read_organisation(&self) -> Result<Option<[String; 2]>> {
        let Some(TlsConfig { certificate_file, key_file }) = &self.organisation else { return Ok(None) };
        let [chain, key] = [document::read_text(certificate_file)?, document::read_text(key_file)?];
        certified(&chain, &key).with_context(|| {
            format!("cannot serve {} with {}", certificate_file.display(), key_file.display())
        })?;
        Ok(Some([chain, key]))
    }

    fn build(
        &self,
        first: &CaPem,
        rotation: Option<Rotation>,
        organisation: Option<[String; 2]>,
    ) -> Result<Current> {
        let (authority, earlier) = match &rotation {
            None => (Authority::new(first, &[])?, &[][..]),
            Some(it) => (Authority::new(&it.current, &it.cross_certificates)?, &it.earlier[..]),
        };
        match &rotation {
            Some(it) if self.holds_key => it.current.write(&self.dir)?,
            Some(it) => {
                file::replace(&self.dir.join("ca.crt"), it.current.certificate.as_bytes(), file::PUBLIC)?
            }
            None => (),
        }
        let other = organisation.as_ref().map(|[chain, key]| certified(chain, key)).transpose()?;
        let tls = Tls::new(&authority, earlier, &self.names, other)?.into();
        let admin =
            write_admin_context(&self.dir.join("admin.toml"), &authority, earlier, self.endpoints.clone())?;
        Ok(Current { rotation, organisation, authority: authority.into(), tls, admin })
    }
}

impl Pki {
    pub fn open(site: Site, first: CaPem, rotation: Option<Rotation>) -> Result<Self> {
        let current = watch::Sender::new(site.build(&first, rotation, site.read_organisation()?)?);
        Ok(Self { first, site, current, refreshing: Mutex::default() })
    }

    pub fn authority(&self) -> Arc<Authority> {
        self.current.borrow().authority.clone()
    }

    pub fn tls(&self) -> Arc<Tls> {
        self.current.borrow().tls.clone()
    }

    /// Takes up the store's CA, and tells the store of this coordinator's admin.toml.
    pub async fn refresh(&self, engine: &Engine) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let rotation = engine.call(|state| Ok(state.rotation.clone())).await?;
        let organisation = self.site.read_organisation().unwrap_or_else(|error| {
            tracing::warn!("{error:#}; the certificate that was read before stays in use");
            self.current.borrow().organisation.clone()
        });
        let is_same = |it: &Current| it.rotation == rotation && it.organisation == organisation;
        if !is_same(&self.current.borrow()) {
            self.current.send_replace(self.site.build(&self.first, rotation, organisation)?);
        }
        let admin = self.current.borrow().admin;
        engine.post(move |state| state.add_bootstrap_admin(admin));
        Ok(())
    }

    /// This also covers a rotation whose request was cut off after its commit.
    pub async fn keep_fresh(&self, engine: &Engine) -> Result<()> {
        loop {
            tokio::time::sleep(REFRESH).await;
            self.refresh(engine).await.unwrap_or_else(|error| tracing::error!("{error:#}"));
        }
    }
}
