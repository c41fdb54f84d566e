//! No format prints a credential, wherever a must-gather keeps it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use sluice_test_kit::kube::object;
use sluice_test_kit::prelude::*;

use crate::must_gather::{MustGather, config_map};
use crate::run::{WorkDir, items};

pub fn all() -> Vec<Test> {
    tests![&[]; no_format_prints_a_credential, a_risks_evidence_is_masked]
}

/// The credential is a plain word, so that only its place in an object can give it away.
const WORD: &str = "swordfish";
const RANDOM: &str = "Zk3vQ9pLx7Rt2WbN8cYh5JmA";

/// Returns the fields of objects that have `word` in each place where a credential can be kept.
fn objects_with_credentials(word: &str) -> Vec<Value> {
    let pull = json!({"auths": {"registry.example.com": {"auth": word, "email": word}}}).to_string();
    let key = format!("-----BEGIN RSA PRIVATE KEY-----\n{word}\n-----END RSA PRIVATE KEY-----\n");
    let encoded = |text: &str| format!("data:text/plain;base64,{}", BASE64_STANDARD.encode(text));
    let file = |path: &str, source: String| json!({"path": path, "contents": {"source": source}});
    let data = [
        ("tls", key.clone()),
        ("encoded", BASE64_STANDARD.encode(&key)),
        ("pull", pull.clone()),
        ("cloud", json!({"aadClientSecret": word, "aadClientCertPassword": word}).to_string()),
        ("ini", format!("[Global]\npassword = {word}\n")),
        ("yaml", format!("a: 1\nidp:\n  clientSecret: {word}\n  bindPassword: {word}\n")),
        ("aws", format!("[default]\naws_secret_access_key = {word}\n")),
        (
            "script",
            format!("#!/bin/sh\nexport DB_PASSWORD={word}\ncurl -u admin:{word} x\necho '{pull}'\n{key}"),
        ),
        ("header", format!("Authorization: Bearer {word}")),
        ("proxy", format!("http://user:{word}@proxy.example.com")),
        (
            "kubeconfig",
            format!("users:\n- name: a\n  user:\n    token: {word}\n    client-key-data: {word}\n"),
        ),
        ("unnamed", format!("{RANDOM}{word}")),
    ];
    vec![
        config_map("app/hoard", data.into_iter().collect()),
        object(
            "machineconfiguration.openshift.io/v1",
            "MachineConfig",
            "00-worker",
            json!({"spec": {"config": {
                "passwd": {"users": [{"name": "core", "passwordHash": word, "sshAuthorizedKeys": [word]}]},
                "storage": {"files": [
                    file("/var/lib/kubelet/config.json", format!("data:,{}", pull.replace('"', "%22"))),
                    file("/etc/mco/pull.json", encoded(&pull)),
                    file("/etc/pki/node.pem", encoded(&key)),
                    file("/etc/luks-passphrase", encoded(word)),
                ]},
            }}}),
        ),
        object(
            "oauth.openshift.io/v1",
            "OAuthClient",
            "console",
            json!({"secret": word, "additionalSecrets": [word]}),
        ),
        object("v1", "Secret", "app/hoard", json!({"data": {"a": word}, "stringData": {"b": word}})),
        object(
            "v1",
            "Secret",
            "app/applied",
            json!({"metadata": {"annotations": {
                "kubectl.kubernetes.io/last-applied-configuration": json!({"kind": "Secret", "data": {"a": word}}).to_string(),
            }}}),
        ),
        object(
            "apps/v1",
            "DaemonSet",
            "app/hoard",
            json!({"spec": {"containers": [{
                "name": "c",
                "args": [format!("--client-secret={word}"), "--password", word],
                "env": [{"name": "REGISTRY_HTTP_SECRET", "value": word}, {"name": "API_KEY", "value": word}],
            }]}}),
        ),
    ]
}

fn no_format_prints_a_credential() {
    let bare = objects_with_credentials(WORD).into_iter().map(|it| {
        let metadata = json!({"name": it["metadata"]["name"], "namespace": it["metadata"]["namespace"]});
        json!({"apiVersion": it["apiVersion"], "kind": it["kind"], "metadata": metadata})
    });
    let mut updated = MustGather::updated();
    objects_with_credentials(WORD).into_iter().for_each(|it| updated.put(it));
    // The credentials are compared first with other credentials, and then with objects that have none.
    for objects in [objects_with_credentials("marlin"), bare.collect()] {
        let mut fresh = MustGather::fresh();
        objects.into_iter().for_each(|it| fresh.put(it));
        let dir = WorkDir::with(&fresh, &updated);
        assert!(items(&dir.report("diff fresh updated")["findings"]).len() >= 8);
        let mut printed = dir.exits(0, "draft fresh updated").stdout;
        for rest in ["fresh updated -o json", "updated fresh -o yaml", "fresh updated --junit j --html h"] {
            let run = dir.exits(1, &format!("diff --explain {rest}"));
            printed.extend([run.stdout, run.stderr]);
        }
        printed.extend([dir.read("j"), dir.read("h")]);
        // Base64 encodes a word in one of three ways, depending on the offset at which it starts.
        let encoded = (0..3).map(|skip| BASE64_STANDARD.encode(&WORD[skip..skip + 6]));
        for secret in encoded.chain([WORD, "marlin", RANDOM].map(String::from)) {
            let leaks: Vec<_> = printed.lines().filter(|line| line.contains(&secret)).collect();
            assert!(leaks.is_empty(), "{leaks:#?}");
        }
    }
}

fn a_risks_evidence_is_masked() {
    let mut gather = MustGather::fresh();
    objects_with_credentials(WORD).into_iter().for_each(|it| gather.put(it));
    let dir = WorkDir::with(&gather, &gather);
    dir.write(
        "rules.toml",
        r#"
        version = 1
        [[risk]]
        name = "Nosy"
        reason = "It quotes a credential."
        updates = "none"
        link = "https://example.com"
        when.any = [
          { has = { on.kinds = ["OAuthClient"], path = "secret", value = "." } },
          { has = { on.kinds = ["Secret"], path = "data.a", value = "." } },
          { has = { on.kinds = ["ConfigMap"], path = "data.*", value = "." } },
          { has = { on.kinds = ["MachineConfig"], path = "**.source", value = "." } },
          { has = { on.kinds = ["DaemonSet"], path = "**.env[*].value", value = "." } },
        ]
    "#,
    );
    let printed = dir.exits(1, "check fresh --rules rules.toml --explain").stdout;
    assert_says(&printed, "has secret = <masked>");
    assert!(!printed.contains(WORD), "{printed}");
}
