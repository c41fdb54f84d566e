//! These tests check what `skew diff` takes for skew, and what for noise.

use serde_json::{Value, json};
use sluice_test_kit::kube::object;
use sluice_test_kit::prelude::*;

use crate::must_gather::{MustGather, authority, config_map};
use crate::run::{WorkDir, assert_finds, diff, items, lines};

pub fn all() -> Vec<Test> {
    tests![&[];
        clusters_with_their_own_names_addresses_and_node_counts_are_alike,
        one_odd_node_is_found_among_its_role,
        lists_are_matched_by_key_and_only_some_have_an_order,
        empty_values_and_quantities_have_several_spellings,
        documents_in_strings_are_compared_by_field,
        secrets_are_compared_by_type_and_key_names,
        objects_that_fold_to_one_name_are_all_compared,
        a_bundle_may_gain_signers_but_not_lose_them,
        only_a_list_proves_that_an_object_is_absent,
        the_newest_copy_of_an_object_counts,
        field_managers_are_compared_when_both_sides_have_them,
        one_cause_in_many_objects_is_one_finding,
        another_platform_or_release_is_said_once_and_its_effects_set_apart,
        explain_gives_the_reason_for_an_ignored_difference,
    ]
}

fn pair() -> (MustGather, MustGather) {
    (MustGather::fresh(), MustGather::updated())
}

/// Returns the findings between two versions of one ConfigMap's data.
fn data_diff(fresh_data: Value, updated_data: Value) -> Value {
    let (mut fresh, mut updated) = pair();
    fresh.put(config_map("app/c", fresh_data));
    updated.put(config_map("app/c", updated_data));
    diff(&fresh, &updated)
}

fn clusters_with_their_own_names_addresses_and_node_counts_are_alike() {
    let run = WorkDir::with(&MustGather::fresh(), &MustGather::updated()).exits(0, "diff fresh updated");
    assert_says(&run.stdout, "Fresh fresh: born in 4.18.3, now 4.18.3, platform AWS");
    assert_says(&run.stdout, "Updated updated: born in 4.6.1, now 4.18.3, platform AWS");
    assert!(!run.stdout.contains("Not collected") && run.stderr.is_empty(), "{}{}", run.stdout, run.stderr);
}

fn one_odd_node_is_found_among_its_role() {
    let (fresh, mut updated) = pair();
    updated.get("Node", "ip-10-2-0-2.ec2.internal")["metadata"]["labels"]["legacy"] = "yes".into();
    assert_finds(&diff(&fresh, &updated), &["added Node <worker-node> metadata.labels.legacy"]);
}

fn lists_are_matched_by_key_and_only_some_have_an_order() {
    let (fresh, mut updated) = pair();
    updated.containers()[0]["args"] = json!(["-b", "-a"]);
    updated.containers()[1]["workingDir"] = "/old".into();
    updated.containers().as_array_mut().unwrap().reverse();
    assert_finds(
        &diff(&fresh, &updated),
        &[
            "reordered Deployment web spec.template.spec.containers[name=web].args",
            "added Deployment web spec.template.spec.containers[name=proxy].workingDir",
        ],
    );
}

fn empty_values_and_quantities_have_several_spellings() {
    let (fresh, mut updated) = pair();
    updated.containers()[1] = json!({
        "name": "proxy", "env": [], "securityContext": {}, "lifecycle": null,
        "resources": {"requests": {"cpu": "1000m", "memory": "1024Mi"}},
    });
    assert_finds(&diff(&fresh, &updated), &[]);

    updated.containers()[1]["resources"]["requests"]["memory"] = "1G".into();
    updated.get("Deployment", "app/web")["spec"]["selector"] = json!({});
    assert_finds(
        &diff(&fresh, &updated),
        &[
            "changed Deployment web spec.template.spec.containers[name=proxy].resources.requests.memory",
            "added Deployment web spec.selector",
        ],
    );
}

fn documents_in_strings_are_compared_by_field() {
    let report = data_diff(
        json!({
            "json": r#"{"a": 1, "b": {"c": 2}}"#,
            "yaml": "a: 1\nb: 2\n",
            "ini": "[Global]\na = 1\nb = 2\n",
            "url": "data:,a%3A%201%0Ab%3A%202%0A",
            "script": "#!/bin/sh\none\ntwo\n",
        }),
        json!({
            "json": r#"{"b":{"c":3},"a":1}"#,
            "yaml": "# A remark.\nb: 4\na: 1\n",
            "ini": "[Global]\nb=5\na=\"1\"\n",
            "url": "data:text/plain;base64,YTogMQpiOiA2Cg==",
            "script": "#!/bin/sh\none\ntwo\nthree\n",
        }),
    );
    assert_finds(
        &report,
        &[
            "changed ConfigMap c data.json.b.c",
            "changed ConfigMap c data.yaml.b",
            "changed ConfigMap c data.ini.Global.b",
            "changed ConfigMap c data.url.b",
            "added ConfigMap c data.script",
        ],
    );
}

fn secret(name: &str, kind: &str, data: Value) -> Value {
    object("v1", "Secret", &format!("app/{name}"), json!({"type": kind, "data": data}))
}

fn secrets_are_compared_by_type_and_key_names() {
    let (mut fresh, mut updated) = pair();
    fresh.put(secret("signer", "kubernetes.io/tls", json!({"tls.crt": "YQ==", "tls.key": "Yg=="})));
    updated.put(secret("signer", "SecretTypeTLS", json!({"tls.crt": "Yw==", "key": "ZA=="})));
    let report = diff(&fresh, &updated);
    assert_finds(
        &report,
        &[
            "changed Secret signer type",
            "added Secret signer data.key",
            "removed Secret signer data[\"tls.key\"]",
        ],
    );
    assert_eq!(report["findings"][0]["fresh"], Value::Null);
}

fn objects_that_fold_to_one_name_are_all_compared() {
    let (mut fresh, mut updated) = pair();
    for (gather, names) in [(&mut fresh, ["bbbbb", "ccccc"]), (&mut updated, ["zzzzz", "ddddd"])] {
        gather.put(secret(&format!("sa-token-{}", names[0]), "One", json!({})));
        gather.put(secret(&format!("sa-token-{}", names[1]), "Two", json!({})));
    }
    assert_finds(&diff(&fresh, &updated), &[]);
    updated.remove("Secret", "app/sa-token-ddddd");
    assert_finds(&diff(&fresh, &updated), &["missing Secret sa-token-<generated>"]);
}

fn a_bundle_may_gain_signers_but_not_lose_them() {
    let bundle = |names: &[&str]| json!({"ca": names.iter().copied().map(authority).collect::<String>()});
    let grown = bundle(&["signer@1700000001", "signer@1700000002", "other"]);
    assert_finds(&data_diff(bundle(&["signer@1600000000"]), grown.clone()), &[]);
    assert_finds(&data_diff(grown, bundle(&["other"])), &["removed ConfigMap c data.ca"]);
}

fn only_a_list_proves_that_an_object_is_absent() {
    let (mut fresh, mut updated) = pair();
    fresh.put(config_map("app/new", json!({})));
    updated.put_single(config_map("app/old", json!({})));
    fresh.put(config_map("elsewhere/unseen", json!({})));
    updated.put_single(object("rbac.authorization.k8s.io/v1", "ClusterRole", "unseen", json!({})));
    updated.put(config_map("empty/only", json!({})));
    let nothing = json!({"apiVersion": "v1", "items": null, "kind": "ConfigMapList"});
    fresh.files.insert("namespaces/empty/core/configmaps.yaml".into(), nothing);

    let report = diff(&fresh, &updated);
    assert_finds(&report, &["missing ConfigMap new", "leftover ConfigMap old", "leftover ConfigMap only"]);
    let gaps: Vec<_> = items(&report["not_collected"]).iter().map(|it| [&it["kind"], &it["from"]]).collect();
    assert_eq!(json!(gaps), json!([["ConfigMap", "updated"], ["ClusterRole", "fresh"]]));
}

fn the_newest_copy_of_an_object_counts() {
    let with_single = |version: &str| {
        let mut updated = MustGather::updated();
        updated.get("ConfigMap", "app/settings")["metadata"]["resourceVersion"] = "10".into();
        let mut copy = updated.get("ConfigMap", "app/settings").clone();
        copy["metadata"]["resourceVersion"] = version.into();
        copy["data"]["mode"] = "slow".into();
        updated.put_single(copy);
        diff(&MustGather::fresh(), &updated)
    };
    assert_finds(&with_single("9"), &[]);
    assert_finds(&with_single("11"), &["changed ConfigMap settings data.mode"]);
    assert_says(
        &with_single("10")["warnings"].to_string(),
        "disagree on one version of ConfigMap app/settings",
    );
}

fn field_managers_are_compared_when_both_sides_have_them() {
    let (mut fresh, mut updated) = pair();
    let manager =
        |name: &str, field: &str| json!({"manager": name, "operation": "Apply", "fieldsV1": {field: {}}});
    updated.objects().for_each(|it| it["metadata"]["managedFields"] = json!([manager("new", "f:a")]));
    updated.get("Deployment", "app/web")["metadata"]["managedFields"] =
        json!([manager("old", "f:a"), manager("new", "f:b")]);
    let report = diff(&fresh, &updated);
    assert_finds(&report, &[]);
    assert_says(&report["warnings"].to_string(), "field managers were not compared");

    fresh.objects().for_each(|it| it["metadata"]["managedFields"] = json!([manager("new", "f:c")]));
    assert_finds(&diff(&fresh, &updated), &["added Deployment web metadata.managedFields[manager=old]"]);
}

fn one_cause_in_many_objects_is_one_finding() {
    let (fresh, mut updated) = pair();
    updated.objects().for_each(|it| it["metadata"]["annotations"]["old-style"] = "true".into());
    let report = diff(&fresh, &updated);
    assert_eq!(items(&report["findings"]).len(), 1, "{report:#}");
    assert_eq!(items(&report["findings"][0]["objects"]).len(), 9);
}

fn another_platform_or_release_is_said_once_and_its_effects_set_apart() {
    let (fresh, mut updated) = pair();
    updated.put(config_map("app/nutanix-settings", json!({})));
    updated.containers()[0]["image"] = format!("registry.example.com/ocp@sha256:{:064}", 2).into();
    updated.get("ConfigMap", "app/settings")["data"]["mode"] = "slow".into();
    assert_eq!(items(&diff(&fresh, &updated)["findings"]).len(), 3);

    updated.set_platform("Nutanix");
    updated.set_history(&["4.6.1", "4.18.9"]);
    let dir = WorkDir::with(&fresh, &updated);
    let report = dir.report("diff fresh updated");
    assert_finds(&report, &["changed ConfigMap settings data.mode"]);
    assert_eq!(lines(&report["set_apart"]).len(), 3, "{report:#}");
    let printed = dir.exits(1, "diff fresh updated").stdout;
    for line in ["The platform differs: AWS and Nutanix.", "The release differs: 4.18.3 and 4.18.9."] {
        assert_eq!(printed.matches(line).count(), 1, "{printed}");
    }
}

fn explain_gives_the_reason_for_an_ignored_difference() {
    let printed = WorkDir::with(&MustGather::fresh(), &MustGather::updated())
        .exits(0, "diff fresh updated --explain")
        .stdout;
    assert_says(
        &printed,
        "The API server sets it.\n      Secret app/builder-token-<generated> metadata.resourceVersion",
    );
    assert_says(&printed, "infrastructure id for each cluster.\n      ConfigMap app/settings data.subnet");
    assert!(!printed.contains("requests.cpu"), "what is equal needs no reason:\n{printed}");
}
