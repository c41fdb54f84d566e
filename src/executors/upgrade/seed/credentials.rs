//! This module erases registry credentials from a seed's files. Operators copy the pull secret to many places, as it
//! is and in base64, so it is sought by content. Each find keeps its length, which keeps etcd's database valid.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;

use aho_corasick::AhoCorasick;
use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};
use sluice_openshift::objects::Objects;
use sluice_openshift::resources::kubernetes::Secret;
use sluice_os::document;
use walkdir::WalkDir;

/// A shorter piece of a login in base64 could occur by chance.
const MIN_ENCODED: usize = 10;
/// A shorter password could be a word.
const MIN_PASSWORD: usize = 24;

/// Each entry is a form in which a secret can appear, and what takes its place.
#[derive(Default)]
pub struct Credentials(BTreeSet<(String, String)>);

/// Returns the base64 of `text` where it begins `offset` bytes into a group, less the ends that its neighbours affect.
fn encoded_at(offset: usize, text: &str) -> String {
    let whole_groups = &text.as_bytes()[(3 - offset) % 3..];
    BASE64_STANDARD.encode(&whole_groups[..whole_groups.len() / 3 * 3])
}

impl Credentials {
    /// Takes the logins of the pull secret, of the file, and of each service account to the cluster's own registry.
    /// Those hold tokens for the cluster's API, which recert does not look into.
    pub async fn read(api: &Objects, auth_file: Option<&Path>) -> Result<Self> {
        let mut this = Self::default();
        let pull_secret: Secret = api.namespaced("openshift-config").get("pull-secret").await?;
        this.add_config(&pull_secret.text(".dockerconfigjson")?)
            .context("cannot use the cluster's pull secret")?;
        if let Some(path) = auth_file {
            this.add_config(&document::read_text(path)?)
                .with_context(|| format!("cannot use {}", path.display()))?;
        }
        for secret in api.all::<Secret>().list().await? {
            let logins: Map<String, Value> =
                serde_json::from_str(&secret.text(".dockercfg")?).unwrap_or_default();
            logins.values().for_each(|login| this.add_login(login));
        }
        Ok(this)
    }

    fn add_config(&mut self, config: &str) -> Result<()> {
        let config: Value = serde_json::from_str(config).unwrap_or_default();
        let logins = config["auths"].as_object().context("it is not JSON with the key `auths`")?;
        logins.values().for_each(|login| self.add_login(login));
        Ok(())
    }

    fn add_login(&mut self, login: &Value) {
        let auth = login["auth"].as_str().unwrap_or_default();
        let decoded = String::from_utf8_lossy(&BASE64_STANDARD.decode(auth).unwrap_or_default()).into_owned();
        let passwords = [
            login["password"].as_str(),
            login["identitytoken"].as_str(),
            decoded.split_once(':').map(|it| it.1),
        ];
        // Only the signature of a JSON web token is its own. Other tokens share the rest.
        let passwords = passwords.into_iter().flatten().map(|it| it.splitn(3, '.').nth(2).unwrap_or(it));
        for (secret, shortest) in passwords.map(|it| (it, MIN_PASSWORD)).chain([(auth, MIN_ENCODED)]) {
            // URLs and JSON escape the other characters, each in its own way.
            for piece in secret.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| it.len() >= shortest)
            {
                let blank = "A".repeat(piece.len());
                self.0.extend((0..3).map(|offset| (encoded_at(offset, piece), encoded_at(offset, &blank))));
                self.0.insert((piece.into(), blank));
            }
        }
    }

    pub fn erase_in(&self, dir: &Path) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let search = AhoCorasick::new(self.0.iter().map(|(form, _)| form))?;
        let blanks = Vec::from_iter(self.0.iter().map(|(_, blank)| blank));
        let erase = |path: &Path| {
            let finds = search.stream_find_iter(File::open(path)?).collect::<Result<Vec<_>, _>>()?;
            for find in finds {
                let blank = blanks[find.pattern().as_usize()];
                OpenOptions::new()
                    .write(true)
                    .open(path)?
                    .write_all_at(blank.as_bytes(), find.start() as u64)?;
            }
            anyhow::Ok(())
        };
        for found in WalkDir::new(dir) {
            let found = found?;
            if found.file_type().is_file() {
                erase(found.path()).with_context(|| format!("cannot search {}", found.path().display()))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_erased_as_it_is_escaped_and_in_base64_at_every_offset() {
        let password = "Q7W2E9R4T1Y6U3I8O5P0A7S2D9F4G1H6";
        let auth = BASE64_STANDARD.encode(format!("robot+seed:{password}"));
        let config = format!(r#"{{"auths": {{"r.test": {{"auth": "{auth}"}}}}}}"#);
        let nested = (0..3).map(|offset| BASE64_STANDARD.encode(" ".repeat(offset) + &config));
        let lines = Vec::from_iter(nested.chain([config.clone(), auth.replace('=', "%3D"), password.into()]));
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("file"), lines.join("\n")).unwrap();
        let mut credentials = Credentials::default();
        credentials.add_config(&config).unwrap();
        credentials.erase_in(dir.path()).unwrap();

        let left = std::fs::read_to_string(dir.path().join("file")).unwrap();
        assert_eq!(left.len(), lines.join("\n").len());
        for (at, line) in left.lines().enumerate() {
            let text = if at < 3 { BASE64_STANDARD.decode(line).unwrap() } else { line.into() };
            assert!(at > 3 || serde_json::from_slice::<Value>(&text).is_ok(), "{line}");
            let text = String::from_utf8(text).unwrap();
            assert!(!text.contains(&auth[20..26]) && !text.contains(&password[8..14]), "{text}");
        }
    }
}
