//! These tests cover hosts and links that are no part of the change.

use std::net::{TcpListener, TcpStream};

use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::{LARGE, SMALL, exec, within};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["ip", "ss"]; outside_hosts_are_probed_and_waited_for_and_a_sibling_keeps_its_size]
}

/// The fourth node has no agent, and plays a storage server.
fn outside_hosts_are_probed_and_waited_for_and_a_sibling_keeps_its_size() {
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

    let _server = within(&storage, || TcpListener::bind("192.0.2.4:3260").unwrap());
    let _client = within(cluster.host(0), || TcpStream::connect("192.0.2.4:3260").unwrap());
    cluster.ok(&format!("{} --wait --connection-wait 1s", SMALL.command()));
    let shown = cluster.ok("rollout show 3");
    assert!(shown.contains("192.0.2.4:3260 (from the host)"), "{shown}");
    cluster.ends("succeeded", SMALL);
}
