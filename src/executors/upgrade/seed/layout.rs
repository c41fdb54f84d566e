//! This module writes a seed's files as an image in the OCI layout, for skopeo to push.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use ring::digest::{Context, SHA256};
use serde_json::{Value, json};
use sluice_host::images;
use sluice_os::file;

use super::info::{FORMAT, FORMAT_LABEL, INFO_LABEL, SeedInfo};

/// Each of these files is a layer of its own, so that a download that is cut off keeps those that it has finished.
const LARGE: [&str; 3] = ["ostree.tgz", "var.tgz", "lca-cli"];

struct HashingWriter(BufWriter<File>, Context);

impl Write for HashingWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|count| self.1.update(&bytes[..*count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Stores what `write` writes, and returns its descriptor.
fn add_blob(
    layout: &Path,
    kind: &str,
    write: impl FnOnce(&mut HashingWriter) -> Result<()>,
) -> Result<Value> {
    let staged = layout.join("staged");
    let mut blob = HashingWriter(BufWriter::new(File::create(&staged)?), Context::new(&SHA256));
    write(&mut blob)?;
    blob.flush()?;
    let (hash, size) = (hex::encode(blob.1.finish()), staged.metadata()?.len());
    fs::rename(&staged, layout.join("blobs/sha256").join(&hash))?;
    Ok(
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{hash}"), "size": size}),
    )
}

/// The files in `contents` are deleted as they go in, to save room.
pub fn write(contents: &Path, info: &SeedInfo, layout: &Path) -> Result<()> {
    fs::create_dir_all(layout.join("blobs/sha256"))?;
    let (large, small): (Vec<_>, Vec<_>) =
        file::list(contents)?.into_iter().partition(|path| LARGE.iter().any(|name| path.ends_with(name)));
    let mut layers = Vec::new();
    for paths in large.chunks(1).chain([&small[..]]) {
        layers.push(add_blob(layout, "layer.v1.tar", |blob| {
            let mut layer = tar::Builder::new(blob);
            for path in paths {
                layer.append_path_with_name(path, path.strip_prefix(contents)?)?;
                file::remove(path)?;
            }
            Ok(layer.finish()?)
        })?);
    }
    let add_json =
        |kind, value: Value| add_blob(layout, kind, |blob| Ok(serde_json::to_writer(blob, &value)?));
    let config = json!({
        "created": jiff::Timestamp::now(),
        "architecture": images::architecture(),
        "os": "linux",
        "config": {"Labels": {FORMAT_LABEL: FORMAT, INFO_LABEL: serde_json::to_string(info)?}},
        "rootfs": {"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|it| &it["digest"]))},
    });
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add_json("config.v1+json", config)?,
        "layers": layers,
    });
    let index = json!({"schemaVersion": 2, "manifests": [add_json("manifest.v1+json", manifest)?]});
    fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    Ok(fs::write(layout.join("index.json"), index.to_string())?)
}
