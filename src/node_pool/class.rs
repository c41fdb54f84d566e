//! This module says what a ClusterClass lets a pool have.

use serde_json::json;
use sluice_api::refusal::{Refusal, some_of};
use sluice_openshift::resources::cluster_api::{ClusterClass, OpenApiSchema};

static ANY_VALUE: OpenApiSchema =
    OpenApiSchema { default: None, properties: None, preserves_unknown_fields: false };

pub struct Class(pub ClusterClass);

impl Class {
    pub fn check_worker_class(&self, wanted: Option<&str>) -> Result<(), Refusal> {
        let workers = &self.0.spec.workers.machine_deployments;
        if workers.iter().any(|worker| wanted == Some(&worker.class)) {
            return Ok(());
        }
        let known = some_of(workers.iter().map(|worker| json!(worker.class)));
        Err(Refusal::invalid(
            format!("ClusterClass {:?} has no worker class {}", self.0.metadata.name, json!(wanted)),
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
