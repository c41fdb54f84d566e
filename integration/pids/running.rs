//! What running pods get, and what is reported of them.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::json;

use crate::harness::Test;
use crate::pods::PodSite;
use crate::site::{NSPAWN, assert_says, until};
use crate::tree::AGENT;
use crate::{change, tests};

pub fn all() -> Vec<Test> {
    tests![NSPAWN;
        a_pod_at_its_limit_forks_on_and_nothing_restarts,
        new_pods_are_corrected_until_the_kubelet_has_the_limit,
        lower_ceilings_are_named,
    ]
}

fn metrics(site: &PodSite) -> String {
    let (mut socket, mut text) =
        (UnixStream::connect(site.node.path("/run/sluice/agent.sock")).unwrap(), String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    socket.read_to_string(&mut text).unwrap();
    text
}

fn a_pod_at_its_limit_forks_on_and_nothing_restarts() {
    let site = PodSite::start();
    let kubelet = site.kubelet();
    let pods = [("db", "burstable"), ("web", "besteffort"), ("du", "")]
        .map(|(name, qos)| kubelet.add_pod(name, qos, 4096));
    site.run_in(&pods[0], 4200, "infinity");
    pods[0].until_using(4096);
    until("a refused fork is counted", || !metrics(&site).contains("sluice_pod_forks_refused 0\n"));
    assert_says(&metrics(&site), "sluice_pods_near_pids_limit 1\n");
    assert_says(&site.node.run("sluice status"), "shop/db (4096 PIDs");
    let untouched = || {
        site.node.run("systemctl show -p MainPID kubelet 'run-*.service' | sort; stat -c %z /etc/kubernetes/kubelet.conf")
    };
    let before = untouched();

    assert_says(&site.sluice("kubeletconfig create --cluster lab --pod-pids-limit 8192 --dry-run"), "4096");
    assert_eq!(site.json("kubeletconfig list"), json!([]));
    site.sluice(&change("create", "--pod-pids-limit 8192"));
    assert_eq!(pods.each_ref().map(|pod| pod.limit()), [Some(8192); 3]);
    pods[0].until_using(4200);
    site.node.run("systemctl daemon-reload");
    assert_eq!(pods[0].limit(), Some(8192));
    assert_eq!(untouched(), before);
    for line in ["limit 8192", "limit_loaded 4096", "limit_overridden 1"] {
        assert_says(&metrics(&site), &format!("sluice_pod_pids_{line}\n"));
    }

    site.refuses(&change("edit", "--pod-pids-limit 4100"), "shop/db (4200)");
    site.refuses(&change("delete", ""), "shop/db (4200)");
    assert_eq!(site.json("kubeletconfig list")[0]["pod_pids_limit"], 8192);
    site.sluice(&change("delete", "--force"));
    assert_eq!(pods.each_ref().map(|pod| pod.limit()), [Some(4096); 3]);
    pods[0].until_using(4200);
    assert_eq!(untouched(), before);
    assert_eq!(site.node.run("find /run/systemd/system -name '*sluice*'"), "");
}

fn new_pods_are_corrected_until_the_kubelet_has_the_limit() {
    let site = PodSite::start();
    let kubelet = site.kubelet();
    // Not even the slices above the pods exist yet.
    site.sluice(&change("create", "--pod-pids-limit 8192"));
    let first = kubelet.add_pod("first", "burstable", 4096);
    first.until_limit(8192);
    site.node.run(&format!("systemctl stop {}", first.slice));
    kubelet.add_pod("first", "burstable", 4096).until_limit(8192);

    site.node.run("systemctl mask --runtime sluice-agent.service; systemctl stop sluice-agent.socket sluice-agent.service");
    let missed = kubelet.add_pod("missed", "", 4096);
    missed.until_limit(4096);
    site.node.run(&format!("systemctl unmask --runtime {AGENT}; systemctl start {AGENT}"));
    missed.until_limit(8192);

    site.node.run("systemctl restart kubelet");
    until("the kubelet has the limit", || metrics(&site).contains("limit_loaded 8192"));

    // After a delete it is the kubelet that has the wrong value.
    site.until_status("connected");
    site.sluice(&change("delete", ""));
    kubelet.add_pod("late", "besteffort", 8192).until_limit(4096);
    site.node.run("systemctl restart kubelet");
    until("the agent has let go", || {
        site.node.run("cat /var/lib/sluice/journal.json").matches("swept").count() == 0
    });
    assert_says(&metrics(&site), "limit_loaded 4096");
}

fn lower_ceilings_are_named() {
    let site = PodSite::start();
    let pod = site.kubelet().add_pod("db", "burstable", 4096);
    site.run_in(&pod, 2, "2000");
    pod.until_using(2);
    site.node.write(
        "/etc/crio/crio.conf.d/01-ctrcfg-pidsLimit",
        "[crio.runtime]\npids_limit = 1024\n",
        0o644,
    );
    site.sluice(&change("create", "--pod-pids-limit 8192"));
    site.node.run("systemctl set-property --runtime kubepods.slice TasksMax=6000");
    let described = site.sluice("kubeletconfig describe --cluster lab");
    for (source, ceiling) in
        [("container scope", 2000), ("CRI-O pids_limit", 1024), ("node allocatable", 6000)]
    {
        assert_says(&described, &format!("{source} {ceiling}"));
        assert_says(&metrics(&site), &format!("lower_ceiling{{source=\"{source}\"}} {ceiling}\n"));
    }
}
