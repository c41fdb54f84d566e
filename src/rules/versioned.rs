//! Reads the TOML files that people keep for years: exceptions and rules.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sluice_api::number;
use sluice_os::document;

/// The version is checked first, since a newer format may have fields that this one refuses.
pub fn read<T: DeserializeOwned>(path: &Path, supported: u32) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        #[serde(default, deserialize_with = "number::optional")]
        version: Option<u32>,
    }
    let version =
        document::read_toml::<Versioned>(path)?.version.filter(|it| *it > 0).with_context(|| {
            format!("{} has no version\n  Start it with `version = {supported}`.", path.display())
        })?;
    document::check_version(path, version, supported)?;
    document::read_toml(path)
}
