//! This module builds seed images in the lifecycle agent's format 4.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::ostree::registry::HOST;
use crate::ostree::{Sno, sh};
use crate::rootfs::{add_unit, put};

pub const VERSION: &str = "4.19.0-0.nightly-7";
pub const STATEROOT: &str = "rhcos_4.19.0_0.nightly_7";
pub const TAR: &str = "tar --selinux --xattrs --xattrs-include=* --acls";
pub const FIRST_BOOT: &str = "[Unit]\nStartLimitIntervalSec=0\n[Service]\nType=oneshot\nExecStart=/usr/local/bin/lca-cli post-pivot\n\
    Restart=on-failure\nRestartSec=1\n[Install]\nWantedBy=multi-user.target\n";

/// A test changes a seed's fields and the files in `system`, calls `pack`, may damage the files in `image`, and calls
/// `push`.
pub struct Seed {
    /// This folder holds the seed's /etc and /var.
    pub system: PathBuf,
    /// This folder becomes the root of the image.
    pub image: PathBuf,
    pub repo: PathBuf,
    pub commit: String,
    /// Unless this is set, the ostree archive leaves out the files that the node already has, which saves each test
    /// many seconds.
    pub is_whole: bool,
    pub info: Value,
    pub format: Option<&'static str>,
    pub architecture: &'static str,
    /// This script gives the files in `system` their SELinux labels.
    label: String,
    _dir: TempDir,
}

impl Seed {
    /// Prepares a seed. `kind` names one of the ostree commits that the `commit` script makes.
    pub fn new(sno: &Sno, kind: &str) -> Self {
        let dir = tempfile::tempdir_in(&sno.dir).unwrap();
        let (system, image, made) =
            (dir.path().join("system"), dir.path().join("image"), sno.system().join("seeds").join(kind));
        let commit = fs::read_to_string(made.join("commit")).unwrap().trim().to_owned();
        sno.write_common_files(&system, &["psi=0", "dyndbg=\"file a.c +p\""]);
        put(&system.join("var/usrlocal/bin/lca-cli"), include_str!("first-boot"), 0o755);
        add_unit(&system, "installation-configuration.service", FIRST_BOOT, Some("multi-user.target"));

        let id = format!("rhcos-seed-{commit}.3");
        let status =
            json!({"deployments": [{"id": "other-0.0", "booted": false}, {"id": id, "booted": true}]});
        for (name, text) in [
            ("rpm-ostree.json", status.to_string()),
            (
                &format!("ostree-{commit}.3.origin"),
                format!("[origin]\nrefspec={commit}\n[libostree-transient]\npinned=true\n"),
            ),
            ("etc.deletions", "/etc/deleted-on-the-seed\n/etc/never-there\n".into()),
            ("containers.list", String::new()),
            ("recert_config.json", "{}".into()),
        ] {
            put(&image.join(name), text, 0o644);
        }
        let storage = if sno.is_guest() { "/dev/disk/by-label/containers" } else { "/sysroot/containers" };
        let info = json!({
            "seed_cluster_ocp_version": VERSION, "node_ip": "198.51.100.9", "release_registry": "seed.example.com",
            "mirror_registry_configured": true, "has_proxy": false, "has_fips": false,
            "additionalTrustBundle": {"hasUserCaBundle": false, "proxyConfigmapName": ""},
            "container_storage_mountpoint_target": storage,
        });
        Self {
            system,
            image,
            repo: made.join("repo"),
            commit,
            is_whole: false,
            info,
            format: Some("4"),
            architecture: "amd64",
            label: sno.label_script(),
            _dir: dir,
        }
    }

    pub fn write(&self, path: &str, text: &str) -> &Self {
        put(&self.system.join(path.trim_start_matches('/')), text, 0o755);
        self
    }

    pub fn pack(&self) -> &Self {
        let (image, create) = (self.image.display(), format!("{TAR} -I 'gzip -1' -c"));
        put(&self.system.join("var/seed_data/manifest.json"), self.info.to_string(), 0o600);
        let members = if self.is_whole { "." } else { "--no-recursion -T ../new" };
        sh(&self.repo, &format!("{create} -f {image}/ostree.tgz {members}"));
        sh(
            &self.system,
            &format!("{}\nfor part in etc var; do {create} -f {image}/$part.tgz $part; done", self.label),
        );
        fs::copy(
            self.system.join("etc/machine-config-daemon/currentconfig"),
            self.image.join("mco-currentconfig.json"),
        )
        .unwrap();
        put(&self.image.join("manifest.json"), self.info.to_string(), 0o644);
        self
    }

    /// Pushes the seed to the registry, and returns the `--image` and `--version` flags that name it.
    pub fn push(&self, sno: &Sno, name: &str) -> String {
        let mut labels = json!({"com.openshift.lifecycle-agent.seed_cluster_info": self.info.to_string()});
        if let Some(format) = self.format {
            labels["com.openshift.lifecycle-agent.seed_format_version"] = format.into();
        }
        sno.registry.push(name, &self.image, self.architecture, &labels);
        format!(
            "--image {HOST}/{name}:latest --version {}",
            self.info["seed_cluster_ocp_version"].as_str().unwrap()
        )
    }
}
