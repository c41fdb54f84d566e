//! This module creates the objects of a healthy single-node cluster that an upgrade reads. Every secret value contains
//! `SECRET`.

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, DnType, KeyPair};
use serde_json::{Value, json};

use crate::kube::{self, ApiServer, list, schemaless_crd};

pub const SECRET: &str = "hunter2";
pub const CLUSTER_ID: &str = "5f0e6a52-1111-4222-8333-444455556666";

/// Each entry gives a custom resource's group, version, kind and plural, and whether it is namespaced.
const KINDS: [(&str, &str, &str, &str, bool); 16] = [
    ("config.openshift.io", "v1", "ClusterVersion", "clusterversions", false),
    ("config.openshift.io", "v1", "ClusterOperator", "clusteroperators", false),
    ("config.openshift.io", "v1", "Proxy", "proxies", false),
    ("config.openshift.io", "v1", "Infrastructure", "infrastructures", false),
    ("config.openshift.io", "v1", "ImageDigestMirrorSet", "imagedigestmirrorsets", false),
    ("operator.openshift.io", "v1alpha1", "ImageContentSourcePolicy", "imagecontentsourcepolicies", false),
    ("machineconfiguration.openshift.io", "v1", "MachineConfigPool", "machineconfigpools", false),
    ("operators.coreos.com", "v1alpha1", "CatalogSource", "catalogsources", true),
    ("operators.coreos.com", "v1alpha1", "ClusterServiceVersion", "clusterserviceversions", true),
    ("local.storage.openshift.io", "v1", "LocalVolume", "localvolumes", true),
    ("cert-manager.io", "v1", "Certificate", "certificates", true),
    ("oadp.openshift.io", "v1alpha1", "DataProtectionApplication", "dataprotectionapplications", true),
    ("velero.io", "v1", "Backup", "backups", true),
    ("velero.io", "v1", "Restore", "restores", true),
    ("velero.io", "v1", "BackupStorageLocation", "backupstoragelocations", true),
    ("velero.io", "v1", "DeleteBackupRequest", "deletebackuprequests", true),
];

/// Builds an object, with the API version that its kind has in this rig. `name` may be `NAMESPACE/NAME`.
pub fn object(kind: &str, name: &str, fields: Value) -> Value {
    let custom = KINDS.iter().find(|it| it.2 == kind).map(|it| format!("{}/{}", it.0, it.1));
    let api_version = fields["apiVersion"].as_str().map(String::from).or(custom).unwrap_or("v1".into());
    kube::object(&api_version, kind, name, fields)
}

pub fn create(api: &ApiServer, objects: impl IntoIterator<Item = Value>) {
    api.kubectl("create --validate=false -f -", &list(objects));
}

pub fn certificate(name: &str, expires_in_year: i32) -> String {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_after = rcgen::date_time_ymd(expires_in_year, 1, 1);
    params.self_signed(&KeyPair::generate().unwrap()).unwrap().pem()
}

pub fn secret(name: &str, key: &str) -> Value {
    let data = json!({key: BASE64_STANDARD.encode(format!("{SECRET} of {name}"))});
    object("Secret", name, json!({"data": data}))
}

pub fn key_pair(name: &str, subject: &str) -> Value {
    let mut pair = secret(name, "tls.key");
    pair["data"]["tls.crt"] = BASE64_STANDARD.encode(certificate(subject, 2100)).into();
    pair
}

fn operator_status(is_degraded: bool) -> Value {
    let conditions = [("Available", true), ("Progressing", false), ("Degraded", is_degraded)]
        .map(|(kind, holds)| json!({"type": kind, "status": if holds { "True" } else { "False" }}));
    json!({"status": {"conditions": conditions}})
}

pub fn set_degraded(api: &ApiServer, is_degraded: bool) {
    api.patch("clusteroperator dns", operator_status(is_degraded));
}

pub fn ready_pool() -> Value {
    let status =
        json!({"observedGeneration": 1, "machineCount": 1, "updatedMachineCount": 1, "readyMachineCount": 1});
    object("MachineConfigPool", "master", json!({"status": status}))
}

/// Builds a PersistentVolume. `source` is the part of its spec that says where the data is.
pub fn volume(name: &str, mut source: Value) -> Value {
    let any_node = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]});
    source["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [any_node]}});
    (source["capacity"], source["accessModes"]) = (json!({"storage": "1Gi"}), json!(["ReadWriteOnce"]));
    object("PersistentVolume", name, json!({"spec": source}))
}

pub fn populate(api: &ApiServer) {
    let definition = |(group, version, kind, plural, is_namespaced): (&str, &str, &str, &str, bool)| {
        schemaless_crd(
            &format!("{group}/{version}"),
            kind,
            plural,
            if is_namespaced { "Namespaced" } else { "Cluster" },
        )
    };
    let namespaces =
        "config kube-apiserver-operator ingress-operator cluster-version marketplace adp".split(' ');
    let namespaces = namespaces.map(|name| object("Namespace", &format!("openshift-{name}"), json!({})));
    create(api, KINDS.map(definition).into_iter().chain(namespaces));
    api.until_crds_are_served();

    let install = "metadata:\n  name: edge-7\nbaseDomain: example.com\nnetworking:\n  machineNetwork:\n  - cidr: 203.0.113.0/24\n  - cidr: 192.0.2.0/24\n";
    let labels = json!({"app": "cvo"});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "cvo", "image": "192.0.2.254:5000/release:4.18"}]}});
    let operator =
        json!({"apiVersion": "apps/v1", "spec": {"selector": {"matchLabels": labels}, "template": pod}});
    let addresses =
        json!([{"type": "InternalIP", "address": "192.0.2.1"}, {"type": "Hostname", "address": "n1"}]);
    let node = json!({
        "metadata": {"labels": {"node-role.kubernetes.io/master": ""}},
        "status": {"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]},
    });
    let signers = ["localhost", "service-network", "loadbalancer"]
        .map(|name| secret(&format!("openshift-kube-apiserver-operator/{name}-serving-signer"), "tls.key"));
    let version = json!({"spec": {"clusterID": CLUSTER_ID}, "status": {"desired": {"version": "4.18.5"}}});
    let objects = [
        object("Node", "n1", node),
        object("ClusterVersion", "version", version),
        object("ClusterOperator", "dns", operator_status(false)),
        ready_pool(),
        object(
            "ClusterServiceVersion",
            "openshift-adp/oadp-operator",
            json!({"spec": {"version": "1.4.2"}, "status": {"phase": "Succeeded"}}),
        ),
        object("Proxy", "cluster", json!({"spec": {}})),
        object("Infrastructure", "cluster", json!({"status": {"infrastructureName": "edge-7-x2k9p"}})),
        object("Deployment", "openshift-cluster-version/cluster-version-operator", operator),
        object("ConfigMap", "kube-system/cluster-config-v1", json!({"data": {"install-config": install}})),
        object(
            "ConfigMap",
            "openshift-config/admin-kubeconfig-client-ca",
            json!({"data": {"ca-bundle.crt": "admin CA"}}),
        ),
        secret("openshift-config/pull-secret", ".dockerconfigjson"),
        secret("kube-system/kubeadmin", "kubeadmin"),
        key_pair("openshift-ingress-operator/router-ca", "ingress-operator@1700000000"),
    ];
    create(api, objects.into_iter().chain(signers));
}
