//! These tests run one rollout over many single-node clusters, and a real agent beside the simulated ones.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use sluice_test_kit::cli::NodeCli;
use sluice_test_kit::fleet::{ADDRESSES, Fleet, instant_steps, snos};
use sluice_test_kit::lab::{Process, exec};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    let simulated = tests![&["curl"];
        each_site_has_its_own_clamp_and_its_own_barriers,
        one_config_covers_a_pool_in_every_cluster_and_waits_for_approval,
        no_late_node_gets_a_limit_that_failed_its_canary_or_was_never_approved,
        no_dry_run_read_or_refused_request_calls_a_node_offline,
        a_site_that_goes_dark_in_its_soak_halts_the_next_wave,
        a_stalled_cluster_holds_no_other,
    ];
    let real =
        tests![&["etcd", "curl", "ip"]; a_real_agent_rests_fails_over_and_changes_its_mtu_among_other_sites];
    simulated.into_iter().chain(real).collect()
}

fn each_site_has_its_own_clamp_and_its_own_barriers() {
    let mut fleet = Fleet::on_sqlite("offline_after = '2s'");
    fleet.ok("pool set snos --selector kind=sno --max-unavailable 10");
    let mut nodes = snos(30, |_| "kind=sno".into());
    (nodes[1].2, nodes[2].2) = (4000, 9000);
    let script =
        |node: usize, step: &str, _| (Duration::from_hours((node == 0 && step == "clamp").into()), None);
    fleet.enrol(nodes, Box::new(script));
    fleet.nodes().control(|it| it.silent = vec![3]);
    until("it is offline", || fleet.json("node show site-00003/sno")["state"] == "offline");

    fleet.exits(
        0,
        "mtu set --pools snos --machine 9000 --yes",
        &["changed after a rollout has ended: site-00003/sno"],
    );
    fleet.until_begun("release", 27);
    let clamp = |node| {
        fleet.work("clamp").iter().find(|it| it.node == node).map(|it| it.action["clamp"]["machine"].clone())
    };
    assert_eq!([1, 2, 3, 4].map(clamp), [Some(json!(4000)), None, None, Some(json!(1500))]);
    fleet.assert_each_ran_once("resize", 27, 9);
    fleet.ok("rollout skip 1 site-00000/sno --wait");
    assert_eq!(fleet.json("mtu list").as_array().unwrap().len(), 29);
    fleet.nodes().control(|it| it.silent.clear());
    until("it has caught up", || fleet.work("release").iter().any(|work| work.node == 3));
}

fn one_config_covers_a_pool_in_every_cluster_and_waits_for_approval() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.ok("pool set snos --selector kind=sno --require-approval");
    fleet.enrol(snos(6, |node| format!("kind={}", if node == 5 { "other" } else { "sno" })), instant_steps());
    fleet.exits(2, "kubeletconfig create --pod-pids-limit 8192", &["Give --cluster, --pools or both"]);
    fleet.exits(0, "kubeletconfig create all --pools snos --pod-pids-limit 8192", &["rollout approve"]);
    fleet.ok("node label site-00005/sno kind=sno");
    assert_eq!(fleet.json("kubeletconfig describe all")["nodes"].as_array().unwrap().len(), 6);
    assert!(fleet.work("apply").is_empty(), "not even a late node gets what has not been approved");

    fleet.ok(&format!("rollout approve 1 snos --wait {}", fleet.as_approver()));
    let limits = || {
        let nodes = fleet.json("kubeletconfig describe all")["nodes"].clone();
        Value::from_iter(nodes.as_array().unwrap().iter().map(|node| node["wanted"].clone()))
    };
    until("the late node has caught up", || limits() == json!(vec![8192; 6]));
    fleet.ok("pool set snos --require-approval=false");
    fleet.ok("kubeletconfig create --cluster site-00000 --pools snos --pod-pids-limit 5000 --wait");
    fleet.ok("kubeletconfig delete all --yes --wait");
    let wanted =
        |site| fleet.json(&format!("node show site-0000{site}/sno"))["facts"]["pids"]["wanted"].clone();
    assert_eq!([0, 1].map(wanted), [json!(5000), Value::Null]);
}

fn no_late_node_gets_a_limit_that_failed_its_canary_or_was_never_approved() {
    let mut fleet = Fleet::on_sqlite("offline_after = '2s'");
    fleet.ok("pool set a --selector pool=a --canaries 1");
    fleet.ok("pool set b --selector pool=b --require-approval");
    let script = |node, _: &str, tries| (Duration::ZERO, (node == 0 && tries == 0).then(|| "no".into()));
    fleet.enrol(snos(3, |node| format!("pool={}", ["a", "a", "b"][node])), Box::new(script));
    fleet.nodes().control(|it| it.silent = vec![1, 2]);
    until("two are offline", || fleet.metric(0, "sluice_nodes{state=\"offline\"}") == Some(2.0));
    fleet.exits(1, "kubeletconfig create all --pools a,b --pod-pids-limit 8192 --wait", &["halted"]);
    fleet.nodes().control(|it| it.silent.clear());
    until("they are back", || fleet.metric(0, "sluice_nodes{state=\"online\"}") == Some(3.0));
    assert_eq!(fleet.json("rollout list").as_array().unwrap().len(), 1);

    fleet.ok("rollout retry 1");
    fleet.until_shown("rollout show 1", "pool \"b\" needs approval");
    assert!(fleet.work("apply").iter().all(|work| work.node == 0));
    fleet.ok(&format!("rollout approve 1 --wait {}", fleet.as_approver()));
    fleet.until_begun("apply", 4);
}

fn no_dry_run_read_or_refused_request_calls_a_node_offline() {
    let mut fleet = Fleet::on_sqlite("offline_after = '5m'");
    fleet.enrol(snos(1, |_| String::new()), instant_steps());
    fleet.ok("kubeletconfig create all --pools default --pod-pids-limit 8192 --wait");
    fleet.nodes().control(|it| it.silent = vec![0]);
    std::thread::scope(|scope| {
        scope.spawn(|| fleet.exits(2, "mtu set --pools default --machine 9000 --dry-run", &["offline"]));
        scope.spawn(|| fleet.exits(2, "mtu set --pools default --machine 9000 --yes", &["offline"]));
        fleet.ok("kubeletconfig describe all");
    });
    assert_eq!(fleet.json("node show sno")["state"], "online");

    fleet.coordinators[0] = None;
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.ok("kubeletconfig edit all --pod-pids-limit 9000");
    assert_eq!(fleet.json("node show sno")["state"], "unknown");
}

fn a_site_that_goes_dark_in_its_soak_halts_the_next_wave() {
    let upgrade = "upgrade run --image registry.example.com/seed:1 --version 4.19.3 --yes";
    for (change, soak, step, soaks_in) in [
        (upgrade, "0s", "start", "soak"),
        ("mtu set --machine 9000 --yes", "1h", "resize", "resize"),
        ("kubeletconfig create all --pod-pids-limit 8192", "1h", "apply", "apply"),
    ] {
        let mut fleet = Fleet::on_sqlite("offline_after = '2s'");
        fleet.ok(&format!("pool set a --selector wave=0 --soak {soak}"));
        fleet.ok("pool set b --selector wave=1");
        let script = |_, step: &str, _| (Duration::from_hours((step == "soak").into()), None);
        fleet.enrol(snos(2, |node| format!("wave={node}")), Box::new(script));
        fleet.ok(&format!("{change} --pools a,b"));
        fleet.until_begun(soaks_in, 1);
        fleet.until_shown("rollout show 1", "soak");
        fleet.nodes().control(|it| it.silent = vec![0]);
        fleet.exits(1, "rollout watch 1", &["site-00000/sno: it went offline after the change"]);
        fleet.ok("pool set a --soak 0s");
        assert_eq!((fleet.work(step).len(), &fleet.json("rollout show 1")["state"]), (1, &json!("halted")));
    }
}

fn a_stalled_cluster_holds_no_other() {
    let mut fleet = Fleet::on_sqlite("");
    ["a", "b"]
        .iter()
        .for_each(|pool| drop(fleet.ok(&format!("pool set {pool} --selector pool={pool} --max-failures 1"))));
    let nodes = ["x/a", "x/b", "y/a", "y/b"].map(|name| (name.into(), format!("pool={}", &name[2..]), 1500));
    let script = |node, step: &str, tries| {
        (Duration::ZERO, ((node, step, tries) == (1, "clamp", 0)).then(|| "no".into()))
    };
    fleet.enrol(nodes.into(), Box::new(script));
    fleet.ok("mtu set --pools a,b --machine 9000 --yes");
    fleet.until_begun("release", 2);
    assert_eq!(Vec::from_iter(fleet.work("resize").iter().map(|work| work.node)), [2, 3]);
    fleet.ok("rollout retry 1 --wait");
}

fn a_real_agent_rests_fails_over_and_changes_its_mtu_among_other_sites() {
    let mut fleet = Fleet::build("max_connections = 2\nrest_for = '2s'");
    fleet.add_etcd(64);
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.copy_secrets_key("c0", "c1");
    fleet.start_coordinator(1);
    fleet.enrol(snos(2, |_| String::new()), instant_steps());
    fs::write(fleet.path("token"), fleet.ok("token create")).unwrap();
    let config = json!({
        "coordinators": ADDRESSES.map(|address| format!("https://{address}")), "cluster": "real", "node": "sno",
        "ca_file": fleet.path("c1/ca.crt"), "join_token_file": fleet.path("token"), "state_dir": fleet.path("agent"),
        "socket": fleet.path("agent.sock"), "root": fleet.path("root"), "network": {"pod_namespace_dirs": []},
    });
    fleet.until_logged(1, "standing by");
    fs::write(fleet.path("agent.toml"), toml::to_string(&config).unwrap()).unwrap();
    let host = fleet.lab.nodes[2].host.namespace.try_clone().unwrap();
    let mut agent = NodeCli(&host).cli("agent --log-level error --config");
    agent.arg(fleet.path("agent.toml"));
    let _agent = Process(agent.spawn().unwrap());
    until("it is online", || fleet.metric(0, "sluice_nodes{state=\"online\"}") == Some(3.0));

    until("it has closed its connection", || exec(&host, "ss -Htn state established").is_empty());
    let status = format!("status --socket {}", fleet.path("agent.sock").display());
    assert_eq!(NodeCli(&host).json(&status)["connected"], true);

    fleet.coordinators[0] = None;
    until("all have found the standby", || fleet.metric(1, "sluice_nodes{state=\"online\"}") == Some(3.0));
    fleet.ok("mtu set --pools default --machine 1600 --yes --wait");
    assert!(exec(&host, "ip link show eth0").contains("mtu 1600"));
    assert_eq!(fleet.json("rollout report 1")["stages"][0]["succeeded"], 3);
}
