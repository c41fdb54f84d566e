//! This rig runs a real image registry in the lab's hub. Images are written straight into its storage.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use serde_json::{Value, json};

use crate::lab::{Lab, Process, spawn};
use crate::paths::cache;
use crate::rootfs::put;

pub const HOST: &str = "192.0.2.254:5000";
/// This htpasswd entry gives the user `lab` the password `hunter2`.
const PASSWORDS: &str = "lab:$2b$04$abcdefghijklmnopqrstuuV3duMsC0HpUex6N9qapiuOHHWkwRXVm";

pub struct Registry {
    /// A test may drop the registry's process, and bring it back with `start`.
    pub process: Option<Process>,
    hub: File,
    dir: PathBuf,
}

impl Registry {
    pub fn new(lab: &Lab, dir: PathBuf) -> Self {
        put(&dir.join("passwords"), PASSWORDS, 0o600);
        let mut registry = Self { process: None, hub: lab.hub.try_clone().unwrap(), dir };
        registry.start(false);
        registry
    }

    pub fn start(&mut self, wants_password: bool) {
        self.process = None;
        let mut config = json!({"version": 0.1, "storage": {"filesystem": {"rootdirectory": "."}}, "http": {"addr": HOST}});
        if wants_password {
            config["auth"] = json!({"htpasswd": {"realm": "lab", "path": "passwords"}});
        }
        put(&self.dir.join("config.yml"), config.to_string(), 0o644);
        let log = File::create(self.dir.join("log")).unwrap();
        let mut command =
            Lab::command(&self.hub, cache("ostree").join("root/usr/bin/docker-registry")).unwrap();
        command.current_dir(&self.dir).args(["serve", "config.yml"]);
        self.process = Some(spawn(&mut command, log));
    }

    /// Returns the log of the requests since the registry was last started.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap()
    }

    fn link(&self, name: &str, place: &str, digest: &str) {
        put(&self.dir.join(format!("docker/registry/v2/repositories/{name}/{place}/link")), digest, 0o644);
    }

    /// Moves the file into the registry's storage, and returns its OCI descriptor.
    fn add_blob(&self, name: &str, file: &Path, kind: &str) -> Value {
        let (mut source, mut hash, mut buffer) =
            (File::open(file).unwrap(), Context::new(&SHA256), vec![0; 1 << 20]);
        while let count @ 1.. = source.read(&mut buffer).unwrap() {
            hash.update(&buffer[..count]);
        }
        let hex = hex::encode(hash.finish());
        let (dir, digest) = (
            self.dir.join(format!("docker/registry/v2/blobs/sha256/{hex:.2}/{hex}")),
            format!("sha256:{hex}"),
        );
        fs::create_dir_all(&dir).unwrap();
        fs::rename(file, dir.join("data")).unwrap();
        for place in ["_layers", "_manifests/revisions"] {
            self.link(name, &format!("{place}/sha256/{hex}"), &digest);
        }
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": digest, "size": source.metadata().unwrap().len()})
    }

    fn add_json(&self, name: &str, value: &Value, kind: &str) -> Value {
        put(&self.dir.join("staged"), value.to_string(), 0o644);
        self.add_blob(name, &self.dir.join("staged"), kind)
    }

    /// Stores an image of one folder as `NAME:latest`, and returns its digest.
    pub fn push(&self, name: &str, contents: &Path, architecture: &str, labels: &Value) -> String {
        self.push_layers(name, &[contents], architecture, &json!({"Labels": labels}))
    }

    /// Stores an image with a layer for each folder. `config` is the part that has its labels and its entry point.
    pub fn push_layers(&self, name: &str, folders: &[&Path], architecture: &str, config: &Value) -> String {
        let add_layer = |folder: &&Path| {
            super::sh(folder, &format!("tar -cf {} .", self.dir.join("layer").display()));
            self.add_blob(name, &self.dir.join("layer"), "layer.v1.tar")
        };
        let layers = Vec::from_iter(folders.iter().map(add_layer));
        let config = json!({
            "architecture": architecture, "os": "linux", "config": config,
            "rootfs": {"type": "layers", "diff_ids": Vec::from_iter(layers.iter().map(|it| &it["digest"]))},
        });
        let manifest = json!({
            "schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "config": self.add_json(name, &config, "config.v1+json"), "layers": layers,
        });
        let digest =
            self.add_json(name, &manifest, "manifest.v1+json")["digest"].as_str().unwrap().to_owned();
        self.link(name, "_manifests/tags/latest/current", &digest);
        digest
    }
}
