//! These tests cover contexts, the audit trail, metrics and rollout history.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use sluice_test_kit::fleet::{Fleet, PREP, instant_steps, snos};
use sluice_test_kit::paths::checkout;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    let plain = tests![&[];
        a_read_only_context_sees_all_and_changes_nothing,
        revoked_and_expired_contexts_are_refused_after_a_restart_too,
        the_audit_trail_names_who_did_what_and_history_is_bounded,
    ];
    let metrics = tests![&["curl", "promtool"]; metrics_name_no_node_and_the_alert_rules_use_only_them];
    let on_etcd = tests![&["etcd", "curl"]; revoking_admin_covers_a_standbys_file_that_was_never_used];
    plain.into_iter().chain(metrics).chain(on_etcd).collect()
}

fn a_read_only_context_sees_all_and_changes_nothing() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.enrol(snos(1, |_| String::new()), instant_steps());
    fleet.ok(&format!("{PREP} --pools default --wait"));
    fleet.ok("context create noc --role read-only");
    assert_eq!(fleet.path("noc.toml").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    fs::write(fleet.path("pools.yaml"), "pools: [{name: a, selector: {a: b}}]").unwrap();
    let before = fleet.json("audit").as_array().unwrap().len();

    let starts = [
        "upgrade start --pools default",
        "mtu set --pools default --machine 9000",
        "kubeletconfig create --pools default --pod-pids-limit 8192",
        "apply -f pools.yaml",
    ];
    let reads =
        ["node list", "pool list", "rollout report 1", "audit", "context list", "cluster list", "mtu list"];
    for command in reads.map(String::from).into_iter().chain(starts.map(|it| format!("{it} --dry-run"))) {
        fleet.ok(&format!("{command} --context noc.toml"));
    }
    let changes = [
        "token create",
        "context create x --role admin",
        "context revoke admin",
        "node label sno a=b",
        "node remove sno",
        "node approve sno",
        "node confirm --all",
        "pool set default --canaries 1",
        "pool pause default",
        "pool resume default",
        "pool delete a",
        "rollout abort 1",
        "rollout retry 1",
        "rollout approve 1",
        "rollout skip 1 sno",
        "cluster remove a",
        "mtu unset --cluster a",
    ];
    assert_eq!(fleet.json("audit").as_array().unwrap().len(), before);
    for command in changes.map(String::from).into_iter().chain(starts.map(|it| format!("{it} --yes"))) {
        fleet.exits(2, &format!("{command} --context noc.toml"), &["is read-only"]);
        let last = fleet.json("audit").as_array().unwrap().last().unwrap().clone();
        assert!(
            last["by"] == "noc" && command.starts_with(last["action"].as_str().unwrap()),
            "{command}: {last}"
        );
        assert!(last["refused"].as_str().unwrap().contains("is read-only"));
    }
    assert!(!fleet.path("x.toml").exists() && !fleet.ok("pool list").contains("a=b"));
}

fn revoked_and_expired_contexts_are_refused_after_a_restart_too() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.ok("context create ops --role admin");
    fleet.ok("context create brief --role admin --ttl 1s");
    fleet.exits(2, "context create ops --role admin", &["ops.toml exists"]);
    fleet.exits(2, "context create ops --role admin -f other.toml", &["already a context"]);
    fleet.exits(2, "context create sluice --role admin", &["Sluice's own"]);
    until("it has expired", || {
        !fleet.cli("pool list --context brief.toml").output().unwrap().status.success()
    });
    fleet.exits(2, "pool list --context brief.toml", &["has expired"]);

    fleet.ok("context create deputy --role admin --context ops.toml");
    fleet.ok("context create intern --role read-only --context deputy.toml");
    fleet.ok(&format!("node approve lab/n1 --fingerprint {} --context deputy.toml", "ab".repeat(32)));
    for context in ["c0/admin", "deputy"] {
        fleet.ok(&format!("token create --context {context}.toml"));
    }
    assert_eq!(fleet.json("context revoke ops")["also_revoked"], serde_json::json!(["deputy", "intern"]));
    fleet.exits(2, "pool list --context intern.toml", &["\"intern\" has been revoked"]);
    let kept = &fleet.json("backup fleet.backup --state-dir c0")["records"];
    assert!(kept["token"] == 1 && kept["approval"].is_null(), "{kept}");
    assert!(fleet.ok("audit --by intern").contains("has been revoked"));

    fleet.ok("context revoke admin");
    fleet.coordinators[0] = None;
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.exits(2, "pool list", &["\"admin\" has been revoked"]);
    fleet.exits(2, "pool list --context ops.toml", &["\"ops\" has been revoked"]);

    fleet.coordinators[0] = None;
    fs::remove_file(fleet.path("c0/admin.toml")).unwrap();
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.ok("context create ops --role admin -f other.toml");
}

fn revoking_admin_covers_a_standbys_file_that_was_never_used() {
    let mut fleet = Fleet::on_etcd(64);
    // Certificates are dated to the second.
    let made_by = jiff::Timestamp::now().as_second();
    until("the next second has begun", || jiff::Timestamp::now().as_second() > made_by);
    fleet.ok("context revoke admin");
    fleet.signal(0, nix::sys::signal::Signal::SIGTERM);
    fleet.until_active(1);
    fleet.exits(2, "pool list --context c1/admin.toml", &["has been revoked"]);

    fleet.coordinators[0] = None;
    fs::remove_file(fleet.path("c0/admin.toml")).unwrap();
    fleet.start_coordinator(0);
    fleet.until_logged(0, "standing by");
    fleet.ok("pool list");
}

fn the_audit_trail_names_who_did_what_and_history_is_bounded() {
    let mut fleet = Fleet::on_sqlite("keep_rollouts = 2\nkeep_audit_entries = 6");
    fleet.enrol(snos(1, |_| String::new()), instant_steps());
    fleet.ok("context create ops --role admin");
    for _ in 0..2 {
        fleet.ok(&format!("{PREP} --pools default --wait"));
        fleet.ok("upgrade abort --pools default --yes --wait --context ops.toml");
    }
    fleet.ok("pool pause default --reason CHG-1042 --context ops.toml");
    fleet.ok("pool pause default");
    fleet.exits(2, "pool pause none", &["no pool"]);
    fleet.coordinators[0] = None;
    fleet.start_coordinator(0);
    fleet.until_active(0);

    let entries = fleet.json("audit");
    let lines = entries
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {} {} {}", it["id"], it["by"], it["action"], it["rollout"]));
    let expected = [
        r#"2 "admin" "context create" null"#,
        r#"3 "admin" "upgrade prep" 1"#,
        r#"4 "ops" "upgrade abort" 2"#,
        r#"5 "admin" "upgrade prep" 3"#,
        r#"6 "ops" "upgrade abort" 4"#,
        r#"7 "ops" "pool pause" null"#,
        r#"8 "admin" "pool pause" null"#,
    ];
    assert_eq!(lines.collect::<Vec<_>>(), expected);
    assert_eq!(entries[6]["refused"], "there is no pool \"none\"");
    assert_eq!(fleet.ok("audit --by ops -o csv").lines().filter(|line| line.contains("CHG-1042")).count(), 1);
    fleet.exits(2, "pool resume default -o csv", &["print CSV"]);
    let rollouts = fleet.json("rollout list");
    assert_eq!(Vec::from_iter(rollouts.as_array().unwrap().iter().map(|it| &it["id"])), [3, 4]);
}

fn metrics_name_no_node_and_the_alert_rules_use_only_them() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.enrol(
        snos(3, |_| String::new()),
        Box::new(|node, _, _| (Default::default(), (node == 0).then(|| "no".into()))),
    );
    fleet.exits(1, &format!("{PREP} --pools default --wait"), &["halted"]);
    until("all have reported", || {
        fleet.metric(0, "sluice_step_duration_seconds_count{step=\"prep\",result=\"succeeded\"}") == Some(2.0)
    });
    assert_eq!(fleet.metric(0, "sluice_rollouts{state=\"halted\"}"), Some(1.0));
    assert_eq!(fleet.metric(0, "sluice_nodes_failed"), Some(1.0));
    let metrics = fleet.metrics(0);
    assert!(!metrics.contains("site-") && !metrics.contains("sno"), "{metrics}");

    let rules = fs::read_to_string(checkout("examples/prometheus-rules.yaml")).unwrap();
    let words = rules.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    for name in BTreeSet::from_iter(words.filter(|word| word.starts_with("sluice_"))) {
        assert!(
            metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name)),
            "there is no metric {name}"
        );
    }
    let tests = fs::read_to_string(checkout("integration/fleet/alerts.yaml")).unwrap();
    rules
        .lines()
        .filter_map(|line| line.split_once("- alert: "))
        .for_each(|(_, name)| assert_says(&tests, name));
    for (verb, file) in
        [("check", "examples/prometheus-rules.yaml"), ("test", "integration/fleet/alerts.yaml")]
    {
        let output = fleet.command("promtool", &format!("{verb} rules")).arg(checkout(file)).output();
        assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    }
}
