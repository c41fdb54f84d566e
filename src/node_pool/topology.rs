//! This module works out a Cluster's new `spec.topology` from its present one.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::json;
use sluice_api::refusal::{Refusal, some_of};
use sluice_openshift::capi::is_dns_name;
use sluice_openshift::resources::cluster_api::{NodePool, PoolKind, Topology};

use crate::class::Class;
use crate::file::{Destination, Field, PoolFile};
use crate::overrides::Overrides;

const RESOLVER: &str = "run.tanzu.vmware.com/resolve-os-image";

pub struct NodePoolRequest {
    pub file: PoolFile,
    pub base: Option<String>,
    pub remove_labels: Vec<String>,
    pub machine_pool: bool,
}

#[derive(Debug)]
pub struct Edit {
    pub topology: Topology,
    pub kind: PoolKind,
    pub action: EditOutcome,
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EditOutcome {
    Created,
    Updated,
    Unchanged,
    Deleted,
}

/// Where a name fits both kinds, or neither, it is a MachineDeployment's unless a MachinePool is asked for.
fn kind_of(machine_pool: bool, fits: impl Fn(PoolKind) -> bool) -> PoolKind {
    match machine_pool || (fits(PoolKind::MachinePool) && !fits(PoolKind::MachineDeployment)) {
        true => PoolKind::MachinePool,
        false => PoolKind::MachineDeployment,
    }
}

pub fn set(before: &Topology, class: &Class, wanted: &NodePoolRequest) -> Result<Edit, Refusal> {
    let NodePoolRequest { file, base, remove_labels, machine_pool } = wanted;
    let exists = PoolKind::ALL.into_iter().any(|kind| before.pool(kind, &file.name).is_some());
    let kind = kind_of(*machine_pool, |kind| match exists.then_some(&file.name).or(base.as_ref()) {
        Some(name) => before.pool(kind, name).is_some(),
        None => class.worker(kind, file.text(Destination::Class)).is_some(),
    });
    let base = base.as_deref().map(|name| find(before, kind, name, " to use as a base")).transpose()?;
    file.text(Destination::Class).map(|worker| class.check_worker_class(kind, Some(worker))).transpose()?;
    if let Some(key) = remove_labels.iter().find(|key| file.labels.contains_key(*key)) {
        let error = format!("the label {key:?} is both set and removed");
        return Err(Refusal::invalid(error, "Take it out of the file, or out of --remove-label."));
    }

    let existing = before.pool(kind, &file.name);
    let mut pool = existing.cloned().map_or_else(|| new_pool(file, base), Ok)?;
    // Cluster API refuses a count for a pool that its class leaves to an autoscaler.
    let worker_class = file.text(Destination::Class).or(pool.class.as_deref());
    let is_left_to_autoscaler = existing.is_none() && class.is_autoscaled(kind, worker_class);
    pool.replicas = file.replicas.or(pool.replicas.filter(|_| !is_left_to_autoscaler));
    let mut topology = before.clone();
    let mut overrides = Overrides { topology: &mut topology, pool: &mut pool, class };
    overrides.edit_labels(&file.labels, remove_labels)?;
    let warnings = match existing {
        Some(_) => ignored_fields(wanted, &overrides),
        None => apply(kind, &file.fields, &mut overrides)?,
    };
    let action = match existing {
        None => EditOutcome::Created,
        Some(old) if *old == pool => EditOutcome::Unchanged,
        Some(_) => EditOutcome::Updated,
    };
    topology.edit_pools(kind, |pools| match pools.iter_mut().find(|old| old.name == pool.name) {
        Some(old) => *old = pool,
        None => pools.push(pool),
    });
    Ok(Edit { topology, kind, action, warnings })
}

pub fn delete(before: &Topology, name: &str, machine_pool: bool) -> Result<Edit, Refusal> {
    let kind = kind_of(machine_pool, |kind| before.pool(kind, name).is_some());
    find(before, kind, name, "")?;
    let mut topology = before.clone();
    topology.edit_pools(kind, |pools| pools.retain(|pool| pool.name.as_deref() != Some(name)));
    if topology.all_pools().next().is_none() {
        let error = format!("{name:?} is the cluster's last node pool");
        return Err(Refusal::invalid(error, "Create another first, or set its replicas to 0."));
    }
    Ok(Edit { topology, kind, action: EditOutcome::Deleted, warnings: Vec::new() })
}

fn find<'a>(
    topology: &'a Topology,
    kind: PoolKind,
    name: &str,
    purpose: &str,
) -> Result<&'a NodePool, Refusal> {
    topology.pool(kind, name).ok_or_else(|| {
        let known =
            some_of(topology.all_pools().map(|(kind, pool)| format!("{} ({kind})", json!(pool.name))));
        let hint = format!("The cluster has {}.", if known.is_empty() { "none" } else { &known });
        Refusal::invalid(format!("there is no node pool {name:?}{purpose}"), hint)
    })
}

fn new_pool(file: &PoolFile, base: Option<&NodePool>) -> Result<NodePool, Refusal> {
    let name = &file.name;
    // A new pool's name is checked more strictly, because v1beta1 takes any label value and v1beta2 does not.
    if !is_dns_name(name, 63) {
        let error = format!("{name:?} is not a valid name for a new pool");
        return Err(Refusal::invalid(error, "Use lower-case letters, digits and dashes."));
    }
    if base.is_none() && [Destination::Class, Destination::Resolver].iter().any(|it| file.text(*it).is_none())
    {
        return Err(Refusal::invalid(
            format!("{name:?} is a new pool with no base, so it needs workerClass and tkrResolver"),
            "Put both in the file, or copy a pool with --base-machine-deployment.",
        ));
    }
    let pool = base.cloned().unwrap_or(NodePool { replicas: Some(1), ..NodePool::default() });
    Ok(NodePool { name: Some(name.clone()), ..pool })
}

/// Returns a warning for each field that goes nowhere.
fn apply(kind: PoolKind, fields: &[Field], overrides: &mut Overrides) -> Result<Vec<String>, Refusal> {
    let mut warnings = Vec::new();
    for Field { key, destination, value } in fields {
        let (text, value) = (value.as_str().map(String::from), value.clone());
        match destination {
            Destination::Class => overrides.pool.class = text,
            Destination::Resolver => {
                let metadata = overrides.pool.metadata.get_or_insert_default();
                metadata.annotations.get_or_insert_default().insert(RESOLVER.into(), value);
            }
            Destination::FailureDomain if kind == PoolKind::MachinePool => {
                overrides.pool.failure_domains = text.map(|zone| vec![zone])
            }
            Destination::FailureDomain => overrides.pool.failure_domain = text,
            Destination::MachineType => overrides.set_machine_type(key, value)?,
            Destination::List(variable) => overrides.set_list(key, variable, value)?,
            Destination::Variable(variable, path) => overrides.set(key, variable, path, value)?,
            Destination::Unused(instead) => warnings.push(format!("{key} is ignored: {instead}")),
        }
    }
    overrides.class.check_worker_class(kind, overrides.pool.class.as_deref())?;
    Ok(warnings)
}

/// A base is ignored rather than refused, so that the command that made a pool can be run again.
fn ignored_fields(
    NodePoolRequest { file, base, .. }: &NodePoolRequest,
    overrides: &Overrides,
) -> Vec<String> {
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
