//! This module declares Cluster API's objects, with the fields of both v1beta1 and v1beta2.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::fields::fields;
use super::meta::{Conditions, ConditionsStatus, Metadata, Reference};

fields! {
    struct Cluster { metadata: Metadata, spec: ClusterSpec, status: ClusterStatus }
    /// The topology is parsed apart and strictly, because a default must never be written back in a field's place.
    struct ClusterSpec { topology: Option<Value> }
    struct ClusterStatus { observed_generation: Option<i64>, conditions: Conditions, v1beta2: ConditionsStatus }

    struct Machine { metadata: Metadata, status: MachineStatus }
    struct MachineStatus { node_ref: Reference }

    /// A MachineDeployment and a MachinePool have these fields in common.
    struct PoolObject { metadata: Metadata, spec: PoolObjectSpec, status: PoolObjectStatus }
    struct PoolObjectSpec { replicas: Option<u64>, template: MachineTemplate }
    struct MachineTemplate { metadata: Metadata }
    /// The controller leaves out a count of zero.
    struct PoolObjectStatus {
        phase: Option<String>,
        observed_generation: Option<i64>,
        replicas: u64,
        ready_replicas: u64,
        available_replicas: u64,
        unavailable_replicas: u64,
        updated_replicas: u64,
        up_to_date_replicas: u64,
        conditions: Conditions,
        v1beta2: NewerStatus,
        /// Only a MachinePool lists its nodes, since it need not have Machines.
        node_refs: Vec<Reference>,
    }
    /// v1beta1 keeps here the fields that v1beta2 has.
    struct NewerStatus { conditions: Conditions, up_to_date_replicas: Option<u64> }

    struct ClusterClass { metadata: Metadata, spec: ClassSpec, status: ClassStatus }
    struct ClassSpec { workers: WorkerClasses, variables: Vec<VariableDefinition> }
    struct WorkerClasses { machine_deployments: Vec<WorkerClass>, machine_pools: Vec<WorkerClass> }
    /// v1beta1 has the metadata in `template`.
    struct WorkerClass { class: String, metadata: Metadata, template: MachineTemplate }
    struct ClassStatus { variables: Vec<DiscoveredVariable> }
    struct DiscoveredVariable { name: String, definitions: Vec<VariableDefinition> }
    struct VariableDefinition { name: String, schema: VariableSchema }
    struct VariableSchema { #[serde(rename = "openAPIV3Schema")] open_api: OpenApiSchema }
    struct OpenApiSchema {
        default: Option<Value>,
        properties: Option<BTreeMap<String, OpenApiSchema>>,
        #[serde(rename = "x-kubernetes-preserve-unknown-fields")]
        preserves_unknown_fields: bool,
    }
}

/// Declares structs that are written back as they came: an absent field stays absent, and unknown fields are kept.
macro_rules! editable {
    ($($(#[$outer:meta])* struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$outer])*
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(rename_all = "camelCase")]
        pub struct $name {
            $(#[serde(skip_serializing_if = "Option::is_none")] pub $field: $type,)*
            #[serde(flatten)]
            pub unknown: Map<String, Value>,
        }
    )*};
}

editable! {
    /// v1beta1 names the ClusterClass in `class` and `classNamespace`, and v1beta2 in `classRef`.
    struct Topology {
        class: Option<String>,
        class_namespace: Option<String>,
        class_ref: Option<ClassRef>,
        variables: Option<Vec<Variable>>,
        workers: Option<Workers>,
    }
    struct ClassRef { name: Option<String>, namespace: Option<String> }
    struct Workers { machine_deployments: Option<Vec<NodePool>>, machine_pools: Option<Vec<NodePool>> }
    struct NodePool {
        name: Option<String>,
        class: Option<String>,
        replicas: Option<i32>,
        failure_domain: Option<String>,
        failure_domains: Option<Vec<String>>,
        metadata: Option<NodePoolMetadata>,
        variables: Option<NodePoolVariables>,
    }
    struct NodePoolMetadata { annotations: Option<Map<String, Value>> }
    struct NodePoolVariables { overrides: Option<Vec<Variable>> }
    struct Variable { name: Option<String>, value: Option<Value> }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum PoolKind {
    MachineDeployment,
    MachinePool,
}

impl PoolKind {
    pub const ALL: [Self; 2] = [Self::MachineDeployment, Self::MachinePool];
}

impl std::fmt::Display for PoolKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(self, f)
    }
}

impl Topology {
    pub fn variables(&self) -> &[Variable] {
        self.variables.as_deref().unwrap_or_default()
    }

    pub fn pools(&self, kind: PoolKind) -> &[NodePool] {
        let list = self.workers.as_ref().and_then(|it| match kind {
            PoolKind::MachineDeployment => it.machine_deployments.as_deref(),
            PoolKind::MachinePool => it.machine_pools.as_deref(),
        });
        list.unwrap_or_default()
    }

    pub fn all_pools(&self) -> impl Iterator<Item = (PoolKind, &NodePool)> {
        PoolKind::ALL.into_iter().flat_map(|kind| self.pools(kind).iter().map(move |pool| (kind, pool)))
    }

    /// v1beta2 refuses an empty list, so one that ends up empty is left out.
    pub fn edit_pools(&mut self, kind: PoolKind, edit: impl FnOnce(&mut Vec<NodePool>)) {
        let workers = self.workers.get_or_insert_default();
        let list = match kind {
            PoolKind::MachineDeployment => &mut workers.machine_deployments,
            PoolKind::MachinePool => &mut workers.machine_pools,
        };
        edit(list.get_or_insert_default());
        list.take_if(|list| list.is_empty());
    }

    pub fn pool(&self, kind: PoolKind, name: &str) -> Option<&NodePool> {
        self.pools(kind).iter().find(|pool| pool.name.as_deref() == Some(name))
    }
}

impl NodePool {
    pub fn overrides(&self) -> &[Variable] {
        self.variables.as_ref().and_then(|it| it.overrides.as_deref()).unwrap_or_default()
    }

    pub fn overrides_mut(&mut self) -> &mut Vec<Variable> {
        self.variables.get_or_insert_default().overrides.get_or_insert_default()
    }
}
