//! These tests cover hosts and links that are no part of the change.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};

use sluice_test_kit::cluster::{Cluster, route_mtu};
use sluice_test_kit::lab::{Host, LARGE, SMALL, exec, within};
use sluice_test_kit::prelude::*;
use sluice_test_kit::wait::TIMEOUT;

pub fn all() -> Vec<Test> {
    tests![&["ip", "ss", "nft"]; outside_hosts_are_probed_and_a_sibling_keeps_its_size,
    connections_from_outside_hosts_go_on_after_a_decrease,
    a_host_that_ignores_icmp_halts_a_decrease_until_its_connection_closes]
}

/// The fourth node has no agent, and plays a storage server.
fn outside_hosts_are_probed_and_a_sibling_keeps_its_size() {
    let mut cluster = Cluster::build(4, SMALL, "");
    let storage = cluster.nodes.pop().unwrap().host.namespace;
    cluster.start().unwrap();
    let up = format!("{} --wait --probe 192.0.2.4", LARGE.command());
    cluster.exits(1, &up, &["to 192.0.2.4", "does not carry 9000 bytes"]);
    cluster.ends("rolled_back", SMALL);
    exec(&storage, "ip link set eth0 mtu 9000");
    cluster.ok(&up);

    exec(cluster.host(1), "ip link add san0 link eth0 mtu 4000 up type macvlan");
    cluster.exits(2, &SMALL.command(), &["san0 on node lab/n2 needs MTU 4000", "--machine 4000 or more"]);
    exec(cluster.host(1), "ip link set san0 mtu 1500");
    cluster.ok(&format!("{} --wait", SMALL.command()));
    cluster.ends("succeeded", SMALL);
}

struct Upload {
    client: TcpStream,
    server: TcpStream,
}

impl Upload {
    fn open(from: &File, to: &File, address: IpAddr) -> Self {
        let listener = within(to, || TcpListener::bind((address, 0)).unwrap());
        let client = within(from, || TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let mut upload = Self { client, server: listener.accept().unwrap().0 };
        upload.server.set_read_timeout(Some(TIMEOUT)).unwrap();
        upload.send();
        upload
    }

    fn send(&mut self) {
        self.client.write_all(&[0; 30_000]).unwrap();
        self.server.read_exact(&mut [0; 30_000]).expect("the connection has stalled");
    }
}

/// Starts two nodes, and returns a third that has no agent. The switch drops what a node's link is too small for.
fn with_outside_host() -> (Cluster, File) {
    let mut cluster = Cluster::build(3, LARGE, "");
    let outside = cluster.nodes.pop().unwrap().host.namespace;
    exec(&outside, "ip link delete vx0");
    for (subnet, node) in [("198.18.1.0/24", "192.0.2.1"), ("fd00:1:1::/64", "2001:db8::1")] {
        exec(&outside, &format!("ip route add {subnet} via {node}"));
    }
    exec(cluster.host(1), "ip address add 192.0.2.200/32 dev eth0");
    cluster.start().unwrap();
    (cluster, outside)
}

fn connections_from_outside_hosts_go_on_after_a_decrease() {
    let (mut cluster, outside) = with_outside_host();
    let servers = [&cluster.nodes[0].host, &cluster.nodes[0].pods[0].host];
    let open = |host: &Host| host.addresses.map(|address| Upload::open(&outside, &host.namespace, address));
    let mut uploads = Vec::from_iter(servers.into_iter().flat_map(open));
    // Another node's VIP is not outside, and a pod's second link is no part of the change.
    let pod = &cluster.nodes[0].pods[0].host.namespace;
    let vip = Upload::open(pod, cluster.host(1), [192, 0, 2, 200].into());
    let (far, pin) = (&cluster.nodes[1].pods[1].host.namespace, cluster.dir.join("netns/n2-pod1"));
    exec(pod, &format!("ip link add net1 mtu 9000 up type veth peer net1 mtu 9000 netns {}", pin.display()));
    exec(far, "ip link set net1 up");
    exec(pod, "ip address add 10.1.0.1/24 dev net1");
    exec(far, "ip address add 10.1.0.2/24 dev net1");
    let storage = Upload::open(far, pod, [10, 1, 0, 1].into());
    cluster.ok(&format!("{} --wait", SMALL.command()));
    assert_says(&cluster.ok("rollout show 1"), "were told the new size");
    uploads.iter_mut().for_each(Upload::send);
    assert_eq!([route_mtu(cluster.host(1), "198.18.1.2"), route_mtu(far, "10.1.0.1")], [None; 2]);
    assert!(!cluster.ok("rollout show 1").contains("192.0.2.200"));
    drop((vip, storage));

    // The host forgets what it was told, and an agent that has restarted tells it again.
    cluster.nodes[0].agent = None;
    ["-4", "-6"].iter().for_each(|family| drop(exec(&outside, &format!("ip {family} route flush cache"))));
    assert_eq!(route_mtu(&outside, "192.0.2.1"), None);
    cluster.start_agent(0).unwrap();
    uploads.iter_mut().for_each(Upload::send);
    cluster.ends("succeeded", SMALL);
}

fn a_host_that_ignores_icmp_halts_a_decrease_until_its_connection_closes() {
    let (cluster, outside) = with_outside_host();
    let rule = "add table ip f ; add chain ip f c { type filter hook input priority 0 ; } ; \
        add rule ip f c icmp type destination-unreachable drop";
    exec(&outside, &format!("nft {rule}"));
    let mut upload = Upload::open(&outside, cluster.host(0), cluster.nodes[0].host.addresses[0]);
    let down = format!("{} --wait --connection-wait 1s", SMALL.command());
    cluster.exits(1, &down, &["halted", "would stall", "192.0.2.3:", "--force"]);
    upload.send();
    drop(upload);
    cluster.ok("rollout retry 1");
    cluster.ends("succeeded", SMALL);
}
