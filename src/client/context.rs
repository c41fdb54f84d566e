//! A context is one file with all that a client needs to reach the coordinator and prove who it is.

use std::path::Path;

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use sluice_os::{document, file};

use crate::{Client, Credentials, Endpoint};

pub const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Context {
    pub version: u32,
    pub coordinators: Vec<Endpoint>,
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl Context {
    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        document::check_version(path, document::read_toml::<Versioned>(path)?.version, VERSION)?;
        document::read_toml(path)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        file::replace(path, toml::to_string(self)?.as_bytes(), file::SECRET)
    }

    pub fn client(&self) -> Result<Client> {
        let credentials = Credentials { certificate: &self.certificate, key: &self.key };
        let client = Client::new(self.coordinators.clone(), &self.ca, Some(credentials));
        Ok(client.context("the context is unusable")?.waiting_for_failover())
    }
}

#[test]
fn every_released_format_reads_whole() {
    sluice_formats::documents("context").iter().for_each(sluice_formats::assert_reads::<Context>);
}
