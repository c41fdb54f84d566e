//! Finds and deletes layers in the container storage, which no command lists or takes by themselves.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Value, json};
use sluice_os::document;

use crate::{images, program};

const STAND_IN: &str = "localhost/sluice-unfinished-pull";

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "kebab-case")]
pub struct StoredLayer {
    compressed_diff_digest: String,
    compressed_size: u64,
    diff_digest: String,
}

/// Returns the layers that need no download, by the digests that a registry has for them.
pub fn stored(root: &Path) -> Result<BTreeMap<String, StoredLayer>> {
    let path = root.join(images::STORAGE).join("storage/overlay-layers/layers.json");
    let layers: Vec<StoredLayer> = if path.exists() { document::read_json(&path)? } else { Vec::new() };
    Ok(layers.into_iter().map(|it| (it.compressed_diff_digest.clone(), it)).collect())
}

/// Deletes what an unfinished pull of an image with these layers has left. Nothing collects a layer that no image has,
/// so an image is made of them and then deleted. A layer that another image has too stays.
pub fn discard(root: &Path, digests: &[String]) -> Result<()> {
    let stored = if digests.is_empty() { BTreeMap::new() } else { stored(root)? };
    let found = Vec::from_iter(digests.iter().map_while(|digest| stored.get(digest)));
    if found.is_empty() {
        return Ok(());
    }
    let dir = tempfile::tempdir_in(root.join("run"))?;
    let diff_ids = Vec::from_iter(found.iter().map(|it| &it.diff_digest));
    let config = json!({"architecture": images::architecture(), "os": "linux", "rootfs": {"type": "layers", "diff_ids": diff_ids}});
    let config = config.to_string();
    let hash = hex::encode(digest(&SHA256, config.as_bytes()));
    let describe = |kind: &str, digest: &str, size: u64| -> Value {
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": size})
    };
    let layers =
        found.iter().map(|it| describe("layer.v1.tar", &it.compressed_diff_digest, it.compressed_size));
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": describe("config.v1+json", &format!("sha256:{hash}"), config.len() as u64),
        "layers": Vec::from_iter(layers),
    });
    fs::write(dir.path().join(hash), config)?;
    fs::write(dir.path().join("manifest.json"), manifest.to_string())?;
    let ends = [format!("dir:{}", dir.path().display()), format!("containers-storage:{STAND_IN}")];
    program::run(Command::new("skopeo").args(["copy", "--quiet", "--insecure-policy"]).args(ends))?;
    program::run(Command::new("podman").args(["image", "rm", STAND_IN])).map(drop)
}
