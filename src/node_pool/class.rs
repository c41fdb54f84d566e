//! This module says what a ClusterClass lets a pool have.

use serde_json::json;
use sluice_api::refusal::{Refusal, some_of};
use sluice_openshift::resources::cluster_api::{ClusterClass, OpenApiSchema, PoolKind, WorkerClass};

static ANY_VALUE: OpenApiSchema =
    OpenApiSchema { default: None, properties: None, preserves_unknown_fields: false };

const AUTOSCALER_BOUNDS: [&str; 2] = [
    "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size",
    "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size",
];

pub struct Class(pub ClusterClass);

impl Class {
    fn workers(&self, kind: PoolKind) -> &[WorkerClass] {
        match kind {
            PoolKind::MachineDeployment => &self.0.spec.workers.machine_deployments,
            PoolKind::MachinePool => &self.0.spec.workers.machine_pools,
        }
    }

    pub fn worker(&self, kind: PoolKind, name: Option<&str>) -> Option<&WorkerClass> {
        self.workers(kind).iter().find(|worker| name == Some(&worker.class))
    }

    pub fn is_autoscaled(&self, kind: PoolKind, name: Option<&str>) -> bool {
        let metadata =
            self.worker(kind, name).into_iter().flat_map(|it| [&it.metadata, &it.template.metadata]);
        metadata.flat_map(|it| it.annotations.keys()).any(|key| AUTOSCALER_BOUNDS.contains(&key.as_str()))
    }

    pub fn check_worker_class(&self, kind: PoolKind, wanted: Option<&str>) -> Result<(), Refusal> {
        if self.worker(kind, wanted).is_some() {
            return Ok(());
        }
        let known = some_of(self.workers(kind).iter().map(|worker| json!(worker.class)));
        Err(Refusal::invalid(
            format!(
                "ClusterClass {:?} has no worker class {} for a {kind}",
                self.0.metadata.name,
                json!(wanted)
            ),
            format!("Set workerClass to one that it has: {known}."),
        ))
    }

    /// Variables that come from a runtime extension are in the status alone.
    pub fn schema(&self, variable: &str) -> Option<&OpenApiSchema> {
        let definition = match self.0.spec.variables.iter().find(|it| it.name == variable) {
            None => self.0.status.variables.iter().find(|it| it.name == variable)?.definitions.first(),
            inline => inline,
        };
        Some(definition.map_or(&ANY_VALUE, |it| &it.schema.open_api))
    }

    /// Says whether a variable has a field at `path`. Returns `None` if its schema takes any field.
    pub fn declares(&self, variable: &str, path: &[&str]) -> Option<bool> {
        let Some(mut schema) = self.schema(variable) else { return Some(false) };
        for key in path {
            match schema.properties.as_ref()?.get(*key) {
                Some(inner) => schema = inner,
                None if schema.preserves_unknown_fields => return None,
                None => return Some(false),
            }
        }
        Some(true)
    }

    /// `key` is the field of the file that asked for `variable`.
    pub fn lacks(&self, key: &str, variable: &str) -> Refusal {
        Refusal::invalid(
            format!(
                "{key} needs the variable {variable}, which ClusterClass {:?} does not have",
                self.0.metadata.name
            ),
            format!("Take {key} out of the file, or add the variable to the class."),
        )
    }
}
