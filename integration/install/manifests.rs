//! These tests apply the shipped manifests to a real API server that has OpenShift's own schemas.

use serde_json::{Value, json};
use sluice_test_kit::kube::ApiServer;
use sluice_test_kit::lab::Process;
use sluice_test_kit::paths::{data, source};
use sluice_test_kit::prelude::*;
use sluice_test_kit::systemd::SystemdCluster;

use crate::machineconfig::image;

pub fn all() -> Vec<Test> {
    tests![&["kube-apiserver", "etcd", "kubectl", "crds/"];
        the_machineconfig_and_its_policy_apply_and_spare_other_policies,
        the_coordinator_is_admitted_as_restricted_with_only_the_rights_it_needs,
    ]
}

fn the_machineconfig_and_its_policy_apply_and_spare_other_policies() {
    let cluster = SystemdCluster::without_agent();
    let api = ApiServer::start(&cluster.lab);
    let crds = ["machineconfigs.machineconfiguration", "machineconfigurations.operator", "networks.operator"];
    api.install_crds(crds.map(|name| data(&format!("crds/{name}.openshift.io.yaml"))));
    let arguments = cluster.machineconfig(&image());
    api.kubectl("apply -f -", &cluster.ok(&arguments));
    assert_eq!(api.get("machineconfig 99-worker-sluice")["spec"], cluster.json(&arguments)["spec"]);
    assert_says(&api.kubectl("apply -f -", &cluster.ok(&arguments)), "unchanged");

    let hosted = arguments.replace("--role worker", "--cluster hosted");
    api.kubectl("apply -f -", &cluster.ok(&format!("{hosted} --hypershift")));
    let inner = api.get("configmap 99-worker-sluice")["data"]["config"].take();
    assert_says(&api.kubectl("apply -f -", inner.as_str().unwrap()), "configured");
    std::fs::write(cluster.lab.dir.join("token"), cluster.ok("token create")).unwrap();
    for purpose in ["install", "removal"] {
        let token = cluster.lab.dir.join("token");
        let list =
            cluster.ok(&format!("{hosted} --daemonset {purpose} --join-token-file {}", token.display()));
        api.kubectl("apply --warnings-as-errors -f -", &list);
    }
    api.kubectl("get secret/sluice-worker daemonset/sluice-worker -n sluice-installer", "");
    let network = String::from_utf8(source("examples/day-1/cluster-network-03-config.yml")).unwrap();
    api.kubectl("apply -f -", &network);

    let theirs = json!({"path": "/etc/chrony.conf", "actions": [{"type": "None"}]});
    let existing = json!({
        "apiVersion": "operator.openshift.io/v1", "kind": "MachineConfiguration", "metadata": {"name": "cluster"},
        "spec": {"managementState": "Managed", "nodeDisruptionPolicy": {"files": [theirs]}},
    });
    api.kubectl("create -f -", &existing.to_string());
    for (purpose, restarts) in [("install", true), ("removal", false)] {
        let policy = cluster.ok(&format!("machineconfig --node-disruption-policy {purpose}"));
        api.kubectl("apply --server-side --field-manager sluice -f -", &policy);
        let stored = &api.get("machineconfiguration cluster")["spec"]["nodeDisruptionPolicy"];
        let files = stored["files"].as_array().unwrap();
        assert!(files.len() == 7 && files.contains(&theirs), "{stored:#}");
        assert_eq!(stored.to_string().contains("Restart"), restarts);
    }
}

fn the_coordinator_is_admitted_as_restricted_with_only_the_rights_it_needs() {
    let cluster = SystemdCluster::without_agent();
    let api = ApiServer::start(&cluster.lab);
    for name in ["rbac", "coordinator"] {
        let manifest = String::from_utf8(source(&format!("packaging/kubernetes/{name}.yaml"))).unwrap();
        api.kubectl("apply --warnings-as-errors -f -", &manifest);
    }
    let rights = |account: &str| -> Vec<String> {
        let list = api.kubectl(&format!("auth can-i --list --as system:serviceaccount:sluice:{account}"), "");
        list.lines()
            .map(|line| line.split_whitespace().filter(|word| *word != "[]").collect::<Vec<_>>().join(" "))
            .collect()
    };
    let (mut own, everyones) = (rights("coordinator"), rights("default"));
    own.retain(|right| !everyones.contains(right));
    own.sort();
    let expected = [
        "events [create]",
        "kubeletconfigs.machineconfiguration.openshift.io [get list watch]",
        "machineconfigpools.machineconfiguration.openshift.io [get list watch]",
        "machineconfigurations.operator.openshift.io [get]",
        "networks.operator.openshift.io [get]",
        "nodenetworkconfigurationpolicies.nmstate.io [list]",
        "nodes [get list watch patch]",
        "pods [list]",
        "pods/eviction [create]",
        "sriovnetworknodestates.sriovnetwork.openshift.io [list]",
    ];
    assert_eq!(own, expected);

    let kinds = ["machineconfigpools", "kubeletconfigs"];
    api.install_crds(kinds.map(|name| data(&format!("crds/{name}.machineconfiguration.openshift.io.yaml"))));
    let add_as = |account: &str| {
        let user = format!("system:serviceaccount:sluice:{account}");
        let kubeconfig =
            api.write_user(account, &user, "system:serviceaccounts", &cluster.lab.dir.join("user.pem"));
        cluster.lab.run(&format!("cluster add lab --kubeconfig {}", kubeconfig.display()))
    };
    assert_says(&format!("{:#}", add_as("default").unwrap_err()), "forbidden");
    add_as("coordinator").unwrap();

    // No controller runs, so the pod is made here, and its arguments are tried on the real binary.
    let mut spec = api.get("statefulset coordinator -n sluice")["spec"]["template"]["spec"].take();
    spec["volumes"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "state", "persistentVolumeClaim": {"claimName": "a"}}));
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "coordinator-0"}, "spec": spec});
    api.kubectl("create -n sluice -f -", &pod.to_string());
    let state = cluster.lab.dir.join("volume").display().to_string();
    let in_lab = |text: &Value| text.as_str().unwrap().replace("/var/lib/sluice", &state);
    let container = &spec["containers"][0];
    let mut command = cluster.lab.sluice("").unwrap();
    let _running =
        Process(command.args(container["args"].as_array().unwrap().iter().map(in_lab)).spawn().unwrap());
    let context = in_lab(&container["env"][0]["value"]);
    until("the CLI in the pod reaches it", || {
        cluster.lab.run(&format!("pool list --context {context}")).is_ok()
    });
}
