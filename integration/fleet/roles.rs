//! These tests cover roles and their scopes.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use sluice_test_kit::fleet::{Fleet, PREP, instant_steps, snos};
use sluice_test_kit::paths::source;
use sluice_test_kit::prelude::*;

pub fn all() -> Vec<Test> {
    tests![&["curl"]; every_route_is_granted_only_to_its_roles, a_scoped_user_sees_and_steers_only_their_own_part]
}

/// Each line has the role that a route needs, the route, and a body. Every name in it is outside the scoped callers'
/// scope. `list` is for a viewer with any scope, and `nobody` for no context at all.
const ROUTES: &str = r#"
    open     POST   /v1/agent/enrol {"node": "x/y", "csr": "", "labels": {}}
    open     POST   /v1/login {"token": "", "csr": ""}
    nobody   POST   /v1/agent/sync {"session": 1, "sequence": 1, "wait": false, "report": {"generation": 0, "facts": {}}}
    nobody   POST   /v1/agent/diagnosis []
    list     GET    /v1/context
    list     POST   /v1/context/renew {"csr": ""}
    list     POST   /v1/dashboard/links
    list     GET    /v1/contexts
    list     GET    /v1/audit
    list     GET    /v1/nodes
    list     GET    /v1/clusters
    list     GET    /v1/pools
    list     GET    /v1/mtu
    list     GET    /v1/kubeletconfigs
    list     GET    /v1/rollouts
    list     GET    /v1/openapi.json
    viewer   GET    /metrics
    viewer   GET    /v1/ca
    viewer   GET    /v1/nodes/{node}
    viewer   GET    /v1/clusters/{cluster}/diagnosis
    viewer   GET    /v1/kubeletconfigs/{cluster}
    viewer   GET    /v1/kubeletconfigs/{cluster}/{name}
    viewer   GET    /v1/rollouts/{id}
    viewer   GET    /v1/rollouts/{id}/report
    approver POST   /v1/rollouts/{id}/approve {}
    operator POST   /v1/rollouts/{id}/abort
    operator POST   /v1/rollouts/{id}/retry
    operator POST   /v1/rollouts/{id}/skip {"node": "x/y"}
    operator POST   /v1/pools/{pool}/pause {}
    operator POST   /v1/pools/{pool}/resume
    operator POST   /v1/mtu {"cluster": "site-00000", "machine": 1500}
    operator POST   /v1/kubeletconfigs KUBELETCONFIG
    operator POST   /v1/upgrades UPGRADE
    operator POST   /v1/agent-update {"image": "registry.example.com/a@sha256:0", "pools": ["default"]}
    admin    POST   /v1/apply {"manifest": {}}
    admin    POST   /v1/tokens {"ttl": "1h"}
    admin    POST   /v1/contexts {"name": "admin", "role": "admin", "ttl": "1h", "csr": CSR}
    admin    DELETE /v1/contexts/{name}
    admin    DELETE /v1/nodes/{node}
    admin    POST   /v1/nodes/{node}/approve {}
    admin    POST   /v1/nodes/{node}/labels {}
    admin    POST   /v1/approvals []
    admin    POST   /v1/confirmations {"nodes": []}
    admin    POST   /v1/clusters/{cluster} {"access": {"kind": "kubeconfig", "text": ""}}
    admin    DELETE /v1/clusters/{cluster}
    admin    POST   /v1/pools/{pool} {}
    admin    DELETE /v1/pools/{pool}
    admin    DELETE /v1/mtu/{cluster}
    admin    POST   /v1/ca/finish {}
    admin    POST   /v1/ca/rotate {}"#;
const ROLES: [&str; 4] = ["viewer", "operator", "approver", "admin"];

fn write_pem(fleet: &Fleet, name: &str) {
    let context: toml::Table =
        fs::read_to_string(fleet.path(&format!("{name}.toml"))).unwrap().parse().unwrap();
    let pem = ["certificate", "key"].map(|field| context[field].as_str().unwrap()).concat();
    fs::write(fleet.path(&format!("{name}.pem")), pem).unwrap();
}

fn every_route_is_granted_only_to_its_roles() {
    let mut fleet = Fleet::on_sqlite("");
    fleet.enrol(snos(1, |_| String::new()), instant_steps());
    fleet.ok(&format!("{PREP} --pools default --wait"));
    fleet.ok("kubeletconfig create --cluster site-00000 --pod-pids-limit 8192 --yes --wait");
    // The audit trail has whole requests of these two kinds.
    let audit = fleet.json("audit");
    let request = |at: usize| audit[at]["detail"].as_str().unwrap();
    let csr =
        rcgen::CertificateParams::default().serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap();
    let table = ROUTES.replace("UPGRADE", request(1)).replace("KUBELETCONFIG", request(2));
    let table = table.replace("CSR", &json!(csr.pem().unwrap()).to_string());
    fs::copy(fleet.path("c0/ca.crt"), fleet.path("first.crt")).unwrap();

    let mut callers = vec![(String::new(), "", false)];
    for (role, scope) in
        ROLES.into_iter().flat_map(|role| [(role, ""), (role, "--clusters mine-* --pools mine")])
    {
        let name = format!("{role}-{}", scope.len());
        fleet.ok(&format!("context create {name} --role {role} {scope}"));
        write_pem(&fleet, &name);
        callers.push((format!("--cert {name}.pem"), role, !scope.is_empty()));
    }
    let mut walked = BTreeSet::new();
    for line in table.trim().lines() {
        let words = Vec::from_iter(line.split_whitespace());
        let (needs, method, route) = (words[0], words[1], words[2]);
        walked.insert((method.to_lowercase(), route.to_owned()));
        let names =
            [("{node}", "x%2Fy"), ("{cluster}", "x"), ("{pool}", "x"), ("{name}", "x"), ("{id}", "1")];
        let path = names.iter().fold(route.to_owned(), |path, (name, value)| path.replace(name, value));
        for (flags, role, is_scoped) in &callers {
            let is_granted = match needs {
                "open" => true,
                "nobody" => false,
                "list" => !role.is_empty(),
                _ => {
                    !role.is_empty()
                        && !is_scoped
                        && (needs == "viewer" || needs == *role || *role == "admin")
                }
            };
            let arguments = format!(
                "-s --cacert first.crt {flags} -X {method} -w %{{http_code}} https://192.0.2.1:7443{path}"
            );
            let output =
                fleet.command("curl", &arguments).arg("--json").arg(words[3..].join(" ")).output().unwrap();
            let reply = String::from_utf8(output.stdout).unwrap();
            let expected: &[&str] = if is_granted { &["200", "400", "404", "409"] } else { &["401", "403"] };
            assert!(expected.iter().any(|it| reply.ends_with(it)), "{method} {route} as {flags:?}: {reply}");
        }
    }
    let document: Value = serde_json::from_slice(&source("docs/openapi.json")).unwrap();
    let paths = document["paths"].as_object().unwrap();
    let routes = paths
        .iter()
        .flat_map(|(path, it)| it.as_object().unwrap().keys().map(|it| (it.clone(), path.clone())));
    assert_eq!(walked, routes.collect());
}

fn a_scoped_user_sees_and_steers_only_their_own_part() {
    let mut fleet = Fleet::on_sqlite("");
    let fails_on_node_3 =
        Box::new(|node: usize, _: &str, _| (Default::default(), (node == 3).then(|| "a secret".into())));
    fleet.enrol(snos(4, |node| format!("team={}", ["a", "b"][node / 2])), fails_on_node_3);
    for team in ["a", "b"] {
        fleet.ok(&format!("pool set {team} --selector team={team} --require-approval --max-failures 1"));
    }
    fleet.ok("context create ops --role operator --pools a");
    fleet.ok("context create lead --role approver --pools a");
    fleet.ok("context create site --role admin --clusters site-00002");
    let as_ = |name: &str, command: &str| format!("{command} --context {name}.toml");
    fleet.exits(1, &format!("{PREP} --pools a,b --wait"), &[]);
    fleet.ok("kubeletconfig create --cluster site-00003 --pod-pids-limit 8192 --yes");

    for list in [
        "node list",
        "pool list",
        "rollout list",
        "rollout show 1",
        "rollout report 1",
        "kubeletconfig list",
        "audit",
        "context list",
    ] {
        let shown = fleet.json(&as_("ops", list)).to_string();
        assert!(
            ["site-00002", "site-00003", "a secret", "\"b\"", "lead"].iter().all(|it| !shown.contains(it)),
            "{list}: {shown}"
        );
    }
    assert!(fleet.json("rollout report 1").to_string().contains("a secret"));
    assert_eq!(fleet.json(&as_("ops", "rollout report 1"))["stages"][0]["succeeded"], 2);
    assert_eq!(fleet.json(&as_("ops", "node list")).as_array().unwrap().len(), 2);
    // The pool is shared, and the short name is unique only within the scope.
    assert_eq!(fleet.json(&as_("site", "pool list"))[0]["nodes"], 1);
    assert_eq!(fleet.json(&as_("site", "node show sno"))["cluster"], "site-00002");
    assert!(!fleet.json(&as_("site", "rollout show 1")).to_string().contains("site-00003"));
    for (name, command) in [
        ("ops", "rollout show 2"),
        ("ops", "upgrade start --pools a,b --dry-run"),
        ("ops", "upgrade abort --failed --yes"),
        ("ops", "kubeletconfig create --pools a --pod-pids-limit 8192 --yes"),
        ("site", "mtu set --cluster site-00002 --machine 9000 --pause-before b --yes"),
        ("site", &format!("node approve site-00002/new --fingerprint {}", "ab".repeat(32))),
        ("site", "pool pause b"),
        ("site", "pool set b --max-unavailable 9"),
        ("site", "token create --cluster site-*"),
        ("site", "token create --cluster site-00002 --label team=a"),
        ("site", "context create x --role viewer"),
    ] {
        fleet.refuses(&as_(name, command), "is outside the scope of");
    }
    fleet.ok(&as_("site", "token create --cluster site-00002"));

    fleet.ok(&as_("ops", "pool pause a"));
    fleet.ok(&as_("ops", "pool resume a"));
    fleet.ok(&as_("ops", "upgrade start --nodes site-00000/sno --yes"));
    fleet.until_shown(&as_("lead", "rollout show 3"), "needs approval");
    fleet.refuses(&as_("ops", "rollout approve 3"), "only an approver");
    fleet.refuses(&as_("lead", "rollout abort 3"), "only an operator");
    fleet.ok(&as_("lead", "rollout approve 3"));
    fleet.ok(&as_("ops", "rollout watch 3"));

    // Each team approves its own pool of a rollout that they share, and the scopes outlive a restart.
    fleet.ok("upgrade start --nodes site-00001/sno,site-00002/sno --yes");
    fleet.coordinators[0] = None;
    fleet.start_coordinator(0);
    fleet.until_active(0);
    fleet.refuses("rollout approve 4 a", "started rollout 4, and so cannot approve it");
    fleet.refuses(&as_("ops", "rollout abort 4"), "outside the scope");
    fleet.refuses(&as_("lead", "rollout approve 4"), "outside the scope");
    fleet.refuses(&as_("lead", "rollout approve 4 a b"), "outside the scope");
    fleet.ok(&as_("lead", "rollout approve 4 a"));
}
