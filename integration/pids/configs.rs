//! These tests check which kubelet config covers a node, and which configs are refused.

use serde_json::json;
use sluice_test_kit::pods::PodCluster;
use sluice_test_kit::prelude::*;
use sluice_test_kit::systemd::NSPAWN;

use crate::change;

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        a_node_gets_its_pools_config_or_else_its_clusters,
        a_control_plane_node_is_changed_only_through_its_pool,
        a_bad_limit_is_refused_and_changes_nothing,
    ]
}

fn a_node_gets_its_pools_config_or_else_its_clusters() {
    let mut cluster = PodCluster::prepare();
    cluster.ok(&change("create", "--name all --pod-pids-limit 5000"));
    cluster.node.boot();
    let pod = cluster.kubelet().add_pod("db", "burstable", 4096);
    cluster.approve();
    pod.until_limit(5000);

    cluster.ok("pool set db --selector workload=db");
    cluster.ok(&change("create", "--pools db --pod-pids-limit 6000"));
    cluster.refuses(
        &change("create", "--name again --pools db --pod-pids-limit 7000"),
        "already has the config",
    );
    cluster.refuses(&change("edit", "--pod-pids-limit 7000"), "--name");
    assert_eq!(pod.limit(), Some(5000));
    cluster.ok("node label lab/n1 workload=db");
    pod.until_limit(6000);
    cluster.refuses("pool delete db", "kubeletconfig delete --cluster lab --name pool-db");

    cluster.ok(&change("edit", "--name all --pod-pids-limit 5500"));
    assert_eq!(pod.limit(), Some(6000));
    cluster.ok(&change("delete", "--name pool-db"));
    assert_eq!(pod.limit(), Some(5500));

    cluster.node.run("systemctl stop sluice-agent.socket sluice-agent.service");
    cluster.ok(&change("delete", "--name all"));
    cluster.node.run("systemctl start sluice-agent.service");
    pod.until_limit(4096);
}

fn a_control_plane_node_is_changed_only_through_its_pool() {
    let mut cluster = PodCluster::start();
    let pod = cluster.kubelet().add_pod("etcd", "burstable", 4096);
    cluster.ok("node label lab/n1 node-role.kubernetes.io/worker=");
    cluster.refuses(&change("create", "--pod-pids-limit 8192 --reboot --dry-run"), "cannot be drained");
    cluster.ok("node label lab/n1 node-role.kubernetes.io/master=");
    cluster.ok(&change("create", "--pod-pids-limit 8192"));
    assert_eq!(cluster.json("kubeletconfig describe --cluster lab")["nodes"], json!([]));
    assert_eq!((cluster.json("rollout list"), pod.limit()), (json!([]), Some(4096)));

    cluster.ok("pool set sno --selector pool=a");
    cluster.ok(&change("edit", "--pools sno"));
    assert_eq!(pod.limit(), Some(8192));
    cluster.lab.issue_tokens().unwrap();
    cluster.lab.start_agent(1).unwrap();
    cluster.lab.wait_until_online().unwrap();
    cluster.refuses(&change("edit", "--reboot --dry-run"), "cannot be drained");
    cluster.ok("node label lab/n2 node-role.kubernetes.io/master=");
    cluster.ok(&change("edit", "--all-workers"));
    assert_eq!(pod.limit(), Some(4096));
}

fn a_bad_limit_is_refused_and_changes_nothing() {
    let cluster = PodCluster::start();
    let pod = cluster.kubelet().add_pod("db", "", 4096);
    cluster.node.run("systemctl set-property --runtime kubepods.slice TasksMax=30000");
    for (flags, words) in [
        ("--pod-pids-limit 4095", "out of range"),
        ("--pod-pids-limit 16385", "--allow-high-limit"),
        ("--pod-pids-limit 3694304 --allow-high-limit", "out of range"),
        ("--pod-pids-limit 8k", "whole number"),
        ("--pod-pids-limit 30001 --allow-high-limit --force", "the 30000 that node lab/n1 can allocate"),
        ("--pod-pids-limit 8192 --pools typo", "typo"),
        ("", "--pod-pids-limit"),
    ] {
        cluster.refuses(&change("create", flags), words);
    }
    cluster.refuses(&change("edit", "--pod-pids-limit 8192"), "has no kubelet config");
    cluster.refuses("kubeletconfig create --cluster lab --pod-pids-limit 8192 --reboot", "--yes");
    assert_eq!([cluster.json("kubeletconfig list"), cluster.json("rollout list")], [json!([]), json!([])]);
    assert_eq!(pod.limit(), Some(4096));

    cluster.ok(&change("create", "--pod-pids-limit 30000 --allow-high-limit"));
    assert_eq!(pod.limit(), Some(30_000));
}
