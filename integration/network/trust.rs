//! These tests cover enrolment, roles, and the renewal and revocation of certificates.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};
use sluice_test_kit::cluster::Cluster;
use sluice_test_kit::lab::{LARGE, SMALL};
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["ip"];
        a_token_enrols_only_as_often_and_as_long_as_it_says,
        a_token_gives_only_the_cluster_and_the_labels_that_it_was_made_for,
        a_node_without_a_token_waits_for_approval,
        a_key_approved_in_advance_enrols_and_no_other_does,
        a_node_cannot_act_as_an_admin_or_relabel_itself,
        a_removed_node_stays_out_even_with_a_valid_token,
        certificates_renew_before_and_after_they_expire,
        a_context_from_another_coordinator_is_refused,
    ]
}

fn with_no_agents(nodes: u8) -> Cluster {
    let mut cluster = Cluster::build(nodes, SMALL, "");
    cluster.start_coordinator().unwrap();
    cluster
}

fn identity(cluster: &Cluster) -> Value {
    serde_json::from_str(&std::fs::read_to_string(cluster.dir.join("n1/state/identity.json")).unwrap())
        .unwrap()
}

fn until_connected(cluster: &Cluster, node: usize) {
    until("the agent is connected", || cluster.status(node)["connected"] == true);
}

/// Writes a copy of the admin's context with another certificate and key, and returns the flag that selects it.
fn context_with(cluster: &Cluster, certificate: &str, key: &str) -> String {
    let mut context: toml::Table = std::fs::read_to_string(cluster.context()).unwrap().parse().unwrap();
    context.extend([("certificate".into(), certificate.into()), ("key".into(), key.into())]);
    let path = cluster.dir.join("borrowed.toml");
    std::fs::write(&path, context.to_string()).unwrap();
    format!("--context {}", path.display())
}

fn context_of(cluster: &Cluster, identity: &Value) -> String {
    context_with(
        cluster,
        identity["enrolment"]["certificate"].as_str().unwrap(),
        identity["key"].as_str().unwrap(),
    )
}

fn a_token_gives_only_the_cluster_and_the_labels_that_it_was_made_for() {
    let mut cluster = with_no_agents(2);
    // The agent is restarted for each token, since a running one would wait before it asks again.
    let offer = |cluster: &mut Cluster, node: usize, options: &str| {
        let token = cluster.ok(&format!("token create {options}"));
        std::fs::write(cluster.token_file(cluster.nodes[node].pool), token).unwrap();
        cluster.nodes[node].agent = None;
        cluster.start_agent(node).unwrap();
    };
    offer(&mut cluster, 0, "");
    cluster.until_connection_problem(0, "does not give the labels pool=a");
    offer(&mut cluster, 0, "--label pool=a --label rack=7");
    until_connected(&cluster, 0);
    assert_eq!(cluster.json("node show n1")["labels"], json!({"pool": "a", "rack": "7"}));

    for (options, refusal) in [
        ("--label pool=b", "already has nodes, and the join token does not name it"),
        ("--label pool=b --cluster edge-*", "is for cluster \"edge-*\""),
        ("--label pool=c --cluster lab", "does not give the labels pool=b"),
    ] {
        offer(&mut cluster, 1, options);
        cluster.until_connection_problem(1, refusal);
    }
    assert!(cluster.ok("audit").contains("does not name it"));
    offer(&mut cluster, 1, "--label pool=b --cluster l*");
    until_connected(&cluster, 1);
    cluster.exits(2, "token create --label a=b --label a=c", &["given twice"]);
    cluster.exits(2, "token create --cluster a?", &["not a valid cluster name or pattern"]);
}

fn a_token_enrols_only_as_often_and_as_long_as_it_says() {
    let mut cluster = with_no_agents(2);
    let file = cluster.token_file("a");
    std::fs::write(&file, cluster.ok("token create --cluster lab --label pool=a --ttl 1ms")).unwrap();
    cluster.start_agent(0).unwrap();
    cluster.until_connection_problem(0, "wrong, expired or used up");

    let token = cluster.ok("token create --cluster lab --label pool=a --uses 1");
    std::fs::write(&file, format!("\u{feff}{}\r\n", token.trim())).unwrap();
    until_connected(&cluster, 0);
    cluster.nodes[1].pool = "a";
    cluster.start_agent(1).unwrap();
    cluster.until_connection_problem(1, "wrong, expired or used up");
    assert_eq!(cluster.json("node list").as_array().unwrap().len(), 1);

    for name in [
        "coordinator/admin.toml",
        "coordinator/ca.key",
        "coordinator/secrets.key",
        "coordinator/sluice.db",
        "coordinator/sluice.db-wal",
        "n1/state/identity.json",
    ] {
        let path = cluster.dir.join(name);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{name}");
        assert!(
            !String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(token.trim()),
            "{name} holds the token"
        );
    }
}

fn a_node_without_a_token_waits_for_approval() {
    let mut cluster = with_no_agents(1);
    cluster.start_agent(0).unwrap();
    cluster.until_connection_problem(0, "sluice node approve lab/n1");
    let listed = &cluster.json("node list")[0];
    assert_eq!(
        (&listed["state"], &listed["fingerprint"]),
        (&json!("pending"), &cluster.status(0)["fingerprint"])
    );
    assert_eq!(cluster.json("node approve n1 --labels site=7")["labels"], json!({"pool": "a", "site": "7"}));
    until_connected(&cluster, 0);
}

fn a_key_approved_in_advance_enrols_and_no_other_does() {
    let mut cluster = with_no_agents(1);
    cluster.ok(&format!("node approve lab/n1 --fingerprint {}", "ab".repeat(32)));
    cluster.start_agent(0).unwrap();
    cluster.until_connection_problem(0, "waiting for approval");
    let key = cluster.status(0)["fingerprint"].as_str().unwrap().to_owned();
    cluster.nodes[0].agent = None;
    cluster.ok("node remove n1");

    assert_eq!(cluster.json(&format!("node approve lab/n1 --fingerprint {key}"))["state"], "approved");
    cluster.coordinator = None;
    cluster.start_coordinator().unwrap();
    cluster.start_agent(0).unwrap();
    until_connected(&cluster, 0);
    cluster.exits(2, &format!("node approve lab/n2 --fingerprint {key}"), &["already belongs to lab/n1"]);
}

fn a_node_cannot_act_as_an_admin_or_relabel_itself() {
    let mut cluster = Cluster::start(1, SMALL);
    let as_node = context_of(&cluster, &identity(&cluster));
    for command in [
        "token create",
        "node list",
        "node label n1 a=b",
        "node remove n1",
        "pool pause a",
        "rollout abort 1",
        &LARGE.command(),
    ] {
        cluster.exits(2, &format!("{command} {as_node}"), &["only an admin"]);
    }

    cluster.nodes[0].agent = None;
    cluster.nodes[0].pool = "b";
    cluster.start_agent(0).unwrap();
    until_connected(&cluster, 0);
    assert_eq!(cluster.json("node show n1")["pool"], "a");

    std::fs::create_dir(cluster.dir.join("n1/agent.toml.d")).unwrap();
    std::fs::write(cluster.dir.join("n1/agent.toml.d/name.toml"), "node = \"n2\"").unwrap();
    cluster.nodes[0].agent = None;
    cluster.on_node(0).exits(
        2,
        &format!("agent --config {}/n1/agent.toml", cluster.dir.display()),
        &["enrolled as lab/n1"],
    );
}

fn a_removed_node_stays_out_even_with_a_valid_token() {
    let mut cluster = Cluster::start(1, SMALL);
    let before = identity(&cluster);
    cluster.ok("node remove n1");
    cluster.until_connection_problem(0, "revoked");
    cluster.coordinator = None;
    cluster.start_coordinator().unwrap();
    cluster.nodes[0].agent = None;
    // An agent that starts from an earlier copy of the identity does not know that its key is revoked.
    std::fs::write(cluster.dir.join("n1/state/identity.json"), before.to_string()).unwrap();
    cluster.start_agent(0).unwrap();
    cluster.until_connection_problem(0, "revoked");
    assert_eq!(cluster.json("node list"), json!([]));

    cluster.nodes[0].agent = None;
    std::fs::remove_file(cluster.dir.join("n1/state/identity.json")).unwrap();
    cluster.start_agent(0).unwrap();
    until_connected(&cluster, 0);
}

fn certificates_renew_before_and_after_they_expire() {
    let mut cluster = Cluster::start_with(1, SMALL, "node_certificate_lifetime = \"4s\"");
    std::fs::remove_file(cluster.token_file("a")).unwrap();
    let first = identity(&cluster);
    until("the certificate is renewed", || {
        cluster.ok(&format!("{} --dry-run", LARGE.command()));
        identity(&cluster)["enrolment"] != first["enrolment"]
    });

    // With a clock that is far behind, the agent thinks that its certificate is fine.
    cluster.nodes[0].agent = None;
    let mut stale = identity(&cluster);
    stale["enrolment"]["renew_at"] = json!("2999-01-01T00:00:00Z");
    std::fs::write(cluster.dir.join("n1/state/identity.json"), stale.to_string()).unwrap();
    let as_node = context_of(&cluster, &stale);
    until("it has expired", || {
        cluster.run(&format!("node list {as_node}")).unwrap_err().to_string().contains("expired")
    });
    cluster.start_agent(0).unwrap();
    until_connected(&cluster, 0);
    assert!(cluster.log("n1").contains("has expired"));
    assert_eq!(identity(&cluster)["key"], first["key"]);
}

fn a_context_from_another_coordinator_is_refused() {
    let (ours, theirs) = (with_no_agents(0), with_no_agents(0));
    ours.exits(2, &format!("node list --context {}", theirs.context().display()), &["certificate"]);
    let foreign: toml::Table = std::fs::read_to_string(theirs.context()).unwrap().parse().unwrap();
    let borrowed =
        context_with(&ours, foreign["certificate"].as_str().unwrap(), foreign["key"].as_str().unwrap());
    ours.exits(2, &format!("token create {borrowed}"), &["no answer"]);
}
