//! These tests check what the new stateroot holds, and what reaches it from the old one.

use serde_json::{Value, json};
use sluice_test_kit::ostree::openshift::{self, CLUSTER_ID, SECRET, object};
use sluice_test_kit::ostree::registry::HOST;
use sluice_test_kit::ostree::seed::{STATEROOT, Seed};
use sluice_test_kit::ostree::{Kind, PROGRAMS, Sno, USER_CFG, sh};
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::put;

use crate::SHORT_TRIAL;

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        the_new_stateroot_gets_the_seed_the_hand_off_and_the_agent,
        applications_are_backed_up_and_restored_in_waves,
        the_mtu_is_in_place_before_the_kubelet_with_no_coordinator,
        a_seed_made_on_a_managed_node_keeps_its_machineconfig_and_loses_its_identity,
    ]
}

const EXTRA: &str = "kind: ConfigMap\napiVersion: v1\nmetadata: {name: late, annotations: {lca.openshift.io/apply-wave: '10'}}\n---\n\
    kind: ConfigMap\napiVersion: v1\nmetadata: {name: early, annotations: {lca.openshift.io/apply-wave: '2'}}\n";

fn the_new_stateroot_gets_the_seed_the_hand_off_and_the_agent() {
    let mut sno = Sno::start(Kind::Container);
    let by_marketplace =
        json!({"metadata": {"annotations": {"operatorframework.io/managed-by": "marketplace-operator"}}});
    let mirrors =
        json!({"spec": {"imageDigestMirrors": [{"source": "other.example.com/x", "mirrors": [HOST]}]}});
    openshift::create(
        &sno.api,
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
            object("ConfigMap", "default/late", json!({"data": {"is": "replaced"}})),
            object("ConfigMap", "default/extra", json!({"data": {"all.yaml": EXTRA}})),
        ],
    );
    let proxy =
        json!({"spec": {"httpsProxy": format!("http://me:{SECRET}@proxy")}, "status": {"noProxy": ".local"}});
    sno.api.patch("proxies.config.openshift.io cluster", proxy);
    sno.ok("kubeletconfig create --cluster lab --pools a --pod-pids-limit 8192 --yes --wait");
    let key = sno.json("node show n1")["fingerprint"].clone();

    let mut seed = Seed::new(&sno, "good");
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
    let tool = sno.registry.push("tool", &seed.system.join("var/lib/app"), "amd64", &json!({}));
    sno.registry.push("release", &seed.system.join("var/lib/lca"), "amd64", &json!({}));
    put(
        &seed.image.join("containers.list"),
        format!("{HOST}/tool@{tool}\n{HOST}/tool:v1@{tool}\nseed.example.com/release:latest"),
        0o644,
    );
    let image = seed.pack().push(&sno, "seed");

    sno.succeeds(&format!("prep --pools a {image} --extra-manifests default/extra"));
    sno.assert_at("prepared", "rhcos");
    assert_says(sno.status()["pinned_image"].as_str().unwrap(), "/seed@sha256:");
    assert_eq!(
        sno.run("podman images --format '{{.Repository}}' | sort"),
        format!("{HOST}/release\n{HOST}/tool")
    );
    assert_eq!(
        sno.run("cat /boot/grub2/user.cfg; findmnt -no OPTIONS /sysroot | cut -c-2"),
        format!("{USER_CFG}ro")
    );

    assert_eq!(sno.api.kubectl("get configmap early --ignore-not-found", ""), "");
    // The kubelet's garbage collection may take an image between the stages.
    sno.run(&format!("podman rmi {HOST}/release"));
    sno.succeeds(&format!("start --pools a {SHORT_TRIAL} --kexec"));
    sno.assert_at("upgraded", STATEROOT);
    sno.run(&format!("podman image exists {HOST}/release"));
    // The container has no kexec program.
    assert_says(&sno.ok("upgrade status"), "kexec was refused, so the node reboots as usual");
    assert_eq!(sno.status()["rollback_expires_at"], "2089-12-31T23:30:00Z");
    assert_eq!(sno.json("node show n1")["fingerprint"], key);
    sno.run("test -e /usr/share/new-release; test ! -e /etc/deleted-on-the-seed; test ! -e /var/lib/lca/autorollback_config.json");
    for file in ["/var/lib/app/data", "/etc/app"] {
        let found = sno.run(&format!("stat -c %u:%g {file}; getfacl -n {file}; getfattr -dm- {file}"));
        ["1234:5678", "user:4321:r--", "user.note=\"kept\"", label]
            .iter()
            .for_each(|it| assert_says(&found, it));
    }
    let entry = sno.run(&format!("grep -h '^options.*{STATEROOT}' /boot/loader/entries/*"));
    assert_says(&entry, "root=LABEL=root rw console=ttyS0");
    assert_says(&entry, "psi=0 dyndbg=\"file a.c +p\" ibu=4.19.0-0.nightly-7 $sluice_trial");
    assert!(!entry.contains("psi=1"), "{entry}");
    assert_says(
        &sno.run("tr '\\0' ' ' </proc/$(systemctl show -P MainPID kubelet)/cmdline"),
        "--pod-max-pids=8192",
    );

    let files = sno.run("cd /var/handed-over; find . -type f -printf '%P %m\\n' | LC_ALL=C sort");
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
        "network-configuration/system-connections/eth0.nmconnection",
    ];
    assert_eq!(files, expected.map(|name| format!("{name} 600")).join("\n"));
    let revision = |name: &str| {
        let object = sno.api.get(&format!("configmap {name}"));
        object["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap()
    };
    assert!(revision("early") < revision("late"));
    assert_eq!(sno.api.get("configmap late")["data"], Value::Null);
    sno.run("test ! -e /var/opt/sluice-extra-manifests.json");
    // The manifests are applied as the first boot would apply them, to a cluster that has none of their objects.
    let manifests = sno.run("cat /var/handed-over/cluster-configuration/manifests/[A-Z]*");
    sno.api.kubectl("delete -f -", &manifests);
    sno.api.kubectl("create -f -", &manifests);
    check_reconfiguration(
        &serde_json::from_str(&sno.run("cat /var/handed-over/cluster-configuration/manifest.json")).unwrap(),
    );

    let logs =
        sno.run("journalctl; journalctl -D /ostree/deploy/rhcos/var/log/journal; cat /ostree/sluice/*.json");
    assert_says(&logs, "upgrade: handing over");
    assert!(!logs.contains(SECRET));
    assert_eq!(sh(&sno.lab.dir, &format!("grep -rl {SECRET} coordinator coordinator.log || true")), "");

    sno.succeeds("finalize --pools a");
    sno.assert_at("idle", STATEROOT);
    assert_eq!(
        sno.run("ls /ostree/deploy; ostree fsck -q >/dev/null; cat /boot/grub2/user.cfg"),
        format!("{STATEROOT}\n{USER_CFG}")
    );
    assert_eq!(
        sno.run(
            "find /etc/systemd /var/usrlocal -name 'sluice-trial*'; grep sluice /boot/grub2/grubenv || true"
        ),
        ""
    );
    assert_says(&sno.ok(&format!("upgrade run --pools a {image} --yes")), "nothing to do");
    assert_eq!(sno.reboots, 1);
}

fn the_mtu_is_in_place_before_the_kubelet_with_no_coordinator() {
    let mut sno = Sno::start(Kind::Container);
    sno.ok("mtu set --cluster lab --machine 1800 --yes --wait");
    let seed = Seed::new(&sno, "good");
    // The real first boot restarts NetworkManager, and builds br-ex, long after the agent has started.
    seed.write("/etc/first-boot-hook", "systemctl start sluice-agent; ip link set eth0 mtu 1500")
        .write("/var/usrlocal/bin/kubelet", "#!/bin/sh\nip link show eth0 >/run/seen\nexec sleep infinity");
    sno.succeeds(&format!("prep --pools a {}", seed.pack().push(&sno, "seed")));
    sno.lab.coordinator = None;
    sno.try_run(&format!("sluice upgrade start --local --yes {SHORT_TRIAL}")).ok();
    sno.until_node("grep -q '\"upgraded\"' /ostree/sluice/upgrade.json; test -s /run/seen");
    assert_says(&sno.run("cat /run/seen"), "mtu 1800");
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

/// Plays Velero by giving a phase to the only Backup or Restore that has none yet, which must be the one for `name`.
fn end_next(sno: &mut Sno, kind: &str, name: &str, phase: &str) -> Value {
    let open = |sno: &Sno| {
        let mut all =
            sno.api.get(&format!("{kind}.velero.io -n openshift-adp"))["items"].as_array().unwrap().clone();
        all.retain(|it| it["status"].is_null());
        all
    };
    sno.until(&format!("{name} is in {kind}"), |sno| !open(sno).is_empty());
    let [only] = &open(sno)[..] else { panic!("two waves of {kind} are open") };
    let full_name = only["metadata"]["name"].as_str().unwrap();
    assert!(full_name.starts_with(&format!("{name}-")), "{full_name}");
    let patch = json!({"status": {"phase": phase}});
    sno.api.patch(&format!("{kind}.velero.io {full_name} -n openshift-adp"), patch);
    only.clone()
}

fn applications_are_backed_up_and_restored_in_waves() {
    let mut sno = Sno::start(Kind::Container);
    let velero = |kind: &str, name: &str, wave: u32, listed: &str| {
        let annotations =
            json!({"lca.openshift.io/apply-wave": wave.to_string(), "lca.openshift.io/apply-label": listed});
        object(
            kind,
            &format!("openshift-adp/{name}"),
            json!({"metadata": {"annotations": annotations}, "spec": {"backupName": name, "labelSelector": {"matchLabels": {"app": name}}}}),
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
        &sno.api,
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
        Seed::new(&sno, "good").pack().push(&sno, "seed")
    );
    let set_oadp = |sno: &Sno, version: &str| {
        sno.api.patch(
            "clusterserviceversion oadp-operator -n openshift-adp",
            json!({"spec": {"version": version}}),
        )
    };
    set_oadp(&sno, "1.3.0");
    sno.fails(&prep, "needs 1.3.1 or later");
    set_oadp(&sno, "1.3.1");
    sno.fails(&prep, "one reconciled DataProtectionApplication");
    let application = json!({
        "spec": {"backupLocations": [{"velero": {"credential": {"name": "s3"}}}]},
        "status": {"conditions": [{"type": "Reconciled", "status": "True"}]},
    });
    openshift::create(
        &sno.api,
        [
            object("DataProtectionApplication", "openshift-adp/main", application),
            object("BackupStorageLocation", "openshift-adp/main", json!({"status": {"phase": "Available"}})),
        ],
    );
    sno.succeeds(&prep);
    let policy = |sno: &Sno| sno.api.get("pv data")["spec"]["persistentVolumeReclaimPolicy"].clone();

    let start = sno.start_upgrade(&format!("start --pools a {SHORT_TRIAL}"));
    let failed = end_next(&mut sno, "backups", "acm", "PartiallyFailed");
    assert_says(&sno.outcome(start).to_string(), "ended as PartiallyFailed");
    sno.assert_at("start_failed", "rhcos");

    let begun_at = failed["metadata"]["name"].as_str().unwrap().rsplit('-').next().unwrap();
    sno.until_node(&format!("test $(date +%s) -gt {begun_at}"));
    sno.ok(&format!("rollout retry {start}"));
    let backup = end_next(&mut sno, "backups", "acm", "Completed");
    let mut selector = sno.api.get("secret hub")["metadata"]["labels"].take();
    selector["app"] = "acm".into();
    assert_eq!(backup["spec"]["labelSelector"]["matchLabels"], selector);
    assert_eq!((policy(&sno), sno.reboots), ("Retain".into(), 0));
    end_next(&mut sno, "backups", "app", "Completed");
    assert_eq!(
        end_next(&mut sno, "restores", "acm", "Completed")["spec"]["backupName"],
        backup["metadata"]["name"]
    );
    assert_eq!(sno.run("cd /opt/OADP; ls */*"), "dpa/main.yaml\nsecret/s3.yaml");
    end_next(&mut sno, "restores", "app", "Completed");
    assert_eq!(sno.outcome(start)["state"], "succeeded");
    assert_eq!(policy(&sno), "Delete");
    sno.run("test ! -e /opt/OADP");

    sno.succeeds("finalize --pools a");
    assert_eq!(sno.api.get("deletebackuprequests -n openshift-adp")["items"].as_array().unwrap().len(), 3);
    assert!(sno.api.get("secret hub")["metadata"]["labels"].is_null());
}

fn a_seed_made_on_a_managed_node_keeps_its_machineconfig_and_loses_its_identity() {
    let mut sno = Sno::start(Kind::Container);
    let files = ["agent.toml", "ca.crt"].map(|name| json!({"path": format!("/etc/sluice/{name}")}));
    let theirs = "coordinators = [\"https://192.0.2.254:1\"]";
    let seed = Seed::new(&sno, "same");
    seed.write(
        "/etc/machine-config-daemon/currentconfig",
        &json!({"spec": {"config": {"storage": {"files": files}}}}).to_string(),
    )
    .write("/etc/sluice/agent.toml", theirs)
    .write("/etc/sluice/agent.toml.d/50-site.toml", "node = \"the-seed\"")
    .write("/var/lib/sluice/identity.json", "the seed's")
    .write("/etc/sluice/ca.crt", "another fleet's");
    sno.fails(&format!("prep --pools a {}", seed.pack().push(&sno, "seed")), "trust another coordinator");

    seed.write("/etc/sluice/ca.crt", &(sno.run("cat /etc/sluice/ca.crt") + "\n"));
    sno.succeeds(&format!("run --failed {} {SHORT_TRIAL} --soak 1s", seed.pack().push(&sno, "seed")));
    sno.assert_at("idle", STATEROOT);
    assert_eq!(sno.run("cat /etc/sluice/agent.toml; ostree fsck -q >/dev/null"), theirs);
}
