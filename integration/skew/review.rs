//! These tests cover the IDs of findings, exceptions, the report's formats, and the example job.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use sluice_test_kit::kube::object;
use sluice_test_kit::paths::{checkout, sluice};
use sluice_test_kit::prelude::*;

use crate::must_gather::{MustGather, config_map, parse};
use crate::run::{WorkDir, assert_finds, diff, items, text};

pub fn all() -> Vec<Test> {
    tests![&[];
        an_id_stays_the_same_across_clusters_and_releases,
        drafted_exceptions_accept_their_findings_and_no_other,
        an_exception_outlives_changes_to_its_group,
        expired_exceptions_fail_and_unused_ones_are_reported,
        a_faulty_exceptions_file_is_refused,
        every_format_has_the_findings_and_keeps_text_as_text,
        the_example_job_passes_on_accepted_skew_and_fails_on_more,
    ]
}

const TRIAL_FLAGS: &str = "--owner storage --reason harmless --link https://example.com/1";
const EXCEPTED: &str = "diff fresh updated --exceptions skew.toml";
/// Users' exceptions files hold the IDs of findings, so an ID must never change.
const MODE_ID: &str = "7e7befb17885";
const GROUP_ID: &str = "8a51570c5c0c";

fn skewed() -> MustGather {
    let mut updated = MustGather::updated();
    updated.get("ConfigMap", "app/settings")["data"]["mode"] = "slow".into();
    updated
}

fn exception(id: &str, more: &str) -> String {
    format!("version = 1\n[[exception]]\nid = '{id}'\nowner = 'o'\nreason = 'r'\nlink = 'l'\n{more}\n")
}

fn an_id_stays_the_same_across_clusters_and_releases() {
    let ids = |names: [&str; 2], number: u8, release: &str| {
        let mut pair = [MustGather::cluster(names[0], number), MustGather::cluster(names[1], number + 1)];
        pair.iter_mut().for_each(|it| it.set_history(&[release]));
        let [fresh, mut updated] = pair;
        updated.get("ConfigMap", "app/settings")["data"]["mode"] = format!("slow{number}").into();
        for node in updated.objects().filter(|it| it["kind"] == "Node") {
            node["metadata"]["labels"]["until"] = release.into();
        }
        updated.put(config_map(&format!("app/{}-x{}k9q-old-{release}", names[1], number + 1), json!({})));
        items(&diff(&fresh, &updated)["findings"]).iter().map(|it| it["id"].clone()).collect::<Vec<_>>()
    };
    let first = ids(["north", "south"], 1, "4.18.3");
    assert_eq!(first[1..], [MODE_ID, GROUP_ID]);
    assert_eq!(ids(["east", "west"], 4, "5.0.0-rc.1"), first);
}

fn drafted_exceptions_accept_their_findings_and_no_other() {
    let mut updated = skewed();
    let dir = WorkDir::with(&MustGather::fresh(), &updated);
    dir.write("skew.toml", dir.exits(0, "draft fresh updated").stdout);
    dir.refuses(EXCEPTED, "has no owner");
    dir.write(
        "skew.toml",
        dir.exits(0, &format!("draft fresh updated {TRIAL_FLAGS} --expires 2999-01-01")).stdout,
    );
    assert_eq!(dir.report(EXCEPTED)["excepted"][0]["exception"]["owner"], "storage");
    dir.exits(0, EXCEPTED);

    updated.get("ConfigMap", "app/settings")["data"]["other"] = "new".into();
    updated.save(&dir.path("updated"));
    assert_finds(&dir.report(EXCEPTED), &["added ConfigMap settings data.other"]);
    let more = dir.exits(0, &format!("draft fresh updated --exceptions skew.toml {TRIAL_FLAGS}")).stdout;
    dir.write("skew.toml", dir.read("skew.toml") + &more);
    assert_says(&dir.exits(0, EXCEPTED).stdout, "0 findings, 2 excepted");

    dir.exits(1, "check updated");
    dir.write("risks.toml", dir.exits(0, &format!("draft updated {TRIAL_FLAGS}")).stdout);
    dir.exits(0, "check updated --exceptions risks.toml");
}

fn an_exception_outlives_changes_to_its_group() {
    let dir = |count: usize| {
        let mut updated = MustGather::updated();
        updated.objects().take(count).for_each(|it| it["metadata"]["labels"]["old"] = "yes".into());
        WorkDir::with(&MustGather::fresh(), &updated)
    };
    let drafted = |count| dir(count).exits(0, &format!("draft fresh updated {TRIAL_FLAGS}")).stdout;
    let left = |count, exceptions: &str| {
        let dir = dir(count);
        dir.write("skew.toml", exceptions);
        let report = dir.report(EXCEPTED);
        items(&report["findings"]).iter().map(|it| items(&it["objects"]).len()).sum::<usize>()
    };
    let of_group = drafted(2);
    assert_eq!([left(1, &of_group), left(3, &of_group)], [0, 0]);
    assert_eq!(left(3, &drafted(1)), 2, "one object's exception covers no other");
}

fn expired_exceptions_fail_and_unused_ones_are_reported() {
    let dir = WorkDir::with(&MustGather::fresh(), &skewed());
    dir.write("skew.toml", exception(MODE_ID, "expires = 2020-01-31"));
    let printed = dir.exits(1, EXCEPTED).stdout;
    assert_says(&printed, "Findings: 1");
    assert_says(&printed, "Expired exceptions: 1");
    dir.exits(1, "diff fresh fresh --exceptions skew.toml");

    dir.write(
        "skew.toml",
        format!("\u{feff}{}", exception(MODE_ID, "expires = '2999-01-31'").replace('\n', "\r\n")),
    );
    assert!(!dir.exits(0, EXCEPTED).stdout.contains("Unused"));
    let printed = dir.exits(0, "diff fresh fresh --exceptions skew.toml").stdout;
    assert_says(&printed, &format!("Unused exceptions: 1\n  {MODE_ID}"));
}

fn a_faulty_exceptions_file_is_refused() {
    let dir = WorkDir::with(&MustGather::fresh(), &skewed());
    let good = exception(MODE_ID, "");
    for (file, says) in [
        (good.replace("version = 1", ""), "has no version"),
        (good.replace("version = 1", "version = 2\nnovelty = 1"), "has format 2"),
        (exception(MODE_ID, "expiry = 2030-01-01"), "line 7: unknown field `expiry`"),
        (exception(MODE_ID, "expires = '01/02/2030'"), "is not a date such as"),
        (exception("abc", ""), "is not a finding's id"),
        (good.replace("link = 'l'", ""), "missing field `link`"),
        (good.clone() + &good.replace("version = 1", ""), "is there twice"),
    ] {
        dir.write("skew.toml", file);
        dir.refuses(EXCEPTED, says);
    }
}

fn every_format_has_the_findings_and_keeps_text_as_text() {
    let mut updated = MustGather::updated();
    updated.get("ConfigMap", "app/settings")["data"]["mode"] = "</pre><script>a & b]]>\u{1b}[2J".into();
    let dir = WorkDir::with(&MustGather::fresh(), &updated);
    let printed = dir.exits(1, "diff fresh updated --junit junit.xml --html page.html").stdout;
    let (junit, page) = (dir.read("junit.xml"), dir.read("page.html"));
    for format in [&printed, &junit, &page] {
        assert_says(format, &format!("{MODE_ID} changed ConfigMap app/settings data.mode"));
        assert!(!format.contains('\u{1b}'));
    }
    assert_says(&page, "&lt;script&gt;a &amp; b");
    assert!(["<script", "<link", "src=", "url("].iter().all(|it| !page.contains(it)), "{page}");

    let (mut reader, mut elements) = (quick_xml::Reader::from_str(&junit), Vec::new());
    loop {
        match reader.read_event().unwrap() {
            quick_xml::events::Event::Start(it) => elements.push(it.name().as_ref().to_owned()),
            quick_xml::events::Event::Eof => break,
            _ => {}
        }
    }
    assert_eq!(elements, ["testsuite", "testcase", "failure", "system-out"]);

    let finding = &dir.report("diff fresh updated")["findings"][0];
    let fields: Value =
        ["id", "kind", "namespace", "name", "path", "fresh"].map(|it| finding[it].clone()).into();
    assert_eq!(fields, json!([MODE_ID, "ConfigMap", "app", "settings", "data.mode", "fast"]));
}

/// A script stands in for `oc`, and copies the folder that the kubeconfig names.
fn the_example_job_passes_on_accepted_skew_and_fails_on_more() {
    let examples = checkout("examples");
    let job = parse(&fs::read_to_string(examples.join("skew-periodic.yml")).unwrap());
    let script = items(&job["jobs"]["skew"]["steps"]).iter().find_map(|it| it["run"].as_str()).unwrap();
    let signer = |kind| {
        object(
            "v1",
            "Secret",
            "openshift-kube-controller-manager-operator/csr-signer-signer",
            json!({"type": kind}),
        )
    };
    let (mut fresh, mut updated) = (MustGather::fresh(), MustGather::updated());
    fresh.put(signer("kubernetes.io/tls"));
    updated.put(signer("SecretTypeTLS"));
    let run = |updated: &MustGather| {
        let dir = WorkDir::new();
        fresh.save(&dir.path("clusters/a"));
        updated.save(&dir.path("clusters/b"));
        dir.write("skew-exceptions.toml", fs::read(examples.join("skew-exceptions.toml")).unwrap());
        dir.write(
            "bin/oc",
            "#!/bin/sh\nfor last; do :; done\ncp -r \"clusters/$(cat \"$KUBECONFIG\")\" \"$last\"\n",
        );
        fs::set_permissions(dir.path("bin/oc"), fs::Permissions::from_mode(0o755)).unwrap();
        let programs = sluice().parent().unwrap().display().to_string();
        let path = format!("{}:{programs}:{}", dir.path("bin").display(), std::env::var("PATH").unwrap());
        let mut bash = Command::new("bash");
        bash.args(["-ec", script]).current_dir(dir.path("")).env("PATH", path);
        let output = bash.envs([("FRESH", "a"), ("UPDATED", "b")]).output().unwrap();
        assert!(dir.path("report/skew.html").exists(), "{output:?}");
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };
    let (code, printed) = run(&updated);
    assert_eq!(code, Some(0), "{printed}");
    assert!(printed.contains("1 excepted") && !printed.contains("Unused"), "{printed}");
    updated.put(config_map("app/old", json!({})));
    assert_eq!(run(&updated).0, Some(1));
    assert!(!text(&job["on"]["schedule"][0]["cron"]).is_empty());
}
