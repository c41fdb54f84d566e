//! Tests edit and save must-gathers through this module. Each is either a small made-up one or a real one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use liblzma::read::XzDecoder;
use regex::Regex;
use saphyr_parser::{Event, Parser, ScalarStyle};
use serde_json::{Value, json};
use sluice_test_kit::kube::object;
use sluice_test_kit::paths::data;

use crate::run::text;

pub const REAL: &[&str] = &["must-gather/"];
pub const AZURE: &str = "azure-4.8.11";
pub const VSPHERE: &str = "vsphere-4.8.11";
pub const GCP: &str = "gcp-4.18-ci";

#[derive(Clone, Default)]
pub struct MustGather {
    /// Each path in the must-gather holds one object or a List.
    pub files: BTreeMap<String, Value>,
    pub logs: BTreeMap<String, String>,
}

pub fn config_map(place: &str, data: Value) -> Value {
    object("v1", "ConfigMap", place, json!({"data": data}))
}

pub fn archive(name: &str) -> PathBuf {
    data(&format!("must-gather/{name}.tar.xz")).canonicalize().unwrap()
}

impl MustGather {
    /// Makes up a fresh 4.18 cluster on AWS. All of its identifiers are derived from its name and number.
    pub fn cluster(name: &str, number: u8) -> Self {
        let config = |kind, name, fields| object("config.openshift.io/v1", kind, name, fields);
        let (infra, domain) = (format!("{name}-x{number}k9q"), format!("{name}.example.com"));
        let mut gather = Self::default();
        gather.put(config(
            "ClusterVersion",
            "version",
            json!({
                "metadata": {"creationTimestamp": "2025-01-01T00:00:00Z"},
                "spec": {"clusterID": format!("{number:08}-1111-4222-8333-444444444444")},
            }),
        ));
        gather.set_history(&["4.18.3"]);
        gather.put(config(
            "Infrastructure",
            "cluster",
            json!({"status": {
                "infrastructureName": infra,
                "apiServerURL": format!("https://api.{domain}:6443"),
                "platformStatus": {"type": "AWS"},
            }}),
        ));
        gather.put(config("DNS", "cluster", json!({"spec": {"baseDomain": domain}})));
        gather.put(config("Network", "cluster", json!({"spec": {"networkType": "OVNKubernetes"}})));
        for (at, role) in ["master", "worker"].into_iter().chain((0..number).map(|_| "worker")).enumerate() {
            let node = format!("ip-10-{number}-0-{at}.ec2.internal");
            gather.put(object("v1", "Node", &node, json!({
                "metadata": {"labels": {format!("node-role.kubernetes.io/{role}"): "", "kubernetes.io/hostname": node}},
                "spec": {"providerID": format!("aws:///us-east-1a/i-0{number}{at}")},
                "status": {"addresses": [{"type": "InternalIP", "address": format!("10.{number}.0.{at}")}]},
            })));
        }
        gather.put(config_map(
            "app/settings",
            json!({
                "mode": "fast",
                "peer": format!("https://10.{number}.0.1:2379"),
                "subnet": format!("{infra}-private"),
            }),
        ));
        gather.put(object(
            "v1",
            "Secret",
            &format!("app/builder-token-bcd{number}f"),
            json!({
                "metadata": {"resourceVersion": number.to_string()},
                "type": "kubernetes.io/service-account-token",
                "data": {"token": format!("MTIz{number}")},
            }),
        ));
        gather.put(object("apps/v1", "Deployment", "app/web", json!({"spec": {"template": {"spec": {"containers": [
            {"name": "web", "image": format!("registry.example.com/ocp@sha256:{:064}", 1), "args": ["-a", "-b"]},
            {"name": "proxy", "resources": {"requests": {"cpu": "1", "memory": "1Gi"}}},
        ]}}}})));
        gather
    }

    pub fn fresh() -> Self {
        Self::cluster("north", 1)
    }

    /// Makes up a cluster that has other identifiers and more nodes than the fresh one, but no skew.
    pub fn updated() -> Self {
        let mut gather = Self::cluster("south", 2);
        gather.set_history(&["4.6.1", "4.18.3"]);
        gather
    }

    /// Sets the cluster's update history. `versions` has the oldest first.
    pub fn set_history(&mut self, versions: &[&str]) {
        let entry = |version| {
            let image = format!("registry.example.com/release:{version}");
            json!({"version": version, "image": image, "startedTime": "2025-01-01T00:00:00Z"})
        };
        let history: Vec<_> = versions.iter().rev().map(entry).collect();
        self.get("ClusterVersion", "version")["status"] = json!({"desired": history[0], "history": history});
    }

    pub fn set_platform(&mut self, platform: &str) {
        self.get("Infrastructure", "cluster")["status"]["platformStatus"]["type"] = platform.into();
    }

    /// Loads a real must-gather, without the events, pods and similar objects that make up most of it.
    pub fn real(name: &str) -> Self {
        let passing = Regex::new(
            r"/(events|pods|replicasets|jobs|endpoints|endpointslices|apirequestcounts|installplans|certificatesigningrequests|volumeattachments)(/|\.yaml)",
        )
        .unwrap();
        let mut gather = Self::default();
        let mut archive = tar::Archive::new(XzDecoder::new(File::open(archive(name)).unwrap()));
        for entry in archive.entries().unwrap() {
            let mut entry = entry.unwrap();
            let path = entry.path().unwrap().to_str().unwrap().to_owned();
            let start = path.find("namespaces/").or(path.find("cluster-scoped-resources/"));
            if let Some(start) = start
                && path.ends_with(".yaml")
                && !passing.is_match(&path)
            {
                let mut yaml = String::new();
                entry.read_to_string(&mut yaml).unwrap();
                gather.files.insert(path[start..].into(), parse(&yaml));
            }
        }
        gather
    }

    /// Adds the object to the List that holds its kind.
    pub fn put(&mut self, object: Value) {
        let path = format!("{}.yaml", collection(&object));
        let list = self.files.entry(path).or_insert(json!({"apiVersion": "v1", "items": [], "kind": "List"}));
        list["items"].as_array_mut().unwrap().push(object);
    }

    pub fn put_single(&mut self, object: Value) {
        self.files
            .insert(format!("{}/{}.yaml", collection(&object), text(&object["metadata"]["name"])), object);
    }

    /// Iterates over the objects. An object comes up once for each file that holds it.
    pub fn objects(&mut self) -> impl Iterator<Item = &mut Value> {
        self.files.values_mut().flat_map(|file| match text(&file["kind"]).ends_with("List") {
            true => file["items"].as_array_mut().map_or(&mut [][..], Vec::as_mut_slice),
            false => std::slice::from_mut(file),
        })
    }

    #[track_caller]
    pub fn get(&mut self, kind: &str, place: &str) -> &mut Value {
        self.objects().find(|it| is(it, kind, place)).expect(place)
    }

    /// Changes the object in every file that holds it.
    #[track_caller]
    pub fn edit(&mut self, kind: &str, place: &str, change: impl FnMut(&mut Value)) {
        self.get(kind, place);
        self.objects().filter(|it| is(it, kind, place)).for_each(change);
    }

    #[track_caller]
    pub fn remove(&mut self, kind: &str, place: &str) {
        self.get(kind, place);
        self.files.retain(|_, file| !is(file, kind, place));
        for items in self.files.values_mut().filter_map(|file| file.get_mut("items")?.as_array_mut()) {
            items.retain(|it| !is(it, kind, place));
        }
    }

    pub fn containers(&mut self) -> &mut Value {
        &mut self.get("Deployment", "app/web")["spec"]["template"]["spec"]["containers"]
    }

    pub fn save(&self, root: &Path) {
        // A real must-gather is saved as JSON, which is valid YAML and much quicker to write.
        let is_large = self.files.len() > 100;
        let files = self.files.iter().map(|(path, file)| match is_large {
            true => (path, file.to_string()),
            false => (path, format!("---\n{}", serde_saphyr::to_string(file).unwrap())),
        });
        for (path, content) in files.chain(self.logs.iter().map(|(path, log)| (path, log.clone()))) {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), content).unwrap();
        }
    }
}

pub fn place(object: &Value) -> String {
    let [namespace, name] = ["namespace", "name"].map(|key| text(&object["metadata"][key]));
    format!("{namespace}/{name}").trim_start_matches('/').into()
}

fn is(object: &Value, kind: &str, wanted: &str) -> bool {
    object["kind"] == kind && place(object) == wanted
}

fn collection(object: &Value) -> String {
    let group = text(&object["apiVersion"]).split_once('/').map_or("core", |(group, _)| group);
    let kind = text(&object["kind"]).to_lowercase();
    let plural = if kind.ends_with('s') { "es" } else { "s" };
    match object["metadata"]["namespace"].as_str() {
        Some(namespace) => format!("namespaces/{namespace}/{group}/{kind}{plural}"),
        None => format!("cluster-scoped-resources/{group}/{kind}{plural}"),
    }
}

/// Parses YAML, with every scalar but null as a string. serde-saphyr would take minutes in a debug build.
pub fn parse(yaml: &str) -> Value {
    fn next<'a>(events: &mut impl Iterator<Item = Event<'a>>) -> Option<Value> {
        Some(match events.next()? {
            Event::StreamStart | Event::DocumentStart(..) => next(events)?,
            Event::Scalar(text, ScalarStyle::Plain, ..) if text == "null" => Value::Null,
            Event::Scalar(text, ..) => text.into(),
            Event::SequenceStart(..) => std::iter::from_fn(|| next(events)).collect(),
            Event::MappingStart(..) => {
                std::iter::from_fn(|| Some((text(&next(events)?).to_owned(), next(events)?))).collect()
            }
            _ => return None,
        })
    }
    next(&mut Parser::new_from_str(yaml).map(|event| event.unwrap().0)).unwrap()
}

/// Returns a self-signed CA certificate in PEM.
pub fn authority(name: &str) -> String {
    let mut params = rcgen::CertificateParams::default();
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem()
}
