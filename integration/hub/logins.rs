//! This test logs in with tokens that the real kube-apiserver has issued, and checks.

use std::fs;

use serde_json::{Value, json};
use sluice_test_kit::fleet::PREP;
use sluice_test_kit::prelude::*;

use crate::hub::{Hub, PROGRAMS};

pub fn all() -> Vec<Test> {
    tests![PROGRAMS; a_login_has_the_roles_of_its_groups_and_is_named_in_the_audit_trail]
}

/// Service accounts stand in for people, and their namespaces for groups.
const CONFIG: &str = r#"
    [[login.groups]]
    group = "system:serviceaccounts:edge"
    role = "operator"
    clusters = ["site-00000"]
    [[login.groups]]
    group = "system:serviceaccounts:edge"
    role = "viewer"
    [[login.groups]]
    group = "system:serviceaccounts:leads"
    role = "admin"
"#;

/// Logs in with the token as `oc`'s present login. Returns whether that worked, and what was printed.
fn log_in(hub: &Hub, token: &str, flags: &str) -> (bool, String) {
    let mut config: Value = serde_json::from_slice(&fs::read(hub.api.kubeconfig("admin")).unwrap()).unwrap();
    config["users"][0]["user"] = json!({"token": token.trim()});
    fs::write(hub.api.kubeconfig("person"), config.to_string()).unwrap();
    let output =
        hub.cli(&format!("login {flags}")).env("KUBECONFIG", hub.api.kubeconfig("person")).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn a_login_has_the_roles_of_its_groups_and_is_named_in_the_audit_trail() {
    let mut hub = Hub::start_with(CONFIG);
    let [token, stranger, lead] = ["edge", "other", "leads"].map(|team| {
        hub.oc(&format!("create namespace {team}"));
        hub.oc(&format!("create serviceaccount one -n {team}"));
        hub.oc(&format!("create token one -n {team}"))
    });
    let first = "--context mine/me.toml --coordinator https://192.0.2.1:7443 --ca-file c0/ca.crt";
    for (token, flags, refusal) in [
        (token.as_str(), "", "holds a key context"),
        (&token, "--context mine/me.toml", "no earlier login"),
        ("forged", first, "does not accept the token"),
        (&stranger, first, "has a role here"),
    ] {
        let (has_worked, printed) = log_in(&hub, token, flags);
        assert!(!has_worked && printed.contains(refusal), "{printed}");
    }
    let name = "user:system:serviceaccount:edge:one";
    assert_says(&log_in(&hub, &token, first).1, "operator of cluster site-00000; viewer");
    assert_eq!(hub.json("node list --context mine/me.toml").as_array().unwrap().len(), 4);
    hub.refuses(&format!("{PREP} --pools default --context mine/me.toml"), "outside the scope");
    let rollout = hub.json(&format!("{PREP} --nodes site-00000/sno --wait --context mine/me.toml"));
    assert_eq!(rollout["started_by"], name);
    let trail = hub.ok(&format!("audit --by {name}"));
    ["login", "upgrade prep"].iter().for_each(|action| assert_says(&trail, action));
    assert!(!hub.ok("audit -o json").contains(token.trim()) && !hub.log(0).contains(token.trim()));

    hub.ok(&format!("context revoke {name}"));
    hub.refuses("node list --context mine/me.toml", "has been revoked");
    hub.coordinators[0] = None;
    fs::write(hub.path("coordinator.toml"), format!("[login]\nttl = \"8s\"\n{CONFIG}")).unwrap();
    hub.flags += " --dashboard-listen 192.0.2.1:7444 --dashboard-url https://sluice.example.com";
    hub.start_coordinator(0);
    hub.until_active(0);
    assert_says(
        &log_in(&hub, &lead, &first.replace("me.toml", "lead.toml")).1,
        "https://sluice.example.com/#token=",
    );
    hub.ok("context create pipeline --role viewer --context mine/lead.toml");
    assert_says(&log_in(&hub, &token, "--context mine/me.toml").1, name);
    until("the login has expired", || {
        !hub.cli("pool list --context mine/me.toml").output().unwrap().status.success()
    });
    hub.refuses("pool list --context mine/me.toml", "run `sluice login`");

    // A later login clears expired ones away, but not one that has issued a context.
    assert!(log_in(&hub, &token, "--context mine/me.toml").0);
    assert_says(&hub.ok("context revoke user:system:serviceaccount:leads:one"), "pipeline is revoked");

    hub.api.process = None;
    assert_says(&log_in(&hub, &token, "--context mine/me.toml").1, "cannot check the token");
    hub.ok("pool list");
}
