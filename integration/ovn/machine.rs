//! Changes of the machine MTU alone, which need no operator.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;
use sluice_demo::lab::{Lab, Mtus};

use crate::cluster::{SLUICE, assert_no_loss, exec, link_mtu, route_mtu, until};
use crate::harness::Test;
use crate::site::{LARGE, PROGRAMS, SMALL, Site};
use crate::tests;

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
    let site = Site::start(3, LARGE);
    let traffic = site.traffic();
    site.ok(&format!("{TO_9100} --overlay 8900"));
    assert_no_loss(traffic);
    site.assert_at(Mtus { machine: 9100, ..LARGE });
    assert_eq!(site.ovnkube_log(0).len(), 1);

    let socket = site.socket(&site.nodes[1]);
    let status = || site.ok(&format!("status --socket {}", socket.display()));
    let metrics =
        || exec(&site.hub, &format!("curl -s --unix-socket {} http://agent/metrics", socket.display()));
    assert!(!status().contains("drift") && metrics().contains("sluice_mtu_drifted 0"));
    site.vsctl(1, "set interface br-ex mtu_request=9000");
    assert!(status().contains("br-ex at 9000, not 9100") && metrics().contains("sluice_mtu_drifted 1"));
    site.ok("mtu unset --cluster lab");
    until("the agent has let the MTU go", || !status().contains("drift"));
}

fn a_daemon_that_is_down_or_a_stack_that_is_not_supported_is_refused_by_name() {
    let site = Site::start(2, LARGE);
    site.exits(2, &SMALL.command(), &["network operator", "sluice cluster add lab"]);
    site.exits(2, "mtu set --cluster lab --machine 8999 --yes", &["overlay MTU 8900 does not fit"]);
    site.vsctl(1, "set interface to1 options:psk=x");
    site.exits(2, "mtu set --cluster lab --machine 9045 --yes", &["n2", "146 bytes"]);

    site.vsctl(1, "add-port br-ex far -- set interface far type=gre options:remote_ip=192.0.2.77");
    site.exits(2, TO_9100, &["n2", "br-ex has the gre port far"]);
    site.vsctl(1, "del-port far");

    site.write(1, "etc/systemd/system/multi-user.target.wants/NetworkManager.service", "");
    site.exits(2, TO_9100, &["n2", "cannot reach NetworkManager"]);
    fs::remove_dir_all(site.root(1).join("etc")).unwrap();

    // The switch is on the node's only way out, so it is hidden and not stopped.
    let run = site.root(1).join("run/openvswitch");
    fs::rename(run.join("ovs-vswitchd.pid"), run.join("hidden")).unwrap();
    site.exits(2, TO_9100, &["n2", "ovs-vswitchd is not running"]);
    fs::remove_file(run.join("db.sock")).unwrap();
    site.exits(2, TO_9100, &["n2", "ovsdb-server does not answer"]);
    assert_eq!(site.json("rollout list"), json!([]));
    assert_eq!(link_mtu(site.host(0), "br-ex"), 9000);
}

fn the_clamp_holds_and_is_mended_while_the_switchs_database_is_away() {
    let mut site = Site::start(2, LARGE);
    let traffic = site.traffic();
    site.ok("mtu set --cluster lab --machine 9100 --yes --pause-before b");
    until("n1 has resized", || link_mtu(site.host(0), "br-ex") == 9100);
    site.until_it_waits_for("paused");

    let run = site.root(0).join("run/openvswitch");
    fs::rename(run.join("db.sock"), run.join("hidden")).unwrap();
    site.nodes[0].agent = None;
    exec(site.host(0), "ip rule del ipproto udp dport 6081");
    site.start_agent(0).unwrap();
    until("the tunnel is exempt again", || {
        route_mtu(site.host(0), "192.0.2.2 ipproto udp dport 6081").is_none()
    });
    exec(site.host(0), "ip route add 203.0.113.0/24 via 192.0.2.7");
    until("a new route is copied", || exec(site.host(0), "ip route get 203.0.113.9").contains("192.0.2.7"));
    assert_eq!(["192.0.2.2", "203.0.113.9"].map(|to| route_mtu(site.host(0), to)), [Some(9000); 2]);

    fs::rename(run.join("hidden"), run.join("db.sock")).unwrap();
    site.ok("pool resume b");
    site.until_ended("succeeded");
    site.assert_at(Mtus { machine: 9100, ..LARGE });
    assert_no_loss(traffic);
}

fn another_owner_is_refused_until_it_agrees_or_is_overridden() {
    let mut site = Site::wire(2, LARGE);
    let (unit, config) = ("etc/systemd/system/jumbo.service", "etc/machine-config-daemon/currentconfig");
    let own = |site: &Site, mtu: u32| {
        site.write(0, unit, &format!("[Service]\nType=oneshot\nExecStart=ip link set eth0 mtu {mtu}\n"));
        site.write(
            0,
            config,
            &json!({"spec": {"config": {"systemd": {"units": [{"name": "jumbo.service"}]}}}}).to_string(),
        );
    };
    own(&site, 9000);
    site.write(1, "proc/cmdline", "quiet ip=eth0:dhcp:9000\n");
    Lab::start(&mut site).unwrap();
    site.exits(
        2,
        TO_9100,
        &["n1", "eth0 belongs to a MachineConfig's /etc/systemd/system/jumbo.service", "9000 to 9100"],
    );
    own(&site, 9100);
    site.exits(2, TO_9100, &["n2", "the kernel argument ip=eth0:dhcp:9000", "--force"]);
    site.exits(0, &format!("{TO_9100} --force"), &["warning: on node lab/n2"]);
    site.ok("mtu set --cluster lab --machine 9200 --yes --wait --force");

    // The owner has its way at the next boot, and the early step then puts the size back.
    site.nodes[1].agent = None;
    site.vsctl(1, "set interface br-ex mtu_request=9000 -- set interface eth0 mtu_request=9000");
    exec(site.host(1), &format!("{} early-boot --config {}/n2/agent.toml", SLUICE, site.dir.display()));
    site.assert_at(Mtus { machine: 9200, ..LARGE });
}

fn the_dry_run_names_outages_windows_and_what_keeps_its_mtu() {
    let site = Site::start(2, Mtus { machine: 9126, ..LARGE });
    for (node, driver) in [(0, "ice"), (1, "rare")] {
        site.write(node, "sys/class/net/eth0/device/vendor", "");
        symlink(format!("../../drivers/{driver}"), site.root(node).join("sys/class/net/eth0/device/driver"))
            .unwrap();
    }
    let guest = &site.nodes[0].pods[0].host.namespace;
    ["ip link add net1 up type veth peer net2", "ip link set net2 up"]
        .iter()
        .for_each(|line| drop(exec(guest, line)));
    site.ok("pool set b --window 00:00-23:59");
    let plan = site.ok("mtu set --cluster lab --machine 9100 --dry-run");
    for words in [
        "on lab/n1: driver ice resets its NIC. The node is off the network",
        "on lab/n2: driver rare is not known to keep its link up",
        "cannot be drained",
        "pods on a secondary network: 1",
        "Reboots of each node: 0",
        "00:00-23:59",
    ] {
        assert!(plan.contains(words), "expected {words:?} in:\n{plan}");
    }
    site.ok("pool set b --no-windows");

    site.ok("mtu set --cluster lab --machine 9100 --yes --pause-before b");
    site.until_it_waits_for("paused");
    assert_eq!(route_mtu(site.host(1), "192.0.2.1"), Some(9100));
    site.ok("rollout abort 1");
    site.ok("pool resume b");
    site.until_ended("aborted");
    site.assert_at(Mtus { machine: 9126, ..LARGE });
}
