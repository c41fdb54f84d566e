//! Live overlay changes, through the network operator.

use serde_json::json;
use sluice_demo::lab::Mtus;

use crate::cluster::{assert_no_loss, route_mtu, until};
use crate::harness::Test;
use crate::ovn::Operators;
use crate::site::{LARGE, SMALL, Site, WITH_API};
use crate::tests;

pub fn all() -> Vec<Test> {
    tests![WITH_API;
        an_abort_in_any_phase_loses_nothing_and_restores_the_operators,
        changes_lose_nothing_and_reboot_nothing_with_a_policy_or_paused_pools,
        an_abort_waits_for_a_migration_that_the_operator_has_yet_to_take_up,
    ]
}

fn changes_lose_nothing_and_reboot_nothing_with_a_policy_or_paused_pools() {
    let (mut site, operators) = Site::with_operators(Mtus { machine: 9126, overlay: 9026 });
    refusals(&site, &operators);
    let traffic = site.traffic();

    let to = Mtus { machine: 9100, overlay: 8900 };
    site.ok(&format!("{} --wait", to.command()));
    site.assert_at(to);
    assert_eq!(site.ovnkube_log(2), ["started 9026 0", "started 9026 8900", "started 8900 0"]);
    operators.assert_at_rest(8900, &[]);
    assert_eq!(operators.did("together"), [""; 0]);

    operators.offer_policies();
    let theirs = json!([{"path": "/etc/chrony.conf", "actions": [{"type": "None"}]}]);
    operators
        .patch("machineconfiguration cluster", json!({"spec": {"nodeDisruptionPolicy": {"files": theirs}}}));
    assert!(site.ok(&format!("{} --dry-run", SMALL.command())).contains("add policy"));
    site.ok(&format!("{} --wait", SMALL.command()));
    site.assert_at(SMALL);

    // A pod is born in the migration, and the coordinator dies in it.
    site.ok(&LARGE.command());
    until("the first node has restarted ovnkube", || site.ovnkube_log(0).len() == 6);
    site.coordinator = None;
    site.add_pod(0);
    assert_eq!(route_mtu(&site.nodes[0].pods[2].host.namespace, "198.18.2.2"), Some(1400));
    site.start_coordinator().unwrap();
    site.until_ended("succeeded");
    site.assert_at(LARGE);
    assert_no_loss(traffic);
    operators.assert_at_rest(8900, &[]);
    assert_eq!(
        operators.api.get("machineconfiguration cluster")["spec"]["nodeDisruptionPolicy"]["files"],
        theirs
    );

    let applied = operators.did("applied");
    site.ok("mtu set --cluster lab --machine 9100 --yes --wait");
    assert_eq!(operators.did("applied"), applied);
    assert_eq!(operators.did("rebooted"), [""; 0]);
}

fn refusals(site: &Site, operators: &Operators) {
    let refused = |what: &str, on, off, arguments: &str, says: &[&str]| {
        operators.patch(what, json!({"spec": on}));
        site.exits(2, &format!("mtu set --cluster lab --yes {arguments}"), says);
        operators.patch(what, json!({"spec": off}));
    };
    let (network, state) = ("network.operator cluster", |state| json!({"managementState": state}));
    refused(network, state("Unmanaged"), state("Managed"), "--overlay 8900", &["not Managed"]);
    let ipsec = |config| json!({"defaultNetwork": {"ovnKubernetesConfig": {"ipsecConfig": config}}});
    let (on, off) = (ipsec(json!({"mode": "Full"})), ipsec(json!({"mode": "Disabled"})));
    refused(network, on, off, "--overlay 9000", &["IPsec needs 146 bytes", "--overlay 8980 or less"]);

    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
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
        let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
        let crd = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": "Cluster", "names": {"kind": kind, "plural": plural}, "versions": versions}});
        operators.api.kubectl("create -f -", &crd.to_string());
        let object = json!({"apiVersion": format!("{group}/v1"), "kind": kind, "metadata": {"name": "n2"}, "spec": spec});
        until("the kind is served", || operators.api.try_kubectl("create -f -", &object.to_string()).is_ok());
        site.exits(2, "mtu set --cluster lab --machine 9200 --yes", &["lab/n2", says, "Change 9126 to 9200"]);
        operators.api.kubectl(&format!("delete {plural} n2"), "");
    }
    assert_eq!(site.json("rollout list"), json!([]));
}

fn an_abort_in_any_phase_loses_nothing_and_restores_the_operators() {
    let (site, operators) = Site::with_operators(SMALL);
    let traffic = site.traffic();
    for (from, to, phases) in [(SMALL, LARGE, ["migrate", "finalize"]), (LARGE, SMALL, ["migrate", "resize"])]
    {
        site.ok(&format!("{} --wait", from.command()));
        for phase in phases {
            site.begin(to);
            let at =
                site.latest()["phases"].as_array().unwrap().iter().position(|name| name == phase).unwrap();
            // Pool a alone gets through the phase.
            for earlier in 0..=at {
                site.ok("pool pause b");
                site.ok("pool resume a");
                until("pool a is through", || site.latest()["pools"][0]["finished"][earlier] == 1);
                if earlier < at {
                    site.ok("pool pause a");
                    site.ok("pool resume b");
                    until("pool c is through", || site.latest()["pools"][2]["finished"][earlier] == 1);
                }
            }
            assert_eq!(site.latest()["phase"], phase);
            site.abort();
            site.ok("pool resume b");
            site.until_ended("aborted");
            site.assert_at(from);
            operators.assert_at_rest(from.overlay, &[]);
        }
        operators.offer_policies();
    }
    assert_no_loss(traffic);
    assert_eq!(operators.did("rebooted"), [""; 0]);
}

fn an_abort_waits_for_a_migration_that_the_operator_has_yet_to_take_up() {
    let (site, operators) = Site::with_operators(SMALL);
    let traffic = site.traffic();
    operators.with_network_operator_stalled(|| {
        site.ok(&LARGE.command());
        site.until_it_waits_for("the network operator has yet to give ovnkube");
        site.abort();
        site.until_it_waits_for("has yet to take up the migration");
        site.assert_machine_at(9000);
    });
    site.until_ended("aborted");
    site.assert_at(SMALL);
    assert_no_loss(traffic);
    operators.assert_at_rest(1400, &[]);
    assert_eq!(operators.did("rebooted"), [""; 0]);
}
