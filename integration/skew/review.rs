//! Ids, exceptions, the report's formats, and the example job.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::gather::{Gather, config_map, object, parse};
use crate::harness::Test;
use crate::run::{Desk, SLUICE, assert_finds, assert_has, diff, items, text};
use crate::tests;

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

const TERMS: &str = "--owner storage --reason harmless --link https://example.com/1";
const EXCEPTED: &str = "diff fresh updated --exceptions skew.toml";
/// Exceptions files hold ids, so these must never change.
const MODE_ID: &str = "7e7befb17885";
const GROUP_ID: &str = "8a51570c5c0c";

fn skewed() -> Gather {
    let mut updated = Gather::updated();
    updated.get("ConfigMap", "app/settings")["data"]["mode"] = "slow".into();
    updated
}

fn exception(id: &str, more: &str) -> String {
    format!("version = 1\n[[exception]]\nid = '{id}'\nowner = 'o'\nreason = 'r'\nlink = 'l'\n{more}\n")
}

fn an_id_stays_the_same_across_clusters_and_releases() {
    let ids = |names: [&str; 2], number: u8, release: &str| {
        let mut pair = [Gather::cluster(names[0], number), Gather::cluster(names[1], number + 1)];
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
    let desk = Desk::with(&Gather::fresh(), &updated);
    desk.write("skew.toml", desk.exits(0, "draft fresh updated").stdout);
    desk.refuses(EXCEPTED, "has no owner");
    desk.write(
        "skew.toml",
        desk.exits(0, &format!("draft fresh updated {TERMS} --expires 2999-01-01")).stdout,
    );
    assert_eq!(desk.report(EXCEPTED)["excepted"][0]["exception"]["owner"], "storage");
    desk.exits(0, EXCEPTED);

    updated.get("ConfigMap", "app/settings")["data"]["other"] = "new".into();
    updated.save(&desk.path("updated"));
    assert_finds(&desk.report(EXCEPTED), &["added ConfigMap settings data.other"]);
    let more = desk.exits(0, &format!("draft fresh updated --exceptions skew.toml {TERMS}")).stdout;
    desk.write("skew.toml", desk.read("skew.toml") + &more);
    assert_has(&desk.exits(0, EXCEPTED).stdout, "0 findings, 2 excepted");

    desk.exits(1, "check updated");
    desk.write("risks.toml", desk.exits(0, &format!("draft updated {TERMS}")).stdout);
    desk.exits(0, "check updated --exceptions risks.toml");
}

fn an_exception_outlives_changes_to_its_group() {
    let desk = |count: usize| {
        let mut updated = Gather::updated();
        updated.objects().take(count).for_each(|it| it["metadata"]["labels"]["old"] = "yes".into());
        Desk::with(&Gather::fresh(), &updated)
    };
    let drafted = |count| desk(count).exits(0, &format!("draft fresh updated {TERMS}")).stdout;
    let left = |count, exceptions: &str| {
        let desk = desk(count);
        desk.write("skew.toml", exceptions);
        let report = desk.report(EXCEPTED);
        items(&report["findings"]).iter().map(|it| items(&it["objects"]).len()).sum::<usize>()
    };
    let of_group = drafted(2);
    assert_eq!([left(1, &of_group), left(3, &of_group)], [0, 0]);
    assert_eq!(left(3, &drafted(1)), 2, "one object's exception covers no other");
}

fn expired_exceptions_fail_and_unused_ones_are_reported() {
    let desk = Desk::with(&Gather::fresh(), &skewed());
    desk.write("skew.toml", exception(MODE_ID, "expires = 2020-01-31"));
    let printed = desk.exits(1, EXCEPTED).stdout;
    assert_has(&printed, "Findings: 1");
    assert_has(&printed, "Expired exceptions: 1");
    desk.exits(1, "diff fresh fresh --exceptions skew.toml");

    desk.write(
        "skew.toml",
        format!("\u{feff}{}", exception(MODE_ID, "expires = '2999-01-31'").replace('\n', "\r\n")),
    );
    assert!(!desk.exits(0, EXCEPTED).stdout.contains("Unused"));
    let printed = desk.exits(0, "diff fresh fresh --exceptions skew.toml").stdout;
    assert_has(&printed, &format!("Unused exceptions: 1\n  {MODE_ID}"));
}

fn a_faulty_exceptions_file_is_refused() {
    let desk = Desk::with(&Gather::fresh(), &skewed());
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
        desk.write("skew.toml", file);
        desk.refuses(EXCEPTED, says);
    }
}

fn every_format_has_the_findings_and_keeps_text_as_text() {
    let mut updated = Gather::updated();
    updated.get("ConfigMap", "app/settings")["data"]["mode"] = "</pre><script>a & b]]>\u{1b}[2J".into();
    let desk = Desk::with(&Gather::fresh(), &updated);
    let printed = desk.exits(1, "diff fresh updated --junit junit.xml --html page.html").stdout;
    let (junit, page) = (desk.read("junit.xml"), desk.read("page.html"));
    for format in [&printed, &junit, &page] {
        assert_has(format, &format!("{MODE_ID} changed ConfigMap app/settings data.mode"));
        assert!(!format.contains('\u{1b}'));
    }
    assert_has(&page, "&lt;script&gt;a &amp; b");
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

    let finding = &desk.report("diff fresh updated")["findings"][0];
    let fields: Value =
        ["id", "kind", "namespace", "name", "path", "fresh"].map(|it| finding[it].clone()).into();
    assert_eq!(fields, json!([MODE_ID, "ConfigMap", "app", "settings", "data.mode", "fast"]));
}

/// A script stands in for `oc`, and copies the folder that the kubeconfig names.
fn the_example_job_passes_on_accepted_skew_and_fails_on_more() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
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
    let (mut fresh, mut updated) = (Gather::fresh(), Gather::updated());
    fresh.put(signer("kubernetes.io/tls"));
    updated.put(signer("SecretTypeTLS"));
    let run = |updated: &Gather| {
        let desk = Desk::new();
        fresh.save(&desk.path("clusters/a"));
        updated.save(&desk.path("clusters/b"));
        desk.write("skew-exceptions.toml", fs::read(examples.join("skew-exceptions.toml")).unwrap());
        desk.write(
            "bin/oc",
            "#!/bin/sh\nfor last; do :; done\ncp -r \"clusters/$(cat \"$KUBECONFIG\")\" \"$last\"\n",
        );
        fs::set_permissions(desk.path("bin/oc"), fs::Permissions::from_mode(0o755)).unwrap();
        let programs = Path::new(SLUICE).parent().unwrap().display();
        let path = format!("{}:{programs}:{}", desk.path("bin").display(), std::env::var("PATH").unwrap());
        let mut bash = Command::new("bash");
        bash.args(["-ec", script]).current_dir(desk.path("")).env("PATH", path);
        let output = bash.envs([("FRESH", "a"), ("UPDATED", "b")]).output().unwrap();
        assert!(desk.path("report/skew.html").exists(), "{output:?}");
        (output.status.code(), String::from_utf8(output.stdout).unwrap())
    };
    let (code, printed) = run(&updated);
    assert_eq!(code, Some(0), "{printed}");
    assert!(printed.contains("1 excepted") && !printed.contains("Unused"), "{printed}");
    updated.put(config_map("app/old", json!({})));
    assert_eq!(run(&updated).0, Some(1));
    assert!(!text(&job["on"]["schedule"][0]["cron"]).is_empty());
}
