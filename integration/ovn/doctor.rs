//! These tests run `sluice doctor`, on a cluster and on a node.

use serde_json::{Value, json};
use sluice_test_kit::lab::exec;
use sluice_test_kit::ovn::SMALL;
use sluice_test_kit::prelude::*;

use crate::cluster::{OvnCluster, WITH_API};

pub fn all() -> Vec<Test> {
    tests![WITH_API; it_names_each_fault_with_its_way_out_and_changes_nothing]
}

/// Returns each check that failed, with its node.
fn failures(printed: &str) -> Vec<String> {
    let diagnosis: Value = serde_json::from_str(printed).unwrap();
    let failed = diagnosis["checks"].as_array().unwrap().iter().filter(|check| check["outcome"] == "fail");
    let describe = |check: &Value| {
        assert!(check["way_out"].as_str().is_some_and(|way_out| !way_out.is_empty()), "{check}");
        format!("{} {}", check["name"].as_str().unwrap(), check["node"].as_str().unwrap_or("-"))
    };
    failed.map(describe).collect()
}

fn it_names_each_fault_with_its_way_out_and_changes_nothing() {
    let (mut cluster, operators) = OvnCluster::with_operators(SMALL);
    operators.define_secondary_networks();
    let state = || operators.api.kubectl("get network.operator,mcp,machineconfiguration,pods -A -o json", "");
    let before = state();
    let printed = cluster.ok("doctor --cluster lab --only mtu");
    assert_says(&printed, "n1, n2, n3: ovnkube is configured for");
    assert_says(&printed, "1 of 2 secondary and user-defined networks follow the overlay");
    assert_eq!((state(), cluster.json("rollout list")), (before, json!([])));
    cluster.refuses("doctor --cluster other", "there is no cluster");

    operators.set_network_health(Some("True"));
    exec(cluster.host(0), "ip route add 10.9.0.0/16 dev br-ex table 9");
    exec(cluster.host(0), "ip rule add not to 10.8.0.0/16 lookup 9");
    cluster.write(1, "etc/crio/crio.conf", "[crio.runtime]\nhooks_dir = ['/etc/hooks']\n");
    cluster.nodes[2].agent = None;
    cluster.until_shown("node show lab/n3", "ffline");
    let printed = cluster.exits(1, "doctor --cluster lab --only mtu -o json", &[]);
    assert_eq!(
        failures(&printed),
        ["agent.checks n3", "mtu.operator -", "mtu.routing-rules n1", "mtu.new-pods n2"]
    );

    // A node checks itself with no agent.
    let config = cluster.dir.join("n3/agent.toml");
    let printed = cluster.on_node(2).exits(
        1,
        &format!("doctor --only agent,mtu -o json --config {}", config.display()),
        &[],
    );
    assert_eq!(failures(&printed), ["agent.connection -", "agent.boot-unit -"]);

    // What a cluster says about itself may hold a credential.
    let secret = "sha256~Zm9vYmFyYmF6cXV4Zm9vYmFyYmF6cXV4Zm9vYmFyYmE";
    cluster.write(0, "etc/kubernetes/kubelet.conf", &format!("podPidsLimit: token={secret}\n"));
    for format in ["table", "json"] {
        let printed = cluster.exits(1, &format!("doctor --cluster lab -o {format}"), &[]);
        assert!(printed.contains("pids.kubelet") && !printed.contains(secret), "{printed}");
    }
}
