//! Reads text, TOML, YAML and JSON, within limits and with errors that quote no secret.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

/// A rendered MachineConfig can come near etcd's limit for an object.
const MAX_JSON_MIB: u64 = 16;

/// Reads UTF-8 text of at most 1 MiB, less any byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    read_text_up_to(path, 1)
}

pub fn read_text_up_to(path: &Path, mib: u64) -> Result<String> {
    read_up_to(File::open(path).with_context(|| format!("cannot read {}", path.display()))?, path, mib)
}

pub fn read_up_to(source: impl Read, path: &Path, mib: u64) -> Result<String> {
    let mut text = String::new();
    let size = source.take((mib << 20) + 1).read_to_string(&mut text);
    let size = size.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(size as u64 <= mib << 20, "{} is larger than the limit of {mib} MiB", path.display());
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

pub fn read_if_present(path: &Path) -> Result<Option<String>> {
    let present = path.try_exists().with_context(|| format!("cannot look for {}", path.display()))?;
    present.then(|| read_text(path)).transpose()
}

/// An error names the file and line, but does not quote the line: it may hold a key.
pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_toml(path, &read_text(path)?)
}

pub fn parse_toml<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("{}, line {}: {}", path.display(), before.matches('\n').count() + 1, error.message())
    })
}

/// Parses each document that is not empty. An error names the line, and does not quote it.
pub fn parse_yaml<T: DeserializeOwned>(text: &str) -> Result<Vec<T>> {
    serde_saphyr::from_multiple_with_options(text, serde_saphyr::options! { with_snippet: false })
        .map_err(|error| anyhow!("{}", error.render_with_formatter(&serde_saphyr::UserMessageFormatter)))
}

/// Reads JSON that Sluice wrote with a `version` field. A newer version is refused and left untouched.
pub fn read_versioned<T: DeserializeOwned>(path: &Path, supported: u32) -> Result<Option<T>> {
    read_if_present(path)?.map(|text| parse_versioned(path, &text, supported)).transpose()
}

pub fn parse_versioned<T: DeserializeOwned>(path: &Path, text: &str, supported: u32) -> Result<T> {
    #[derive(serde::Deserialize)]
    struct Versioned {
        version: u32,
    }
    let damaged = || format!("{} is damaged", path.display());
    let Versioned { version } = serde_json::from_str(text).with_context(damaged)?;
    check_version(path, version, supported)?;
    serde_json::from_str(text).with_context(damaged)
}

pub fn check_version(path: &Path, found: u32, supported: u32) -> Result<()> {
    ensure!(
        found <= supported,
        "{} has format {found}, and this sluice reads formats up to {supported}\n  Run the newer sluice that wrote it.",
        path.display()
    );
    Ok(())
}

/// An error gives only the position, because the parser's own message could quote a secret.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text_up_to(path, MAX_JSON_MIB)?).map_err(|error| {
        let name = path.file_name().unwrap_or_default().display();
        anyhow!("{name} is damaged at line {}, column {}", error.line(), error.column())
    })
}
