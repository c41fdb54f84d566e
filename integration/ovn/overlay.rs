//! These tests change the overlay MTU with no reboot, through the network operator.

use serde_json::json;
use sluice_test_kit::cluster::{assert_no_loss, route_mtu};
use sluice_test_kit::kube::schemaless_crd;
use sluice_test_kit::lab::{Mtus, exec, run_container_hook};
use sluice_test_kit::ovn::{LARGE, Operators, SMALL};
use sluice_test_kit::prelude::*;

use crate::cluster::{OvnCluster, WITH_API};

pub fn all() -> Vec<Test> {
    tests![WITH_API;
        an_abort_in_any_phase_loses_nothing_and_restores_the_operators,
        changes_lose_nothing_and_reboot_nothing_with_a_policy_or_paused_pools,
        an_abort_waits_for_a_migration_that_the_operator_has_yet_to_take_up,
        a_node_whose_ovnkube_finds_br_ex_too_small_catches_up,
        flows_that_come_late_do_not_stop_a_change,
    ]
}

fn changes_lose_nothing_and_reboot_nothing_with_a_policy_or_paused_pools() {
    let (mut cluster, operators) = OvnCluster::with_operators(Mtus { machine: 9126, overlay: 9026 });
    refusals(&cluster, &operators);
    let traffic = cluster.traffic();

    let to = Mtus { machine: 9100, overlay: 8900 };
    cluster.ok(&format!("{} --wait", to.command()));
    cluster.assert_at(to);
    assert_eq!(cluster.ovnkube_log(2), ["started 9026 0", "started 9026 8900", "started 8900 0"]);
    operators.assert_settled(8900, &[]);
    assert_eq!(operators.logged("together"), [""; 0]);

    operators.enable_node_disruption_policies();
    let theirs = json!([{"path": "/etc/chrony.conf", "actions": [{"type": "None"}]}]);
    operators
        .api
        .patch("machineconfiguration cluster", json!({"spec": {"nodeDisruptionPolicy": {"files": theirs}}}));
    assert!(cluster.ok(&format!("{} --dry-run", SMALL.command())).contains("add policy"));
    cluster.ok(&format!("{} --wait", SMALL.command()));
    cluster.assert_at(SMALL);

    // No policy keeps a layered pool from rebooting, so from here on the pools are paused again.
    let group = "machineconfiguration.openshift.io/v1";
    operators.api.create(schemaless_crd(group, "MachineOSConfig", "machineosconfigs", "Cluster"));
    let layered = json!({"apiVersion": group, "kind": "MachineOSConfig", "metadata": {"name": "infra"}});
    until("the kind is served", || operators.api.try_kubectl("create -f -", &layered.to_string()).is_ok());
    assert_says(&cluster.ok(&format!("{} --dry-run", LARGE.command())), "pause pools");
    operators.api.kubectl("delete machineosconfigs infra", "");
    operators.api.kubectl("annotate node n2 machineconfiguration.openshift.io/currentImage=layered", "");

    // A pod is created during the migration, while the coordinator is down.
    cluster.ok(&LARGE.command());
    until("the first node has restarted ovnkube", || cluster.ovnkube_log(0).len() == 6);
    cluster.coordinator = None;
    cluster.add_pod(0);
    cluster.write(0, "etc/cno/mtu-migration/mtu/br-ex", "ORIGINAL_MTU=1500\n");
    assert_eq!(route_mtu(&cluster.nodes[0].pods[2].host.namespace, "198.18.2.2"), Some(1400));
    cluster.start_coordinator().unwrap();
    cluster.until_ended("succeeded");
    cluster.assert_at(LARGE);
    assert!(!cluster.root(0).join("etc/cno/mtu-migration").exists());
    assert_no_loss(traffic);
    operators.assert_settled(8900, &[]);
    assert_eq!(
        operators.api.get("machineconfiguration cluster")["spec"]["nodeDisruptionPolicy"]["files"],
        theirs
    );

    let applied = operators.logged("applied");
    cluster.ok("mtu set --cluster lab --machine 9100 --yes --wait");
    assert_eq!(operators.logged("applied"), applied);
    assert_eq!(operators.logged("rebooted"), [""; 0]);
}

fn refusals(cluster: &OvnCluster, operators: &Operators) {
    let refused = |what: &str, on, off, arguments: &str, says: &[&str]| {
        operators.api.patch(what, json!({"spec": on}));
        cluster.exits(2, &format!("mtu set --cluster lab --yes {arguments}"), says);
        operators.api.patch(what, json!({"spec": off}));
    };
    let (network, state) = ("network.operator cluster", |state| json!({"managementState": state}));
    refused(network, state("Unmanaged"), state("Managed"), "--overlay 8900", &["not Managed"]);
    let ipsec = |config| json!({"defaultNetwork": {"ovnKubernetesConfig": {"ipsecConfig": config}}});
    let (on, off) = (ipsec(json!({"mode": "Full"})), ipsec(json!({"mode": "Disabled"})));
    refused(network, on, off, "--overlay 9000", &["IPsec needs 146 bytes", "--overlay 8980 or less"]);

    operators.define_secondary_networks();
    let define = |name: &str, rest: &str| {
        let config = format!(r#"{{"name":"{name}","type":"ovn-k8s-cni-overlay",{rest}}}"#);
        operators
            .api
            .patch(&format!("network-attachment-definitions {name}"), json!({"spec": {"config": config}}));
    };
    define("own", r#""topology":"layer2","mtu":9026"#);
    define("follows", r#""topology":"localnet""#);
    cluster.refuses(
        "mtu set --cluster lab --yes --machine 9125 --overlay 8900",
        "the network own has its own MTU of 9026",
    );
    cluster
        .refuses("mtu set --cluster lab --yes --machine 9200 --overlay 9100", "the localnet network follows");
    operators.api.kubectl("delete network-attachment-definitions --all", "");

    let set_degraded = |status| {
        let conditions =
            json!([{"type": "Degraded", "status": status, "lastTransitionTime": "2025-01-01T00:00:00Z"}]);
        operators.api.patch("mcp infra --subresource status", json!({"status": {"conditions": conditions}}));
    };
    set_degraded("True");
    cluster.refuses("mtu set --cluster lab --yes --overlay 8900", "MachineConfigPool infra is Degraded");
    set_degraded("False");

    let link = |mtu: u32| json!([{"name": "eth0", "mtu": mtu, "vfGroups": [{"policyName": "vfs"}]}]);
    for (group, kind, plural, spec, says) in [
        (
            "nmstate.io",
            "NodeNetworkConfigurationPolicy",
            "nodenetworkconfigurationpolicies",
            json!({"nodeSelector": {"pool": "infra"}, "desiredState": {"interfaces": link(9126)}}),
            "NodeNetworkConfigurationPolicy n2",
        ),
        (
            "sriovnetwork.openshift.io",
            "SriovNetworkNodeState",
            "sriovnetworknodestates",
            json!({"interfaces": link(9126)}),
            "SriovNetworkNodePolicy vfs",
        ),
    ] {
        operators.api.create(schemaless_crd(&format!("{group}/v1"), kind, plural, "Cluster"));
        let object = json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": "n2"}, "spec": spec});
        until("the kind is served", || operators.api.try_kubectl("create -f -", &object.to_string()).is_ok());
        cluster.exits(
            2,
            "mtu set --cluster lab --machine 9200 --yes",
            &["lab/n2", says, "Change 9126 to 9200"],
        );
        operators.api.kubectl(&format!("delete {plural} n2"), "");
    }
    assert_eq!(cluster.json("rollout list"), json!([]));
}

fn an_abort_in_any_phase_loses_nothing_and_restores_the_operators() {
    let (cluster, operators) = OvnCluster::with_operators(SMALL);
    let traffic = cluster.traffic();
    for (from, to, phases) in [(SMALL, LARGE, ["migrate", "finalize"]), (LARGE, SMALL, ["migrate", "resize"])]
    {
        cluster.ok(&format!("{} --wait", from.command()));
        for phase in phases {
            cluster.begin(to);
            let at =
                cluster.latest()["phases"].as_array().unwrap().iter().position(|name| name == phase).unwrap();
            // Pool a alone gets through the phase.
            for earlier in 0..=at {
                cluster.ok("pool pause b");
                cluster.ok("pool resume a");
                until("pool a is through", || cluster.latest()["pools"][0]["finished"][earlier] == 1);
                if earlier < at {
                    cluster.ok("pool pause a");
                    cluster.ok("pool resume b");
                    until("pool c is through", || cluster.latest()["pools"][2]["finished"][earlier] == 1);
                }
            }
            assert_eq!(cluster.latest()["phase"], phase);
            cluster.abort();
            cluster.ok("pool resume b");
            cluster.until_ended("aborted");
            cluster.assert_at(from);
            operators.assert_settled(from.overlay, &[]);
        }
        operators.enable_node_disruption_policies();
    }
    assert_no_loss(traffic);
    assert_eq!(operators.logged("rebooted"), [""; 0]);
}

fn an_abort_waits_for_a_migration_that_the_operator_has_yet_to_take_up() {
    let (cluster, operators) = OvnCluster::with_operators(SMALL);
    let traffic = cluster.traffic();
    operators.with_network_operator_stalled(|| {
        cluster.ok(&LARGE.command());
        cluster.until_it_waits_for("the network operator has yet to give ovnkube");
        cluster.abort();
        cluster.until_it_waits_for("has yet to take up the migration");
        cluster.assert_machine_at(9000);
    });
    cluster.until_ended("aborted");
    cluster.assert_at(SMALL);
    assert_no_loss(traffic);
    operators.assert_settled(1400, &[]);
    assert_eq!(operators.logged("rebooted"), [""; 0]);
}

fn a_node_whose_ovnkube_finds_br_ex_too_small_catches_up() {
    let (mut cluster, operators) = OvnCluster::with_operators(SMALL);
    for (to, is_new) in [(LARGE, true), (Mtus { machine: 9100, overlay: 9000 }, false)] {
        cluster.nodes[2].agent = None;
        cluster.ok(&format!("{} --skip n3 --wait", to.command()));
        cluster.crash_ovnkube(2);
        if is_new {
            cluster.vsctl(2, "del-port ovn-k8s-mp0 -- del-port veth0 -- del-port veth1");
        }
        cluster.start_agent(2).unwrap();
        let started = format!("started {} 0", to.overlay);
        until("ovnkube has started", || cluster.ovnkube_log(2).last() == Some(&started));
        if is_new {
            (0..2).for_each(|pod| cluster.plug(2, pod));
        }
        until("the pods have their MTU", || {
            cluster.status(2)["network"]["pods"] == json!([{"mtu": to.overlay, "count": 2}])
        });
        cluster.until_ended("succeeded");
        cluster.forget_crashes(2);
        cluster.assert_at(to);
    }
    operators.assert_settled(9000, &[]);
}

fn flows_that_come_late_do_not_stop_a_change() {
    let (cluster, _operators) = OvnCluster::with_operators(SMALL);
    cluster.ok(&format!("{} --pause-before c", LARGE.command()));
    cluster.until_it_waits_for("paused");
    assert!(run_container_hook(&cluster, &cluster.nodes[0]));
    let bridge = cluster.root(0).join("run/openvswitch/br-int.mgmt");
    let flow = format!("unix:{} priority=65535", bridge.display());
    exec(cluster.host(0), &format!("ovs-ofctl add-flow {flow},actions=drop"));
    cluster.ok("pool resume c");
    until("a probe has failed", || cluster.log("n1").contains("OVN may not be ready yet"));
    exec(cluster.host(0), &format!("ovs-ofctl --strict del-flows {flow}"));
    cluster.until_ended("succeeded");
    // ovnkube gives new pods the right MTU, so nothing has to hold them any more.
    assert!(!run_container_hook(&cluster, &cluster.nodes[0]));
    cluster.assert_at(LARGE);
}
