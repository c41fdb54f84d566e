//! One cluster's Cluster API objects on its management cluster, in v1beta1 or v1beta2.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};
use sluice_api::refusal::Refusal;

use crate::objects::items;

const GROUP: &str = "cluster.x-k8s.io";
/// Newest first, since an older version is a conversion that hides newer fields.
const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
/// Holds the name in the topology. `cluster.x-k8s.io/deployment-name` holds the generated one.
const POOL_LABEL: &str = "topology.cluster.x-k8s.io/deployment-name";

pub struct ClusterApi {
    client: Client,
    version: &'static str,
    pub namespace: String,
    pub name: String,
}

/// A Cluster that has a topology.
pub struct Cluster {
    /// Untyped, so that it goes back with every field it came with.
    pub topology: Value,
    /// A TanzuKubernetesCluster writes this topology, and would undo an edit.
    pub is_generated: bool,
    /// Why the topology controller has not yet carried out this topology.
    pub unreconciled: Option<String>,
    resource_version: Option<String>,
}

/// A pool's MachineDeployment.
#[derive(Debug, Clone, Default)]
pub struct Deployment {
    pub phase: Option<String>,
    /// Whether the status describes the present spec.
    pub is_observed: bool,
    pub desired: u64,
    pub replicas: u64,
    pub ready: u64,
    pub updated: u64,
    pub unavailable: u64,
}

/// The write was sent, and may or may not have been stored.
#[derive(Debug)]
pub struct Unconfirmed;

impl std::fmt::Display for Unconfirmed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the management cluster did not confirm the change")
    }
}

/// Lower-case letters, digits and inner dashes, in parts joined by dots: an RFC 1123 name.
pub fn is_dns_name(text: &str, max_length: usize) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && part.trim_matches('-') == part
            && part.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
    };
    text.len() <= max_length && text.split('.').all(is_part)
}

#[derive(Default)]
pub struct NodePools {
    /// Also those that have no node.
    pub names: BTreeSet<String>,
    /// By the name of each node that has joined. Control-plane nodes are in none.
    pub of_node: BTreeMap<String, String>,
}

pub async fn node_pools(management: &Client, namespace: &str, cluster: &str) -> Result<NodePools> {
    let api = ClusterApi::open(management.clone(), namespace, cluster).await?;
    let (machines, deployments) = (api.list("Machine").await?, api.list("MachineDeployment").await?);
    let pool = |object: &DynamicObject| object.labels().get(POOL_LABEL).cloned();
    let entry =
        |it: &DynamicObject| Some((it.data["status"]["nodeRef"]["name"].as_str()?.to_owned(), pool(it)?));
    Ok(NodePools {
        names: machines.iter().chain(&deployments).filter_map(pool).collect(),
        of_node: machines.iter().filter_map(entry).collect(),
    })
}

impl ClusterApi {
    pub async fn open(client: Client, namespace: &str, name: &str) -> Result<Self> {
        // Both go into URLs, and the name into a label selector.
        for (what, text) in [("namespace", namespace), ("cluster name", name)] {
            let hint = "Use at most 63 lower-case letters, digits, dashes and dots.";
            ensure!(is_dns_name(text, 63), Refusal::invalid(format!("{text:?} is not a valid {what}"), hint));
        }
        let groups = client.list_api_groups().await.map_err(|error| {
            anyhow!(
                "cannot use the management cluster: {:#}\n  Check that `kubectl cluster-info` works with the same kubeconfig.",
                plain(error)
            )
        })?;
        let served = groups.groups.into_iter().find(|group| group.name == GROUP).unwrap_or_default().versions;
        let version = VERSIONS.into_iter().find(|ours| served.iter().any(|theirs| theirs.version == *ours));
        let version = version.ok_or(Refusal::invalid(
            format!("this Kubernetes cluster does not serve {GROUP} v1beta1 or v1beta2"),
            "Use a kubeconfig for the management cluster, not for the workload cluster.",
        ))?;
        Ok(Self { client, version, namespace: namespace.into(), name: name.into() })
    }

    pub async fn cluster(&self) -> Result<Cluster> {
        let mut object = self.get("Cluster", &self.namespace, &self.name).await?;
        let topology = object.data.pointer_mut("/spec/topology").map(Value::take).ok_or(Refusal::invalid(
            format!("cluster {:?} has no topology", self.name),
            "It was not made from a ClusterClass. Edit its MachineDeployments with kubectl.",
        ))?;
        Ok(Cluster {
            topology,
            is_generated: object.owner_references().iter().any(|it| it.kind == "TanzuKubernetesCluster"),
            unreconciled: unreconciled(&object),
            resource_version: object.metadata.resource_version,
        })
    }

    /// The name of the cluster's ClusterClass, and its spec and status.
    pub async fn class(&self, Cluster { topology, .. }: &Cluster) -> Result<(String, Value)> {
        let either = |new: &str, old: &str| topology["classRef"][new].as_str().or(topology[old].as_str());
        let name = either("name", "class").context("the cluster's topology names no ClusterClass")?;
        let namespace = either("namespace", "classNamespace").unwrap_or(&self.namespace);
        Ok((name.into(), self.get("ClusterClass", namespace, name).await?.data))
    }

    /// By the pool's name in the topology.
    pub async fn deployments(&self) -> Result<BTreeMap<String, Deployment>> {
        let entry = |object: &DynamicObject| {
            let on_template = object.data["spec"]["template"]["metadata"]["labels"][POOL_LABEL].as_str();
            let pool = on_template.or(object.labels().get(POOL_LABEL).map(String::as_str))?;
            Some((pool.to_owned(), self.deployment(object)))
        };
        let mut objects = self.list("MachineDeployment").await?;
        // A pool that is made again can briefly have two. The one that stays comes last, and wins.
        objects.sort_by_key(|object| object.metadata.deletion_timestamp.is_none());
        Ok(objects.iter().filter_map(entry).collect())
    }

    /// Returns the topology as stored, or `None` if the Cluster has changed since it was `read`.
    pub async fn write(&self, read: &Cluster, topology: &Value, dry_run: bool) -> Result<Option<Value>> {
        let patch =
            json!({"metadata": {"resourceVersion": read.resource_version}, "spec": {"topology": topology}});
        let params = PatchParams { dry_run, field_manager: Some("sluice".into()), ..PatchParams::default() };
        match self.api("Cluster", &self.namespace).patch(&self.name, &params, &Patch::Merge(patch)).await {
            Ok(stored) => Ok(Some(stored.data["spec"]["topology"].clone())),
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(None),
            Err(kube::Error::Api(status)) if status.code < 500 => {
                Err(anyhow!("the management cluster refused the change: {}", status.message))
            }
            Err(error) if dry_run => Err(plain(error).context("cannot try the change")),
            Err(error) => Err(plain(error).context(Unconfirmed)),
        }
    }

    fn deployment(&self, object: &DynamicObject) -> Deployment {
        let status = &object.data["status"];
        // A count of zero is left out.
        let count = |field: &str| status[field].as_u64().unwrap_or(0);
        let asked_for = object.data["spec"]["replicas"].as_u64();
        let (desired, replicas) = (asked_for.unwrap_or(0), count("replicas"));
        let (updated, unavailable) = match self.version {
            "v1beta1" => (count("updatedReplicas"), count("unavailableReplicas")),
            _ => {
                (count("upToDateReplicas"), desired.max(replicas).saturating_sub(count("availableReplicas")))
            }
        };
        Deployment {
            phase: status["phase"].as_str().map(String::from),
            is_observed: is_current(status["observedGeneration"].as_i64(), object)
                && asked_for.is_some()
                && object.metadata.deletion_timestamp.is_none(),
            desired,
            replicas,
            ready: count("readyReplicas"),
            updated,
            unavailable,
        }
    }

    fn api(&self, kind: &str, namespace: &str) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, self.version, kind));
        Api::namespaced_with(self.client.clone(), namespace, &resource)
    }

    async fn get(&self, kind: &str, namespace: &str, name: &str) -> Result<DynamicObject> {
        let found = self.api(kind, namespace).get_opt(name).await.map_err(plain);
        found.with_context(|| format!("cannot read {kind} {name:?}"))?.with_context(|| {
            let hint = format!("`kubectl get {} -A` shows those that exist.", kind.to_lowercase());
            Refusal::invalid(format!("there is no {kind} {name:?} in namespace {namespace:?}"), hint)
        })
    }

    async fn list(&self, kind: &str) -> Result<Vec<DynamicObject>> {
        let ours = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", self.name));
        let list = self.api(kind, &self.namespace).list(&ours).await.map_err(plain);
        Ok(list.with_context(|| format!("cannot list the {kind}s of cluster {:?}", self.name))?.items)
    }
}

fn is_current(observed_generation: Option<i64>, object: &DynamicObject) -> bool {
    observed_generation.zip(object.metadata.generation).is_some_and(|(observed, present)| observed >= present)
}

/// Only conditions in the newer form say which generation they are about. v1beta1 keeps those apart.
fn unreconciled(cluster: &DynamicObject) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Condition {
        status: String,
        #[serde(default)]
        message: String,
        observed_generation: Option<i64>,
    }
    let status = &cluster.data["status"];
    let mut conditions = items(&status["v1beta2"]["conditions"]).chain(items(&status["conditions"]));
    let found = conditions.find(|condition| condition["type"] == "TopologyReconciled");
    let Some(condition) = found.and_then(|it| Condition::deserialize(it).ok()) else {
        return Some("it has not reported on this cluster".into());
    };
    if !is_current(condition.observed_generation.or(status["observedGeneration"].as_i64()), cluster) {
        return Some("it has not seen the change yet".into());
    }
    (condition.status != "True").then_some(condition.message)
}

/// kube shows the server's whole Status structure, where its message is enough.
fn plain(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(status.message),
        error => anyhow!(anyhow::Error::new(error).root_cause().to_string()),
    }
}
