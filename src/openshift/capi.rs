//! This module reads and writes one cluster's Cluster API objects on its management cluster, in v1beta1 or v1beta2.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, ensure};
use kube::Client;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use serde::de::DeserializeOwned;
use serde_json::json;
use sluice_api::refusal::Refusal;

use crate::resources::cluster_api::{Cluster, ClusterClass, Machine, PoolKind, PoolObject, Topology};
use crate::resources::{Metadata, parse_dynamic};

const GROUP: &str = "cluster.x-k8s.io";
/// The newest version is preferred, since an older version is a conversion that hides newer fields.
const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
const CLUSTER_LABEL: &str = "cluster.x-k8s.io/cluster-name";
/// These labels hold a pool's name in the topology. Those without `topology.` hold the generated one.
const POOL_LABELS: [&str; 2] =
    ["topology.cluster.x-k8s.io/deployment-name", "topology.cluster.x-k8s.io/pool-name"];
/// These conditions are news when they are true, and all others when they are not.
const ABNORMAL_IF_TRUE: [&str; 6] =
    ["RollingOut", "ScalingUp", "ScalingDown", "Remediating", "Deleting", "Paused"];

fn pool_name(metadata: &Metadata) -> Option<String> {
    POOL_LABELS.iter().find_map(|label| metadata.labels.get(*label)).cloned()
}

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

/// These are the counts of a pool's MachineDeployment or MachinePool, which the two API versions name differently.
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
    /// Each condition that is not as in a settled pool is given as `TYPE: MESSAGE`.
    pub conditions: Vec<String>,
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
    let mut objects: Vec<PoolObject> = api.list("MachineDeployment").await?;
    // MachinePools are an optional feature, and so is the right to list them.
    objects.extend(match api.try_list("MachinePool").await {
        Err(kube::Error::Api(status)) if [403, 404].contains(&status.code) => Vec::new(),
        listed => listed.map_err(server_message).context("cannot list its MachinePools")?,
    });
    let of_machines = machines.iter().map(|it| (&it.status.node_ref, &it.metadata));
    let of_pools = objects.iter().flat_map(|it| it.status.node_refs.iter().map(|node| (node, &it.metadata)));
    let metadata = machines.iter().map(|it| &it.metadata).chain(objects.iter().map(|it| &it.metadata));
    Ok(NodePools {
        names: metadata.filter_map(pool_name).collect(),
        of_node: of_machines
            .chain(of_pools)
            .filter_map(|(node, it)| node.name.clone().zip(pool_name(it)))
            .collect(),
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
    pub async fn counts(&self, kind: PoolKind) -> Result<BTreeMap<String, ReplicaCounts>> {
        let entry = |object: &PoolObject| {
            let pool = pool_name(&object.spec.template.metadata).or(pool_name(&object.metadata))?;
            Some((pool, self.replica_counts(kind, object)))
        };
        let mut objects: Vec<PoolObject> = self.list(&kind.to_string()).await?;
        // A pool that is made again can briefly have two objects. The one that stays sorts last, and wins.
        objects.sort_by_key(|object| object.metadata.deletion_timestamp.is_none());
        Ok(objects.iter().filter_map(entry).collect())
    }

    /// Returns the topology as stored, or `None` if the Cluster has changed since it was `read`.
    pub async fn write(
        &self,
        read: &ClusterTopology,
        topology: &Topology,
        dry_run: bool,
    ) -> Result<Option<Topology>> {
        let mut patch =
            json!({"metadata": {"resourceVersion": read.resource_version}, "spec": {"topology": topology}});
        // A merge patch keeps what it leaves out, so a list that has lost its last pool has to be null.
        for (kind, list) in PoolKind::ALL.into_iter().zip(["machineDeployments", "machinePools"]) {
            if topology.pools(kind).is_empty() {
                patch["spec"]["topology"]["workers"][list] = json!(null);
            }
        }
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
        kind: PoolKind,
        PoolObject { metadata, spec, status }: &PoolObject,
    ) -> ReplicaCounts {
        let (desired, replicas) = (spec.replicas.unwrap_or(0), status.replicas);
        let (updated, unavailable) = match self.version {
            // An older MachinePool counts no updated machines, and leaves their replacement to its provider.
            "v1beta1" if kind == PoolKind::MachinePool => {
                (status.v1beta2.up_to_date_replicas.unwrap_or(replicas), status.unavailable_replicas)
            }
            "v1beta1" => (status.updated_replicas, status.unavailable_replicas),
            _ => {
                (status.up_to_date_replicas, desired.max(replicas).saturating_sub(status.available_replicas))
            }
        };
        let conditions = if status.v1beta2.conditions.0.is_empty() {
            &status.conditions
        } else {
            &status.v1beta2.conditions
        };
        let abnormal = conditions.0.iter().filter(|it| {
            !it.message.is_empty() && (it.status == "True") == ABNORMAL_IF_TRUE.contains(&it.r#type.as_str())
        });
        ReplicaCounts {
            conditions: abnormal
                .map(|it| {
                    format!("{}: {}", it.r#type, Vec::from_iter(it.message.split_whitespace()).join(" "))
                })
                .collect(),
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

    async fn try_list<T: DeserializeOwned + Default>(&self, kind: &str) -> kube::Result<Vec<T>> {
        let ours = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", self.name));
        Ok(self.api(kind, &self.namespace).list(&ours).await?.iter().map(parse_dynamic).collect())
    }

    async fn list<T: DeserializeOwned + Default>(&self, kind: &str) -> Result<Vec<T>> {
        let list = self.try_list(kind).await.map_err(server_message);
        list.with_context(|| format!("cannot list the {kind}s of cluster {:?}", self.name))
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
