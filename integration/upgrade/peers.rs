//! These scenarios run the lifecycle agent's own `lca-cli post-pivot`, and recert, in a seed that Sluice has made and
//! on the files that Sluice hands over. `integration/run --peers` runs them.

use std::path::Path;

use serde_json::{Value, json};
use sluice_test_kit::kube::schemaless_crd;
use sluice_test_kit::ostree::openshift::{self, CLUSTER_ID, SECRET, object};
use sluice_test_kit::ostree::registry::HOST;
use sluice_test_kit::ostree::seed::{STATEROOT, VERSION};
use sluice_test_kit::ostree::{Kind, Sno, seed_cluster, sh};
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::put;

pub fn all() -> Vec<Test> {
    let lca = tests![&["ostree", "$SLUICE_LCA_CLI"]; post_pivot_takes_the_hand_off];
    let both =
        tests![&["ostree", "openssl", "$SLUICE_LCA_CLI", "$SLUICE_RECERT"]; recert_takes_both_configurations];
    lca.into_iter().chain(both).collect()
}

/// This script adds what post-pivot expects of RHCOS. Each service and program that it calls only succeeds.
const RHCOS: &str = r#"
    for unit in NetworkManager dnsmasq chronyd; do
      printf '[Service]\nType=oneshot\nExecStart=true\n' >/etc/systemd/system/$unit.service
    done
    for program in update-ca-trust pvscan hostnamectl; do install /bin/true /usr/local/bin/$program; done
    useradd --no-create-home core
    mkdir -p /etc/pki /etc/lvm/devices
    touch /etc/mco/proxy.env
    echo IDNAME=/dev/sdb >/etc/lvm/devices/system.devices
    cp /etc/mco/internal-registry-pull-secret.json /var/lib/kubelet/config.json"#;

const START: &str = "start --pools a --healthy-for 1s --timeout 3m";

/// Makes a seed with the real `lca-cli`, and preps the node from it.
fn make_seed(sno: &mut Sno, before: impl FnOnce(&Sno)) {
    let definition =
        schemaless_crd("machineconfiguration.openshift.io/v1", "MachineConfig", "machineconfigs", "Cluster");
    openshift::create(&sno.api, [definition]);
    let flags = seed_cluster::prepare(sno);
    let lca = sno.dir.join("lca");
    sh(&lca, "cp $SLUICE_LCA_CLI usr/local/bin/lca-cli");
    sno.registry.push("lca", &lca, "amd64", &json!({}));
    sno.run(RHCOS);
    before(sno);
    sno.run(&format!("sluice seed create {HOST}/made:latest {flags}"));
    seed_cluster::set_version(sno, "4.18.5");
    // The lab has no server behind this, and every client's discovery would fail.
    sno.api.kubectl("delete apiservice v1.packages.operators.coreos.com --ignore-not-found", "");
    sno.succeeds(&format!("prep --pools a --image {HOST}/made:latest --version {VERSION}"));
}

fn assert_succeeds(sno: &mut Sno, rollout: u64) {
    let log = format!(
        "journalctl -D /ostree/deploy/{STATEROOT}/var/log/journal -u installation-configuration -n 40"
    );
    assert_eq!(sno.outcome(rollout)["state"], "succeeded", "{}", sno.run(&log));
}

fn post_pivot_takes_the_hand_off() {
    let mut sno = Sno::start(Kind::Container);
    make_seed(&mut sno, |_| ());
    let catalog = json!({"spec": {"image": "a/b", "sourceType": "grpc"}});
    let mirrors =
        json!({"spec": {"imageDigestMirrors": [{"source": "other.example.com/x", "mirrors": [HOST]}]}});
    let handed = [
        object("CatalogSource", "openshift-marketplace/own", catalog),
        object("ImageDigestMirrorSet", "own", mirrors),
    ];
    openshift::create(&sno.api, handed);
    sno.api.patch("node n1", json!({"metadata": {"labels": {"site": "edge-7"}}}));
    let uids = |sno: &Sno| {
        ["catalogsource own -n openshift-marketplace", "imagedigestmirrorset own"]
            .map(|it| sno.api.get(it)["metadata"]["uid"].take())
    };
    let before = uids(&sno);
    // The lab's one cluster has to look like the seed's when the new system starts.
    let hook = "[Service]\nExecStartPre=sh -c 'touch /var/lib/containers/waits; until test -e /var/lib/containers/go; do sleep 1; done'";
    let deployment = sh(&sno.dir, &format!("realpath sysroot/ostree/deploy/{STATEROOT}/deploy/*.0"));
    put(
        &Path::new(&deployment).join("etc/systemd/system/installation-configuration.service.d/wait.conf"),
        hook,
        0o644,
    );
    let start = sno.start_upgrade(START);
    sno.until_node("test -e /var/lib/containers/waits");
    sno.api.patch("clusterversion version", json!({"spec": {"clusterID": "the-seeds"}}));
    sno.api.patch("node n1", json!({"metadata": {"labels": {"site": null}}}));
    sno.run("touch /var/lib/containers/go");
    assert_succeeds(&mut sno, start);

    assert!(uids(&sno).iter().zip(before).all(|(now, before)| now.is_string() && *now != before));
    assert_eq!(sno.api.get("clusterversion version")["spec"]["clusterID"], CLUSTER_ID);
    assert_eq!(sno.api.get("node n1")["metadata"]["labels"]["site"], "edge-7");
    assert_says(&sno.api.get("machineconfig 99-master-ssh").to_string(), "ssh-ed25519 AAAA");
    for (file, text) in [
        ("/var/lib/kubelet/config.json", seed_cluster::LOGIN),
        ("/etc/ssh/ssh_host_ed25519_key", SECRET),
        ("/etc/NetworkManager/system-connections/eth0.nmconnection", SECRET),
        ("/etc/default/nodeip-configuration", "KUBELET_NODEIP_HINT=192.0.2.0"),
        ("/etc/default/sno_dnsmasq_configuration_overrides", "SNO_CLUSTER_NAME_OVERRIDE=edge-7"),
        ("/etc/lvm/devices/system.devices", "/dev/sdb"),
    ] {
        assert_says(&sno.run(&format!("cat {file}")), text);
    }
    sno.run("test ! -e /opt/openshift; test ! -e /var/seed_data; systemctl is-enabled kubelet");
}

/// Renaming a cluster needs the objects of a whole OpenShift, so this entry point leaves that one step out.
const NO_RENAME: &str = "#!/bin/sh -e\nsed 's/\"cluster_rename\":\"[^\"]*\",//' $RECERT_CONFIG >/tmp/config.json\n\
    RECERT_CONFIG=/tmp/config.json exec recert-itself\n";
const RESOURCES: &str = "/etc/kubernetes/static-pod-resources";

/// Adds the objects that recert edits in every run.
fn add_what_recert_edits(sno: &Sno) {
    let custom = [
        ("config.openshift.io/v1", "APIServer", json!({})),
        ("config.openshift.io/v1", "Image", json!({})),
        ("operator.openshift.io/v1", "OpenShiftAPIServer", json!({"logLevel": "Normal"})),
        (
            "operator.openshift.io/v1",
            "Authentication",
            json!({"logLevel": "Normal", "observedConfig": {"oauthAPIServer": {"apiServerArguments": {}}}}),
        ),
    ];
    let definition = |(api, kind, _): &(&str, &str, Value)| {
        schemaless_crd(api, kind, &(kind.to_lowercase() + "s"), "Cluster")
    };
    openshift::create(&sno.api, custom.iter().map(definition));
    sno.api.until_crds_are_served();
    let mut objects = Vec::from(
        custom.map(|(api, kind, spec)| object(kind, "cluster", json!({"apiVersion": api, "spec": spec}))),
    );
    let namespaces = "config-managed operator-lifecycle-manager kube-apiserver apiserver oauth-apiserver apiserver-operator etcd";
    objects.extend(
        namespaces.split(' ').map(|name| object("Namespace", &format!("openshift-{name}"), json!({}))),
    );
    let annotations = json!({"openshiftapiservers.operator.openshift.io/pull-spec": "a", "operator.openshift.io/dep-desired.generation": "1"});
    let mut metadata = json!({"labels": {"revision": "1"}, "annotations": annotations});
    let maps =
        ["config", "etcd-serving-ca", "image-import-ca", "trusted-ca-bundle"].map(|name| (name, "ConfigMap"));
    for namespace in ["openshift-apiserver", "openshift-oauth-apiserver"] {
        for (name, kind) in maps.into_iter().chain([("etcd-client", "Secret")]) {
            metadata["annotations"]
                [format!("operator.openshift.io/dep-{namespace}.{name}.{}", kind.to_lowercase())] =
                "a".into();
            objects.push(object(kind, &format!("{namespace}/{name}"), json!({"data": {"a": "AAAA"}})));
        }
    }
    for name in [
        "openshift-operator-lifecycle-manager/packageserver-service-cert",
        "openshift-kube-apiserver/webhook-authenticator",
        "openshift-kube-apiserver/webhook-authenticator-1",
        "openshift-config/webhook-authentication-integrated-oauth",
    ] {
        objects.push(object("Secret", name, json!({"metadata": metadata, "stringData": {"a": "b"}})));
    }
    for (name, container) in [
        ("openshift-apiserver/apiserver", "apiserver"),
        ("openshift-oauth-apiserver/apiserver", "oauth-apiserver"),
        ("openshift-apiserver-operator/openshift-apiserver-operator", "openshift-apiserver-operator"),
    ] {
        let container = json!({"name": container, "image": "a", "env": [{"name": "KUBE_APISERVER_OPERATOR_IMAGE", "value": "a"}]});
        let pod = json!({"metadata": metadata, "spec": {"containers": [container]}});
        let spec = json!({"selector": {"matchLabels": metadata["labels"]}, "template": pod});
        objects.push(object(
            "Deployment",
            name,
            json!({"apiVersion": "apps/v1", "metadata": metadata, "spec": spec}),
        ));
    }
    // recert must leave the keys of the lab's API server alone, so they move out of its sight.
    let bundle = sno.run(&format!(
        r"cd {RESOURCES}/kube-apiserver-certs/secrets/node-kubeconfigs
          for part in certificate-authority client-certificate client-key; do
            sed -n s/.*$part-data:.//p lb-ext.kubeconfig | base64 -d >/etc/$part
            sed -i s,$part-data:.*,$part:\ /etc/$part, lb-ext.kubeconfig
          done
          cat /etc/certificate-authority"
    ));
    let service = json!({
        "group": "packages.operators.coreos.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1,
        "service": {"namespace": "default", "name": "none"}, "caBundle": "AAAA",
    });
    objects.extend([
        object(
            "APIService",
            "v1.packages.operators.coreos.com",
            json!({"apiVersion": "apiregistration.k8s.io/v1", "spec": service}),
        ),
        object(
            "ConfigMap",
            "openshift-config-managed/trusted-ca-bundle",
            json!({"data": {"ca-bundle.crt": bundle}}),
        ),
        object("ConfigMap", "openshift-etcd/cluster-config-v1", json!({"data": {"install-config": "a: b"}})),
    ]);
    openshift::create(&sno.api, objects);
    sno.api.patch("clusterversion version", json!({"status": {"conditions": []}}));
    sno.run(&format!(
        "echo 'kind: Config' | install -D /dev/stdin {RESOURCES}/kube-apiserver-pod-1/webhook-authenticator/kubeConfig"
    ));
}

fn recert_takes_both_configurations() {
    let mut sno = Sno::start(Kind::Container);
    sh(&sno.dir, "mkdir -p real/{bin,tmp}; cp $SLUICE_RECERT real/bin/recert-itself; cp -L /bin/{sh,sed,openssl} real/bin
        ldd real/bin/* | grep -o '/[a-z0-9/_-]*/[^ ]*[.]so[^ ]*' | sort -u | xargs cp -L --parents -t real
        make() { openssl req -x509 -newkey rsa:2048 -nodes -keyout pkcs8 -out $1.crt -subj /CN=$2; openssl rsa -traditional -in pkcs8 -out $1.key; }
        make signer kube-apiserver-localhost-signer; make admin admin-kubeconfig-signer; make router ingress-operator@1");
    put(&sno.dir.join("real/recert"), NO_RENAME, 0o755);
    let pair = |name: &str| ["crt", "key"].map(|part| sh(&sno.dir, &format!("cat {name}.{part}")) + "\n");
    let ([crt, key], [router_crt, router_key]) = (pair("signer"), pair("router"));
    for signer in ["localhost", "service-network", "loadbalancer"] {
        let secret = format!("secret {signer}-serving-signer -n openshift-kube-apiserver-operator");
        sno.api.patch(&secret, json!({"stringData": {"tls.key": key}}));
    }
    let router = json!({"stringData": {"tls.key": router_key, "tls.crt": router_crt}});
    sno.api.patch("secret router-ca -n openshift-ingress-operator", router);
    let admin = json!({"data": {"ca-bundle.crt": pair("admin")[0]}});
    sno.api.patch("configmap admin-kubeconfig-client-ca -n openshift-config", admin);
    add_what_recert_edits(&sno);
    let served = json!({"spec": {"config": {"storage": {"files": []}}}});
    sno.run(&format!(
        "printf %s '{crt}' >{RESOURCES}/signer.crt; printf %s '{key}' >{RESOURCES}/signer.key; rm /var/lib/kubelet/pki/*
         echo '{served}' >/etc/mcs-machine-config-content.json"
    ));
    make_seed(&mut sno, |sno| {
        sno.registry.push_layers(
            "recert",
            &[&sno.dir.join("real")],
            "amd64",
            &json!({"Entrypoint": ["/recert"]}),
        );
    });

    let certificate = |sno: &Sno, root: &str, options: &str| {
        let text = sno.run(&format!("cat {root}{RESOURCES}/signer.crt"));
        sh(&sno.dir, &format!("echo '{text}' | openssl x509 -noout {options} || true"))
    };
    let (public_key, seed) =
        (certificate(&sno, "", "-pubkey"), format!("/ostree/deploy/{STATEROOT}/deploy/*.0"));
    assert_eq!(certificate(&sno, &seed, "-checkend 0"), "Certificate will expire");
    assert_ne!(certificate(&sno, &seed, "-pubkey"), public_key);
    let piece = key.lines().nth(9).unwrap();
    assert_eq!(sno.run(&format!("grep -rlaF '{piece}' {seed}/etc {seed}/../../var || true")), "");

    let start = sno.start_upgrade(START);
    assert_succeeds(&mut sno, start);
    assert_eq!(
        certificate(&sno, "", "-checkend 3600 -pubkey"),
        format!("{public_key}\nCertificate will not expire")
    );
}
