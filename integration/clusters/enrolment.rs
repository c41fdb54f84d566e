//! These tests enrol agents through their Nodes or from an inventory, and check the cluster credentials that enrolment
//! needs.

use std::fs;

use serde_json::json;
use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::{LARGE, SMALL};
use sluice_test_kit::prelude::*;

use crate::cluster::{KubeCluster, PROGRAMS};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        only_the_key_that_a_nodes_own_kubelet_has_published_is_enrolled,
        a_stale_token_does_not_keep_a_node_from_enrolling,
        bad_credentials_are_named_and_never_replace_good_ones,
        an_inventory_enrols_and_groups_all_of_its_nodes_or_none,
    ]
}

fn only_the_key_that_a_nodes_own_kubelet_has_published_is_enrolled() {
    let mut cluster = KubeCluster::build(3, "");
    cluster.start_with_kubelet(0);
    cluster.until_connection_problem(0, "cluster \"lab\" has not been added");
    cluster.add();
    cluster.until_shown("node show lab/n1", "online");

    // The second machine calls itself n2, but has the kubelet credentials of n3.
    cluster.write_kubelet_credentials(1, "n3");
    cluster.start_agent(1).unwrap();
    cluster.until_connection_problem(1, "is not allowed to modify node \"n2\"");
    let forged = format!("sha256:{}", "ab".repeat(32));
    cluster.api.patch("node n2", json!({"metadata": {"annotations": {"sluice/key-fingerprint": forged}}}));
    cluster.until_connection_problem(1, "no Node called n2 carries this key");
    assert_eq!(cluster.json("node show lab/n2")["state"], "pending");
    cluster.exits(2, &LARGE.command(), &["have no agent: n2, n3", "sluice machineconfig"]);

    // Rotated credentials are picked up with no restart.
    cluster.write_kubelet_credentials(1, "n2");
    cluster.until_shown("node show lab/n2", "online");
    assert_eq!(cluster.json("node show n2")["fingerprint"], cluster.status(1)["fingerprint"]);
    assert_eq!(cluster.json("cluster list")[0]["without_agent"], json!(["n3"]));

    // An enrolled name stays bound to its key, whatever its Node says later.
    let key = cluster.json("node show n1")["fingerprint"].take();
    cluster.nodes[0].agent = None;
    fs::remove_file(cluster.dir.join("n1/state/identity.json")).unwrap();
    cluster.start_agent(0).unwrap();
    cluster.until_connection_problem(0, "already enrolled with another key");
    assert_eq!(cluster.json("node show lab/n1")["fingerprint"], key);
}

fn a_stale_token_does_not_keep_a_node_from_enrolling() {
    let mut cluster = KubeCluster::build(1, "");
    cluster.add();
    fs::write(cluster.token_file("a"), "stale").unwrap();
    cluster.start_with_kubelet(0);
    cluster.until_shown("node list", "online");
}

fn bad_credentials_are_named_and_never_replace_good_ones() {
    let cluster = KubeCluster::build(1, "");
    cluster.add();
    let good = fs::read_to_string(cluster.api.kubeconfig("admin")).unwrap();
    let with_user = |user| {
        let mut config: serde_json::Value = serde_json::from_str(&good).unwrap();
        config["users"][0]["user"] = user;
        config.to_string()
    };
    let nobody = cluster.api.write_user("nobody", "nobody", "nobodies", &cluster.dir.join("nobody.pem"));
    let plugin = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "true"}});
    for (text, says) in [
        (with_user(json!({"token": "expired"})), "wrong or have expired"),
        (with_user(plugin), "plugin"),
        (fs::read_to_string(nobody).unwrap(), "is forbidden"),
        (good.replace(":6443", ":6444"), "refused"),
        ("client-key-data: [hush".into(), "not a kubeconfig"),
    ] {
        fs::write(cluster.dir.join("bad"), text).unwrap();
        cluster.exits(
            2,
            &format!("cluster add lab --kubeconfig {}", cluster.dir.join("bad").display()),
            &[says],
        );
        assert_eq!(cluster.json("cluster list")[0]["connected"], true);
    }

    let account = |verb: &str| {
        let role = if verb == "create" { "--clusterrole cluster-admin --user colleague" } else { "" };
        cluster.api.kubectl(&format!("{verb} clusterrolebinding colleague {role}"), "");
    };
    account("create");
    let colleague =
        cluster.api.write_user("colleague", "colleague", "people", &cluster.dir.join("colleague.pem"));
    cluster.ok(&format!("cluster add lab --kubeconfig {}", colleague.display()));
    account("delete");
    cluster.until_shown("cluster list", "is forbidden");
    cluster.add();
    cluster.until_shown("cluster list", "connected");
    assert!(!cluster.ok("cluster list -o json").contains("client-key"));
}

fn an_inventory_enrols_and_groups_all_of_its_nodes_or_none() {
    let mut cluster = Cluster::build(1, SMALL, "");
    cluster.start_coordinator().unwrap();
    cluster.ok("pool set east --selector region=east");
    cluster.start_agent(0).unwrap();
    cluster.until_connection_problem(0, "waiting for approval");

    let row = |at: usize| format!("sno-{at},sno,{at:064x},region=west\n");
    let key = cluster.status(0)["fingerprint"].take();
    let own = format!("lab,n1,{},region=east\n", key.as_str().unwrap());
    let inventory =
        format!("cluster,node,fingerprint,labels\n{own}{}", String::from_iter((1..=3500).map(row)));
    let (path, approve) =
        (cluster.dir.join("all.csv"), format!("node approve -f {}/all.csv", cluster.dir.display()));
    fs::write(&path, inventory.clone() + &row(7)).unwrap();
    cluster.exits(2, &approve, &["sno-7/sno", "twice"]);
    assert_eq!(cluster.json("node list").as_array().unwrap().len(), 1);

    fs::write(&path, inventory).unwrap();
    assert_eq!(cluster.json(&approve), json!({"enrolled": 1, "approved": 3500, "already_enrolled": 0}));
    until("the node is online", || cluster.json("node show lab/n1")["state"] == "online");
    assert_eq!(cluster.json("node show lab/n1")["pool"], "east");
    assert_eq!(cluster.json(&approve)["already_enrolled"], 1);
    assert_eq!(cluster.json("node list").as_array().unwrap().len(), 3501);
}
