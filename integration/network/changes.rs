//! These tests change the MTU of a healthy cluster, and of one with a bad switch port.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use sluice_test_kit::cluster::{Cluster, PHASES, assert_no_loss, assert_unclamped, link_mtu, route_mtu};
use sluice_test_kit::lab::{LARGE, Mtus, SMALL, SWITCH_MTU, ask_agent, exec};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["ip"];
        up_and_down_lose_nothing_and_leave_nothing,
        the_operators_real_cases_lose_nothing,
        the_two_networks_can_move_apart_or_alone,
        a_dry_run_shows_the_plan_and_the_present_mtu_is_no_change,
        a_paused_pool_holds_the_rollout_and_nothing_is_lost_meanwhile,
        a_bad_port_is_named_and_undone_before_later_pools_are_touched,
        a_bad_port_on_a_lone_first_node_is_caught_too,
        abort_is_loss_free_from_every_phase,
        pods_born_and_deleted_mid_change_are_followed,
        pods_on_other_bridges_and_second_interfaces_are_left_alone,
        a_node_that_joins_later_is_brought_to_the_setting,
        a_skipped_node_catches_up_when_it_returns,
        the_status_socket_serves_metrics_and_changes_nothing,
    ]
}

fn change_without_loss(cluster: &Cluster, command: &str, to: Mtus) {
    let traffic = cluster.traffic();
    cluster.ok(&format!("{command} --wait"));
    cluster.ends("succeeded", to);
    assert_no_loss(traffic);
}

fn up_and_down_lose_nothing_and_leave_nothing() {
    let cluster = Cluster::start(6, SMALL);
    change_without_loss(&cluster, &LARGE.command(), LARGE);
    let traffic = cluster.traffic().stop().unwrap();
    assert_eq!((traffic.largest, traffic.lost), (9000, 0));
    change_without_loss(&cluster, &format!("{} --pools c,a,b", SMALL.command()), SMALL);
}

fn the_operators_real_cases_lose_nothing() {
    let cluster = Cluster::start(3, Mtus { machine: 9000, overlay: 8900 });
    change_without_loss(
        &cluster,
        "mtu set --cluster lab --machine 9100 --yes",
        Mtus { machine: 9100, overlay: 8900 },
    );
    let cluster = Cluster::start(3, Mtus { machine: 9126, overlay: 9026 });
    let to = Mtus { machine: 9100, overlay: 8900 };
    change_without_loss(&cluster, &to.command(), to);
}

fn the_two_networks_can_move_apart_or_alone() {
    let cluster = Cluster::start(3, Mtus { machine: 9000, overlay: 1450 });
    for to in [Mtus { machine: 4000, overlay: 3000 }, Mtus { machine: 6000, overlay: 2000 }] {
        change_without_loss(&cluster, &to.command(), to);
    }
    change_without_loss(
        &cluster,
        "mtu set --cluster lab --overlay 5950 --yes",
        Mtus { machine: 6000, overlay: 5950 },
    );
}

fn a_dry_run_shows_the_plan_and_the_present_mtu_is_no_change() {
    let cluster = Cluster::start(3, SMALL);
    let plan = cluster.json("mtu set --cluster lab --machine 9000 --pools b,c,a --dry-run");
    assert_eq!(plan["pools"], json!(["b", "c", "a"]));
    assert!(
        plan["phases"].as_array().unwrap().iter().map(|phase| phase["name"].as_str().unwrap()).eq(PHASES)
    );
    let nic = json!({"pool": "b", "node": "n2", "interface": "eth0", "layer": "nic", "old_mtu": 1500, "new_mtu": 9000});
    assert_eq!(plan["interfaces"][0], nic);
    assert_eq!(plan["interfaces"][1]["new_mtu"], 1450);

    assert!(
        cluster.ok("mtu set --cluster lab --machine 1500 --overlay 1450 --wait").contains("nothing to do")
    );
    assert_eq!(cluster.json("rollout list"), json!([]));
    cluster.assert_clean(SMALL);

    // The plan rests on what nodes have now, and not on their last report.
    cluster.change_naively(LARGE, Default::default()).unwrap();
    assert!(cluster.ok(&LARGE.command()).contains("nothing to do"));
}

fn a_paused_pool_holds_the_rollout_and_nothing_is_lost_meanwhile() {
    let cluster = Cluster::start(3, LARGE);
    let traffic = cluster.traffic();
    cluster.ok(&format!("{} --pause-before b,c", SMALL.command()));
    until("pool b is paused", || cluster.ok("rollout show 1").contains("sluice pool resume b"));
    assert_eq!([0, 1, 2].map(|node| link_mtu(cluster.host(node), "eth0")), [1500, 9000, 9000]);
    cluster.ok("pool resume b");
    until("pool c is paused", || cluster.ok("rollout show 1").contains("sluice pool resume c"));
    cluster.ok("pool pause c --reason CHG-7");
    assert_eq!([0, 1, 2].map(|node| link_mtu(cluster.host(node), "eth0")), [1500, 1500, 9000]);
    let shown = cluster.ok("rollout show 1");
    assert!(shown.contains("paused by admin: CHG-7") && shown.contains("sluice pool resume c"), "{shown}");
    cluster.resume_all();
    cluster.ok("rollout watch 1");
    assert_no_loss(traffic);
    cluster.ends("succeeded", SMALL);
}

fn a_bad_port_is_named_and_undone_before_later_pools_are_touched() {
    let cluster = Cluster::start(6, SMALL);
    cluster.set_switch_port(&cluster.nodes[1], 4000).unwrap();
    let traffic = cluster.traffic();
    cluster.exits(
        1,
        &format!("{} --wait", LARGE.command()),
        &["rolled back", "n2", "192.0.2.2", "largest size that passed is 400"],
    );
    assert_no_loss(traffic);
    cluster.ends("rolled_back", SMALL);
    assert!(cluster.log("n1").contains("\"resize\"") && !cluster.log("n3").contains("\"resize\""));
}

fn a_bad_port_on_a_lone_first_node_is_caught_too() {
    let cluster = Cluster::start(3, SMALL);
    cluster.set_switch_port(&cluster.nodes[0], 1500).unwrap();
    cluster.exits(1, "mtu set --cluster lab --machine 9000 --yes --wait", &["n1", "does not carry 9000"]);
    cluster.ends("rolled_back", SMALL);
    cluster.set_switch_port(&cluster.nodes[0], SWITCH_MTU).unwrap();
    change_without_loss(&cluster, &LARGE.command(), LARGE);
}

fn abort_is_loss_free_from_every_phase() {
    for (from, to) in [(SMALL, LARGE), (LARGE, SMALL)] {
        let cluster = Cluster::start(3, from);
        let traffic = cluster.traffic();
        for phase in PHASES {
            cluster.run_up_to(to, phase);
            cluster.enter(phase);
            cluster.abort();
            cluster.resume_all();
            cluster.ends("aborted", from);
        }
        assert_no_loss(traffic);
    }
}

fn pods_born_and_deleted_mid_change_are_followed() {
    let mut cluster = Cluster::start(3, LARGE);
    cluster.begin(SMALL);
    for (number, phase) in (10..).zip(PHASES) {
        cluster.enter(phase);
        let pod = cluster.new_pod(&cluster.nodes[0], number, LARGE.overlay).unwrap();
        let namespace = &pod.host.namespace;
        if phase != "check" && phase != "release" {
            until("the new pod is clamped", || {
                ["198.18.2.2", "fd00:1:1::2"].iter().all(|to| route_mtu(namespace, to) == Some(1450))
            });
        }
        if phase != "check" && phase != "clamp" {
            until("the new pod is resized", || link_mtu(namespace, "eth0") == 1450);
        }
        cluster.nodes[0].pods.push(pod);

        // A container runtime may just drop a pod's namespace, and the agent must not keep it alive.
        let deleted = cluster.nodes[0].pods.remove(0);
        let port = deleted.port.clone();
        let pin = cluster.dir.join("netns").join(format!("n1-{}", port.replace("veth", "pod")));
        nix::mount::umount2(&pin, nix::mount::MntFlags::MNT_DETACH).unwrap();
        drop(deleted);
        until("the pod's veth is gone", || !exec(cluster.host(0), "ip link").contains(&format!("{port}@")));
        cluster.leave(phase);
    }
    cluster.ends("succeeded", SMALL);
}

fn pods_on_other_bridges_and_second_interfaces_are_left_alone() {
    let cluster = Cluster::start(3, SMALL);
    let (host, pod) = (cluster.host(0), &cluster.nodes[0].pods[0].host.namespace);
    let other_pod = cluster.new_pod(&cluster.nodes[0], 9, 1300).unwrap();
    for line in [
        "link add podman0 up type bridge",
        "addr add 10.88.0.1/16 dev podman0",
        "link set veth9 master podman0",
    ] {
        exec(host, &format!("ip {line}"));
    }
    for line in [
        "link add net1 up mtu 2000 type veth peer net2",
        "link set net2 up",
        "addr add 203.0.113.1/24 dev net1",
    ] {
        exec(pod, &format!("ip {line}"));
    }
    cluster.run_up_to(LARGE, "resize");
    assert_unclamped(&other_pod.host.namespace);
    assert!(exec(pod, "ip route get 203.0.113.9").contains("dev net1"));
    assert_eq!(route_mtu(pod, "203.0.113.9"), None);
    cluster.resume_all();
    cluster.ends("succeeded", LARGE);
    assert_eq!(
        [link_mtu(&other_pod.host.namespace, "eth0"), link_mtu(host, "veth9"), link_mtu(pod, "net1")],
        [1300, 1300, 2000]
    );
}

fn a_node_that_joins_later_is_brought_to_the_setting() {
    let mut cluster = Cluster::start(3, SMALL);
    cluster.ok(&format!("{} --wait", LARGE.command()));
    cluster.add_node("b", 2, SMALL).unwrap();
    cluster.start_agent(3).unwrap();
    until("a second rollout starts", || cluster.latest()["id"] == 2);
    assert_eq!(cluster.ends("succeeded", LARGE)["pools"][0]["nodes"], 1);

    // A late node that cannot take the MTU gets one try, and is then reported.
    cluster.add_node("b", 0, SMALL).unwrap();
    cluster.set_switch_port(&cluster.nodes[4], 1500).unwrap();
    cluster.start_agent(4).unwrap();
    until("its rollout is undone", || cluster.latest()["state"] == "rolled_back");
    cluster.ok(&format!("{} --dry-run", LARGE.command()));
    assert_eq!(cluster.latest()["id"], 3);
    assert!(cluster.ok("node show n5").contains("not at its cluster's MTU"));
    assert_eq!(cluster.json("mtu list")[0]["mtu"], json!({"machine": 9000, "overlay": 8950}));
    cluster.ok("mtu unset --cluster lab");
    assert_eq!(cluster.json("node show n5")["problems"], json!([]));
}

fn a_skipped_node_catches_up_when_it_returns() {
    let mut cluster = Cluster::start(6, SMALL);
    cluster.nodes[2].agent = None;
    cluster.exits(0, &format!("{} --skip n3 --wait", LARGE.command()), &["n3 is skipped", "may be lost"]);
    assert_eq!(link_mtu(cluster.host(2), "eth0"), 1500);
    cluster.start_agent(2).unwrap();
    until("a second rollout starts", || cluster.latest()["id"] == 2);
    cluster.ends("succeeded", LARGE);
}

fn the_status_socket_serves_metrics_and_changes_nothing() {
    let cluster = Cluster::start(1, SMALL);
    let socket = cluster.socket(&cluster.nodes[0]);
    let ask = |request: &str| ask_agent(&socket, request);
    let metrics = ask("GET /metrics");
    assert!(metrics.contains("sluice_interface_mtu_bytes{interface=\"vx0\"} 1450"), "{metrics}");
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..25).for_each(|_| assert!(ask("GET /v1/status").contains("\"problem\":null"))));
        }
    });
    assert!(ask("POST /v1/status").starts_with("HTTP/1.1 405"));
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o660);
    assert_eq!(cluster.status(0)["network"]["pods"], json!([{"mtu": 1450, "count": 2}]));
}
