//! Skew planted in copies of real must-gathers is found, and nothing else is.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use regex::Regex;
use serde_json::{Value, json};
use sluice_test_kit::kube::object;
use sluice_test_kit::prelude::*;

use crate::must_gather::{AZURE, GCP, MustGather, REAL, archive, config_map, place};
use crate::run::{WorkDir, assert_finds, items, text};

pub fn all() -> Vec<Test> {
    let mut all = tests![REAL; each_kind_of_skew_is_found_at_its_path];
    for (name, half) in [(AZURE, 0), (AZURE, 1), (GCP, 0), (GCP, 1)] {
        all.push(Test {
            name: format!("{}::{name}_shows_skew_in_each_object_of_half_{half}", module_path!()),
            needs: REAL,
            run: Box::new(move || shows_skew_in_each_object(name, half)),
        });
    }
    all
}

fn diff(name: &str, copy: &MustGather) -> Value {
    let dir = WorkDir::new();
    copy.save(&dir.path("copy"));
    dir.report(&format!("diff {} copy", archive(name).display()))
}

fn each_kind_of_skew_is_found_at_its_path() {
    let mut copy = MustGather::real(GCP);
    copy.edit("Deployment", "openshift-console/console", |it| {
        it["spec"]["replicas"] = 5.into();
        it["spec"]["paused"] = true.into();
        it["spec"]["template"]["spec"].as_object_mut().unwrap().remove("priorityClassName");
    });
    copy.edit("ConfigMap", "openshift-console/console-config", |it| {
        let config = &mut it["data"]["console-config.yaml"];
        *config = text(config).replace("clientID: console", "clientID: old").into();
    });
    copy.edit("Secret", "openshift-kube-apiserver-operator/loadbalancer-serving-signer", |it| {
        it["type"] = "SecretTypeTLS".into();
    });
    copy.edit("DaemonSet", "openshift-ovn-kubernetes/ovnkube-node", |it| {
        let stale = json!({"manager": "cluster-network-operator", "operation": "Update"});
        it["metadata"]["managedFields"].as_array_mut().unwrap().push(stale);
    });
    copy.edit("CustomResourceDefinition", "machines.machine.openshift.io", |it| {
        it["status"]["storedVersions"].as_array_mut().unwrap().push("v1alpha1".into());
    });
    copy.put(config_map("openshift-etcd/legacy", json!({})));
    copy.put_single(object("machineconfiguration.openshift.io/v1", "MachineConfig", "99-legacy", json!({})));
    copy.remove("Service", "openshift-console/downloads");
    copy.remove("CustomResourceDefinition", "tuneds.tuned.openshift.io");
    assert_finds(
        &diff(GCP, &copy),
        &[
            "changed Deployment console spec.replicas",
            "added Deployment console spec.paused",
            "removed Deployment console spec.template.spec.priorityClassName",
            "changed ConfigMap console-config data[\"console-config.yaml\"].auth.clientID",
            "changed Secret loadbalancer-serving-signer type",
            "added DaemonSet ovnkube-node metadata.managedFields[manager=cluster-network-operator]",
            "added CustomResourceDefinition machines.machine.openshift.io status.storedVersions",
            "leftover ConfigMap legacy",
            "leftover MachineConfig 99-legacy",
            "missing Service downloads",
            "missing CustomResourceDefinition tuneds.tuned.openshift.io",
        ],
    );
}

/// Collects the JSON pointers of all fields that hold a scalar.
fn fields(value: &Value, pointer: &str, found: &mut Vec<String>) {
    for (at, item) in value.as_array().into_iter().flatten().enumerate() {
        fields(item, &format!("{pointer}/{at}"), found);
    }
    for (key, field) in value.as_object().into_iter().flatten() {
        let pointer = format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"));
        if field.is_string() { found.push(pointer) } else { fields(field, &pointer, found) }
    }
}

/// Changes, adds or removes one field, and returns the top-level field that it is under.
fn plant(object: &mut Value, choice: usize, is_noise: &Regex) -> String {
    let mut candidates = Vec::new();
    fields(object, "", &mut candidates);
    candidates.retain(|it| !is_noise.is_match(&format!("{}{it}", text(&object["kind"]))));
    let Some(pointer) = candidates.get(choice / 3 % candidates.len().max(1)) else {
        object["metadata"]["labels"]["planted"] = "yes".into();
        return "metadata".into();
    };
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    let key = key.replace("~1", "/").replace("~0", "~");
    let fields = object.pointer_mut(parent).unwrap().as_object_mut().unwrap();
    match choice % 3 {
        0 => fields.insert(key, "planted".into()),
        1 => fields.remove(&key),
        _ => fields.insert(format!("{key}Planted"), "yes".into()),
    };
    pointer.split('/').nth(1).unwrap().into()
}

/// Returns the objects that no update has replaced.
fn in_use(gather: &mut MustGather) -> BTreeSet<(String, String)> {
    let revision = Regex::new(r"^(openshift-(?:etcd|kube-[a-z-]+|[a-z-]*apiserver)/.+)-([0-9]+)$").unwrap();
    let passing = Regex::new("must-gather|/signatures-managed$").unwrap();
    let pools: Vec<_> = gather.objects().map(|it| it["spec"]["configuration"]["name"].clone()).collect();
    let mut newest = BTreeMap::new();
    for object in gather.objects() {
        let (kind, place) = (text(&object["kind"]).to_owned(), place(object));
        let labels = &object["metadata"]["labels"];
        if passing.is_match(&place)
            || ["olm.copiedFrom", "olm.openshift.io/pprof"].iter().any(|it| labels.get(it).is_some())
            || place.starts_with("rendered-") && !pools.contains(&place.as_str().into())
        {
            continue;
        }
        let found = revision.captures(&place).filter(|it| !it[1].ends_with("master"));
        let (stem, number) = found.map_or((place.clone(), 0), |it| (it[1].into(), it[2].parse().unwrap()));
        let entry = newest.entry((kind, stem, number > 0)).or_insert((0, String::new()));
        *entry = (number, place).max(entry.clone());
    }
    newest.into_iter().map(|((kind, ..), (_, place))| (kind, place)).collect()
}

/// Plants skew in one half of the objects. The other half is left alone, and must have no findings.
fn shows_skew_in_each_object(name: &str, half: usize) {
    // These fields differ between any two clusters: counters, hashes, IDs, credentials, and numbered keys and members.
    let is_noise = Regex::new(
        r"(?x) ^\w+/(apiVersion|kind|metadata|status)\b | ^Secret/data/ | /generation$ | /clusterID$ | /baseDomain$
        | /annotations/ | /labels/revision$ | hash$ | /spec/configuration/name$ | /providerID$ | /podCIDR$ | /secret$
        | /(nodePort|healthCheckNodePort|caBundle|uid|resourceVersion|zone|httpSecret|nodeID|volumeHandle)$
        | ^ConfigMap/data/(revision|status|reason|invoker|version|(provider-)?uid|.*\.(pub|configmap|secret)|[0-9a-f]{12,16}|MT\w+)$",
    )
    .unwrap();
    let mut copy = MustGather::real(name);
    let in_use = in_use(&mut copy);
    let mut planted = BTreeSet::new();
    for object in copy.objects() {
        let id = (text(&object["kind"]).to_owned(), place(object));
        let mut hasher = DefaultHasher::new();
        id.hash(&mut hasher);
        let choice = hasher.finish() as usize;
        if choice % 2 == half && in_use.contains(&id) {
            planted.insert((id.0, id.1, plant(object, choice / 2, &is_noise)));
        }
    }
    assert!(planted.len() > 500, "{}", planted.len());

    let report = diff(name, &copy);
    let placeholder = Regex::new("<[a-z-]+>").unwrap();
    let (mut unfound, mut unplanted) = (planted.clone(), Vec::new());
    for finding in items(&report["findings"]) {
        for member in items(&finding["objects"]) {
            let folded = place(&json!({"metadata": member}));
            let parts: Vec<_> = placeholder.split(&folded).collect();
            let is_cause = |(kind, place, field): &(String, String, String)| {
                member["kind"] == **kind && fits(place, &parts) && text(&finding["path"]).starts_with(field)
            };
            unplanted
                .extend((!planted.iter().any(is_cause)).then(|| format!("{folded} {}", finding["path"])));
            unfound.retain(|it| !is_cause(it));
        }
    }
    assert!(unfound.is_empty() && unplanted.is_empty(), "not found: {unfound:?}\nnot planted: {unplanted:?}");
}

/// Returns whether the name has these parts, with anything between them.
fn fits(name: &str, parts: &[&str]) -> bool {
    let [first, .., last] = parts else { return parts == [name] };
    name.starts_with(first) && name.ends_with(last) && parts.iter().all(|part| name.contains(part))
}
