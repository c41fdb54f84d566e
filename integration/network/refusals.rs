//! A bad request exits with status 2, names its cause, and changes nothing.

use serde_json::json;
use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::{LARGE, SMALL, exec};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["ip"];
        impossible_changes_are_refused,
        an_offline_node_and_a_second_rollout_are_refused,
        a_stack_that_is_not_understood_is_refused_by_name,
        pools_and_labels_are_checked,
        daemons_refuse_bad_configuration_and_a_shared_state_folder,
    ]
}

fn impossible_changes_are_refused() {
    let cluster = Cluster::start(3, SMALL);
    for (arguments, says) in [
        ("--cluster lab --machine 575", &["below 576"][..]),
        ("--cluster lab --machine 70000", &["65535"]),
        ("--cluster lab --machine 9k", &["whole number"]),
        ("--cluster lab --overlay 1279", &["below 1280", "IPv6"]),
        (
            "--cluster lab --overlay 1451",
            &["does not fit", "--overlay 1450 or less", "--machine 1501 or more"],
        ),
        ("--cluster lab --machine 1499", &["does not fit"]),
        ("--cluster lab", &["--machine"]),
        ("--cluster lap --machine 9000", &["no cluster \"lap\"", "lab"]),
        ("--cluster lab --machine 9000 --pools a,b,x", &["no pool \"x\""]),
        ("--cluster lab --machine 9000 --pools a,b", &["leaves out", ": c"]),
        ("--cluster lab --machine 9000 --pools a,b,c,a", &["twice"]),
        ("--cluster lab --machine 9000 --skip n9", &["n9"]),
        ("--cluster lab --machine 9000 --skip n1,n2,n3", &["every node"]),
    ] {
        cluster.exits(2, &format!("mtu set {arguments} --yes"), says);
    }
    cluster.exits(2, "mtu set --cluster lab --machine 9000", &["--yes"]);
    cluster.exits(2, "rollout abort 1", &["no rollout \"1\""]);

    // The largest MTU of a tap device is 65521, where that of a veth is 65535.
    let mut cluster = cluster;
    exec(cluster.host(0), "ip tuntap add tap0 mode tap");
    std::fs::create_dir(cluster.dir.join("n1/agent.toml.d")).unwrap();
    std::fs::write(cluster.dir.join("n1/agent.toml.d/nic.toml"), "network.machine_interface = \"tap0\"")
        .unwrap();
    cluster.nodes[0].agent = None;
    cluster.start_agent(0).unwrap();
    cluster.exits(
        2,
        "mtu set --cluster lab --machine 65530 --yes",
        &["max_mtu of tap0", "--machine 65521 or less"],
    );
    assert_eq!(cluster.json("rollout list"), json!([]));
    cluster.assert_clean(SMALL);
}

fn an_offline_node_and_a_second_rollout_are_refused() {
    let mut cluster = Cluster::start(3, SMALL);
    cluster.nodes[1].agent = None;
    cluster.exits(2, &LARGE.command(), &["offline", "--skip n2"]);
    cluster.start_agent(1).unwrap();
    cluster.wait_until_online().unwrap();

    cluster.begin(LARGE);
    cluster.exits(2, "mtu set --cluster lab --machine 4000 --yes", &["rollout 1", "sluice rollout abort 1"]);
    cluster.exits(2, "pool delete b", &["rollout 1"]);
    cluster.exits(2, "rollout retry 1", &["no failed node"]);
    cluster.ok("rollout abort 1 --wait");
    cluster.exits(2, "rollout abort 1", &["already ended"]);
    cluster.ends("aborted", SMALL);
}

fn a_stack_that_is_not_understood_is_refused_by_name() {
    let cluster = Cluster::start(3, SMALL);
    exec(cluster.host(2), "ip link add vx1 type vxlan id 2 dstport 4790");
    cluster.exits(2, &LARGE.command(), &["n3", "vx1", "network.overlay_interfaces"]);
}

fn pools_and_labels_are_checked() {
    let cluster = Cluster::start(3, SMALL);
    cluster.exits(2, "pool set edge", &["--selector"]);
    cluster.exits(2, "pool set a --max-unavailable 0", &["pool pause a"]);
    cluster.exits(2, "pool set a --max-unavailable 120%", &["120%"]);
    cluster.exits(2, "pool pause x", &["no pool"]);
    cluster.exits(2, "pool delete default", &["cannot be deleted"]);
    cluster.exits(2, "node label n1 rack", &["KEY=VALUE"]);

    cluster.ok("node label n1 rack=7");
    assert_eq!(cluster.json("pool set site/rack-7 --selector rack=7 --max-unavailable 50%")["nodes"], 1);
    cluster.exits(2, &LARGE.command(), &["n1", "more than one pool"]);
    assert_eq!(cluster.json("node label lab/n1 pool-")["pool"], "site/rack-7");
    cluster.ok("pool delete site/rack-7");
    assert_eq!(cluster.json("node show n1")["pool"], "default");
}

fn daemons_refuse_bad_configuration_and_a_shared_state_folder() {
    let cluster = Cluster::start(1, SMALL);
    let dir = cluster.dir.display();
    std::fs::write(cluster.dir.join("bad.toml"), "\n# timeouts\nrevert_afterr = \"1m\"\n").unwrap();
    cluster.on_node(0).exits(
        2,
        &format!("agent --config {dir}/bad.toml"),
        &["bad.toml, line 3", "revert_afterr"],
    );
    cluster.exits(
        2,
        &format!("coordinator --state-dir {dir}/other --config {dir}/bad.toml"),
        &["bad.toml, line 3"],
    );
    cluster.on_node(0).exits(2, &format!("agent --config {dir}/none.toml"), &["none.toml", "Check the path"]);
    cluster.exits(2, &format!("node list --context {dir}/none.toml"), &["none.toml", "SLUICE_CONTEXT"]);
    cluster.exits(2, &format!("coordinator --state-dir {dir}/other"), &["cannot listen", "another address"]);
    cluster.on_node(0).exits(2, &format!("agent --config {dir}/n1/agent.toml"), &["another sluice process"]);
    cluster.exits(
        2,
        &format!("coordinator --state-dir {dir}/coordinator --listen 127.0.0.1:0"),
        &["another sluice process"],
    );
    assert_eq!(cluster.status(0)["connected"], true);
}
