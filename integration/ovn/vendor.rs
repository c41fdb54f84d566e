//! `--strategy mco`, on a cluster with no agents.

use serde_json::json;

use crate::cluster::until;
use crate::harness::Test;
use crate::ovn::Operators;
use crate::site::{SMALL, Site, WITH_API};
use crate::tests;

pub fn all() -> Vec<Test> {
    tests![WITH_API; five_pools_update_one_at_a_time_through_pauses_a_restart_a_bad_port_and_an_abort]
}

const CHANGE: &str = "mtu set --cluster lab --machine 9000 --overlay 8900 --strategy mco";
const ORDER: &str = "--pools worker,apps,gateways,storage,master";

fn five_pools_update_one_at_a_time_through_pauses_a_restart_a_bad_port_and_an_abort() {
    let mut site = Site::wire(6, SMALL);
    site.start_coordinator().unwrap();
    let pools = ["worker", "worker", "apps", "gateways", "storage", "master"];
    let operators = Operators::start(&site, &pools, SMALL.overlay);

    operators.set_network_health(None);
    site.exits(2, &format!("{CHANGE} --dry-run"), &["has not reported its health"]);
    operators.set_network_health(Some("False"));
    let plan = site.ok(&format!("{CHANGE} --dry-run"));
    assert!(plan.contains("Reboots of each node: 3") && plan.contains("18 reboots in all"), "{plan}");
    site.exits(2, &format!("{CHANGE} --yes --pools worker"), &["each MachineConfigPool", "lab/master"]);

    site.write(
        3,
        "etc/NetworkManager/system-connections/a.nmconnection",
        "[connection]\ninterface-name=eth0\n[ethernet]\nmtu=1500",
    );
    site.exits(
        1,
        &format!("{CHANGE} --yes --wait"),
        &["rolled back", "lab/n4", "a.nmconnection gives eth0 MTU 1500"],
    );
    std::fs::remove_dir_all(site.root(3).join("etc")).unwrap();
    assert_eq!(operators.did("applied"), [""; 0]);

    // One that is aborted takes back only the pools that it has reached.
    site.ok(&format!("{CHANGE} --yes {ORDER} --pause-before apps"));
    site.until_it_waits_for("sluice pool resume lab/apps");
    site.exits(2, &format!("{CHANGE} --yes"), &["rollout 2", "still at work"]);
    site.exits(2, "cluster remove lab", &["rollout 2 has work left"]);
    site.ok("rollout abort 2 --wait");
    site.ok("pool resume lab/apps");
    assert_eq!(operators.did("rebooted"), ["n1", "n2", "n1", "n2"]);
    site.assert_machine_at(1500);
    operators.assert_at_rest(1400, &[]);

    operators.patch("mcp gateways", json!({"spec": {"paused": true}}));
    until("the pause is seen", || site.json("pool list").to_string().contains(r#""paused_in_cluster":true"#));
    let later = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(48)).strftime("%a 01:00-05:00");
    let mut set = site.sluice("pool set lab/storage --window").unwrap();
    assert!(set.arg(later.to_string()).output().unwrap().status.success());
    site.set_switch_port(&site.nodes[4], 4000).unwrap();
    site.exits(0, &format!("{CHANGE} --yes {ORDER}"), &["gateways is paused", "18 reboots"]);
    site.until_it_waits_for("sluice pool resume lab/gateways");
    site.coordinator = None;
    site.start_coordinator().unwrap();
    site.ok("pool resume lab/gateways");
    site.until_it_waits_for("maintenance window");
    assert_eq!(operators.did("rebooted")[4..], ["n1", "n2", "n3", "n4"]);
    site.ok("pool set lab/storage --no-windows");

    site.exits(1, "rollout watch 3", &["halted", "the path to 192.0.2.5 does not carry 9000 bytes"]);
    site.set_switch_port(&site.nodes[4], 9216).unwrap();
    site.ok("rollout retry 3");
    until("the last pass has begun", || operators.did("rebooted").len() > 16);
    site.coordinator = None;
    site.start_coordinator().unwrap();
    site.exits(2, "rollout abort 3", &["no safe way back"]);
    site.until_ended("succeeded");

    assert_eq!(operators.did("rebooted")[4..], ["n1", "n2", "n3", "n4", "n5", "n6"].repeat(3));
    assert_eq!(operators.did("together"), [""; 0]);
    site.assert_machine_at(9000);
    operators.assert_at_rest(8900, &["gateways"]);
    assert_eq!(site.json("mtu list"), json!([]));
}
