//! What a ClusterClass lets a pool have.

use serde_json::Value;
use sluice_api::refusal::{Refusal, some_of};

use crate::{items, named};

pub struct Class {
    pub name: String,
    pub object: Value,
}

impl Class {
    pub fn check_worker_class(&self, wanted: &Value) -> Result<(), Refusal> {
        let workers = items(&self.object["spec"]["workers"]["machineDeployments"]);
        if workers.iter().any(|worker| worker["class"] == *wanted) {
            return Ok(());
        }
        let known = some_of(workers.iter().map(|worker| &worker["class"]));
        Err(Refusal::invalid(
            format!("ClusterClass {:?} has no worker class {wanted}", self.name),
            format!("Set workerClass to one that it has: {known}."),
        ))
    }

    /// Variables that come from a runtime extension are in the status alone.
    pub fn schema(&self, variable: &str) -> Option<&Value> {
        let discovered = || Some(&named(&self.object["status"]["variables"], variable)?["definitions"][0]);
        let definition = named(&self.object["spec"]["variables"], variable).or_else(discovered)?;
        Some(&definition["schema"]["openAPIV3Schema"])
    }

    /// `None` where the schema takes any field, and so cannot tell.
    pub fn declares(&self, variable: &str, path: &[&str]) -> Option<bool> {
        let Some(mut schema) = self.schema(variable) else { return Some(false) };
        for key in path {
            let properties = schema.get("properties")?;
            match properties.get(key) {
                Some(inner) => schema = inner,
                None if schema["x-kubernetes-preserve-unknown-fields"] == true => return None,
                None => return Some(false),
            }
        }
        Some(true)
    }

    /// `key` is the field of the file that asked for `variable`.
    pub fn lacks(&self, key: &str, variable: &str) -> Refusal {
        Refusal::invalid(
            format!("{key} needs the variable {variable}, which ClusterClass {:?} does not have", self.name),
            format!("Take {key} out of the file, or add the variable to the class."),
        )
    }
}
