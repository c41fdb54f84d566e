//! These tests change only the machine MTU, which needs no operator.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;
use sluice_test_kit::cluster::{assert_no_loss, link_mtu, route_mtu};
use sluice_test_kit::lab::{Lab, Mtus, exec};
use sluice_test_kit::ovn::{LARGE, SMALL};
use sluice_test_kit::prelude::*;

use crate::cluster::{OvnCluster, PROGRAMS};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS;
        from_9000_to_9100_loses_nothing_leaves_ovnkube_alone_and_then_shows_drift,
        a_daemon_that_is_down_or_a_stack_that_is_not_supported_is_refused_by_name,
        the_clamp_holds_and_is_mended_while_the_switchs_database_is_away,
        another_owner_is_refused_until_it_agrees_or_is_overridden,
        the_dry_run_names_outages_windows_and_what_keeps_its_mtu,
    ]
}

const TO_9100: &str = "mtu set --cluster lab --machine 9100 --yes --wait";

fn from_9000_to_9100_loses_nothing_leaves_ovnkube_alone_and_then_shows_drift() {
    let cluster = OvnCluster::start(3, LARGE);
    let traffic = cluster.traffic();
    cluster.ok(&format!("{TO_9100} --overlay 8900"));
    assert_no_loss(traffic);
    cluster.assert_at(Mtus { machine: 9100, ..LARGE });
    assert_eq!(cluster.ovnkube_log(0).len(), 1);

    let socket = cluster.socket(&cluster.nodes[1]);
    let status = || cluster.on_node(1).ok(&format!("status --socket {}", socket.display()));
    let metrics =
        || exec(&cluster.hub, &format!("curl -s --unix-socket {} http://agent/metrics", socket.display()));
    assert!(!status().contains("drift") && metrics().contains("sluice_mtu_drifted 0"));
    cluster.vsctl(1, "set interface br-ex mtu_request=9000");
    assert!(status().contains("br-ex at 9000, not 9100") && metrics().contains("sluice_mtu_drifted 1"));
    cluster.ok("mtu unset --cluster lab");
    until("the agent has let the MTU go", || !status().contains("drift"));
}

fn a_daemon_that_is_down_or_a_stack_that_is_not_supported_is_refused_by_name() {
    let cluster = OvnCluster::start(2, LARGE);
    cluster.exits(2, &SMALL.command(), &["network operator", "sluice cluster add lab"]);
    cluster.exits(2, "mtu set --cluster lab --machine 8999 --yes", &["overlay MTU 8900 does not fit"]);
    cluster.vsctl(1, "set interface to1 options:psk=x");
    cluster.exits(2, "mtu set --cluster lab --machine 9045 --yes", &["n2", "146 bytes"]);

    cluster.vsctl(1, "add-port br-ex far -- set interface far type=gre options:remote_ip=192.0.2.77");
    cluster.exits(2, TO_9100, &["n2", "br-ex has the gre port far"]);
    cluster.vsctl(1, "del-port far");

    cluster.write(1, "etc/systemd/system/multi-user.target.wants/NetworkManager.service", "");
    cluster.exits(2, TO_9100, &["n2", "cannot reach NetworkManager"]);
    fs::remove_dir_all(cluster.root(1).join("etc")).unwrap();

    // Open vSwitch carries all of the node's traffic, so the test hides its files instead of stopping it.
    let run = cluster.root(1).join("run/openvswitch");
    fs::rename(run.join("ovs-vswitchd.pid"), run.join("hidden")).unwrap();
    cluster.exits(2, TO_9100, &["n2", "ovs-vswitchd is not running"]);
    fs::remove_file(run.join("db.sock")).unwrap();
    cluster.exits(2, TO_9100, &["n2", "ovsdb-server does not answer"]);
    assert_eq!(cluster.json("rollout list"), json!([]));
    assert_eq!(link_mtu(cluster.host(0), "br-ex"), 9000);
}

fn the_clamp_holds_and_is_mended_while_the_switchs_database_is_away() {
    let mut cluster = OvnCluster::start(2, LARGE);
    let traffic = cluster.traffic();
    cluster.ok("mtu set --cluster lab --machine 9100 --yes --pause-before b");
    until("n1 has resized", || link_mtu(cluster.host(0), "br-ex") == 9100);
    cluster.until_it_waits_for("paused");

    let run = cluster.root(0).join("run/openvswitch");
    fs::rename(run.join("db.sock"), run.join("hidden")).unwrap();
    cluster.nodes[0].agent = None;
    exec(cluster.host(0), "ip rule del ipproto udp dport 6081");
    cluster.start_agent(0).unwrap();
    until("the tunnel is exempt again", || {
        route_mtu(cluster.host(0), "192.0.2.2 ipproto udp dport 6081").is_none()
    });
    exec(cluster.host(0), "ip route add 203.0.113.0/24 via 192.0.2.7");
    until("a new route is copied", || {
        exec(cluster.host(0), "ip route get 203.0.113.9").contains("192.0.2.7")
    });
    assert_eq!(["192.0.2.2", "203.0.113.9"].map(|to| route_mtu(cluster.host(0), to)), [Some(9000); 2]);

    fs::rename(run.join("hidden"), run.join("db.sock")).unwrap();
    cluster.ok("pool resume b");
    cluster.until_ended("succeeded");
    cluster.assert_at(Mtus { machine: 9100, ..LARGE });
    assert_no_loss(traffic);
}

fn another_owner_is_refused_until_it_agrees_or_is_overridden() {
    let mut cluster = OvnCluster::build(2, LARGE);
    let (unit, config) = ("etc/systemd/system/jumbo.service", "etc/machine-config-daemon/currentconfig");
    let own = |cluster: &OvnCluster, mtu: u32| {
        cluster.write(0, unit, &format!("[Service]\nType=oneshot\nExecStart=ip link set eth0 mtu {mtu}\n"));
        cluster.write(
            0,
            config,
            &json!({"spec": {"config": {"systemd": {"units": [{"name": "jumbo.service"}]}}}}).to_string(),
        );
    };
    own(&cluster, 9000);
    cluster.write(1, "proc/cmdline", "quiet ip=eth0:dhcp:9000\n");
    Lab::start(&mut cluster).unwrap();
    cluster.exits(
        2,
        TO_9100,
        &["n1", "eth0 belongs to a MachineConfig's /etc/systemd/system/jumbo.service", "9000 to 9100"],
    );
    own(&cluster, 9100);
    cluster.exits(2, TO_9100, &["n2", "the kernel argument ip=eth0:dhcp:9000", "--force"]);
    cluster.exits(0, &format!("{TO_9100} --force"), &["warning: on node lab/n2"]);
    cluster.ok("mtu set --cluster lab --machine 9200 --yes --wait --force");

    // The kernel argument sets the old MTU at the next boot, and `early-boot` then puts the new one back.
    cluster.nodes[1].agent = None;
    cluster.vsctl(1, "set interface br-ex mtu_request=9000 -- set interface eth0 mtu_request=9000");
    cluster.on_node(1).ok(&format!("early-boot --config {}/n2/agent.toml", cluster.dir.display()));
    cluster.assert_at(Mtus { machine: 9200, ..LARGE });
}

fn the_dry_run_names_outages_windows_and_what_keeps_its_mtu() {
    let cluster = OvnCluster::start(2, Mtus { machine: 9126, ..LARGE });
    for (node, driver) in [(0, "ice"), (1, "rare")] {
        cluster.write(node, "sys/class/net/eth0/device/vendor", "");
        symlink(
            format!("../../drivers/{driver}"),
            cluster.root(node).join("sys/class/net/eth0/device/driver"),
        )
        .unwrap();
    }
    let guest = &cluster.nodes[0].pods[0].host.namespace;
    ["ip link add net1 up type veth peer net2", "ip link set net2 up"]
        .iter()
        .for_each(|line| drop(exec(guest, line)));
    cluster.ok("pool set b --window 00:00-23:59");
    let plan = cluster.ok("mtu set --cluster lab --machine 9100 --dry-run");
    for words in [
        "on lab/n1: driver ice resets its NIC. The node is off the network",
        "on lab/n2: driver rare is not known to keep its link up",
        "cannot be drained",
        "pods on a secondary network: 1",
        "Reboots of each node: 0",
        "00:00-23:59",
    ] {
        assert_says(&plan, words);
    }
    cluster.ok("pool set b --no-windows");

    cluster.ok("mtu set --cluster lab --machine 9100 --yes --pause-before b");
    cluster.until_it_waits_for("paused");
    assert_eq!(route_mtu(cluster.host(1), "192.0.2.1"), Some(9100));
    cluster.ok("rollout abort 1");
    cluster.ok("pool resume b");
    cluster.until_ended("aborted");
    cluster.assert_at(Mtus { machine: 9126, ..LARGE });
}
