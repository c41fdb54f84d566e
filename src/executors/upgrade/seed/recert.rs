//! This module has recert give a copy of the cluster new keys and expired certificates, so that a seed opens nothing
//! in the cluster that it was made from. The copy's etcd runs in a container that has no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use backon::{BlockingRetryable, ConstantBuilder};
use serde_json::{Value, json};
use sluice_host::program;
use sluice_openshift::resources::kubernetes::Pod;
use sluice_openshift::resources::parse;
use sluice_os::{document, file, secret};

use super::info::SeedInfo;

pub const BACKUP_SCRIPT: &str = "usr/local/bin/cluster-backup.sh";
const ETCD_POD: &str = "etc/kubernetes/manifests/etcd-pod.yaml";
const CONTAINERS: [&str; 2] = ["sluice-seed-recert", "sluice-seed-etcd"];
/// The copies are labelled as the host's files are. A container ends by itself if this process is killed.
const RUN: [&str; 5] = ["run", "--rm", "--pull=never", "--security-opt=label=disable", "--timeout=3600"];
/// The first boot replaces this pull secret. It logs in as `empty`, with the password `empty`.
const NO_PULL_SECRET: &str = r#"{"auths":{"registry.invalid":{"auth":"ZW1wdHk6ZW1wdHk="}}}"#;
/// recert knows these folders by the names that it sees them under.
const FOLDERS: [(&str, &str); 3] = [
    ("var/lib/kubelet", "/kubelet"),
    ("etc/kubernetes", "/kubernetes"),
    ("etc/machine-config-daemon", "/machine-config-daemon"),
];
const SERVED_CONFIG: &str = "mcs-machine-config-content.json";

pub fn etcd_image(root: &Path) -> Result<String> {
    let pods: Vec<Value> = document::parse_yaml(&document::read_text(&root.join(ETCD_POD))?)?;
    let containers = pods.iter().flat_map(|pod| parse::<Pod>(pod).spec.containers);
    let etcd = { containers }.find(|it| it.name == "etcd");
    etcd.map(|it| it.image).with_context(|| format!("/{ETCD_POD} has no container called etcd"))
}

pub fn remove_containers() -> Result<()> {
    let remove =
        |name| program::run(Command::new("podman").args(["rm", "--force", "--ignore", "--time=0", name]));
    CONTAINERS.into_iter().try_for_each(|name| remove(name).map(drop))
}

fn volume(from: &Path, to: &str) -> String {
    format!("--volume={}:{to}", from.display())
}

fn etcdctl(arguments: &[&str]) -> Result<String> {
    let exec = ["exec", CONTAINERS[1], "etcdctl", "--command-timeout=10m"];
    program::run(Command::new("podman").args(exec).args(arguments))
}

pub struct Recert<'a> {
    work: &'a Path,
    system: &'a Path,
    info: &'a SeedInfo,
    etcd_image: String,
    snapshot: PathBuf,
}

impl<'a> Recert<'a> {
    pub fn take_snapshot(root: &Path, work: &'a Path, system: &'a Path, info: &'a SeedInfo) -> Result<Self> {
        let dir = work.join("backup");
        program::run(Command::new(root.join(BACKUP_SCRIPT)).arg(&dir))
            .context("cannot take a snapshot of etcd")?;
        let snapshot =
            file::list(&dir)?.into_iter().find(|path| path.extension().is_some_and(|it| it == "db"));
        let snapshot = snapshot.with_context(|| format!("/{BACKUP_SCRIPT} has made no snapshot"))?;
        Ok(Self { work, system, info, etcd_image: etcd_image(root)?, snapshot })
    }

    fn data_dir(&self) -> PathBuf {
        self.system.join("var/lib/etcd")
    }

    /// Makes the copy's data folder anew from a database, which is then deleted.
    fn restore(&self, database: &Path, options: &[&str]) -> Result<()> {
        let (dir, name) = (self.data_dir(), &self.info.sno_hostname);
        let address = self.info.node_ip.as_deref().unwrap_or_default().parse()?;
        let peer = format!("https://{}", std::net::SocketAddr::new(address, 2380));
        let mut restore = Command::new("podman");
        restore.args(RUN).args(["--network=none", "--entrypoint=etcdutl"]);
        restore.args([volume(database, "/snapshot.db"), volume(&dir, "/store")]).arg(&self.etcd_image);
        restore
            .args(["snapshot", "restore", "/snapshot.db", "--data-dir=/store/restored"])
            .args(options)
            .args([
                format!("--name={name}"),
                format!("--initial-cluster={name}={peer}"),
                format!("--initial-advertise-peer-urls={peer}"),
            ]);
        program::run(&mut restore).context("cannot restore the snapshot of etcd")?;
        fs::rename(dir.join("restored/member"), dir.join("member"))?;
        [database, &dir.join("restored")].into_iter().try_for_each(file::remove)
    }

    pub fn run(&self, has_kubeadmin: bool) -> Result<()> {
        self.restore(&self.snapshot, &[])?;
        let mut etcd = Command::new("podman");
        etcd.args(RUN).args(["--detach", "--network=none", "--entrypoint=etcd", "--name", CONTAINERS[1]]);
        etcd.args([&volume(&self.data_dir(), "/store"), &self.etcd_image]).arg("--data-dir=/store");
        // OpenShift allows a database of 8 GiB, and `localhost` may not resolve.
        etcd.args(["--quota-backend-bytes=8589934592", "--listen-peer-urls=http://127.0.0.1:2380"]);
        etcd.args([
            "--listen-client-urls=http://127.0.0.1:2379",
            "--advertise-client-urls=http://127.0.0.1:2379",
        ]);
        program::run(&mut etcd).context("cannot start the copy's etcd")?;
        let patience = ConstantBuilder::new().with_delay(Duration::from_secs(1)).with_max_times(20);
        let is_up = || etcdctl(&["--command-timeout=5s", "endpoint", "health"]);
        is_up.retry(patience).call().context("the copy's etcd does not answer")?;

        self.expire(has_kubeadmin).context("recert has failed")?;

        // The keys that the cluster still uses would otherwise stay in etcd's history and in its free pages.
        let status: Value = serde_json::from_str(&etcdctl(&["endpoint", "status", "--write-out=json"])?)?;
        let revision =
            status[0]["Status"]["header"]["revision"].as_u64().context("etcd states no revision")?;
        etcdctl(&["compaction", "--physical", &revision.to_string()])?;
        etcdctl(&["defrag"])?;
        program::run(Command::new("podman").args(["stop", "--time=60", CONTAINERS[1]])).map(drop)
    }

    fn expire(&self, has_kubeadmin: bool) -> Result<()> {
        let served = Vec::from_iter(
            self.system
                .join("etc")
                .join(SERVED_CONFIG)
                .exists()
                .then(|| format!("/host-etc/{SERVED_CONFIG}")),
        );
        // The first boot can change kubeadmin's password but not add the user. Nothing has this random hash.
        let hash = format!("$2a$10${:.53}", secret::new()? + &secret::new()?);
        let folders = FOLDERS.map(|(_, name)| name);
        let config = json!({
            "etcd_endpoint": "127.0.0.1:2379",
            "force_expire": true,
            "crypto_dirs": folders,
            "crypto_files": served,
            "cluster_customization_dirs": folders,
            "cluster_customization_files": served,
            "kubeadmin_password_hash": if has_kubeadmin { &hash } else { "" },
            "pull_secret": NO_PULL_SECRET,
        });
        let path = self.work.join("recert.json");
        fs::write(&path, config.to_string())?;
        let mut recert = Command::new("podman");
        recert.args(RUN).args(["--name", CONTAINERS[0], "--env=RECERT_CONFIG=/recert.json"]);
        recert.args([format!("--network=container:{}", CONTAINERS[1]), volume(&path, "/recert.json")]);
        recert.args(
            FOLDERS
                .iter()
                .chain(&[("etc", "/host-etc")])
                .map(|(from, to)| volume(&self.system.join(from), to)),
        );
        program::run(recert.arg(&self.info.recert_image_pull_spec)).map(drop)
    }

    /// Keeps the database alone, since etcd's write-ahead log still has what was removed from that.
    pub fn drop_log(&self) -> Result<()> {
        let member = self.data_dir().join("member");
        fs::rename(member.join("snap/db"), &self.snapshot)?;
        file::remove(&member)?;
        self.restore(&self.snapshot, &["--skip-hash-check"])
    }
}
