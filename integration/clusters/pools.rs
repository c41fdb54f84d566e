//! These tests cover the pools that Sluice takes from MachineConfigPools and from Cluster API.

use std::fs;

use serde_json::{Value, json};
use sluice_test_kit::cluster::link_mtu;
use sluice_test_kit::kube::schemaless_crd;
use sluice_test_kit::lab::LARGE;
use sluice_test_kit::paths::data;
use sluice_test_kit::prelude::*;

use crate::cluster::{KubeCluster, PROGRAMS, WITH_DATA};

pub fn all() -> Vec<Test> {
    let mut all = tests![WITH_DATA;
        real_clusters_give_their_pools,
        a_rollout_follows_its_machine_config_pool,
        a_kubelet_config_of_the_clusters_own_is_a_conflict,
        a_config_for_a_clusters_pool_outlasts_regrouping,
    ];
    all.extend(tests![PROGRAMS; a_hosted_clusters_pools_follow_its_node_pool_labels_and_outlast_their_nodes, a_node_that_joins_a_new_node_pool_gets_the_clusters_mtu]);
    all
}

/// Summarises the cluster's pools. "lab/worker 1/3 paused" means that one of three nodes is unavailable.
fn pools(cluster: &KubeCluster) -> String {
    let pools = cluster.json("pool list");
    let own = pools.as_array().unwrap().iter().filter(|pool| pool["cluster"] == "lab").map(|pool| {
        let paused = if pool["paused"] == true { " paused" } else { "" };
        format!("{} {}/{}{paused}", pool["name"].as_str().unwrap(), pool["unavailable"], pool["nodes"])
    });
    own.collect::<Vec<_>>().join(", ")
}

#[track_caller]
fn until_pools(cluster: &KubeCluster, expected: &str) {
    let mut last = String::new();
    until(&format!("the pools are {expected}"), || {
        let now = pools(cluster);
        if now != last {
            eprintln!("pools: {now}");
        }
        last = now;
        last == expected
    });
}

fn real_clusters_give_their_pools() {
    let cluster = KubeCluster::build(0, "");
    cluster.add();
    cluster.install_operator_crds();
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
            cluster.api.kubectl("create --validate=false -f -", &list.to_string());
        }
        until_pools(&cluster, expected);
        cluster.api.kubectl("delete nodes,machineconfigpools --all --wait=false", "");
        until_pools(&cluster, "");
    }
}

fn a_rollout_follows_its_machine_config_pool() {
    let mut cluster = KubeCluster::start(3, "");
    cluster.install_operator_crds();
    let pool = |name: &str| {
        json!({"apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfigPool",
            "metadata": {"name": name},
            "spec": {"nodeSelector": {"matchLabels": {format!("node-role.kubernetes.io/{name}"): ""}}}})
    };
    cluster.api.create(pool("worker"));
    cluster.api.create(pool("infra"));
    until_pools(&cluster, "lab/infra 0/0, lab/worker 0/0");
    cluster.ok("pool delete all");
    cluster.api.kubectl("label node n3 node-role.kubernetes.io/infra=", "");
    cluster.api.patch("machineconfigpool worker", json!({"spec": {"paused": true}}));
    until_pools(&cluster, "lab/infra 0/1, lab/worker 0/2 paused");
    cluster.exits(2, "pool set lab/worker --max-unavailable 2", &["from cluster \"lab\""]);
    cluster.exits(2, "pool delete lab/worker", &["is taken from cluster"]);

    cluster.ok(&format!("{} --pools infra,worker", LARGE.command()));
    cluster.until_shown("rollout show 1", "oc patch mcp worker");
    cluster.api.set_ready("n2", false);
    until_pools(&cluster, "lab/infra 0/1, lab/worker 1/2 paused");
    let mco = "machineconfiguration.openshift.io";
    cluster
        .api
        .patch("node n2", json!({"metadata": {"annotations": {format!("{mco}/desiredConfig"): "new"}}}));
    cluster.until_shown("node show n2", "being updated");
    cluster.api.patch("machineconfigpool worker", json!({"spec": {"paused": false}}));
    cluster.until_shown("rollout show 1", "no free slot; busy or unavailable: lab/n2 (being updated");

    // The coordinator remembers the cluster's pools over a restart.
    cluster.coordinator = None;
    cluster.start_coordinator().unwrap();
    assert_eq!(cluster.json("node show n3")["pool"], "lab/infra");
    cluster.api.patch("machineconfigpool worker", json!({"spec": {"maxUnavailable": "100%"}}));
    until("n1 has resized", || {
        cluster.latest()["pools"][1]["finished"][2] == 0 && link_mtu(cluster.host(0), "eth0") == 9000
    });
    cluster.until_shown("rollout show 1", "the Machine Config Operator is updating lab/n2");
    cluster
        .api
        .patch("node n2", json!({"metadata": {"annotations": {format!("{mco}/currentConfig"): "new"}}}));
    cluster.ends("succeeded", LARGE);

    cluster.ok("cluster remove lab");
    assert_eq!((pools(&cluster).as_str(), &cluster.json("node show n3")["pool"]), ("", &json!("default")));
}

fn a_kubelet_config_of_the_clusters_own_is_a_conflict() {
    let mut cluster = KubeCluster::build(1, "");
    cluster.install_operator_crds();
    let api = "machineconfiguration.openshift.io/v1";
    cluster.api.create(json!({"apiVersion": api, "kind": "MachineConfigPool",
        "metadata": {"name": "worker", "labels": {"tuned": "yes"}},
        "spec": {"nodeSelector": {"matchLabels": {"node-role.kubernetes.io/worker": ""}}}}));
    for (name, tuned, key) in
        [("clashes", "yes", "podPidsLimit"), ("elsewhere", "no", "podPidsLimit"), ("other", "yes", "maxPods")]
    {
        cluster.api.create(json!({"apiVersion": api, "kind": "KubeletConfig", "metadata": {"name": name},
            "spec": {"machineConfigPoolSelector": {"matchLabels": {"tuned": tuned}}, "kubeletConfig": {key: 5000}}}));
    }
    cluster.add();
    cluster.ok("kubeletconfig create --cluster lab --pod-pids-limit 8192");
    cluster.start_with_kubelet(0);
    cluster.until_shown(
        "kubeletconfig describe --cluster lab",
        "\"clashes\" also sets podPidsLimit on lab/worker",
    );
    assert_eq!(
        cluster.json("kubeletconfig describe --cluster lab")["conflicts"].as_array().unwrap().len(),
        1
    );
}

fn a_config_for_a_clusters_pool_outlasts_regrouping() {
    let mut cluster = KubeCluster::build(1, "");
    cluster.install_operator_crds();
    cluster.api.create(
        json!({"apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfigPool",
        "metadata": {"name": "worker"},
        "spec": {"nodeSelector": {"matchLabels": {"node-role.kubernetes.io/worker": ""}}}}),
    );
    cluster.add();
    cluster.ok("kubeletconfig create --cluster lab --pools worker --pod-pids-limit 8192");
    cluster.start_with_kubelet(0);
    cluster.until_shown("node list", "online");
    cluster.ok("pool set ring --selector node-role.kubernetes.io/worker=");
    assert_eq!(cluster.json("kubeletconfig describe --cluster lab")["nodes"][0]["pool"], "ring");
    cluster.exits(2, "cluster remove lab", &["kubeletconfig delete"]);
}

fn a_node_that_joins_a_new_node_pool_gets_the_clusters_mtu() {
    let mut cluster = KubeCluster::build(3, "");
    for kind in ["Machine", "MachineDeployment", "MachinePool"] {
        let plural = format!("{}s", kind.to_lowercase());
        cluster.api.create(schemaless_crd("cluster.x-k8s.io/v1beta2", kind, &plural, "Namespaced"));
    }
    cluster.api.until_crds_are_served();
    let machine = |cluster: &str, pool: &str, node: &str| {
        let labels = json!({"cluster.x-k8s.io/cluster-name": cluster, "topology.cluster.x-k8s.io/deployment-name": pool});
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine",
            "metadata": {"name": format!("{cluster}-{node}"), "labels": labels}, "status": {"nodeRef": {"name": node}}})
    };
    cluster.api.create(machine("shop", "md-0", "n1"));
    cluster.api.create(machine("other", "foreign", "n2"));
    cluster.api.kubectl("delete node n3", "");
    let admin = cluster.api.kubeconfig("admin").display().to_string();
    cluster.ok(&format!(
        "cluster add lab --kubeconfig {admin} --management-kubeconfig {admin} --management-name shop"
    ));
    (0..2).for_each(|node| cluster.start_with_kubelet(node));
    until_pools(&cluster, "lab/md-0 0/1");
    cluster.until_shown("node list --pool default", "online");
    cluster.until_shown("node list --pool lab/md-0", "online");
    cluster.ok(&format!("{} --wait", LARGE.command()));

    // Adding the cluster again keeps Cluster API as the source of its pools. A pool is known before it has a node.
    cluster.add();
    let mut deployment = machine("shop", "md-1", "x7k2p");
    deployment["kind"] = json!("MachineDeployment");
    cluster.api.create(deployment);
    until_pools(&cluster, "lab/md-0 0/1, lab/md-1 0/0");
    cluster.ok("kubeletconfig create --cluster lab --pools md-1 --pod-pids-limit 8192");

    cluster.api.create(machine("shop", "md-1", "n3"));
    cluster.api.register_node("n3");
    cluster.start_with_kubelet(2);
    until("the new node has its rollout", || cluster.latest()["id"] == 2);
    cluster.ends("succeeded", LARGE);
    until_pools(&cluster, "lab/md-0 0/1, lab/md-1 0/1");
    assert_eq!(cluster.json("kubeletconfig describe --cluster lab")["nodes"][0]["node"], "n3");

    let mut pool = machine("shop", "", "mp-0-x7k2p");
    (pool["kind"], pool["status"]) = (json!("MachinePool"), json!({"nodeRefs": [{"name": "n2"}]}));
    pool["metadata"]["labels"] =
        json!({"cluster.x-k8s.io/cluster-name": "shop", "topology.cluster.x-k8s.io/pool-name": "mp-0"});
    cluster.api.create(pool);
    until_pools(&cluster, "lab/md-0 0/1, lab/md-1 0/1, lab/mp-0 0/1");
}

fn a_hosted_clusters_pools_follow_its_node_pool_labels_and_outlast_their_nodes() {
    let cluster = KubeCluster::build(2, "");
    cluster.api.kubectl("label node n1 hypershift.openshift.io/nodePool=blue", "");
    cluster.api.kubectl("label node n2 hypershift.openshift.io/nodePool=green", "");
    cluster.ok(&format!(
        "cluster add lab --hypershift --kubeconfig {}",
        cluster.api.kubeconfig("admin").display()
    ));
    until_pools(&cluster, "lab/blue 0/1, lab/green 0/1");
    cluster.ok("pool set lab/green --max-unavailable 3");
    cluster.add();
    cluster.api.kubectl("label node n2 hypershift.openshift.io/nodePool=blue --overwrite", "");
    until_pools(&cluster, "lab/blue 0/2, lab/green 0/0");
    assert_eq!(cluster.json("pool list")[2]["max_unavailable"], "3");
}
