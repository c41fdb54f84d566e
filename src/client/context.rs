//! A context is one file with all that a client needs to reach the coordinator and prove who it is.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use sluice_os::proxy::ProxySettings;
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
    pub fn usual_path() -> Option<PathBuf> {
        let config_home =
            std::env::var_os("XDG_CONFIG_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
        let usual = config_home.or(std::env::home_dir().map(|home| home.join(".config")));
        usual.map(|dir| dir.join("sluice/context.toml"))
    }

    /// Loads the given file, or else the one in the user's configuration folder.
    pub fn find(given: Option<PathBuf>) -> Result<Self> {
        let path = given.or(Self::usual_path().filter(|path| path.exists())).context(
            "no context says where the coordinator is\n  Run `sluice login`. Or take admin.toml from its state folder, and give it with \
             --context or SLUICE_CONTEXT, or save it as ~/.config/sluice/context.toml.",
        )?;
        Self::load(&path).map_err(|error| match format!("{error:#}") {
            text if text.contains('\n') => error,
            text => anyhow::anyhow!("{text}\n  --context or SLUICE_CONTEXT must name a context, such as a coordinator's admin.toml."),
        })
    }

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
        let client =
            Client::new(self.coordinators.clone(), &self.ca, Some(credentials), &ProxySettings::of_process());
        client.context("the context is unusable")
    }
}

#[test]
fn every_released_format_reads_whole() {
    sluice_formats::documents("context").iter().for_each(sluice_formats::assert_reads::<Context>);
}
