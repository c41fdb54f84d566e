//! Real must-gathers are full of noise, and these tests check that none of it becomes a finding.

use std::collections::BTreeMap;
use std::fs::File;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use liblzma::read::XzDecoder;
use regex::{Captures, Regex};
use serde_json::{Value, json};
use sluice_test_kit::prelude::*;

use crate::must_gather::{AZURE, GCP, MustGather, REAL, VSPHERE, archive, authority, place};
use crate::run::{WorkDir, assert_finds, items, lines, text};

pub fn all() -> Vec<Test> {
    let mut all = tests![REAL; two_platforms_differ_only_where_they_were_set_up_differently];
    for name in [AZURE, VSPHERE, GCP] {
        let test = |what: &str, run: fn(&str)| Test {
            name: format!("{}::{name}_{what}", module_path!()),
            needs: REAL,
            run: Box::new(move || run(name)),
        };
        all.push(test("equals_itself", equals_itself));
        all.push(test("equals_a_renamed_and_aged_copy", equals_a_renamed_and_aged_copy));
    }
    all
}

fn two_platforms_differ_only_where_they_were_set_up_differently() {
    let report =
        WorkDir::new().report(&format!("diff {} {}", archive(AZURE).display(), archive(VSPHERE).display()));
    let findings = lines(&report["findings"]);
    assert!(findings.len() <= 25, "{findings:#?}");
    // The vSphere cluster has another machine network, one registry replica, and volumes for Prometheus.
    let causes = ["machineNetwork", "image-registry", "monitoring-config", "rometheus"];
    assert!(findings.iter().all(|it| causes.iter().any(|cause| it.contains(cause))), "{findings:#?}");
    assert!(causes.iter().all(|cause| findings.iter().any(|it| it.contains(cause))), "{findings:#?}");
    assert!(items(&report["set_apart"]).iter().all(|it| it["follows_from"] == "platform"));
    assert!(items(&report["not_collected"]).iter().any(|it| it["kind"] == "CloudCredential"));
}

#[track_caller]
fn assert_alike(report: &Value) {
    assert_finds(report, &[]);
    for list in ["set_apart", "not_collected", "warnings"] {
        assert_eq!(report[list], json!([]), "{list}");
    }
    assert!(report["updated"]["objects"].as_u64().unwrap() > 1000);
}

fn equals_itself(name: &str) {
    let dir = WorkDir::new();
    tar::Archive::new(XzDecoder::new(File::open(archive(name)).unwrap())).unpack(dir.path("copy")).unwrap();
    assert_alike(&dir.report(&format!("diff {} copy", archive(name).display())));
}

fn equals_a_renamed_and_aged_copy(name: &str) {
    let mut copy = MustGather::real(name);
    rename(&mut copy);
    age(&mut copy);
    let dir = WorkDir::new();
    copy.save(&dir.path("copy"));
    let report = dir.report(&format!("diff {} copy", archive(name).display()));
    assert_alike(&report);
    assert_eq!(report["updated"]["born_in"], "4.6.1");
}

/// Replaces each letter and digit with the next one. Hexadecimal digits stay hexadecimal, and other letters stay
/// outside that range.
fn scramble(text: &str) -> String {
    let next = |c: char| match c {
        '9' => '0',
        'f' => 'a',
        'z' => 'g',
        '0'..='9' | 'a'..='z' => char::from(c as u8 + 1),
        _ => c,
    };
    text.chars().map(next).collect()
}

fn rewrite(value: &mut Value, change: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite(item, change)),
        Value::Object(fields) => {
            *fields = std::mem::take(fields).into_iter().map(|(key, it)| (change(&key), it)).collect();
            fields.values_mut().for_each(|field| rewrite(field, change));
        }
        _ => {}
    }
}

/// Gives the cluster another infrastructure ID and domain, and other nodes, addresses, UIDs, times and generated names.
fn rename(gather: &mut MustGather) {
    let infra = text(&gather.get("Infrastructure", "cluster")["status"]["infrastructureName"]).to_owned();
    let domain = gather.objects().find_map(|it| it["spec"]["baseDomain"].as_str()).unwrap().to_owned();
    let (cluster, base) = domain.split_once('.').unwrap();
    let mut names = BTreeMap::from(
        [
            (&*infra, "other-7-q2w4z"),
            (&domain, "other-7.example.org"),
            (cluster, "other-7"),
            (base, "example.org"),
        ]
        .map(|(old, new)| (old.to_owned(), new.to_owned())),
    );
    for (at, node) in
        gather.objects().filter(|it| it["kind"] == "Node" && it["apiVersion"] == "v1").enumerate()
    {
        let name = place(node);
        names.insert(name.replace(['-', '.'], "_"), format!("host_{at}_lab"));
        names.insert(name, format!("host-{at}-lab"));
        let addresses = items(&node["status"]["addresses"]).iter().filter(|it| it["type"] == "InternalIP");
        for (old, new) in addresses.map(|it| (text(&it["address"]), format!("10.77.3.{}", 10 + at))) {
            names.insert(BASE64_STANDARD_NO_PAD.encode(old), BASE64_STANDARD_NO_PAD.encode(&new));
            names.insert(old.into(), new);
        }
    }
    for (at, service) in gather.objects().filter(|it| it["kind"] == "Service").enumerate() {
        if let Some(old) = service["spec"]["clusterIP"].as_str().filter(|it| it.contains('.')) {
            names.insert(old.into(), format!("172.30.200.{at}"));
        }
    }
    // In reverse order a name comes before its own prefixes, so the regular expression prefers the longest match.
    let own: Vec<_> = names.keys().rev().map(|it| regex::escape(it)).collect();
    let pattern = Regex::new(&format!(
        r"(?-u)(?<own>{})(?<end>[[:ascii:]--0-9]|$)|(?<time>\b202\d-\d\d-\d\dT\d\d)|(?<stem>-token-|-dockercfg-|rendered-[a-z]+-|-grpc-tls-)(?<random>[a-z0-9]{{5}}|[a-z0-9]{{13}}|[a-f0-9]{{32}})\b|[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}",
        own.join("|")
    ))
    .unwrap();
    let replace = |found: &Captures| match ["own", "time", "stem"].map(|group| found.name(group)) {
        [Some(own), ..] => names[own.as_str()].clone() + &found["end"],
        [_, Some(_), _] => "2031-03-04T05".into(),
        [_, _, Some(stem)] => format!("{}{}", stem.as_str(), scramble(&found["random"])),
        _ => scramble(&found[0]),
    };
    for object in gather.objects() {
        rewrite(object, &|text| pattern.replace_all(text, replace).into());
        for counter in ["resourceVersion", "generation"] {
            object["metadata"][counter] = format!("7{}", text(&object["metadata"][counter])).into();
        }
    }
    assert!(gather.objects().all(|it| !place(it).contains(&infra)));
}

/// Adds what updates leave in a cluster: history, revisions, rendered configs and signers.
fn age(gather: &mut MustGather) {
    gather.edit("ClusterVersion", "version", |it| {
        let mut first = it["status"]["history"][0].clone();
        first["version"] = "4.6.1".into();
        it["status"]["history"].as_array_mut().unwrap().push(first);
        it["spec"]["desiredUpdate"] = it["status"]["desired"].clone();
    });
    let revision = Regex::new(r"^openshift-(etcd|kube-[a-z-]+)/(.+)-([0-9]+)$").unwrap();
    let (signer, mut revisions, mut rendered, mut bundles) = (authority("a later signer"), vec![], vec![], 0);
    for object in gather.objects() {
        if let Some(Value::String(bundle)) = object.pointer_mut("/data/ca-bundle.crt") {
            bundles += 1;
            *bundle = format!("{}\n{signer}{bundle}", bundle.trim_end());
        }
        let place = place(object);
        if let Some(found) = revision.captures(&place).filter(|_| object.get("data").is_some()) {
            let mut newer = object.clone();
            newer["metadata"]["name"] =
                format!("{}-{}", &found[2], found[3].parse::<u32>().unwrap() + 40).into();
            revisions.push(newer);
            object["data"]["from-an-old-release"] = "eA==".into();
        } else if place.starts_with("rendered-") {
            let mut older = object.clone();
            let (pool, hash) = place.rsplit_once('-').unwrap();
            older["metadata"]["name"] = format!("{pool}-{}", scramble(hash)).into();
            older["spec"]["osImageURL"] = "registry.example.com/old".into();
            rendered.push(older);
        }
    }
    assert!(revisions.len() > 50 && rendered.len() >= 2 && bundles > 10);
    revisions.into_iter().for_each(|it| gather.put(it));
    rendered.into_iter().for_each(|it| gather.put_single(it));
}
