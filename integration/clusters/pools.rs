//! Pools taken from MachineConfigPools and from Cluster API.

use std::fs;

use serde_json::{Value, json};

use crate::cluster::{LARGE, link_mtu, until};
use crate::harness::{Test, data};
use crate::site::{PROGRAMS, Site, WITH_DATA};
use crate::tests;

pub fn all() -> Vec<Test> {
    let mut all = tests![WITH_DATA;
        real_clusters_give_their_pools,
        a_rollout_follows_its_machine_config_pool,
        a_kubelet_config_of_the_clusters_own_is_a_conflict,
        a_config_for_a_clusters_pool_outlasts_regrouping,
    ];
    all.extend(tests![PROGRAMS; a_node_that_joins_a_new_node_pool_gets_the_clusters_mtu]);
    all
}

/// Such as "lab/worker 1/3 paused": one of three nodes is unavailable.
fn pools(site: &Site) -> String {
    let pools = site.json("pool list");
    let own = pools.as_array().unwrap().iter().filter(|pool| pool["cluster"] == "lab").map(|pool| {
        let paused = if pool["paused"] == true { " paused" } else { "" };
        format!("{} {}/{}{paused}", pool["name"].as_str().unwrap(), pool["unavailable"], pool["nodes"])
    });
    own.collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn until_pools(site: &Site, expected: &str) {
    let mut last = String::new();
    until(&format!("the pools are {expected}"), || {
        let now = pools(site);
        if now != last {
            eprintln!("pools: {now}");
        }
        last = now;
        last == expected
    });
}

fn real_clusters_give_their_pools() {
    let site = Site::wire(0, "");
    site.add();
    site.install_operator_crds();
    for (sample, expected) in [
        ("4.14.1-paused-worker-pool", "lab/master 0/3, lab/worker 0/3 paused"),
        ("4.14.1-workers-started-updating-multiple-pools", "lab/infra 1/2, lab/master 1/3, lab/worker 1/2"),
        ("4.15.0-ec2-early", "lab/master 0/3, lab/worker 0/3"),
        ("4.16.0-compact", "lab/master 0/3, lab/worker 0/0"),
        ("4.16.0-single-node", "lab/master 0/1, lab/worker 0/0"),
        ("4.16.0-ec2-control-plane-updated-pdb-prohibits-draining", "lab/master 0/3, lab/worker 15/59"),
    ] {
        for kind in ["mcp", "node"] {
            let text = fs::read_to_string(data(&format!("updated-clusters/{sample}-{kind}.yaml"))).unwrap();
            let mut list: Value = serde_saphyr::from_str(&text).unwrap();
            for item in list["items"].as_array_mut().unwrap() {
                item["metadata"]["resourceVersion"].take();
            }
            site.api.kubectl("create --validate=false -f -", &list.to_string());
        }
        until_pools(&site, expected);
        site.api.kubectl("delete nodes,machineconfigpools --all --wait=false", "");
        until_pools(&site, "");
    }
}

fn a_rollout_follows_its_machine_config_pool() {
    let mut site = Site::start(3, "");
    site.install_operator_crds();
    let pool = |name: &str| {
        json!({"apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfigPool",
            "metadata": {"name": name},
            "spec": {"nodeSelector": {"matchLabels": {format!("node-role.kubernetes.io/{name}"): ""}}}})
    };
    site.create(pool("worker"));
    site.create(pool("infra"));
    until_pools(&site, "lab/infra 0/0, lab/worker 0/0");
    site.ok("pool delete all");
    site.api.kubectl("label node n3 node-role.kubernetes.io/infra=", "");
    site.patch("machineconfigpool worker", json!({"spec": {"paused": true}}));
    until_pools(&site, "lab/infra 0/1, lab/worker 0/2 paused");
    site.exits(2, "pool set lab/worker --max-unavailable 2", &["from cluster \"lab\""]);
    site.exits(2, "pool delete lab/worker", &["is taken from cluster"]);

    site.ok(&format!("{} --pools infra,worker", LARGE.command()));
    site.until_shown("rollout show 1", "oc patch mcp worker");
    site.api.set_ready("n2", false);
    until_pools(&site, "lab/infra 0/1, lab/worker 1/2 paused");
    let mco = "machineconfiguration.openshift.io";
    site.patch("node n2", json!({"metadata": {"annotations": {format!("{mco}/desiredConfig"): "new"}}}));
    site.until_shown("node show n2", "being updated");
    site.patch("machineconfigpool worker", json!({"spec": {"paused": false}}));
    site.until_shown("rollout show 1", "no free slot; busy or unavailable: lab/n2 (being updated");

    // What the cluster said is kept over a restart.
    site.coordinator = None;
    site.start_coordinator().unwrap();
    assert_eq!(site.json("node show n3")["pool"], "lab/infra");
    site.patch("machineconfigpool worker", json!({"spec": {"maxUnavailable": "100%"}}));
    until("n1 has resized", || {
        site.latest()["pools"][1]["finished"][2] == 0 && link_mtu(site.host(0), "eth0") == 9000
    });
    site.until_shown("rollout show 1", "the Machine Config Operator is updating lab/n2");
    site.patch("node n2", json!({"metadata": {"annotations": {format!("{mco}/currentConfig"): "new"}}}));
    site.ends("succeeded", LARGE);

    site.ok("cluster remove lab");
    assert_eq!((pools(&site).as_str(), &site.json("node show n3")["pool"]), ("", &json!("default")));
}

fn a_kubelet_config_of_the_clusters_own_is_a_conflict() {
    let mut site = Site::wire(1, "");
    site.install_operator_crds();
    let api = "machineconfiguration.openshift.io/v1";
    site.create(json!({"apiVersion": api, "kind": "MachineConfigPool",
        "metadata": {"name": "worker", "labels": {"tuned": "yes"}},
        "spec": {"nodeSelector": {"matchLabels": {"node-role.kubernetes.io/worker": ""}}}}));
    for (name, tuned, key) in
        [("clashes", "yes", "podPidsLimit"), ("elsewhere", "no", "podPidsLimit"), ("other", "yes", "maxPods")]
    {
        site.create(json!({"apiVersion": api, "kind": "KubeletConfig", "metadata": {"name": name},
            "spec": {"machineConfigPoolSelector": {"matchLabels": {"tuned": tuned}}, "kubeletConfig": {key: 5000}}}));
    }
    site.add();
    site.ok("kubeletconfig create --cluster lab --pod-pids-limit 8192");
    site.start_with_kubelet(0);
    site.until_shown(
        "kubeletconfig describe --cluster lab",
        "\"clashes\" also sets podPidsLimit on lab/worker",
    );
    assert_eq!(site.json("kubeletconfig describe --cluster lab")["conflicts"].as_array().unwrap().len(), 1);
}

fn a_config_for_a_clusters_pool_outlasts_regrouping() {
    let mut site = Site::wire(1, "");
    site.install_operator_crds();
    site.create(json!({"apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfigPool",
        "metadata": {"name": "worker"},
        "spec": {"nodeSelector": {"matchLabels": {"node-role.kubernetes.io/worker": ""}}}}));
    site.add();
    site.ok("kubeletconfig create --cluster lab --pools worker --pod-pids-limit 8192");
    site.start_with_kubelet(0);
    site.until_shown("node list", "online");
    site.ok("pool set ring --selector node-role.kubernetes.io/worker=");
    assert_eq!(site.json("kubeletconfig describe --cluster lab")["nodes"][0]["pool"], "ring");
    site.exits(2, "cluster remove lab", &["kubeletconfig delete"]);
}

fn a_node_that_joins_a_new_node_pool_gets_the_clusters_mtu() {
    let mut site = Site::wire(3, "");
    for kind in ["Machine", "MachineDeployment"] {
        let plural = format!("{}s", kind.to_lowercase());
        site.create(json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.cluster.x-k8s.io")},
            "spec": {"group": "cluster.x-k8s.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1beta2", "served": true, "storage": true,
                    "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}}}]}}));
    }
    site.api.kubectl("wait crd --all --for condition=established --timeout 120s", "");
    let machine = |cluster: &str, pool: &str, node: &str| {
        let labels = json!({"cluster.x-k8s.io/cluster-name": cluster, "topology.cluster.x-k8s.io/deployment-name": pool});
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine",
            "metadata": {"name": format!("{cluster}-{node}"), "labels": labels}, "status": {"nodeRef": {"name": node}}})
    };
    site.create(machine("shop", "md-0", "n1"));
    site.create(machine("other", "foreign", "n2"));
    site.api.kubectl("delete node n3", "");
    let admin = site.api.kubeconfig("admin").display().to_string();
    site.ok(&format!(
        "cluster add lab --kubeconfig {admin} --management-kubeconfig {admin} --management-name shop"
    ));
    (0..2).for_each(|node| site.start_with_kubelet(node));
    until_pools(&site, "lab/md-0 0/1");
    site.until_shown("node list --pool default", "online");
    site.until_shown("node list --pool lab/md-0", "online");
    site.ok(&format!("{} --wait", LARGE.command()));

    // New credentials keep the source of its pools, and a pool is known before it has a node.
    site.add();
    let mut deployment = machine("shop", "md-1", "x7k2p");
    deployment["kind"] = json!("MachineDeployment");
    site.create(deployment);
    until_pools(&site, "lab/md-0 0/1, lab/md-1 0/0");
    site.ok("kubeletconfig create --cluster lab --pools md-1 --pod-pids-limit 8192");

    site.create(machine("shop", "md-1", "n3"));
    site.api.register_node("n3");
    site.start_with_kubelet(2);
    until("the new node has its rollout", || site.latest()["id"] == 2);
    site.ends("succeeded", LARGE);
    until_pools(&site, "lab/md-0 0/1, lab/md-1 0/1");
    assert_eq!(site.json("kubeletconfig describe --cluster lab")["nodes"][0]["node"], "n3");
}
