//! These tests show that `skew check` reports each known risk when its evidence is present, and only then.

use std::fs;

use serde_json::{Value, json};
use sluice_test_kit::kube::object;
use sluice_test_kit::paths::data;
use sluice_test_kit::prelude::*;

use crate::must_gather::{AZURE, GCP, MustGather, REAL, archive, config_map, parse};
use crate::run::{WorkDir, assert_finds, items, text};

/// A case names a risk, and has a function that makes a cluster either exposed to it or only just clear of it.
type Case = (&'static str, fn(&mut MustGather, bool));

const CASES: [Case; 17] = [
    ("AWSOldBootImages", |it, is_old| installed_at(it, if is_old { "4.2.9" } else { "4.3.0" })),
    ("AWSOldBootImagesLackAfterburn", |it, is_aws| {
        installed_at(it, "4.1.0");
        it.set_platform(if is_aws { "AWS" } else { "None" });
    }),
    ("OldBootImagesPodmanMissingAuthFlag", |it, is_old| {
        installed_at(it, "4.1.0");
        booted(it, if is_old { "410.8.20190520.0" } else { "410.84.202201251210-0" });
    }),
    ("OldBootImagesMissingOSReleaseRHELVersion", |it, is_old| {
        booted(it, if is_old { "42.80.20191002.0" } else { "43.81.202001142154.0" });
    }),
    ("OldBootImagesComposeFSvsGrubProbe", |it, is_old| {
        installed_at(it, if is_old { "4.2.0" } else { "4.3.0" })
    }),
    ("AzureDefaultVMType", |it, is_unset| {
        it.set_platform("Azure");
        let config = json!({"vmType": if is_unset { "" } else { "standard" }}).to_string();
        it.put(config_map("openshift-config/cloud-provider-config", json!({"config": config})));
    }),
    ("CSRNotApprovedBadCerts", |it, is_bad| {
        it.put_single(object("certificates.k8s.io/v1", "CertificateSigningRequest", "csr-1", json!({"spec": {
            "username": "system:serviceaccount:openshift-machine-config-operator:node-bootstrapper",
            "groups": ["system:authenticated", if is_bad { "system:serviceaccounts:a" } else { "system:serviceaccounts" }],
        }})));
    }),
    ("EarlyAPICertRotation", |it, is_old| {
        let fields = json!({"type": if is_old { "SecretTypeTLS" } else { "kubernetes.io/tls" }});
        it.put(object(
            "v1",
            "Secret",
            "openshift-kube-apiserver-operator/loadbalancer-serving-signer",
            fields,
        ));
    }),
    ("OVNKubeMasterDSPrestop", |it, is_stale| {
        let other = if is_stale { "cluster-network-operator" } else { "kube-controller-manager" };
        let managers = json!([{"manager": "cluster-network-operator/operconfig"}, {"manager": other}]);
        let fields = json!({"metadata": {"managedFields": managers}});
        it.put(object("apps/v1", "DaemonSet", "openshift-ovn-kubernetes/ovnkube-master", fields));
    }),
    ("ReleaseDataWithHyphenPrefix", |it, has_hyphen| {
        // The MD5 of this made-up release's image, in base64url, starts with a hyphen.
        it.set_history(&["4.6.1", if has_hyphen { "4.9.15" } else { "4.7.0" }, "4.10.14"]);
    }),
    ("FlowControlV1Beta3Migration", |it, is_absent| {
        let name =
            if is_absent { "other" } else { "flowcontrol-flowschema-storage-version-migration-v1beta3" };
        it.put_single(object("migration.k8s.io/v1alpha1", "StorageVersionMigration", name, json!({})));
    }),
    ("AROSystemDLooping", |it, is_aro| {
        it.put(object(
            "config.openshift.io/v1",
            "ClusterOperator",
            if is_aro { "aro" } else { "dns" },
            json!({}),
        ));
    }),
    ("AzureSystemDLooping", |it, is_old| {
        it.set_platform("Azure");
        installed_at(it, if is_old { "4.12.53" } else { "4.12.54" });
    }),
    ("MachineConfigNodesV1AlphaControlPlaneLabels", |it, is_unlabelled| {
        let label = if is_unlabelled { "other" } else { "node-role.kubernetes.io/control-plane" };
        it.get("Node", "ip-10-2-0-0.ec2.internal")["metadata"]["labels"][label] = "".into();
    }),
    ("NoCloudConfConfigMap", |it, is_absent| {
        let name = if is_absent { "other" } else { "cloud-conf" };
        it.put(config_map(&format!("openshift-cloud-controller-manager/{name}"), json!({})));
    }),
    ("NonZonalAzureMachineSetScaling", |it, has_no_zone| {
        it.set_platform("Azure");
        let machine =
            json!({"spec": {"providerSpec": {"value": {"zone": if has_no_zone { "" } else { "1" }}}}});
        let fields = json!({"spec": {"template": machine}});
        it.put_single(object(
            "machine.openshift.io/v1beta1",
            "MachineSet",
            "openshift-machine-api/w",
            fields,
        ));
    }),
    ("ClusterOnCgroupV1", |it, is_v1| {
        let fields = json!({"spec": {"cgroupMode": if is_v1 { "v1" } else { "v2" }}});
        it.put(object("config.openshift.io/v1", "Node", "cluster", fields));
    }),
];

pub fn all() -> Vec<Test> {
    let both = CASES.into_iter().flat_map(|case| [(case, true), (case, false)]);
    let mut all: Vec<_> = both
        .map(|((name, make), is_exposed)| Test {
            name: format!(
                "{}::{name}_{}",
                module_path!(),
                if is_exposed { "fires" } else { "does_not_fire" }
            ),
            needs: &[],
            run: Box::new(move || {
                let mut gather = MustGather::updated();
                make(&mut gather, is_exposed);
                let report = check(&gather);
                assert_eq!(risk(&report, name)["status"], if is_exposed { "exposed" } else { "clear" });
                assert!(!items(&risk(&report, name)["evidence"]).is_empty());
                assert_eq!(items(&report["findings"]).iter().any(|it| it["name"] == name), is_exposed);
            }),
        })
        .collect();
    all.extend(tests![&[];
        every_risk_has_a_case,
        evidence_that_was_not_collected_is_unknown,
        a_pruned_history_proves_less,
    ]);
    all.extend(tests![REAL; real_clusters_show_the_risks_of_their_age]);
    all.extend(tests![&["updated-clusters/"]; real_histories_give_the_birth_and_the_hyphen]);
    all
}

fn installed_at(gather: &mut MustGather, version: &str) {
    gather.set_history(&[version, "4.18.3"]);
}

fn booted(gather: &mut MustGather, build: &str) {
    for node in 0..4 {
        let pod = format!("namespaces/openshift-machine-config-operator/pods/machine-config-daemon-{node}");
        let log =
            format!("I0101 coreos.go:54] CoreOS aleph version: mtime=2020-01-01 build={build} imgid=a\n");
        gather
            .logs
            .insert(format!("{pod}/machine-config-daemon/machine-config-daemon/logs/current.log"), log);
    }
}

fn check(gather: &MustGather) -> Value {
    let dir = WorkDir::new();
    gather.save(&dir.path("gather"));
    dir.report("check gather")
}

fn risk<'a>(report: &'a Value, name: &str) -> &'a Value {
    items(&report["risks"]).iter().find(|it| it["name"] == name).unwrap()
}

fn every_risk_has_a_case() {
    let report = check(&MustGather::fresh());
    let names: Vec<_> = items(&report["risks"]).iter().map(|it| text(&it["name"])).collect();
    assert_eq!(names, CASES.map(|(name, _)| name));
}

fn evidence_that_was_not_collected_is_unknown() {
    let mut gather = MustGather::updated();
    gather.set_platform("Azure");
    let report = check(&gather);
    for name in ["AzureDefaultVMType", "EarlyAPICertRotation", "OVNKubeMasterDSPrestop"] {
        assert_eq!(risk(&report, name)["status"], "unknown", "{name}");
        assert_says(&risk(&report, name)["evidence"].to_string(), "not collected");
    }

    let mut nearly_empty = MustGather::default();
    nearly_empty.put(config_map("app/alone", json!({})));
    let report = check(&nearly_empty);
    assert!(items(&report["risks"]).iter().all(|it| it["status"] == "unknown"), "{report:#}");
}

fn a_pruned_history_proves_less() {
    let mut gather = MustGather::updated();
    gather.get("ClusterVersion", "version")["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z".into();
    let report = check(&gather);
    assert_eq!(report["cluster"]["born_in"], "4.6.1 or earlier (history is pruned)");
    assert_eq!(risk(&report, "AWSOldBootImages")["status"], "unknown");
    assert_eq!(risk(&report, "ReleaseDataWithHyphenPrefix")["status"], "unknown");

    gather.put(config_map("openshift-config/openshift-install", json!({"version": "v4.2.0"})));
    assert_eq!(risk(&check(&gather), "AWSOldBootImages")["status"], "exposed");
}

fn real_clusters_show_the_risks_of_their_age() {
    let check = |name| WorkDir::new().report(&format!("check {}", archive(name).display()));
    assert_finds(
        &check(AZURE),
        &[
            "exposed Risk AzureDefaultVMType",
            "exposed Risk AzureSystemDLooping",
            "exposed Risk CSRNotApprovedBadCerts",
            "exposed Risk FlowControlV1Beta3Migration",
            "exposed Risk MachineConfigNodesV1AlphaControlPlaneLabels",
        ],
    );
    let new = check(GCP);
    assert!(items(&new["risks"]).iter().all(|it| it["status"] == "clear"), "{new:#}");
    assert_says(&risk(&new, "OldBootImagesPodmanMissingAuthFlag").to_string(), "418.94.202410090804-0");
}

fn real_histories_give_the_birth_and_the_hyphen() {
    let check = |name: &str| {
        let mut gather = MustGather::default();
        let yaml = fs::read_to_string(data(&format!("updated-clusters/{name}-cv.yaml"))).unwrap();
        gather
            .files
            .insert("cluster-scoped-resources/config.openshift.io/clusterversions.yaml".into(), parse(&yaml));
        check(&gather)
    };
    let long = check("4.16.0-ec2-control-plane-updated-pdb-prohibits-draining");
    assert_eq!(long["cluster"]["born_in"], "4.5.6 or earlier (history is pruned)");
    assert_says(&risk(&long, "ReleaseDataWithHyphenPrefix")["evidence"].to_string(), "4.6.0-rc.4");
    assert_eq!(check("4.15.0-ec2-early")["cluster"]["born_in"], "4.8.10");
}
