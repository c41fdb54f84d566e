//! Which config covers a node, and which configs are refused.

use serde_json::json;

use crate::harness::Test;
use crate::pods::PodSite;
use crate::site::NSPAWN;
use crate::{change, tests};

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        a_node_gets_its_pools_config_or_else_its_clusters,
        a_control_plane_node_is_changed_only_through_its_pool,
        a_bad_limit_is_refused_and_changes_nothing,
    ]
}

fn a_node_gets_its_pools_config_or_else_its_clusters() {
    let mut site = PodSite::new();
    site.sluice(&change("create", "--name all --pod-pids-limit 5000"));
    site.node.boot();
    let pod = site.kubelet().add_pod("db", "burstable", 4096);
    site.approve();
    pod.until_limit(5000);

    site.sluice("pool set db --selector workload=db");
    site.sluice(&change("create", "--pools db --pod-pids-limit 6000"));
    site.refuses(
        &change("create", "--name again --pools db --pod-pids-limit 7000"),
        "already has the config",
    );
    site.refuses(&change("edit", "--pod-pids-limit 7000"), "--name");
    assert_eq!(pod.limit(), Some(5000));
    site.sluice("node label lab/n1 workload=db");
    pod.until_limit(6000);
    site.refuses("pool delete db", "kubeletconfig delete --cluster lab --name pool-db");

    site.sluice(&change("edit", "--name all --pod-pids-limit 5500"));
    assert_eq!(pod.limit(), Some(6000));
    site.sluice(&change("delete", "--name pool-db"));
    assert_eq!(pod.limit(), Some(5500));

    site.node.run("systemctl stop sluice-agent.socket sluice-agent.service");
    site.sluice(&change("delete", "--name all"));
    site.node.run("systemctl start sluice-agent.service");
    pod.until_limit(4096);
}

fn a_control_plane_node_is_changed_only_through_its_pool() {
    let mut site = PodSite::start();
    let pod = site.kubelet().add_pod("etcd", "burstable", 4096);
    site.sluice("node label lab/n1 node-role.kubernetes.io/worker=");
    site.refuses(&change("create", "--pod-pids-limit 8192 --reboot --dry-run"), "cannot be drained");
    site.sluice("node label lab/n1 node-role.kubernetes.io/master=");
    site.sluice(&change("create", "--pod-pids-limit 8192"));
    assert_eq!(site.json("kubeletconfig describe --cluster lab")["nodes"], json!([]));
    assert_eq!((site.json("rollout list"), pod.limit()), (json!([]), Some(4096)));

    site.sluice("pool set sno --selector pool=a");
    site.sluice(&change("edit", "--pools sno"));
    assert_eq!(pod.limit(), Some(8192));
    site.lab.issue_tokens().unwrap();
    site.lab.start_agent(1).unwrap();
    site.lab.wait_until_online().unwrap();
    site.refuses(&change("edit", "--reboot --dry-run"), "cannot be drained");
    site.sluice("node label lab/n2 node-role.kubernetes.io/master=");
    site.sluice(&change("edit", "--all-workers"));
    assert_eq!(pod.limit(), Some(4096));
}

fn a_bad_limit_is_refused_and_changes_nothing() {
    let site = PodSite::start();
    let pod = site.kubelet().add_pod("db", "", 4096);
    site.node.run("systemctl set-property --runtime kubepods.slice TasksMax=30000");
    for (flags, words) in [
        ("--pod-pids-limit 4095", "out of range"),
        ("--pod-pids-limit 16385", "--allow-high-limit"),
        ("--pod-pids-limit 3694304 --allow-high-limit", "out of range"),
        ("--pod-pids-limit 8k", "whole number"),
        ("--pod-pids-limit 30001 --allow-high-limit --force", "the 30000 that node lab/n1 can allocate"),
        ("--pod-pids-limit 8192 --pools typo", "typo"),
        ("", "--pod-pids-limit"),
    ] {
        site.refuses(&change("create", flags), words);
    }
    site.refuses(&change("edit", "--pod-pids-limit 8192"), "has no kubelet config");
    site.refuses("kubeletconfig create --cluster lab --pod-pids-limit 8192 --reboot", "--yes");
    assert_eq!([site.json("kubeletconfig list"), site.json("rollout list")], [json!([]), json!([])]);
    assert_eq!(pod.limit(), Some(4096));

    site.sluice(&change("create", "--pod-pids-limit 30000 --allow-high-limit"));
    assert_eq!(pod.limit(), Some(30_000));
}
