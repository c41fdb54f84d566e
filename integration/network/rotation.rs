//! These tests rotate the CA under real agents.

use std::fs;

use serde_json::{Value, json};
use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::{Lab, SMALL};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["ip"]; no_node_is_lost_and_the_old_ca_is_retired_at_both_ends, a_backup_from_before_an_unfinished_rotation_loses_no_node]
}

/// The agents keep the first CA in their file, as they would under a MachineConfig.
fn start() -> Cluster {
    let mut cluster = Cluster::build(2, SMALL, "offline_after = \"2s\"");
    cluster.start_coordinator().unwrap();
    fs::copy(cluster.dir.join("coordinator/ca.crt"), cluster.dir.join("first.crt")).unwrap();
    for node in ["n1", "n2"] {
        let drop_ins = cluster.dir.join(node).join("agent.toml.d");
        fs::create_dir_all(&drop_ins).unwrap();
        fs::write(drop_ins.join("ca.toml"), format!("ca_file = {}", json!(cluster.dir.join("first.crt"))))
            .unwrap();
    }
    Lab::start(&mut cluster).unwrap();
    cluster
}

#[track_caller]
fn until_behind(cluster: &Cluster, nodes: Value) {
    until(&format!("the nodes behind are {nodes}"), || cluster.json("ca status")["nodes"] == nodes);
}

fn no_node_is_lost_and_the_old_ca_is_retired_at_both_ends() {
    let mut cluster = start();
    let dir = cluster.dir.clone();
    let context = |name: &str| format!("--context {}/{name}.toml", dir.display());
    for name in ["renewed", "forgotten"] {
        cluster.ok(&format!("context create {name} --role viewer -f {}/{name}.toml", dir.display()));
    }
    cluster.nodes[1].agent = None;
    fs::copy(cluster.context(), dir.join("copy.toml")).unwrap();
    cluster.refuses("ca rotate --finish --yes", "no rotation is under way");
    cluster.ok("ca rotate --yes");
    cluster.refuses("ca rotate --yes", "is under way");
    let offline = json!([{"node": "lab/n2", "why": "offline"}]);
    until_behind(&cluster, offline.clone());
    cluster.ok(&format!("context renew {}", context("renewed")));
    cluster.ok(&format!("pool list {}", context("forgotten")));
    cluster.refuses("ca rotate --finish --yes", "new CA: node lab/n2, context forgotten");
    cluster.refuses(&format!("ca rotate --finish --force --yes {}", context("copy")), "your own context");
    cluster.ok(&format!("context renew {}", context("copy")));
    cluster.ok(&format!("ca rotate --finish --force --yes {}", context("copy")));
    cluster.ok(&format!("pool list {}", context("renewed")));
    cluster.refuses(&format!("pool list {}", context("forgotten")), "has been retired");

    // The second node sleeps through two more rotations, which is as many as it may.
    for _ in 0..2 {
        until_behind(&cluster, offline.clone());
        cluster.ok("ca rotate --yes");
        cluster.ok("ca rotate --finish --force --yes");
    }
    cluster.refuses("ca rotate --yes", "would cut them off: lab/n2");
    cluster.start_coordinator().unwrap();
    cluster.nodes[0].agent = None;
    (0..2).for_each(|node| cluster.start_agent(node).unwrap());
    until_behind(&cluster, json!([]));
    cluster.wait_until_online().unwrap();
    let current = json!([cluster.json("ca status")["fingerprint"]]);
    assert_eq!([0, 1].map(|node| cluster.status(node)["trusted_cas"].clone()), [current.clone(), current]);
}

fn a_backup_from_before_an_unfinished_rotation_loses_no_node() {
    let mut cluster = start();
    let (state, backup) = (cluster.dir.join("coordinator"), cluster.dir.join("backup"));
    let identity = || fs::read(state.with_file_name("n1/state/identity.json")).unwrap();
    let (flags, before) = (format!("{} --state-dir {}", backup.display(), state.display()), identity());
    cluster.ok(&format!("backup {flags}"));
    cluster.ok("ca rotate --yes");
    until("the node has a certificate from the new CA", || identity() != before);
    cluster.coordinator = None;
    let key = fs::read(state.join("secrets.key")).unwrap();
    fs::remove_dir_all(&state).unwrap();
    fs::create_dir(&state).unwrap();
    fs::write(state.join("secrets.key"), key).unwrap();
    cluster.ok(&format!("restore {flags}"));
    cluster.start_coordinator().unwrap();
    cluster.wait_until_online().unwrap();

    // The CA that the restore has lost does not stay trusted past the next rotation.
    let current = json!([cluster.json("ca rotate --yes")["fingerprint"]]);
    cluster.ok("ca rotate --finish --force --yes");
    until("the node trusts only the current CA", || cluster.status(0)["trusted_cas"] == current);
}
