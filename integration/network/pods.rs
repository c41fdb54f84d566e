//! These tests do to pods what real container runtimes do: they hide their network namespaces, and run hooks.

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;
use sluice_test_kit::cluster::{Cluster, link_mtu, route_mtu};
use sluice_test_kit::lab::{LARGE, Lab, Process, SMALL, exec, run_container_hook};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["ip", "unshare", "curl"];
        pods_that_only_crios_mount_namespace_holds_are_resized,
        a_pod_that_could_not_be_found_is_clamped_when_its_first_process_starts,
        a_new_container_is_held_until_its_pod_is_clamped_and_only_briefly_by_a_dead_agent,
    ]
}

fn unpin(cluster: &Cluster, pod: usize) {
    exec(&cluster.hub, &format!("umount --lazy {}/netns/n1-pod{pod}", cluster.dir.display()));
}

fn pods_that_only_crios_mount_namespace_holds_are_resized() {
    let cluster = Cluster::start(2, SMALL);
    let (crio, ready) = (cluster.dir.join("crio"), cluster.dir.join("ready"));
    symlink("/bin/sleep", &crio).unwrap();
    // A new mount namespace starts with copies of the pods' mounts, which then go from the agent's.
    let mut command = Lab::command(cluster.host(0), "unshare").unwrap();
    command.args(["--mount", "sh", "-c", r#"touch "$1" && exec "$0" infinity"#]).args([&crio, &ready]);
    let _crio = Process(command.spawn().unwrap());
    until("CRI-O has its namespace", || fs::exists(&ready).unwrap());
    (0..2).for_each(|pod| unpin(&cluster, pod));

    cluster.ok(&format!("{} --wait", LARGE.command()));
    cluster.ends("succeeded", LARGE);
}

fn a_pod_that_could_not_be_found_is_clamped_when_its_first_process_starts() {
    let mut cluster = Cluster::start(3, LARGE);
    cluster.run_up_to(SMALL, "resize");
    cluster.nodes[0].agent = None;
    let pod = cluster.new_pod(&cluster.nodes[0], 2, LARGE.overlay).unwrap();
    unpin(&cluster, 2);
    // The agent mends the host's clamp in the same pass as it looks for the pod.
    exec(cluster.host(0), "ip rule del lookup 7443");
    cluster.start_agent(0).unwrap();
    until("the agent has made a pass", || route_mtu(cluster.host(0), "192.0.2.2") == Some(1500));
    cluster.wait_until_online().unwrap();
    assert_eq!(route_mtu(&pod.host.namespace, "198.18.2.2"), None);

    let _first =
        Process(Lab::command(&pod.host.namespace, "sleep").unwrap().arg("infinity").spawn().unwrap());
    until("the pod is clamped", || {
        route_mtu(&pod.host.namespace, "198.18.2.2") == Some(SMALL.overlay.into())
    });
    cluster.nodes[0].pods.push(pod);
    cluster.resume_all();
    cluster.ends("succeeded", SMALL);
}

fn a_new_container_is_held_until_its_pod_is_clamped_and_only_briefly_by_a_dead_agent() {
    let cluster = Cluster::start(3, LARGE);
    let (node, mut numbers) = (&cluster.nodes[0], 2..);
    assert!(!run_container_hook(&cluster, node));
    let mut start_pod = || {
        let pod = cluster.new_pod(node, numbers.next().unwrap(), LARGE.overlay).unwrap();
        assert!(run_container_hook(&cluster, node));
        pod.host.namespace
    };
    cluster.run_up_to(SMALL, "resize");
    for _ in 0..10 {
        assert_eq!(route_mtu(&start_pod(), "198.18.2.2"), Some(SMALL.overlay.into()));
    }
    cluster.resume_all();
    cluster.ends("succeeded", SMALL);
    assert_eq!(link_mtu(&start_pod(), "eth0"), u64::from(SMALL.overlay));

    cluster.signal(0, Signal::SIGSTOP);
    assert_eq!(link_mtu(&start_pod(), "eth0"), u64::from(LARGE.overlay));
    cluster.signal(0, Signal::SIGCONT);
}
