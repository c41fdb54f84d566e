//! This scenario makes both changes on a node that is set up as the telco RAN profile sets one up.

use sluice_test_kit::overlay_guest::{Endpoint, Flows};
use sluice_test_kit::ovn::{LARGE, SMALL};
use sluice_test_kit::prelude::*;
use sluice_test_kit::ran::RanNode;

pub fn all() -> Vec<Test> {
    tests![&["qemu-system-x86_64", "mkfs.ext4", "python3", "kube-apiserver", "crds/"]; both_changes_work_and_restart_no_pod]
}

fn flows() -> Flows {
    let on = |ipv4: &str, ipv6: &str| {
        [2, 3].map(|host| {
            Endpoint::new(&format!("/run/pod{host}"), &format!("{ipv4}.{host}"), &format!("{ipv6}::{host}"))
        })
    };
    let [default, follows, own] =
        [on("198.18.1", "fd00:1:1"), on("10.1.0", "fd00:10:1"), on("10.2.0", "fd00:10:2")];
    let host = Endpoint::new("/proc/1/ns/net", "203.0.113.1", "2001:db8:1::1");
    Flows::default()
        .between(&default[0], &default[1])
        .between(&follows[0], &follows[1])
        .between(&own[0], &own[1])
        .there_and_back(&default[0], &Endpoint::outside())
        .there_and_back(&host, &Endpoint::new("/run/netns/outside", "192.168.7.1", "fd00:7::1"))
}

fn both_changes_work_and_restart_no_pod() {
    let node = RanNode::start();
    let guest = &node.guest;
    [2, 3].into_iter().for_each(|host| node.add_pod(host));
    guest.run("! grep cni- /proc/1/mountinfo");
    let processes = || {
        guest.run("cat /sys/fs/cgroup/kubepods.slice/*/*/*/cgroup.procs; systemctl show -p MainPID kubelet")
    };
    let before = processes();
    let checks = guest.run("sluice doctor --only mtu,pids");
    assert_says(&checks, "the clamp reaches every routing table");

    for to in [LARGE, SMALL] {
        guest
            .under_traffic(&flows(), LARGE.machine, || guest.change_through_the_operator(&node.lab, to, "/"));
        assert_eq!(guest.mtus("eth1 br-ex"), [to.machine; 2]);
        assert_eq!(guest.mtus("veth0 net1-2 net2-2"), [to.overlay, to.overlay, 1300]);
        let inside = guest.run("nsenter --net=/run/pod3 ip -j link | jq -c '[.[1:][].mtu]'");
        assert_eq!(inside, format!("[{0},{0},1300]", to.overlay));
        guest.run("! (ip rule; ip -6 rule) | grep 7443 && ip rule | grep 'lookup 100'");
        node.operators.assert_settled(to.overlay, &[]);
    }

    let limits = || guest.run("cat /sys/fs/cgroup/kubepods.slice/*/*-pod*/pids.max | sort -u");
    node.ok("kubeletconfig create --cluster lab --pod-pids-limit 8192 --yes --wait");
    assert_eq!((limits(), processes()), ("8192".into(), before));
    guest.run("systemctl daemon-reload; systemctl stop sluice-agent.socket sluice-agent.service; systemctl restart kubelet");
    node.add_pod(4);
    assert_eq!(limits(), "8192");
    assert_eq!(node.operators.logged("rebooted"), [""; 0]);
}
