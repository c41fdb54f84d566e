//! This module reads and writes one cluster's Cluster API objects on its management cluster, in v1beta1 or v1beta2.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Client;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use serde::de::DeserializeOwned;
use serde_json::json;
use sluice_api::refusal::Refusal;

use crate::resources::cluster_api::{Cluster, ClusterClass, Machine, MachineDeployment, Topology};
use crate::resources::{Metadata, parse_dynamic};

const GROUP: &str = "cluster.x-k8s.io";
/// The newest version is preferred, since an older version is a conversion that hides newer fields.
const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
/// This label holds a pool's name in the topology. `cluster.x-k8s.io/deployment-name` holds the generated one.
const POOL_LABEL: &str = "topology.cluster.x-k8s.io/deployment-name";

pub struct ClusterApi {
    client: Client,
    version: &'static str,
    pub namespace: String,
    pub name: String,
}

pub struct ClusterTopology {
    pub topology: Topology,
    /// A TanzuKubernetesCluster writes this topology, and would undo an edit.
    pub is_generated: bool,
    /// This says why the topology controller has not yet carried out the topology.
    pub unreconciled: Option<String>,
    resource_version: Option<String>,
}

/// These are the counts of a pool's MachineDeployment, which the two API versions name differently.
#[derive(Debug, Clone, Default)]
pub struct ReplicaCounts {
    pub phase: Option<String>,
    /// This is true if the counts describe the present spec.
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

/// An RFC 1123 name has lower-case letters, digits and inner dashes, in parts that are joined by dots.
pub fn is_dns_name(text: &str, max_length: usize) -> bool {
    let is_part = |part: &str| {
        !part.is_empty()
            && part.trim_matches('-') == part
            && part.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
    };
    text.len() <= max_length && text.split('.').all(is_part)
}

#[derive(Default)]
pub(crate) struct NodePools {
    /// Pools that have no node are named too.
    pub names: BTreeSet<String>,
    /// This gives the pool of each node that has joined. Control-plane nodes are in none.
    pub of_node: BTreeMap<String, String>,
}

pub(crate) async fn node_pools(management: &Client, namespace: &str, cluster: &str) -> Result<NodePools> {
    let api = ClusterApi::open(management.clone(), namespace, cluster).await?;
    let machines: Vec<Machine> = api.list("Machine").await?;
    let deployments: Vec<MachineDeployment> = api.list("MachineDeployment").await?;
    let pool = |metadata: &Metadata| metadata.labels.get(POOL_LABEL).cloned();
    let entry = |it: &Machine| Some((it.status.node_ref.name.clone()?, pool(&it.metadata)?));
    let metadata = machines.iter().map(|it| &it.metadata).chain(deployments.iter().map(|it| &it.metadata));
    Ok(NodePools {
        names: metadata.filter_map(pool).collect(),
        of_node: machines.iter().filter_map(entry).collect(),
    })
}

impl ClusterApi {
    pub async fn open(client: Client, namespace: &str, name: &str) -> Result<Self> {
        // The namespace and the name go into URLs, and the name also into a label selector.
        for (what, text) in [("namespace", namespace), ("cluster name", name)] {
            let hint = "Use at most 63 lower-case letters, digits, dashes and dots.";
            ensure!(is_dns_name(text, 63), Refusal::invalid(format!("{text:?} is not a valid {what}"), hint));
        }
        let groups = client.list_api_groups().await.map_err(|error| {
            anyhow!(
                "cannot use the management cluster: {:#}\n  Check that `kubectl cluster-info` works with the same kubeconfig.",
                server_message(error)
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

    pub async fn cluster(&self) -> Result<ClusterTopology> {
        let cluster: Cluster = parse_dynamic(&self.get("Cluster", &self.namespace, &self.name).await?);
        Ok(ClusterTopology {
            topology: self.topology(&cluster)?,
            is_generated: cluster
                .metadata
                .owner_references
                .iter()
                .any(|it| it.kind == "TanzuKubernetesCluster"),
            unreconciled: unreconciled(&cluster),
            resource_version: cluster.metadata.resource_version,
        })
    }

    fn topology(&self, cluster: &Cluster) -> Result<Topology> {
        let topology = cluster.spec.topology.clone().ok_or(Refusal::invalid(
            format!("cluster {:?} has no topology", self.name),
            "It was not made from a ClusterClass. Edit its MachineDeployments with kubectl.",
        ))?;
        serde_json::from_value(topology)
            .with_context(|| format!("cannot read the topology of cluster {:?}", self.name))
    }

    pub async fn class(&self, topology: &Topology) -> Result<ClusterClass> {
        let reference = topology.class_ref.clone().unwrap_or_default();
        let name = reference.name.or(topology.class.clone());
        let name = name.context("the cluster's topology names no ClusterClass")?;
        let namespace = reference.namespace.or(topology.class_namespace.clone());
        Ok(parse_dynamic(
            &self.get("ClusterClass", namespace.as_ref().unwrap_or(&self.namespace), &name).await?,
        ))
    }

    /// The keys are the pools' names in the topology.
    pub async fn deployments(&self) -> Result<BTreeMap<String, ReplicaCounts>> {
        let entry = |deployment: &MachineDeployment| {
            let on_template = deployment.spec.template.metadata.labels.get(POOL_LABEL);
            let pool = on_template.or(deployment.metadata.labels.get(POOL_LABEL))?;
            Some((pool.clone(), self.replica_counts(deployment)))
        };
        let mut deployments: Vec<MachineDeployment> = self.list("MachineDeployment").await?;
        // A pool that is made again can briefly have two MachineDeployments. The one that stays sorts last, and wins.
        deployments.sort_by_key(|deployment| deployment.metadata.deletion_timestamp.is_none());
        Ok(deployments.iter().filter_map(entry).collect())
    }

    /// Returns the topology as stored, or `None` if the Cluster has changed since it was `read`.
    pub async fn write(
        &self,
        read: &ClusterTopology,
        topology: &Topology,
        dry_run: bool,
    ) -> Result<Option<Topology>> {
        let patch =
            json!({"metadata": {"resourceVersion": read.resource_version}, "spec": {"topology": topology}});
        let params = PatchParams { dry_run, field_manager: Some("sluice".into()), ..PatchParams::default() };
        match self.api("Cluster", &self.namespace).patch(&self.name, &params, &Patch::Merge(patch)).await {
            Ok(stored) if dry_run => self.topology(&parse_dynamic(&stored)).map(Some),
            Ok(stored) => self.topology(&parse_dynamic(&stored)).map(Some).context(Unconfirmed),
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(None),
            Err(kube::Error::Api(status)) if status.code < 500 => {
                Err(anyhow!("the management cluster refused the change: {}", status.message))
            }
            Err(error) if dry_run => Err(server_message(error).context("cannot try the change")),
            Err(error) => Err(server_message(error).context(Unconfirmed)),
        }
    }

    fn replica_counts(
        &self,
        MachineDeployment { metadata, spec, status }: &MachineDeployment,
    ) -> ReplicaCounts {
        let (desired, replicas) = (spec.replicas.unwrap_or(0), status.replicas);
        let (updated, unavailable) = match self.version {
            "v1beta1" => (status.updated_replicas, status.unavailable_replicas),
            _ => {
                (status.up_to_date_replicas, desired.max(replicas).saturating_sub(status.available_replicas))
            }
        };
        ReplicaCounts {
            phase: status.phase.clone(),
            is_observed: is_current(status.observed_generation, metadata)
                && spec.replicas.is_some()
                && metadata.deletion_timestamp.is_none(),
            desired,
            replicas,
            ready: status.ready_replicas,
            updated,
            unavailable,
        }
    }

    fn api(&self, kind: &str, namespace: &str) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(GROUP, self.version, kind));
        Api::namespaced_with(self.client.clone(), namespace, &resource)
    }

    async fn get(&self, kind: &str, namespace: &str, name: &str) -> Result<DynamicObject> {
        let found = self.api(kind, namespace).get_opt(name).await.map_err(server_message);
        found.with_context(|| format!("cannot read {kind} {name:?}"))?.with_context(|| {
            let hint = format!("`kubectl get {} -A` shows those that exist.", kind.to_lowercase());
            Refusal::invalid(format!("there is no {kind} {name:?} in namespace {namespace:?}"), hint)
        })
    }

    async fn list<T: DeserializeOwned + Default>(&self, kind: &str) -> Result<Vec<T>> {
        let ours = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", self.name));
        let list = self.api(kind, &self.namespace).list(&ours).await.map_err(server_message);
        let list = list.with_context(|| format!("cannot list the {kind}s of cluster {:?}", self.name))?;
        Ok(list.iter().map(parse_dynamic).collect())
    }
}

fn is_current(observed_generation: Option<i64>, metadata: &Metadata) -> bool {
    observed_generation.zip(metadata.generation).is_some_and(|(observed, present)| observed >= present)
}

/// Only conditions in v1beta2's form say which generation they are about. v1beta1 keeps those in `status.v1beta2`.
fn unreconciled(Cluster { metadata, status, .. }: &Cluster) -> Option<String> {
    let found = [&status.v1beta2.conditions, &status.conditions].map(|it| it.find("TopologyReconciled"));
    let Some(condition) = found.into_iter().flatten().next().filter(|it| !it.status.is_empty()) else {
        return Some("it has not reported on this cluster".into());
    };
    if !is_current(condition.observed_generation.or(status.observed_generation), metadata) {
        return Some("it has not seen the change yet".into());
    }
    (condition.status != "True").then(|| condition.message.clone())
}

/// kube shows the server's whole Status structure, of which only the message is useful.
fn server_message(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(status.message),
        error => anyhow!(anyhow::Error::new(error).root_cause().to_string()),
    }
}
