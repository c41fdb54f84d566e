//! These tests inject crashes, partitions and dead nodes. Each rollout must finish or be undone, and leave nothing
//! behind.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use sluice_test_kit::cluster::{Cluster, PHASES, assert_no_loss, link_mtu, route_mtu};
use sluice_test_kit::lab::{LARGE, Lab, SMALL, Scratch, Traffic, exec};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    let mut tests = tests![&["ip"];
        an_agent_killed_in_every_phase_resumes,
        a_coordinator_killed_in_every_phase_resumes,
        both_killed_in_every_phase_of_an_undo_resume,
        a_partition_in_every_phase_only_delays,
        a_node_that_loses_the_coordinator_after_resizing_puts_its_links_back,
        an_acknowledged_node_keeps_its_links_however_long_the_coordinator_is_away,
        a_node_that_restarts_with_its_boot_mtu_returns_to_the_phase_it_was_in,
        a_dead_node_is_replaced_mid_change,
        a_node_skipped_while_clamped_is_released_when_it_returns,
        a_peer_that_is_down_during_a_pause_undoes_nothing,
        a_link_that_drifts_in_the_last_pools_soak_halts_the_rollout,
        control_traffic_survives_an_mtu_black_hole,
        a_full_disk_refuses_the_change_and_loses_nothing,
    ];
    tests.extend(tests![&["ip", "nft"]; blocked_echo_stops_the_change_before_it_begins]);
    tests
}

/// Waits until the node's journal holds the step. It never sleeps, since a step takes only milliseconds.
fn until_journalled(cluster: &Cluster, node: &str, step: &str) {
    let (path, started) = (cluster.dir.join(node).join("state/journal.json"), Instant::now());
    let is_taken = |text: String| {
        let taken = &serde_json::from_str::<serde_json::Value>(&text).unwrap()["step"]["order"]["step"];
        taken == step || (step == "resize" && taken == "probe pool")
    };
    while !std::fs::read_to_string(&path).is_ok_and(is_taken) {
        assert!(started.elapsed() < Duration::from_secs(90), "{node} never took step {step}");
        std::thread::yield_now();
    }
}

/// Runs an MTU change, and calls `fault` as n1 takes its order in each phase.
fn inject_in_every_phase(mut fault: impl FnMut(&mut Cluster)) {
    let mut cluster = Cluster::start(3, SMALL);
    let traffic = cluster.traffic();
    for to in [LARGE, SMALL] {
        cluster.begin(to);
        for phase in PHASES {
            cluster.ok("pool pause c");
            let mut resume =
                cluster.sluice("pool resume a").unwrap().stdout(std::process::Stdio::null()).spawn().unwrap();
            until_journalled(&cluster, "n1", phase);
            fault(&mut cluster);
            resume.wait().unwrap();
            cluster.until_finished(1, phase);
            cluster.leave(phase);
        }
        cluster.ends("succeeded", to);
    }
    assert_no_loss(traffic);
}

fn restart_agent(cluster: &mut Cluster) {
    cluster.nodes[0].agent = None;
    cluster.start_agent(0).unwrap();
}

fn restart_coordinator(cluster: &mut Cluster) {
    cluster.coordinator = None;
    cluster.start_coordinator().unwrap();
}

/// Cuts (`add`) or mends (`del`) the path between n1 and the coordinator. Nodes still reach each other.
fn partition(cluster: &Cluster, verb: &str) {
    exec(&cluster.hub, &format!("ip route {verb} blackhole 192.0.2.1"));
}

/// Counts the packets for which the coordinator's host has found no route.
fn dropped(cluster: &Cluster) -> u64 {
    let counters = exec(&cluster.hub, "nstat -asz IpOutNoRoutes");
    counters.split_whitespace().find_map(|word| word.parse().ok()).unwrap()
}

fn an_agent_killed_in_every_phase_resumes() {
    inject_in_every_phase(restart_agent);
}

fn a_coordinator_killed_in_every_phase_resumes() {
    inject_in_every_phase(restart_coordinator);
}

fn a_partition_in_every_phase_only_delays() {
    inject_in_every_phase(|cluster| {
        let before = dropped(cluster);
        partition(cluster, "add");
        // The step may be over already, so a new label makes sure that the coordinator sends something to n1.
        cluster.ok("node label n1 cut=off");
        until("a packet and its retransmissions are lost", || dropped(cluster) >= before + 3);
        partition(cluster, "del");
    });
}

fn both_killed_in_every_phase_of_an_undo_resume() {
    let mut cluster = Cluster::start(3, SMALL);
    let traffic = cluster.traffic();
    cluster.run_up_to(LARGE, "release");
    cluster.enter("release");
    cluster.ok("pool pause a");
    cluster.abort();
    for (at, step) in ["clamp", "restore", "release"].into_iter().enumerate() {
        cluster.ok("pool pause b");
        cluster.ok("pool resume a");
        until_journalled(&cluster, "n1", step);
        restart_agent(&mut cluster);
        restart_coordinator(&mut cluster);
        until("pool a has finished", || cluster.latest()["pools"][0]["finished"][at] == 1);
        ["pool pause a", "pool resume b", "pool resume c"]
            .iter()
            .for_each(|command| drop(cluster.ok(command)));
        until("pool b has finished", || cluster.latest()["pools"][1]["finished"][at] == 1);
    }
    cluster.ends("aborted", SMALL);
    assert_no_loss(traffic);
}

/// Returns a cluster whose n1 is stopped with its order to resize unread in its socket, or `None` if its poll ended
/// first.
fn frozen_with_an_order() -> Option<(Cluster, Traffic)> {
    const MORE_THAN_AN_EMPTY_REPLY: u32 = 350;
    let cluster = Cluster::start_with(3, SMALL, "revert_after = \"3s\"");
    let traffic = cluster.traffic();
    cluster.run_up_to(LARGE, "resize");
    cluster.signal(0, Signal::SIGSTOP);
    cluster.resume_all();
    until("n1 is ordered", || cluster.json("node show n1")["step"] == "resize");
    let sockets = exec(cluster.host(0), "ss -Htn state established dport 7443");
    let mut unread = sockets.lines().filter_map(|line| line.split_whitespace().next()?.parse::<u32>().ok());
    unread.any(|bytes| bytes >= MORE_THAN_AN_EMPTY_REPLY).then_some((cluster, traffic))
}

fn a_node_that_loses_the_coordinator_after_resizing_puts_its_links_back() {
    let (cluster, traffic) = (0..4).find_map(|_| frozen_with_an_order()).expect("the order reached n1");
    partition(&cluster, "add");
    cluster.signal(0, Signal::SIGCONT);

    until("n1 has resized", || link_mtu(cluster.host(0), "eth0") == 9000);
    until("n1 has put its links back", || cluster.status(0)["last_step"]["state"] == "rejected");
    assert_eq!(link_mtu(cluster.host(0), "eth0"), 1500);
    assert_eq!(route_mtu(cluster.host(0), "192.0.2.2"), Some(1500), "it stays clamped");
    assert_eq!(cluster.latest()["phase"], "resize");
    cluster.exits(2, "rollout skip 1 n1", &["may still undo"]);

    partition(&cluster, "del");
    assert!(
        cluster.ends("rolled_back", SMALL)["undo"]["reason"]
            .as_str()
            .unwrap()
            .contains("lost the coordinator")
    );
    assert_no_loss(traffic);
}

fn an_acknowledged_node_keeps_its_links_however_long_the_coordinator_is_away() {
    let mut cluster = Cluster::start_with(3, SMALL, "revert_after = \"5s\"");
    cluster.run_up_to(LARGE, "resize");
    cluster.enter("resize");
    cluster.coordinator = None;
    restart_agent(&mut cluster);
    // A timer that was still set would fire within five seconds of the agent's start.
    let fires_by = Instant::now() + Duration::from_secs(6);
    until("the agent has outlived any timer", || {
        let step = &cluster.status(0)["last_step"];
        assert!(step.is_null() || step["state"] == "done", "{step}");
        !step.is_null() && Instant::now() > fires_by
    });
    assert_eq!([0, 1].map(|node| link_mtu(cluster.host(node), "eth0")), [9000, 9000]);
    cluster.start_coordinator().unwrap();
    cluster.resume_all();
    cluster.ends("succeeded", LARGE);
}

fn a_node_that_restarts_with_its_boot_mtu_returns_to_the_phase_it_was_in() {
    let mut cluster = Cluster::start(3, SMALL);
    cluster.run_up_to(LARGE, "probe");
    (cluster.coordinator, cluster.nodes[0].agent) = (None, None);
    for line in
        ["rule del lookup 7443", "route flush table 7443", "link set vx0 mtu 1450", "link set eth0 mtu 1500"]
    {
        exec(cluster.host(0), &format!("ip {line}"));
    }
    cluster.start_agent(0).unwrap();
    until("n1 is as it was", || {
        link_mtu(cluster.host(0), "vx0") == 8950 && route_mtu(cluster.host(0), "192.0.2.2") == Some(1500)
    });
    cluster.start_coordinator().unwrap();
    cluster.resume_all();
    cluster.ends("succeeded", LARGE);
}

fn a_dead_node_is_replaced_mid_change() {
    let mut cluster = Cluster::start_with(3, SMALL, "offline_after = \"2s\"");
    cluster.run_up_to(LARGE, "resize");
    let dead = cluster.nodes.remove(1);
    exec(&dead.host.namespace, "ip link set eth0 down");
    drop(dead);
    cluster.resume_all();
    until("status names the dead node", || cluster.ok("rollout show 1").contains("not connected: lab/n2"));

    cluster.add_node("b", 2, SMALL).unwrap();
    std::fs::create_dir_all(cluster.dir.join("n4/agent.toml.d")).unwrap();
    std::fs::write(cluster.dir.join("n4/agent.toml.d/name.toml"), "node = \"n2\"").unwrap();
    cluster.start_agent(2).unwrap();
    until("the replacement is refused", || cluster.log("n4").contains("already enrolled with another key"));
    cluster.ok("pool pause c");
    cluster.ok("node remove n2");
    until("the replacement has joined", || cluster.run("node show n2").is_ok());
    cluster.resume_all();
    assert_eq!(cluster.ends("succeeded", LARGE)["id"], 1);
}

fn a_node_skipped_while_clamped_is_released_when_it_returns() {
    let mut cluster = Cluster::start(3, SMALL);
    cluster.run_up_to(LARGE, "probe");
    cluster.nodes[2].agent = None;
    cluster.exits(0, "rollout skip 1 n3", &["no loss"]);
    cluster.abort();
    cluster.resume_all();
    until("the rollout has ended", || cluster.latest()["state"] == "aborted");
    cluster.start_agent(2).unwrap();
    until("a second rollout starts", || cluster.latest()["id"] == 2);
    cluster.ends("succeeded", SMALL);
}

fn control_traffic_survives_an_mtu_black_hole() {
    let mut cluster = Cluster::build(3, LARGE, "");
    // Every node has MTU 9000, and the switch silently drops any packet above 600 bytes.
    cluster.nodes.iter().for_each(|node| cluster.set_switch_port(node, 600).unwrap());
    Lab::start(&mut cluster).unwrap();
    cluster.exits(1, &format!("{} --wait", SMALL.command()), &["largest size that passed is 60"]);
    cluster.ends("rolled_back", LARGE);
}

fn a_full_disk_refuses_the_change_and_loses_nothing() {
    let mut cluster = Cluster::build(3, SMALL, "");
    let disk = Scratch::mount(cluster.dir.join("coordinator")).unwrap();
    let resize = |size: &str| {
        nix::mount::mount(
            None::<&str>,
            disk.path(),
            None::<&str>,
            nix::mount::MsFlags::MS_REMOUNT,
            Some(size),
        )
        .unwrap();
    };
    resize("size=4m");
    Lab::start(&mut cluster).unwrap();
    assert!(std::fs::write(disk.path().join("filler"), vec![0; 4 << 20]).is_err());
    cluster.exits(2, &LARGE.command(), &["disk is full"]);
    cluster.assert_clean(SMALL);

    resize("size=64m");
    cluster.wait_until_online().unwrap();
    assert!(cluster.latest().is_null());
    cluster.ok(&LARGE.command());
    cluster.ends("succeeded", LARGE);
}

fn blocked_echo_stops_the_change_before_it_begins() {
    let cluster = Cluster::start(3, SMALL);
    exec(
        cluster.host(1),
        "nft add table ip t { chain c { type filter hook input priority 0 ; icmp type echo-request drop ; } ; }",
    );
    cluster.exits(1, &format!("{} --wait", LARGE.command()), &["n2", "answers no ICMP echo"]);
    assert_eq!(cluster.ends("rolled_back", SMALL)["phases"], serde_json::json!([]));
}

fn a_peer_that_is_down_during_a_pause_undoes_nothing() {
    let mut cluster = Cluster::start_with(3, SMALL, "offline_after = \"2s\"");
    cluster.ok(&format!("{} --pause-before b", LARGE.command()));
    until("pool b is paused", || cluster.ok("rollout show 1").contains("sluice pool resume b"));
    cluster.nodes[0].agent = None;
    exec(&cluster.hub, "ip link set n1 down");
    until("n1 is offline", || cluster.json("node show n1")["state"] == "offline");
    cluster.resume_all();
    until("pool b waits for n1", || cluster.ok("rollout show 1").contains("lab/n1 (it went offline"));
    assert_eq!(link_mtu(cluster.host(1), "eth0"), 1500);
    cluster.ok("pool set a --max-failures 1");
    until("the last probe misses n1", || {
        cluster.ok("rollout show 1").contains("not connected: lab/n1") && cluster.latest()["phase"] == "probe"
    });
    exec(&cluster.hub, "ip link set n1 up");
    cluster.start_agent(0).unwrap();
    cluster.ends("succeeded", LARGE);
}

fn a_link_that_drifts_in_the_last_pools_soak_halts_the_rollout() {
    let cluster = Cluster::start(3, SMALL);
    cluster.ok("pool set c --soak 1h");
    cluster.ok(&LARGE.command());
    cluster.until_finished(2, "release");
    exec(cluster.host(2), "ip link set eth0 mtu 8999");
    cluster.ok("node label n3 asked=now");
    cluster.exits(1, "rollout watch 1", &["lab/n3", "no longer at machine 9000"]);

    exec(cluster.host(2), "ip link set eth0 mtu 9000");
    until("a retry finds n3 well", || {
        cluster.ok("node label n3 asked=again");
        cluster.json("rollout retry 1")["state"] == "running"
    });
    cluster.ok("pool set c --soak 0s");
    cluster.ends("succeeded", LARGE);
}
