//! This module makes the node one that `sluice seed create` can work on. Its etcd is real, and holds the lab's
//! cluster. Scripts stand in for recert, the lifecycle agent, rpm-ostree and OpenShift's backup script.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::openshift::{self, object};
use super::registry::HOST;
use super::seed::{FIRST_BOOT, VERSION};
use super::{Sno, sh};
use crate::lab::Lab;
use crate::paths::cache;
use crate::rootfs::put;
use crate::shell::Shell;

/// This is the login in the seed cluster's pull secret, in base64.
pub const LOGIN: &str = "c2VlZDpRN1cyRTlSNFQxWTZVM0k4TzVQMA";
/// This ends the token with which a service account logs in to the cluster's registry.
pub const SIGNATURE: &str = "Zx81Kq5Lm3Np7Rs9Tv2Wy4Ab6Cd0Ef";
/// The stand-in for recert replaces this Secret, and the kubelet's certificate.
pub const SIGNER: &str = "openshift-kube-apiserver-operator/localhost-serving-signer";

/// Puts the shell, etcd and its clients into a folder that can be an image.
pub fn add_etcd(dir: &Path) {
    let (system, etcd) = (cache("ostree").join("root"), cache("kubernetes").join("bin"));
    sh(dir, &format!(
        "mkdir -p bin lib64 lib/x86_64-linux-gnu tmp; cp {}/etcd{{,ctl}} bin; cd {}; cp -L bin/sh $OLDPWD/bin
         cp usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 $OLDPWD/lib64; cp usr/lib/x86_64-linux-gnu/libc.so.6 $OLDPWD/lib/x86_64-linux-gnu",
        etcd.display(),
        system.display()
    ));
    // etcd 3.4 has the commands of etcdutl in etcdctl.
    put(&dir.join("bin/etcdutl"), "#!/bin/sh\nexec etcdctl \"$@\"\n", 0o755);
}

/// Returns the files that let a node start the etcd image, each with its path.
pub fn etcd_files(sno: &Sno) -> [(&'static str, String); 2] {
    let pod = json!({"spec": {"containers": [{"name": "etcd", "image": format!("{HOST}/etcd:latest")}]}});
    // A container inside a container has no cgroup controllers and no keyring.
    let podman = if sno.is_guest() {
        ""
    } else {
        "[containers]\ncgroups = \"disabled\"\nkeyring = false\ndefault_sysctls = []"
    };
    [
        ("/etc/kubernetes/manifests/etcd-pod.yaml", pod.to_string()),
        ("/etc/containers/containers.conf", podman.into()),
    ]
}

fn folder(sno: &Sno, name: &str) -> PathBuf {
    sh(&sno.dir, &format!("mkdir -p {name}"));
    sno.dir.join(name)
}

/// Readies a running node and its cluster, and returns the flags of `sluice seed create`.
pub fn prepare(sno: &Sno) -> String {
    let config = json!({"auths": {"r.test": {"auth": format!("{LOGIN}==")}}}).to_string();
    sno.api.patch(
        "secret pull-secret -n openshift-config",
        json!({"stringData": {".dockerconfigjson": config}}),
    );
    let copy = json!({"data": {"merged": BASE64_STANDARD.encode(format!(" {config}"))}});
    openshift::create(&sno.api, [object("ConfigMap", "default/operators-copy", copy)]);
    let logins = json!({"registry.svc": {"password": format!("e30.e30.{SIGNATURE}")}}).to_string();
    openshift::create(
        &sno.api,
        [object("Secret", "default/builder-dockercfg", json!({"stringData": {".dockercfg": logins}}))],
    );
    set_version(sno, VERSION);

    let [etcd, recert, lca, backup] = ["etcd", "recert", "lca", "backup"].map(|name| folder(sno, name));
    add_etcd(&etcd);
    let script = format!(
        "#!/bin/sh -e\ntest ! -e /host-etc/recert-fails\netcdctl del --prefix /kubernetes.io/secrets/{SIGNER}\n\
         echo expired >/kubelet/pki/kubelet-client-current.pem\n"
    );
    put(&recert.join("recert"), script, 0o755);
    put(&lca.join("usr/local/bin/lca-cli"), include_str!("first-boot"), 0o755);
    let unit = "usr/local/installation_configuration_files/services/installation-configuration.service";
    put(&lca.join(unit), FIRST_BOOT, 0o644);
    let save = Lab::command(&sno.lab.hub, "etcdctl")
        .unwrap()
        .args(["snapshot", "save"])
        .arg(backup.join("snapshot_1.db"))
        .output()
        .unwrap();
    assert!(save.status.success(), "{save:?}");
    for (name, layers) in
        [("etcd", &[&*etcd][..]), ("recert", &[&etcd, &recert]), ("lca", &[&lca]), ("backup", &[&backup])]
    {
        sno.registry.push_layers(name, layers, "amd64", &json!({"Entrypoint": ["/recert"]}));
    }

    let storage = if sno.is_guest() { "/dev/disk/by-label/containers" } else { "/sysroot/containers" };
    let status = r#"echo "{\"deployments\": [{\"booted\": true, \"id\": \"rhcos-$(ostree admin status | sed -n 's/^[*] rhcos //p')\"}]}""#;
    let files = [
        ("/usr/local/bin/cluster-backup.sh", "#!/bin/sh\nmkdir $1; cp /var/tmp/snapshot_1.db $1".into()),
        ("/usr/local/bin/rpm-ostree", format!("#!/bin/sh\n{status}")),
        ("/usr/local/bin/dnsmasq_config.sh", String::new()),
        (
            "/etc/systemd/system/var-lib-containers.mount",
            format!("[Mount]\nWhat={storage}\nWhere=/var/lib/containers"),
        ),
        ("/etc/mco/internal-registry-pull-secret.json", config),
    ];
    let write = |(path, text): (&str, String)| format!("install -D /dev/stdin {path} <<'END'\n{text}\nEND\n");
    let files: String = files.into_iter().chain(etcd_files(sno)).map(write).collect();
    sno.run(&format!("{files}mkdir /var/lib/etcd; systemctl daemon-reload"));
    sno.run(&format!("podman pull --quiet {HOST}/etcd {HOST}/backup"));
    sno.run(&format!("cp $(podman image mount {HOST}/backup)/*.db /var/tmp; podman image unmount --all; podman rmi {HOST}/backup"));
    format!("--lca-image {HOST}/lca:latest --recert-image {HOST}/recert:latest")
}

/// The one cluster in the lab plays the seed cluster first, and then the one that is upgraded.
pub fn set_version(sno: &Sno, version: &str) {
    sno.api.patch("clusterversion version", json!({"status": {"desired": {"version": version}}}));
}
