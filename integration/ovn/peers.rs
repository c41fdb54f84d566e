//! These scenarios run on OpenShift's own programs. `docs/reference/testing.md` says how to provide them.

use std::fs;
use std::time::Duration;

use serde_json::json;
use sluice_test_kit::cluster::{assert_no_loss, link_mtu};
use sluice_test_kit::lab::{Traffic, exec};
use sluice_test_kit::ovn::{self, LARGE, Operators, SMALL};
use sluice_test_kit::prelude::*;
use sluice_test_kit::wait::until_within;

use crate::cluster::OvnCluster;
use crate::real_ovnkube::OvnkubeCluster;

pub fn all() -> Vec<Test> {
    tests![&["$SLUICE_NETWORK_OPERATOR", "$SLUICE_MACHINE_CONFIG_CONTROLLER", "$SLUICE_OVNKUBE", "kube-apiserver", "jq"];
        live_changes_lose_nothing_and_reboot_nothing_and_a_later_node_catches_up,
        mco_goes_through_two_pools_with_one_paused_and_an_abort_goes_back,
    ]
}

fn live_changes_lose_nothing_and_reboot_nothing_and_a_later_node_catches_up() {
    let (mut cluster, late) = OvnkubeCluster::start();
    let networks = cluster.operators.define_secondary_networks();
    cluster.add_pod_on(0, &networks);
    assert_says(&cluster.exits(1, "doctor --cluster lab", &[]), "1 of 2 secondary");

    let daemon_set = |cluster: &OvnkubeCluster| {
        cluster.operators.api.get("daemonset ovnkube-node -n openshift-ovn-kubernetes")["spec"].take()
    };
    let mut before = None;
    let traffic = Traffic::start_with(&cluster.flows(), Duration::from_secs(5)).unwrap();
    // The pools are paused for the first change, and a policy covers the others.
    for to in [LARGE, SMALL, LARGE] {
        cluster.ok(&format!("{} --wait", to.command()));
        cluster.assert_at(to);
        let pod = &cluster.nodes[0].pods[2].host.namespace;
        assert_eq!(["net1", "net2"].map(|link| link_mtu(pod, link)), [to.overlay.into(), 1300]);
        cluster.operators.until_updated();
        cluster.operators.assert_settled(to.overlay, &[]);
        // The operator's own start changes the DaemonSet once more, so it is first read here.
        before.get_or_insert_with(|| daemon_set(&cluster));
        cluster.operators.enable_node_disruption_policies();
    }
    assert_no_loss(traffic);

    cluster.nodes.push(late);
    cluster.operators.api.create(ovn::node(3, "worker"));
    cluster.boot(2);
    until("ovnkube has refused br-ex", || cluster.ovnkube_log(2).contains("is too small"));
    cluster.start_agent(2).unwrap();
    cluster.add_pod(2);
    until("the node has caught up", || cluster.latest()["state"] == "succeeded");
    cluster.assert_at(LARGE);
    cluster.ok("mtu set --cluster lab --machine 9100 --overlay 9000 --yes --wait");
    cluster.operators.until_updated();
    cluster.operators.assert_settled(9000, &[]);
    // The operator restarts no ovnkube for an MTU, which is why the agent does.
    assert_eq!(Some(daemon_set(&cluster)), before);
    assert_eq!(cluster.operators.logged("rebooted"), [""; 0]);
}

fn mco_goes_through_two_pools_with_one_paused_and_an_abort_goes_back() {
    let mut cluster = OvnCluster::build(3, SMALL);
    cluster.start_coordinator().unwrap();
    let operators = Operators::start_real(&cluster, &["worker", "worker", "master"]);
    let change =
        "mtu set --cluster lab --machine 9000 --overlay 8900 --strategy mco --yes --pools worker,master";
    let waits_for_master = || {
        until_within(Duration::from_mins(10), "it waits for the paused pool", || {
            cluster.latest()["waiting_for"].to_string().contains("sluice pool resume lab/master")
        });
    };
    operators.api.patch("mcp master", json!({"spec": {"paused": true}}));
    cluster.until_shown("pool list -o json", r#""paused_in_cluster": true"#);

    cluster.ok(change);
    waits_for_master();
    assert_says(&exec(cluster.host(0), "ip link show br-ex"), "mtu 9000");
    assert_says(&exec(cluster.host(0), "ip route get 192.0.2.3"), "mtu 1500");
    assert_says(&fs::read_to_string(cluster.root(0).join("migration.log")).unwrap(), "TARGET_MTU=9000");
    cluster.ok("rollout abort 1 --wait");
    cluster.assert_machine_at(1500);
    operators.assert_settled(1400, &["master"]);
    assert!(operators.logged("rebooted").len() == 4 && !operators.logged("rebooted").contains(&"n3".into()));

    cluster.ok(change);
    waits_for_master();
    cluster.ok("pool resume lab/master");
    cluster.ok("rollout watch 2");
    cluster.assert_machine_at(9000);
    operators.assert_settled(8900, &["master"]);
    assert_eq!((operators.logged("rebooted").len(), operators.logged("together")), (4 + 9, vec![]));
}
