//! What the new stateroot holds, and what reaches it from the old.

use serde_json::{Value, json};

use crate::harness::Test;
use crate::ostree::openshift::{self, CLUSTER_ID, SECRET, object};
use crate::ostree::registry::HOST;
use crate::ostree::seed::{STATEROOT, Seed};
use crate::ostree::{Edge, Kind, PROGRAMS, USER_CFG, assert_says, sh};
use crate::tree::put;
use crate::{BRIEF, tests};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        the_new_stateroot_gets_the_seed_the_hand_off_and_the_agent,
        applications_are_backed_up_and_restored_in_waves,
        a_seed_made_on_a_managed_node_keeps_its_machineconfig_and_loses_its_identity,
    ]
}

const EXTRA: &str = "kind: ConfigMap\napiVersion: v1\nmetadata: {name: late, annotations: {lca.openshift.io/apply-wave: '10'}}\n---\n\
    kind: ConfigMap\napiVersion: v1\nmetadata: {name: early, annotations: {lca.openshift.io/apply-wave: '2'}}\n";

fn the_new_stateroot_gets_the_seed_the_hand_off_and_the_agent() {
    let mut edge = Edge::start(Kind::Container);
    let by_marketplace =
        json!({"metadata": {"annotations": {"operatorframework.io/managed-by": "marketplace-operator"}}});
    let mirrors =
        json!({"spec": {"imageDigestMirrors": [{"source": "other.example.com/x", "mirrors": [HOST]}]}});
    openshift::create(
        &edge.api,
        [
            object("ImageDigestMirrorSet", "mirrors", mirrors),
            object(
                "CatalogSource",
                "openshift-marketplace/own",
                json!({"spec": {"image": "a/b"}, "status": {"a": 1}}),
            ),
            object("CatalogSource", "openshift-marketplace/stock", by_marketplace),
            object(
                "LocalVolume",
                "default/disks",
                json!({"spec": {"storageClassDevices": [{"storageClassName": "fast"}]}}),
            ),
            object(
                "StorageClass",
                "fast",
                json!({"apiVersion": "storage.k8s.io/v1", "provisioner": "local"}),
            ),
            object("Certificate", "default/web", json!({"spec": {"secretName": "web-tls"}})),
            openshift::key_pair("default/web-tls", "web.example.com"),
            object("ConfigMap", "default/extra", json!({"data": {"all.yaml": EXTRA}})),
        ],
    );
    let proxy =
        json!({"spec": {"httpsProxy": format!("http://me:{SECRET}@proxy")}, "status": {"noProxy": ".local"}});
    edge.api.kubectl(&format!("patch proxies.config.openshift.io cluster --type merge -p {proxy}"), "");
    edge.sluice("kubeletconfig create --cluster lab --pools a --pod-pids-limit 8192 --yes --wait");
    let key = edge.json("node show n1")["fingerprint"].clone();

    let mut seed = Seed::new(&edge, "good");
    (seed.is_whole, seed.info["has_proxy"]) = (true, true.into());
    seed.write("/var/lib/lca/autorollback_config.json", "{}")
        .write("/var/lib/app/data", "x")
        .write("/etc/app", "y");
    let label = "system_u:object_r:unheard_of_t:s0";
    sh(&seed.system, &format!(
        "for file in var/lib/app/data etc/app; do
           chown 1234:5678 $file; setfacl -m u:4321:r $file; setfattr -n user.note -v kept $file; setfattr -n security.selinux -v {label} $file
         done"
    ));
    let tool = edge.registry.push("tool", &seed.system.join("var/lib/app"), "amd64", &json!({}));
    edge.registry.push("release", &seed.system.join("var/lib/lca"), "amd64", &json!({}));
    put(
        &seed.image.join("containers.list"),
        format!("{HOST}/tool@{tool}\n{HOST}/tool@{tool}\nseed.example.com/release:latest"),
        0o644,
    );
    let image = seed.pack().push(&edge, "seed");

    edge.succeeds(&format!("prep --pools a {image} --extra-manifests default/extra"));
    edge.assert_at("prepared", "rhcos");
    assert_says(edge.status()["pinned_image"].as_str().unwrap(), "/seed@sha256:");
    assert_eq!(
        edge.run("podman images --format '{{.Repository}}' | sort"),
        format!("{HOST}/release\n{HOST}/tool")
    );
    assert_eq!(
        edge.run("cat /boot/grub2/user.cfg; findmnt -no OPTIONS /sysroot | cut -c-2"),
        format!("{USER_CFG}ro")
    );

    edge.succeeds(&format!("start --pools a {BRIEF}"));
    edge.assert_at("upgraded", STATEROOT);
    assert_eq!(edge.status()["rollback_expires_at"], "2089-12-31T23:30:00Z");
    assert_eq!(edge.json("node show n1")["fingerprint"], key);
    edge.run("test -e /usr/share/new-release; test ! -e /etc/deleted-on-the-seed; test ! -e /var/lib/lca/autorollback_config.json");
    for file in ["/var/lib/app/data", "/etc/app"] {
        let found = edge.run(&format!("stat -c %u:%g {file}; getfacl -n {file}; getfattr -dm- {file}"));
        ["1234:5678", "user:4321:r--", "user.note=\"kept\"", label]
            .iter()
            .for_each(|it| assert_says(&found, it));
    }
    let entry = edge.run(&format!("grep -h '^options.*{STATEROOT}' /boot/loader/entries/*"));
    assert_says(&entry, "root=LABEL=root rw console=ttyS0");
    assert_says(&entry, "isolcpus=1 dyndbg=\"file a.c +p\" ibu=4.19.0-0.nightly-7 $sluice_trial");
    assert!(!entry.contains("isolcpus=7"), "{entry}");
    assert_says(
        &edge.run("tr '\\0' ' ' </proc/$(systemctl show -P MainPID kubelet)/cmdline"),
        "--pod-max-pids=8192",
    );

    let files = edge.run("cd /var/handed-over; find . -type f -printf '%P %m\\n' | LC_ALL=C sort");
    let expected = [
        "cluster-configuration/certmanager-crypto/CN=web.example.com__default_web-tls.key",
        "cluster-configuration/manifest.json",
        "cluster-configuration/manifests/0_Namespace_default.json",
        "cluster-configuration/manifests/0_Namespace_openshift-marketplace.json",
        "cluster-configuration/manifests/CatalogSource_own_openshift-marketplace.json",
        "cluster-configuration/manifests/ImageDigestMirrorSet_mirrors_.json",
        "cluster-configuration/manifests/LocalVolume_disks_default.json",
        "cluster-configuration/manifests/Secret_web-tls_default.json",
        "cluster-configuration/manifests/StorageClass_fast_.json",
        "extra-manifests/00000.json",
        "extra-manifests/00001.json",
        "network-configuration/system-connections/eth0.nmconnection",
    ];
    assert_eq!(files, expected.map(|name| format!("{name} 600")).join("\n"));
    assert_says(&edge.run("cat /var/handed-over/extra-manifests/00000.json"), "early");
    // As the first boot would, on a cluster that has none of them.
    let manifests = edge.run("cat /var/handed-over/cluster-configuration/manifests/[A-Z]*");
    edge.api.kubectl("delete -f -", &manifests);
    edge.api.kubectl("create -f -", &manifests);
    check_reconfiguration(
        &serde_json::from_str(&edge.run("cat /var/handed-over/cluster-configuration/manifest.json")).unwrap(),
    );

    let logs =
        edge.run("journalctl; journalctl -D /ostree/deploy/rhcos/var/log/journal; cat /ostree/sluice/*.json");
    assert_says(&logs, "upgrade: handing over");
    assert!(!logs.contains(SECRET));
    assert_eq!(sh(&edge.lab.dir, &format!("grep -rl {SECRET} coordinator coordinator.log || true")), "");

    edge.succeeds("finalize --pools a");
    edge.assert_at("idle", STATEROOT);
    assert_eq!(
        edge.run("ls /ostree/deploy; ostree fsck -q >/dev/null; cat /boot/grub2/user.cfg"),
        format!("{STATEROOT}\n{USER_CFG}")
    );
    assert_eq!(
        edge.run(
            "find /etc/systemd /var/usrlocal -name 'sluice-trial*'; grep sluice /boot/grub2/grubenv || true"
        ),
        ""
    );
    assert_says(&edge.sluice(&format!("upgrade run --pools a {image} --yes")), "nothing to do");
    assert_eq!(edge.reboots, 1);
}

fn check_reconfiguration(file: &Value) {
    let serving = "/KubeconfigCryptoRetention/KubeAPICrypto/ServingCrypto";
    let signer = |name: &str| format!("{SECRET} of openshift-kube-apiserver-operator/{name}-serving-signer");
    for (pointer, expected) in [
        ("/cluster_name", "edge-7"),
        ("/base_domain", "example.com"),
        ("/cluster_id", CLUSTER_ID),
        ("/infra_id", "edge-7-x2k9p"),
        ("/hostname", "n1"),
        ("/node_ip", "192.0.2.1"),
        ("/node_ips/0", "192.0.2.1"),
        ("/machine_network", "192.0.2.0/24"),
        ("/machine_networks/0", "192.0.2.0/24"),
        ("/node_labels/node-role.kubernetes.io~1master", ""),
        ("/release_registry", HOST),
        ("/pull_secret", "hunter2 of openshift-config/pull-secret"),
        ("/kubeadmin_password_hash", "hunter2 of kube-system/kubeadmin"),
        ("/ssh_key", "ssh-ed25519 AAAA"),
        ("/server_ssh_keys/0/file_name", "ssh_host_ed25519_key"),
        ("/chrony_config", "server 192.0.2.254"),
        ("/proxy/httpsProxy", "http://me:hunter2@proxy"),
        ("/status_proxy/noProxy", ".local"),
        (&format!("{serving}/localhost_signer_private_key"), &signer("localhost")),
        (&format!("{serving}/service_network_signer_private_key"), &signer("service-network")),
        (&format!("{serving}/loadbalancer_external_signer_private_key"), &signer("loadbalancer")),
        ("/KubeconfigCryptoRetention/KubeAPICrypto/ClientAuthCrypto/admin_ca_certificate", "admin CA"),
        (
            "/KubeconfigCryptoRetention/IngresssCrypto/ingress_ca",
            "hunter2 of openshift-ingress-operator/router-ca",
        ),
        ("/KubeconfigCryptoRetention/IngresssCrypto/ingress_certificate_cn", "ingress-operator@1700000000"),
    ] {
        assert_eq!(file.pointer(pointer), Some(&expected.into()), "{pointer}");
    }
}

/// Plays Velero for the one object of the kind that has no phase yet, which has to be `name`'s.
fn end_next(edge: &mut Edge, kind: &str, name: &str, phase: &str) -> Value {
    let open = |edge: &Edge| {
        let mut all =
            edge.api.get(&format!("{kind}.velero.io -n openshift-adp"))["items"].as_array().unwrap().clone();
        all.retain(|it| it["status"].is_null());
        all
    };
    edge.until(&format!("{name} is in {kind}"), |edge| !open(edge).is_empty());
    let [only] = &open(edge)[..] else { panic!("two waves of {kind} are open") };
    let full_name = only["metadata"]["name"].as_str().unwrap();
    assert!(full_name.starts_with(&format!("{name}-")), "{full_name}");
    let patch = json!({"status": {"phase": phase}});
    edge.api
        .kubectl(&format!("patch {kind}.velero.io {full_name} -n openshift-adp --type merge -p {patch}"), "");
    only.clone()
}

fn applications_are_backed_up_and_restored_in_waves() {
    let mut edge = Edge::start(Kind::Container);
    let velero = |kind: &str, name: &str, wave: u32, listed: &str| {
        let annotations =
            json!({"lca.openshift.io/apply-wave": wave.to_string(), "lca.openshift.io/apply-label": listed});
        object(
            kind,
            &format!("openshift-adp/{name}"),
            json!({"metadata": {"annotations": annotations}, "spec": {"backupName": name}}),
        )
        .to_string()
    };
    let content = [
        velero("Backup", "app", 10, ""),
        velero("Backup", "acm", 2, "v1/secrets/default/hub"),
        velero("Restore", "app", 10, ""),
        velero("Restore", "acm", 2, ""),
    ];
    let volume = json!({
        "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": "topolvm.io"}},
        "spec": {"persistentVolumeReclaimPolicy": "Delete", "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/tmp/v"}},
    });
    openshift::create(
        &edge.api,
        [
            object(
                "ConfigMap",
                "openshift-adp/content",
                json!({"data": {"all.yaml": content.join("\n---\n")}}),
            ),
            object("PersistentVolume", "data", volume),
            openshift::secret("default/hub", "key"),
            openshift::secret("openshift-adp/s3", "cloud"),
        ],
    );
    let prep = format!(
        "prep --nodes n1 {} --oadp-content openshift-adp/content",
        Seed::new(&edge, "good").pack().push(&edge, "seed")
    );
    edge.fails(&prep, "one reconciled DataProtectionApplication");
    let application = json!({
        "spec": {"backupLocations": [{"velero": {"credential": {"name": "s3"}}}]},
        "status": {"conditions": [{"type": "Reconciled", "status": "True"}]},
    });
    openshift::create(
        &edge.api,
        [
            object("DataProtectionApplication", "openshift-adp/main", application),
            object("BackupStorageLocation", "openshift-adp/main", json!({"status": {"phase": "Available"}})),
        ],
    );
    edge.succeeds(&prep);
    let policy = |edge: &Edge| edge.api.get("pv data")["spec"]["persistentVolumeReclaimPolicy"].clone();

    let start = edge.order(&format!("start --pools a {BRIEF}"));
    let failed = end_next(&mut edge, "backups", "acm", "PartiallyFailed");
    assert_says(&edge.outcome(start).to_string(), "ended as PartiallyFailed");
    edge.assert_at("start_failed", "rhcos");

    let begun_at = failed["metadata"]["name"].as_str().unwrap().rsplit('-').next().unwrap();
    edge.until_node(&format!("test $(date +%s) -gt {begun_at}"));
    edge.sluice(&format!("rollout retry {start}"));
    let backup = end_next(&mut edge, "backups", "acm", "Completed");
    assert_eq!(
        backup["spec"]["labelSelector"]["matchLabels"],
        edge.api.get("secret hub")["metadata"]["labels"]
    );
    assert_eq!((policy(&edge), edge.reboots), ("Retain".into(), 0));
    end_next(&mut edge, "backups", "app", "Completed");
    assert_eq!(
        end_next(&mut edge, "restores", "acm", "Completed")["spec"]["backupName"],
        backup["metadata"]["name"]
    );
    assert_eq!(edge.run("cd /opt/OADP; ls */*"), "dpa/main.yaml\nsecret/s3.yaml");
    end_next(&mut edge, "restores", "app", "Completed");
    assert_eq!(edge.outcome(start)["state"], "succeeded");
    assert_eq!(policy(&edge), "Delete");

    edge.succeeds("finalize --pools a");
    assert_eq!(edge.api.get("deletebackuprequests -n openshift-adp")["items"].as_array().unwrap().len(), 3);
    assert!(edge.api.get("secret hub")["metadata"]["labels"].is_null());
}

fn a_seed_made_on_a_managed_node_keeps_its_machineconfig_and_loses_its_identity() {
    let mut edge = Edge::start(Kind::Container);
    let files = ["agent.toml", "ca.crt"].map(|name| json!({"path": format!("/etc/sluice/{name}")}));
    let theirs = "coordinators = [\"https://192.0.2.254:1\"]";
    let seed = Seed::new(&edge, "same");
    seed.write(
        "/etc/machine-config-daemon/currentconfig",
        &json!({"spec": {"config": {"storage": {"files": files}}}}).to_string(),
    )
    .write("/etc/sluice/agent.toml", theirs)
    .write("/etc/sluice/agent.toml.d/50-site.toml", "node = \"the-seed\"")
    .write("/var/lib/sluice/identity.json", "the seed's")
    .write("/etc/sluice/ca.crt", "another fleet's");
    edge.fails(&format!("prep --pools a {}", seed.pack().push(&edge, "seed")), "trust another coordinator");

    seed.write("/etc/sluice/ca.crt", &(edge.run("cat /etc/sluice/ca.crt") + "\n"));
    edge.succeeds(&format!("run --failed {} {BRIEF} --soak 1s", seed.pack().push(&edge, "seed")));
    edge.assert_at("idle", STATEROOT);
    assert_eq!(edge.run("cat /etc/sluice/agent.toml; ostree fsck -q >/dev/null"), theirs);
}
