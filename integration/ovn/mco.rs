//! These tests change the MTU through the Machine Config Operator (`--strategy mco`), on a cluster with no agents.

use serde_json::json;
use sluice_test_kit::ovn::{Operators, SMALL};
use sluice_test_kit::prelude::*;

use crate::cluster::{OvnCluster, WITH_API};

pub fn all() -> Vec<Test> {
    tests![WITH_API;
        five_pools_update_one_at_a_time_through_pauses_a_restart_a_bad_port_and_an_abort,
        an_abort_ends_the_migration_before_it_deletes_the_control_planes_machine_config,
        an_nmstate_bridge_gets_its_mtu_and_a_node_that_does_not_is_named,
    ]
}

const CHANGE: &str = "mtu set --cluster lab --machine 9000 --overlay 8900 --strategy mco";
const ORDER: &str = "--pools worker,apps,gateways,storage,master";

fn five_pools_update_one_at_a_time_through_pauses_a_restart_a_bad_port_and_an_abort() {
    let mut cluster = OvnCluster::build(6, SMALL);
    cluster.start_coordinator().unwrap();
    let pools = ["worker", "worker", "apps", "gateways", "storage", "master"];
    let operators = Operators::start(&cluster, &pools, SMALL.overlay);

    operators.set_network_health(None);
    cluster.exits(2, &format!("{CHANGE} --dry-run"), &["has not reported its health"]);
    operators.set_network_health(Some("False"));
    let plan = cluster.ok(&format!("{CHANGE} --dry-run"));
    assert!(plan.contains("Reboots of each node: 3") && plan.contains("18 reboots in all"), "{plan}");
    cluster.exits(2, &format!("{CHANGE} --yes --pools worker"), &["each MachineConfigPool", "lab/master"]);

    cluster.write(
        3,
        "etc/NetworkManager/system-connections/a.nmconnection",
        "[connection]\ninterface-name=eth0\n[ethernet]\nmtu=1500",
    );
    cluster.exits(
        1,
        &format!("{CHANGE} --yes --wait"),
        &["rolled back", "lab/n4", "a.nmconnection gives eth0 MTU 1500"],
    );
    std::fs::remove_dir_all(cluster.root(3).join("etc")).unwrap();
    assert_eq!(operators.logged("applied"), [""; 0]);

    // An aborted rollout reverts only the pools that it has reached.
    cluster.ok(&format!("{CHANGE} --yes {ORDER} --pause-before apps"));
    cluster.until_it_waits_for("sluice pool resume lab/apps");
    cluster.exits(2, &format!("{CHANGE} --yes"), &["rollout 2", "still at work"]);
    cluster.exits(2, "cluster remove lab", &["rollout 2 has work left"]);
    cluster.ok("rollout abort 2 --wait");
    cluster.ok("pool resume lab/apps");
    assert_eq!(operators.logged("rebooted"), ["n1", "n2", "n1", "n2"]);
    cluster.assert_machine_at(1500);
    operators.assert_settled(1400, &[]);

    operators.api.patch("mcp gateways", json!({"spec": {"paused": true}}));
    until("the pause is seen", || {
        cluster.json("pool list").to_string().contains(r#""paused_in_cluster":true"#)
    });
    let later = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(48)).strftime("%a 01:00-05:00");
    let mut set = cluster.sluice("pool set lab/storage --window").unwrap();
    assert!(set.arg(later.to_string()).output().unwrap().status.success());
    cluster.set_switch_port(&cluster.nodes[4], 4000).unwrap();
    cluster.exits(0, &format!("{CHANGE} --yes {ORDER}"), &["gateways is paused", "18 reboots"]);
    cluster.until_it_waits_for("sluice pool resume lab/gateways");
    cluster.coordinator = None;
    cluster.start_coordinator().unwrap();
    cluster.ok("pool resume lab/gateways");
    cluster.until_it_waits_for("maintenance window");
    assert_eq!(operators.logged("rebooted")[4..], ["n1", "n2", "n3", "n4"]);
    cluster.ok("pool set lab/storage --no-windows");

    cluster.exits(1, "rollout watch 3", &["halted", "the path to 192.0.2.5 does not carry 9000 bytes"]);
    cluster.set_switch_port(&cluster.nodes[4], 9216).unwrap();
    cluster.ok("rollout retry 3");
    until("the last pass has begun", || operators.logged("rebooted").len() > 16);
    cluster.coordinator = None;
    cluster.start_coordinator().unwrap();
    cluster.exits(2, "rollout abort 3", &["no safe way back"]);
    cluster.until_ended("succeeded");

    assert_eq!(operators.logged("rebooted")[4..], ["n1", "n2", "n3", "n4", "n5", "n6"].repeat(3));
    assert_eq!(operators.logged("together"), [""; 0]);
    cluster.assert_machine_at(9000);
    operators.assert_settled(8900, &["gateways"]);
    assert_eq!(cluster.json("mtu list"), json!([]));
}

fn an_abort_ends_the_migration_before_it_deletes_the_control_planes_machine_config() {
    let mut cluster = OvnCluster::build(2, SMALL);
    cluster.start_coordinator().unwrap();
    let operators = Operators::start(&cluster, &["master", "worker"], SMALL.overlay);
    cluster.ok(&format!("{CHANGE} --yes --pools master,worker"));
    until("the machine phase has begun", || cluster.latest()["phase"] == "machine");
    cluster.ok("pool pause lab/worker");
    until("the control plane has its MachineConfig", || operators.logged("rebooted").len() >= 3);
    cluster.abort();
    cluster.ok("pool resume lab/worker");
    cluster.until_ended("aborted");
    cluster.assert_machine_at(1500);
    operators.assert_settled(1400, &[]);
}

fn an_nmstate_bridge_gets_its_mtu_and_a_node_that_does_not_is_named() {
    let mut cluster = OvnCluster::build(2, SMALL);
    cluster.start_coordinator().unwrap();
    let operators = Operators::start(&cluster, &["worker", "master"], SMALL.overlay);
    cluster.write(0, "etc/nmstate/openshift/applied", "");
    let profile = "[connection]\ninterface-name=eth0\n[ethernet]\nmtu=1500";
    cluster.write(0, "etc/NetworkManager/system-connections/eth0.nmconnection", profile);
    cluster.write(1, "keeps-its-mtu", "");
    let says = ["halted", "on n2, the profile of br-ex has MTU 1500, and not 9000"];
    cluster.exits(1, &format!("{CHANGE} --yes --wait"), &says);
    cluster.ok("rollout abort 1 --wait");
    cluster.assert_machine_at(1500);
    assert_eq!(operators.api.kubectl("get machineconfigs -o name -l sluice/nmstate", ""), "");

    std::fs::remove_file(cluster.root(1).join("keeps-its-mtu")).unwrap();
    cluster.ok(&format!("{CHANGE} --yes --wait"));
    cluster.assert_machine_at(9000);
    operators.assert_settled(8900, &[]);
    assert_says(
        &operators.api.kubectl("get machineconfigs -o name -l sluice/nmstate", ""),
        "98-worker-sluice-nmstate",
    );
}
