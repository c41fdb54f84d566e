//! These tests check which limit running pods get, and what Sluice reports about them.

use serde_json::json;
use sluice_test_kit::lab::ask_agent;
use sluice_test_kit::pods::PodCluster;
use sluice_test_kit::prelude::*;
use sluice_test_kit::rootfs::AGENT;
use sluice_test_kit::systemd::NSPAWN;

use crate::{change, reloads};

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        a_pod_at_its_limit_forks_on_and_nothing_restarts,
        new_pods_are_corrected_until_the_kubelet_has_the_limit,
        lower_ceilings_are_named,
    ]
}

fn metrics(cluster: &PodCluster) -> String {
    ask_agent(&cluster.node.path("/run/sluice/agent.sock"), "GET /metrics")
}

fn a_pod_at_its_limit_forks_on_and_nothing_restarts() {
    let cluster = PodCluster::start();
    let kubelet = cluster.kubelet();
    let pods = [("db", "burstable"), ("web", "besteffort"), ("du", "")]
        .map(|(name, qos)| kubelet.add_pod(name, qos, 4096));
    cluster.run_in(&pods[0], 4200, "infinity");
    pods[0].until_using(4096);
    until("a refused fork is counted", || !metrics(&cluster).contains("sluice_pod_forks_refused 0\n"));
    assert_says(&metrics(&cluster), "sluice_pods_near_pids_limit 1\n");
    assert_says(&cluster.node.run("sluice status"), "shop/db (4096 PIDs");
    let untouched = || {
        cluster.node.run("systemctl show -p MainPID kubelet 'run-*.service' | sort; stat -c %z /etc/kubernetes/kubelet.conf")
    };
    let before = untouched();

    assert_says(&cluster.ok("kubeletconfig create --cluster lab --pod-pids-limit 8192 --dry-run"), "4096");
    assert_eq!(cluster.json("kubeletconfig list"), json!([]));
    cluster.ok(&change("create", "--pod-pids-limit 8192"));
    assert_eq!(pods.each_ref().map(|pod| pod.limit()), [Some(8192); 3]);
    pods[0].until_using(4200);
    assert_eq!(reloads(&cluster), "0");
    cluster.node.run("systemctl daemon-reload");
    assert_eq!(pods[0].limit(), Some(8192));
    assert_eq!(untouched(), before);
    for line in ["limit 8192", "limit_loaded 4096", "limit_overridden 1"] {
        assert_says(&metrics(&cluster), &format!("sluice_pod_pids_{line}\n"));
    }

    cluster.refuses(&change("edit", "--pod-pids-limit 4100"), "shop/db (4200)");
    cluster.refuses(&change("delete", ""), "shop/db (4200)");
    assert_eq!(cluster.json("kubeletconfig list")[0]["pod_pids_limit"], 8192);
    cluster.ok(&change("delete", "--force"));
    assert_eq!(pods.each_ref().map(|pod| pod.limit()), [Some(4096); 3]);
    pods[0].until_using(4200);
    assert_eq!(untouched(), before);
    assert_eq!(cluster.node.run("find /run/systemd/system -name '*sluice*'"), "");
    assert_eq!(reloads(&cluster), "1");

    // systemd still has the deleted limit in the unit, so the agent goes on correcting pods.
    cluster.node.run("systemctl restart kubelet");
    kubelet.add_pod("late", "", 8192).until_limit(4096);
}

fn new_pods_are_corrected_until_the_kubelet_has_the_limit() {
    let cluster = PodCluster::start();
    let kubelet = cluster.kubelet();
    // Not even the slices above the pods exist yet.
    cluster.ok(&change("create", "--pod-pids-limit 8192"));
    let first = kubelet.add_pod("first", "burstable", 4096);
    first.until_limit(8192);
    cluster.node.run(&format!("systemctl stop {}", first.slice));
    kubelet.add_pod("first", "burstable", 4096).until_limit(8192);

    cluster.node.run("systemctl mask --runtime sluice-agent.service; systemctl stop sluice-agent.socket sluice-agent.service");
    let missed = kubelet.add_pod("missed", "", 4096);
    missed.until_limit(4096);
    cluster.node.run(&format!("systemctl unmask --runtime {AGENT}; systemctl start {AGENT}"));
    missed.until_limit(8192);

    cluster.node.run("systemctl restart kubelet");
    until("the kubelet has the limit", || metrics(&cluster).contains("limit_loaded 8192"));

    // After the config is deleted, the running kubelet still gives new pods the deleted limit.
    cluster.until_status("connected");
    cluster.ok(&change("delete", ""));
    kubelet.add_pod("late", "besteffort", 8192).until_limit(4096);
    cluster.node.run("systemctl daemon-reload; systemctl restart kubelet");
    until("the agent has let go", || {
        cluster.node.run("cat /var/lib/sluice/journal.json").matches("swept").count() == 0
    });
    assert_says(&metrics(&cluster), "limit_loaded 4096");
}

fn lower_ceilings_are_named() {
    let cluster = PodCluster::start();
    let pod = cluster.kubelet().add_pod("db", "burstable", 4096);
    cluster.run_in(&pod, 2, "2000");
    pod.until_using(2);
    cluster.node.write(
        "/etc/crio/crio.conf.d/01-ctrcfg-pidsLimit",
        "[crio.runtime]\npids_limit = 1024\n",
        0o644,
    );
    cluster.ok(&change("create", "--pod-pids-limit 8192"));
    cluster.node.run("systemctl set-property --runtime kubepods.slice TasksMax=6000");
    let described = cluster.ok("kubeletconfig describe --cluster lab");
    let checks = cluster.exits(1, "doctor --cluster lab --only pids", &[]);
    assert_says(&checks, "PASS  pids.cgroups");
    for (source, ceiling) in
        [("container scope", 2000), ("CRI-O pids_limit", 1024), ("node allocatable", 6000)]
    {
        assert_says(&described, &format!("{source} {ceiling}"));
        assert_says(&checks, &format!("the {source} of {ceiling}"));
        assert_says(&metrics(&cluster), &format!("lower_ceiling{{source=\"{source}\"}} {ceiling}\n"));
    }

    cluster.node.run("cd /sys/fs/cgroup; [ -e cgroup.controllers ] || cd pids; mkdir kubepods");
    cluster.refuses(&change("edit", "--pod-pids-limit 9000"), "the cgroupfs driver");
}
