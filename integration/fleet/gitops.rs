//! These tests run `sluice apply` on the shipped examples and on files of their own.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use sluice_test_kit::fleet::{Fleet, instant_steps, most_at_once, snos};
use sluice_test_kit::lab::Process;
use sluice_test_kit::paths::checkout;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&[];
        a_fleet_of_3500_is_upgraded_through_failure_retry_and_finalize,
        five_pools_change_their_mtu_through_a_soak_windows_and_an_approval,
        applying_is_idempotent_and_all_or_nothing,
        applying_again_overrides_neither_an_abort_nor_an_operator_who_steps_in,
        a_stagger_lets_pools_overlap_and_a_deadline_fails_a_silent_node,
    ]
}

fn with_examples(config: &str) -> Fleet {
    let fleet = Fleet::on_sqlite(config);
    std::os::unix::fs::symlink(checkout("examples"), fleet.path("examples")).unwrap();
    fleet
}

fn effects(outcomes: &Value) -> Vec<&str> {
    outcomes.as_array().unwrap().iter().map(|it| it["effect"].as_str().unwrap()).collect()
}

fn a_fleet_of_3500_is_upgraded_through_failure_retry_and_finalize() {
    let mut fleet = with_examples("offline_after = '2m'");
    // One node in a hundred fails its first start, which is within the failure budget. In wave 3 five times as many do.
    let fails = |node: usize| node % 100 == 50 || (node / 500 == 2 && node % 20 == 10);
    let script = move |node: usize, step: &str, tries: usize| {
        let reason = match node % 200 {
            50 => format!("=cmd() on site-{node:05} took {node} seconds"),
            _ => "the cluster did not become healthy".into(),
        };
        (Duration::ZERO, (step == "start" && tries == 0 && fails(node)).then_some(reason))
    };
    fleet.enrol(snos(3500, |node| format!("wave={}", 1 + node / 500)), Box::new(script));
    let apply = "apply -f examples/upgrade-fleet.yaml --yes --wait";
    fleet.exits(1, apply, &["rollout 2 halted"]);
    let halted = fleet.json("rollout show 2");
    assert_eq!(halted["pools"][1]["finished"], json!([495]));
    assert_eq!(halted["pools"][3]["finished"], json!([0]), "the halt keeps the later waves safe");
    // Nodes of wave 3 that were still in flight may halt the rollout once more.
    while fleet.json("rollout show 2")["state"] == "halted" {
        fleet.cli("rollout retry 2 --wait").output().unwrap();
    }

    let report = fleet.json("rollout report 2");
    let total = &report["stages"][0];
    let count = |field: &str| total[field].as_u64().unwrap() as usize;
    assert_eq!(
        (&report["state"], count("nodes"), count("succeeded") + count("failed")),
        (&json!("failed"), 3500, 3500)
    );
    assert_eq!(count("failed") + count("recovered"), (0..3500).filter(|node| fails(*node)).count());
    assert_eq!(report["causes"].as_array().unwrap().len(), 2);
    let csv = fleet.ok("rollout report 2 -o csv");
    assert!(csv.lines().count() == 11 && csv.contains(",'=cmd() on site-00050"), "{csv}");

    fleet.ok("upgrade start --failed --yes --wait");
    fleet.ok("apply -f examples/upgrade-finalize.yaml --yes --wait");
    fleet.assert_each_ran_once("finalize", 3500, 3500);
    let nodes = fleet.json("node list");
    let is_done = |node: &&Value| {
        node["facts"]["upgrade"]["booted"] == "rhcos_4.19.3" && node["facts"]["upgrade"]["state"] == "idle"
    };
    assert_eq!(nodes.as_array().unwrap().iter().filter(is_done).count(), 3500);
    let starts = fleet.work("start");
    assert!(starts[..5].iter().all(|canary| canary.ended.unwrap() <= starts[5].started));
    assert!((0..7).all(|wave| most_at_once(starts.iter().filter(|it| it.node / 500 == wave)) <= 500));
    assert_eq!(fleet.ok("apply -f examples/upgrade-fleet.yaml --dry-run"), "Nothing would change.\n");
}

fn five_pools_change_their_mtu_through_a_soak_windows_and_an_approval() {
    let mut fleet = with_examples("");
    let roles = ["app", "infra", "storage", "gateway", "master"];
    let nodes = (0..15).map(|node| (format!("edge-7/n{node:02}"), format!("role={}", roles[node / 3]), 9000));
    fleet.enrol(nodes.collect(), instant_steps());
    let plan = fleet.exits(
        0,
        "apply -f examples/mtu-five-pools.toml --dry-run",
        &["wait for `sluice rollout approve`: gateways"],
    );
    assert!(
        plan.contains("starts \"MTU of edge-7: machine 9100\" on 15 nodes")
            && plan.contains("+   canaries: 1"),
        "{plan}"
    );
    fleet.exits(2, "apply -f examples/mtu-five-pools.toml", &["Add --yes"]);
    assert_eq!(fleet.json("pool list").as_array().unwrap().len(), 1);

    fleet.ok("apply -f examples/mtu-five-pools.toml --yes");
    let in_two_days = (jiff::Timestamp::now() + Duration::from_hours(48)).strftime("%a").to_string();
    fleet.ok(&format!("pool set storage --window {in_two_days}~00:00-24:00"));
    fleet.ok("pool set gateways --window 00:00-12:00~Asia/Tokyo --window 12:00-24:00~Asia/Tokyo");
    for (resized, wait, way_on) in [
        (3, "\"apps\" is soaking", "pool set apps --soak 0s"),
        (6, "maintenance window of pool \"storage\"", "pool set storage --no-windows"),
        (
            9,
            "sluice rollout approve 1 gateways",
            &format!("rollout approve 1 --wait {}", fleet.as_approver()),
        ),
    ] {
        fleet.until_shown("rollout show 1", wait);
        assert_eq!(fleet.work("resize").len(), resized);
        fleet.ok(way_on);
    }
    fleet.assert_each_ran_once("resize", 15, 1);
    assert!(fleet.work("resize").is_sorted_by_key(|work| work.node / 3));

    let drift = fleet.ok("apply -f examples/mtu-five-pools.toml --dry-run");
    assert!(
        drift.starts_with("pool apps: changed\n-   soak: \"0s\"\n+   soak: \"10m\"\n")
            && !drift.contains("rollout"),
        "{drift}"
    );
}

fn applying_is_idempotent_and_all_or_nothing() {
    let mut fleet = with_examples("keep_rollouts = 1");
    fleet.enrol(
        (0..2).map(|node| (format!("lab/n{node}"), format!("n={node}"), 1500)).collect(),
        instant_steps(),
    );
    fs::create_dir(fleet.path("files")).unwrap();
    let write = |name: &str, text: &str| fs::write(fleet.path("files").join(name), text).unwrap();
    write("1.yaml", "pools: [{name: a, selector: {n: 0}}]\n---\npools: [{name: b, selector: {n: 1}}]\n");
    let config = |pool| {
        format!(
            "[[kubeletconfigs]]\nname = '{pool}'\ncluster = 'lab'\npools = ['{pool}']\npod_pids_limit = 8192\n"
        )
    };
    write("2.toml", &(config("a") + &config("b")));
    write("README.md", "Not for Sluice.");
    let mtu = |size| format!("rollouts: [{{name: jumbo, mtu: {{cluster: lab, machine: {size}}}}}]");
    for (bad, cause) in [
        (mtu(20000).as_str(), "rollout \"jumbo\": machine MTU 20000 is above"),
        ("pools: [{name: a, selector: {n: 2}}]", "pool \"a\" is given twice"),
        ("rollouts: [{name: r, after: r, mtu: {machine: 9000}}]", "neither listed before it nor applied"),
        ("rollouts: [{name: r, pools: [a], upgrade: {stage: prep, soak: 1h}}]", "no use for `soak`"),
        (
            "rollouts: [{name: r, step_deadline: 1m, mtu: {cluster: lab, machine: 9000}}]",
            "a deadline above 1m 30s",
        ),
    ] {
        write("3.yml", bad);
        fleet.exits(2, "apply -f files --yes", &[cause]);
        assert_eq!(
            (fleet.json("pool list").as_array().unwrap().len(), fleet.json("rollout list")),
            (1, json!([]))
        );
    }

    write("3.yml", &mtu(9000));
    assert_eq!(
        effects(&fleet.json("apply -f files --dry-run")),
        ["created", "created", "created", "waiting", "created"]
    );
    assert_eq!(effects(&fleet.json("apply -f files --yes --wait")), ["created"; 5]);
    fleet.ok("kubeletconfig create --cluster lab --pod-pids-limit 4096 --yes --wait");
    fleet.ok("mtu set --cluster lab --machine 8000 --yes --wait");
    fleet.ok("pool pause a");
    let audit = fleet.ok("audit");
    assert_eq!(effects(&fleet.json("apply -f files --wait")), ["unchanged"; 5]);
    assert_eq!((fleet.ok("audit"), &fleet.json("pool list")[0]["paused"]), (audit, &json!(true)));

    write("3.yml", &mtu(9100));
    assert_eq!(effects(&fleet.json("apply -f files --yes"))[4], "changed");
    write("3.yml", &mtu(9200));
    fleet.exits(2, "apply -f files --yes", &["edited while it is still running"]);
}

fn applying_again_overrides_neither_an_abort_nor_an_operator_who_steps_in() {
    let mut fleet = with_examples("");
    fleet.exits(1, "apply -f examples/upgrade-fleet.yaml --yes --wait", &["its pools have no nodes"]);
    fleet.enrol(snos(1, |_| "wave=1".into()), instant_steps());
    fleet.nodes().control(|it| it.holds_steps = true);
    let mut apply = fleet.cli("apply -f examples/upgrade-fleet.yaml --yes --wait");
    let mut apply = Process(apply.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    fleet.until_begun("prep", 1);
    fleet.ok("pool set wave-1 --require-approval");
    fleet.nodes().control(|it| it.holds_steps = false);
    until("the start waits", || {
        String::from_utf8_lossy(&fleet.cli("rollout show 2").output().unwrap().stdout)
            .contains("needs approval")
    });
    fleet.ok(&format!("rollout approve 2 {}", fleet.as_approver()));
    assert!(apply.0.wait().unwrap().success());

    let write = |limit| {
        let config = json!({"kubeletconfigs": [{"name": "c", "pools": ["wave-1"], "pod_pids_limit": limit}]});
        fs::write(fleet.path("pids.yaml"), config.to_string()).unwrap();
    };
    write(8192);
    fleet.ok("apply -f pids.yaml --yes");
    fleet.ok("rollout abort 3 --wait");
    assert!(fleet.exits(1, "apply -f pids.yaml --yes --wait", &["c is undone"]).contains("undone"));
    assert_eq!(fleet.json("kubeletconfig list"), json!([]));
    write(9000);
    assert_eq!(effects(&fleet.json("apply -f pids.yaml --yes")), ["created"]);
}

fn a_stagger_lets_pools_overlap_and_a_deadline_fails_a_silent_node() {
    let mut fleet = with_examples("");
    let script = |node: usize, _: &str, _| (Duration::from_hours((node == 0).into()), None);
    fleet.enrol(snos(2, |node| format!("n={node}")), Box::new(script));
    (0..2).for_each(|node| drop(fleet.ok(&format!("pool set p{node} --selector n={node}"))));
    let change =
        "kubeletconfig create --pools p0,p1 --pod-pids-limit 8192 --stagger 1s --step-deadline 6s --wait";
    fleet.exits(1, change, &["before the step's deadline"]);
    assert_eq!(most_at_once(&fleet.work("apply")), 2);
    fleet.ok("rollout skip 1 site-00000/sno --wait");
}
