//! This module reads node-pool.yml, as the Tanzu CLI defines it, and says where each of its fields goes.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sluice_openshift::capi::is_dns_name;
use sluice_os::document::{parse_yaml, read_text};

const LABEL_RULE: &str =
    "Use at most 63 letters, digits, dashes, dots and underscores, with a letter or digit at each end.";

#[derive(Debug, PartialEq)]
pub struct PoolFile {
    pub name: String,
    pub replicas: Option<i32>,
    pub labels: BTreeMap<String, String>,
    /// These are all the other fields that have a value. Only a new pool takes them.
    pub fields: Vec<Field>,
}

#[derive(Debug, PartialEq)]
pub struct Field {
    pub key: &'static str,
    pub destination: Destination,
    pub value: Value,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Destination {
    Class,
    Resolver,
    FailureDomain,
    MachineType,
    /// The value replaces the whole of this variable, which is a list.
    List(&'static str),
    /// The value goes to this path inside this variable.
    Variable(&'static str, &'static [&'static str]),
    /// Tanzu accepts the field and does nothing with it. The text says what to do instead.
    Unused(&'static str),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Document {
    name: Option<String>,
    replicas: Option<i32>,
    labels: Option<BTreeMap<String, Option<String>>>,
    taints: Option<Vec<Taint>>,
    worker_class: Option<String>,
    tkr_resolver: Option<String>,
    az: Option<String>,
    node_machine_type: Option<String>,
    vm_class: Option<String>,
    storage_class: Option<String>,
    volumes: Option<Vec<Volume>>,
    vsphere: Option<Vsphere>,
    tkr: Option<Value>,
    node_drain_timeout: Option<Value>,
    base_machine_deployment: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Vsphere {
    #[serde(rename = "numCPUs")]
    num_cpus: Option<u32>,
    #[serde(rename = "diskGiB")]
    disk_gib: Option<u32>,
    #[serde(rename = "memoryMiB")]
    memory_mib: Option<u32>,
    nameservers: Option<Vec<String>>,
    clone_mode: Option<String>,
    datacenter: Option<String>,
    datastore: Option<String>,
    folder: Option<String>,
    network: Option<String>,
    resource_pool: Option<String>,
    storage_policy_name: Option<String>,
    #[serde(rename = "vcIP")]
    vc_ip: Option<String>,
    template: Option<String>,
    #[serde(rename = "tkgIPFamily")]
    tkg_ip_family: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Taint {
    key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<String>,
    effect: String,
}

/// The Tanzu CLI binds these keys only in lower case, so files that work with it spell them so.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Volume {
    name: String,
    #[serde(alias = "mountpath")]
    mount_path: String,
    capacity: Capacity,
    #[serde(alias = "storageclass", skip_serializing)]
    storage_class: Option<String>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Capacity {
    storage: String,
}

impl PoolFile {
    pub fn read(path: &Path) -> Result<Self> {
        read_text(path)?.parse().with_context(|| path.display().to_string())
    }

    pub(crate) fn text(&self, destination: Destination) -> Option<&str> {
        self.fields.iter().find(|field| field.destination == destination)?.value.as_str()
    }
}

impl FromStr for PoolFile {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let documents: Vec<Document> = parse_yaml(text)?;
        let [mut document] = <[Document; 1]>::try_from(documents).map_err(|all| {
            anyhow!("it holds {} YAML documents\n  Describe one node pool in each file.", all.len())
        })?;

        let name = document.name.take().unwrap_or_default();
        ensure!(!name.is_empty(), "the pool has no name\n  Add a line such as `name: md-1`.");
        ensure!(is_label_value(&name), "{name:?} is not a valid pool name\n  {LABEL_RULE}");
        let replicas = document.replicas;
        ensure!(replicas.is_none_or(|count| count >= 0), "replicas is negative\n  Use 0 or more.");
        let labels = document.labels.take().into_iter().flatten();
        let labels: BTreeMap<_, _> = labels.map(|(key, value)| (key, value.unwrap_or_default())).collect();
        labels.iter().try_for_each(|(key, value)| check_pair("label", key, value))?;
        labels.keys().try_for_each(|key| check_kubelet_may_set(key))?;
        document.taints.iter().flatten().try_for_each(Taint::check)?;
        document.volumes.iter().flatten().try_for_each(Volume::check)?;
        Ok(Self { name, replicas, labels, fields: document.fields() })
    }
}

impl Document {
    /// As in Tanzu, an empty text or a size of 0 counts as left out.
    fn fields(self) -> Vec<Field> {
        use Destination::{Class, FailureDomain, List, MachineType, Resolver, Unused, Variable};
        let vsphere = self.vsphere.unwrap_or_default();
        let size = |size: Option<u32>| json!(size.and_then(NonZeroU32::new));
        let nameservers = vsphere.nameservers.filter(|servers| !servers.is_empty());
        let volume_class = self.volumes.iter().flatten().find_map(|volume| volume.storage_class.as_ref());
        let image = Unused("tkrResolver chooses the image");
        let vcenter = |path| Variable("vcenter", path);
        let worker = |path| Variable("worker", path);
        [
            ("workerClass", Class, json!(self.worker_class)),
            ("tkrResolver", Resolver, json!(self.tkr_resolver)),
            ("az", FailureDomain, json!(self.az)),
            ("taints", List("nodePoolTaints"), json!(self.taints)),
            ("nodeMachineType", MachineType, json!(self.node_machine_type)),
            ("vmClass", Variable("vmClass", &[]), json!(self.vm_class)),
            ("storageClass", Variable("storageClass", &[]), json!(self.storage_class)),
            ("volumes", List("nodePoolVolumes"), json!(self.volumes)),
            ("vsphere.numCPUs", worker(&["machine", "numCPUs"]), size(vsphere.num_cpus)),
            ("vsphere.diskGiB", worker(&["machine", "diskGiB"]), size(vsphere.disk_gib)),
            ("vsphere.memoryMiB", worker(&["machine", "memoryMiB"]), size(vsphere.memory_mib)),
            ("vsphere.nameservers", worker(&["network", "nameservers"]), json!(nameservers)),
            ("vsphere.cloneMode", vcenter(&["cloneMode"]), json!(vsphere.clone_mode)),
            ("vsphere.datacenter", vcenter(&["datacenter"]), json!(vsphere.datacenter)),
            ("vsphere.datastore", vcenter(&["datastore"]), json!(vsphere.datastore)),
            ("vsphere.folder", vcenter(&["folder"]), json!(vsphere.folder)),
            ("vsphere.network", vcenter(&["network"]), json!(vsphere.network)),
            ("vsphere.resourcePool", vcenter(&["resourcePool"]), json!(vsphere.resource_pool)),
            (
                "vsphere.storagePolicyName",
                vcenter(&["storagePolicyName"]),
                json!(vsphere.storage_policy_name),
            ),
            ("vsphere.vcIP", vcenter(&["server"]), json!(vsphere.vc_ip)),
            ("vsphere.template", image, json!(vsphere.template)),
            ("vsphere.tkgIPFamily", Unused("it is the cluster's to choose"), json!(vsphere.tkg_ip_family)),
            ("tkr", image, json!(self.tkr)),
            ("nodeDrainTimeout", Unused("set it in the Cluster's topology"), json!(self.node_drain_timeout)),
            ("a volume's storageClass", Unused("use the pool's storageClass"), json!(volume_class)),
            (
                "baseMachineDeployment",
                Unused("use --base-machine-deployment"),
                json!(self.base_machine_deployment),
            ),
        ]
        .into_iter()
        .filter(|(_, _, value)| !value.is_null() && value != "")
        .map(|(key, destination, value)| Field { key, destination, value })
        .collect()
    }
}

impl Taint {
    fn check(&self) -> Result<()> {
        let Self { key, value, effect } = self;
        ensure!(
            ["NoSchedule", "PreferNoSchedule", "NoExecute"].contains(&effect.as_str()),
            "taint {key:?} has the unknown effect {effect:?}\n  Use NoSchedule, PreferNoSchedule or NoExecute."
        );
        check_pair("taint", key, value.as_deref().unwrap_or_default())
    }
}

impl Volume {
    fn check(&self) -> Result<()> {
        const UNITS: [&str; 13] = ["", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
        let Self { name, mount_path, capacity: Capacity { storage }, .. } = self;
        ensure!(
            !name.is_empty() && !mount_path.is_empty(),
            "a volume has an empty name or mountPath\n  Give each volume both."
        );
        let (number, unit) = storage.split_at(storage.trim_end_matches(char::is_alphabetic).len());
        ensure!(
            UNITS.contains(&unit) && number.parse::<f64>().is_ok_and(|size| size > 0.0),
            "volume {name:?} has the capacity {storage:?}, which is not a size\n  Write it like 50Gi."
        );
        Ok(())
    }
}

/// To the API server, labels and taints are only strings in a variable. A bad one would show only as a
/// kubelet that cannot start.
fn check_pair(what: &str, key: &str, value: &str) -> Result<()> {
    let is_key = match key.split_once('/') {
        Some((domain, name)) => is_dns_name(domain, 253) && is_label_value(name),
        None => is_label_value(key),
    };
    ensure!(is_key, "{key:?} is not a valid {what} key\n  {LABEL_RULE} A domain and a slash may come first.");
    ensure!(
        value.is_empty() || is_label_value(value),
        "{what} {key:?} has the invalid value {value:?}\n  {LABEL_RULE}"
    );
    Ok(())
}

/// ClusterClasses pass labels to `--node-labels`, and a kubelet exits on one that Kubernetes reserves.
fn check_kubelet_may_set(key: &str) -> Result<()> {
    const ALLOWED: [&str; 10] = [
        "kubernetes.io/hostname",
        "kubernetes.io/os",
        "kubernetes.io/arch",
        "beta.kubernetes.io/os",
        "beta.kubernetes.io/arch",
        "beta.kubernetes.io/instance-type",
        "topology.kubernetes.io/zone",
        "topology.kubernetes.io/region",
        "failure-domain.beta.kubernetes.io/zone",
        "failure-domain.beta.kubernetes.io/region",
    ];
    let domain = key.split_once('/').map_or(String::new(), |(domain, _)| format!(".{domain}"));
    let is_under = |domains: [&str; 2]| domains.iter().any(|it| domain.ends_with(it));
    ensure!(
        !is_under([".kubernetes.io", ".k8s.io"])
            || is_under([".node.kubernetes.io", ".kubelet.kubernetes.io"])
            || ALLOWED.contains(&key),
        "a kubelet will not start with the label {key:?}\n  Use a domain of your own, or node.kubernetes.io."
    );
    Ok(())
}

fn is_label_value(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_plain)
        && text.ends_with(is_plain)
        && text.chars().all(|c| is_plain(c) || "-._".contains(c))
}
