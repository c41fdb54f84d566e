//! The edit itself: from a Cluster's `spec.topology` to the new one.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};
use sluice_api::refusal::{Refusal, some_of};
use sluice_openshift::capi::is_dns_name;

use crate::class::Class;
use crate::file::{Field, PoolFile, Target};
use crate::overrides::Overrides;
use crate::{items, named, put_named, without_named};

const RESOLVER: &str = "run.tanzu.vmware.com/resolve-os-image";

pub struct Wanted {
    pub file: PoolFile,
    pub base: Option<String>,
    pub remove_labels: Vec<String>,
}

#[derive(Debug)]
pub struct Edit {
    pub topology: Value,
    pub action: Action,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Created,
    Updated,
    Unchanged,
    Deleted,
}

pub fn pools(topology: &Value) -> &Value {
    &topology["workers"]["machineDeployments"]
}

pub fn set(before: &Value, class: &Class, wanted: &Wanted) -> Result<Edit, Refusal> {
    let Wanted { file, base, remove_labels } = wanted;
    let base = base.as_deref().map(|name| find(before, name, " to use as a base")).transpose()?;
    file.field(Target::Class).map(|worker| class.check_worker_class(worker)).transpose()?;
    if let Some(key) = remove_labels.iter().find(|key| file.labels.contains_key(*key)) {
        let error = format!("the label {key:?} is both set and removed");
        return Err(Refusal::invalid(error, "Take it out of the file, or out of --remove-label."));
    }

    let existing = named(pools(before), &file.name);
    let mut pool = existing.cloned().map_or_else(|| new_pool(file, base), Ok)?;
    if let Some(replicas) = file.replicas {
        pool["replicas"] = replicas.into();
    }
    let mut topology = before.clone();
    let mut overrides = Overrides { topology: &mut topology, pool: &mut pool, class };
    overrides.edit_labels(&file.labels, remove_labels)?;
    let warnings = match existing {
        Some(_) => left_alone(wanted, &overrides),
        None => apply(&file.fields, &mut overrides)?,
    };
    let action = match existing {
        None => Action::Created,
        Some(old) if *old == pool => Action::Unchanged,
        Some(_) => Action::Updated,
    };
    put_named(&mut topology["workers"]["machineDeployments"], pool);
    Ok(Edit { topology, action, warnings })
}

pub fn delete(before: &Value, name: &str) -> Result<Edit, Refusal> {
    find(before, name, "")?;
    let rest = without_named(pools(before), name);
    if rest.is_empty() {
        let error = format!("{name:?} is the cluster's last node pool");
        return Err(Refusal::invalid(error, "Create another first, or set its replicas to 0."));
    }
    let mut topology = before.clone();
    topology["workers"]["machineDeployments"] = rest.into();
    Ok(Edit { topology, action: Action::Deleted, warnings: Vec::new() })
}

fn find<'a>(topology: &'a Value, name: &str, purpose: &str) -> Result<&'a Value, Refusal> {
    named(pools(topology), name).ok_or_else(|| {
        let known = some_of(items(pools(topology)).iter().map(|pool| &pool["name"]));
        let hint = format!("The cluster has {}.", if known.is_empty() { "none" } else { &known });
        Refusal::invalid(format!("there is no node pool {name:?}{purpose}"), hint)
    })
}

fn new_pool(file: &PoolFile, base: Option<&Value>) -> Result<Value, Refusal> {
    let name = &file.name;
    // Stricter than for a pool that exists: v1beta1 takes any label value, but v1beta2 does not.
    if !is_dns_name(name, 63) {
        let error = format!("{name:?} is not a valid name for a new pool");
        return Err(Refusal::invalid(error, "Use lower-case letters, digits and dashes."));
    }
    if base.is_none() && [Target::Class, Target::Resolver].iter().any(|it| file.field(*it).is_none()) {
        return Err(Refusal::invalid(
            format!("{name:?} is a new pool with no base, so it needs workerClass and tkrResolver"),
            "Put both in the file, or copy a pool with --base-machine-deployment.",
        ));
    }
    let mut pool = base.cloned().unwrap_or(json!({"replicas": 1}));
    pool["name"] = json!(name);
    Ok(pool)
}

/// Returns a warning for each field that goes nowhere.
fn apply(fields: &[Field], overrides: &mut Overrides) -> Result<Vec<String>, Refusal> {
    let mut warnings = Vec::new();
    for Field { key, target, value } in fields {
        let value = value.clone();
        match target {
            Target::Class => overrides.pool["class"] = value,
            Target::Resolver => overrides.pool["metadata"]["annotations"][RESOLVER] = value,
            Target::FailureDomain => overrides.pool["failureDomain"] = value,
            Target::MachineType => overrides.set_machine_type(key, value)?,
            Target::List(variable) => overrides.set_list(key, variable, value)?,
            Target::Variable(variable, path) => overrides.set(key, variable, path, value)?,
            Target::Unused(instead) => warnings.push(format!("{key} is ignored: {instead}")),
        }
    }
    overrides.class.check_worker_class(&overrides.pool["class"])?;
    Ok(warnings)
}

/// A base is ignored rather than refused, so that the command that made a pool can be run again.
fn left_alone(Wanted { file, base, .. }: &Wanted, overrides: &Overrides) -> Vec<String> {
    let keys = file.fields.iter().map(|field| field.key);
    let mut warnings: Vec<String> = keys
        .chain(base.as_ref().map(|_| "--base-machine-deployment"))
        .map(|key| format!("{key} is ignored: only replicas and labels change in a pool that exists"))
        .collect();
    let kept: BTreeSet<_> = overrides.own_labels().filter(|key| !file.labels.contains_key(*key)).collect();
    if !file.labels.is_empty() && !kept.is_empty() {
        warnings.push(format!("labels that are not in the file stay: {}. See --remove-label", some_of(kept)));
    }
    warnings
}
