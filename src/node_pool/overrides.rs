//! This module edits a pool's overrides of the cluster's variables. An override replaces the whole value, so it
//! starts as a copy.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sluice_api::refusal::Refusal;
use sluice_openshift::resources::cluster_api::{NodePool, Topology, Variable};

use crate::class::Class;

const LABELS: &str = "nodePoolLabels";

pub struct Overrides<'a> {
    pub topology: &'a mut Topology,
    pub pool: &'a mut NodePool,
    pub class: &'a Class,
}

impl Overrides<'_> {
    /// Sets the field at `path` inside a variable. Errors name `key`, which is the field of the file.
    pub fn set(&mut self, key: &str, variable: &str, path: &[&str], value: Value) -> Result<(), Refusal> {
        let mut whole = self.value(variable).cloned().unwrap_or_default();
        let has_parent = || path.iter().rev().skip(1).rev().try_fold(&whole, |at, key| at.get(key)).is_some();
        if !self.class.declares(variable, path).unwrap_or_else(has_parent) {
            return Err(self.class.lacks(key, &[&[variable], path].concat().join(".")));
        }
        let mut place = &mut whole;
        for step in path {
            if !place.is_object() && !place.is_null() {
                return Err(wrong_type(variable, "an object"));
            }
            place = &mut place[step];
        }
        *place = value;
        self.put(variable, whole);
        Ok(())
    }

    /// AWS calls the machine type `instanceType`, and Azure `vmSize`.
    pub fn set_machine_type(&mut self, key: &str, value: Value) -> Result<(), Refusal> {
        let exists = |field: &&str| {
            self.value("worker").is_some_and(|worker| worker.get(field).is_some())
                || self.class.declares("worker", &[field]) == Some(true)
        };
        let field = ["instanceType", "vmSize"].into_iter().find(exists);
        let field = field.ok_or_else(|| self.class.lacks(key, "worker.instanceType or worker.vmSize"))?;
        self.set(key, "worker", &[field], value)
    }

    pub fn set_list(&mut self, key: &str, variable: &str, list: Value) -> Result<(), Refusal> {
        if self.list(variable)? == items(&list) {
            return Ok(());
        }
        if self.class.schema(variable).is_none() {
            return Err(self.class.lacks(key, variable));
        }
        match named(self.topology.variables(), variable) {
            Some(shared) if shared.value.as_ref() == Some(&list) => self.remove(variable),
            Some(_) => self.put(variable, list),
            None => {
                // Older releases of Cluster API refuse an override of a variable that the cluster does not set.
                let default = self.default(variable).cloned().unwrap_or(json!([]));
                let shared = Variable { value: Some(default), ..unset(variable) };
                self.topology.variables.get_or_insert_default().push(shared);
                self.put(variable, list);
            }
        }
        Ok(())
    }

    /// A new list replaces the pool's machines, so labels keep their order, and stay untouched if nothing differs.
    pub fn edit_labels(&mut self, set: &BTreeMap<String, String>, remove: &[String]) -> Result<(), Refusal> {
        if set.is_empty() && remove.is_empty() {
            return Ok(());
        }
        let mut labels: Vec<Value> = Vec::new();
        // Tanzu leaves a key in the list once for each time it was set. The kubelet takes the last.
        for label in self.list(LABELS)? {
            if !label["key"].is_string() {
                return Err(wrong_type(LABELS, "a list of keys and values"));
            }
            labels.retain(|earlier| earlier["key"] != label["key"]);
            labels.push(label.clone());
        }
        let before = labels.clone();
        labels.retain(|label| !remove.iter().any(|key| label["key"] == *key));
        for (key, value) in set {
            match labels.iter_mut().find(|label| label["key"] == *key) {
                Some(label) => label["value"] = json!(value),
                None => labels.push(json!({"key": key, "value": value})),
            }
        }
        if labels == before { Ok(()) } else { self.set_list("labels", LABELS, labels.into()) }
    }

    /// Returns the keys of the labels that the pool has and the cluster does not.
    pub fn own_labels(&self) -> impl Iterator<Item = &str> {
        let shared =
            named(self.topology.variables(), LABELS).and_then(|it| it.value.as_ref()).map_or(&[][..], items);
        let all = self.value(LABELS).into_iter().flat_map(items);
        all.filter(|label| !shared.contains(label)).filter_map(|label| label["key"].as_str())
    }

    fn entry(&self, variable: &str) -> Option<&Variable> {
        named(self.pool.overrides(), variable).or(named(self.topology.variables(), variable))
    }

    fn default(&self, variable: &str) -> Option<&Value> {
        self.class.schema(variable)?.default.as_ref()
    }

    /// Returns the value that the pool's machines get now.
    fn value(&self, variable: &str) -> Option<&Value> {
        self.entry(variable).and_then(|entry| entry.value.as_ref()).or(self.default(variable))
    }

    fn list(&self, variable: &str) -> Result<&[Value], Refusal> {
        match self.value(variable) {
            None => Ok(&[]),
            Some(Value::Array(list)) => Ok(list),
            Some(_) => Err(wrong_type(variable, "a list")),
        }
    }

    fn put(&mut self, variable: &str, value: Value) {
        // The old entry is copied, because it may say which of several definitions it is for.
        let entry =
            Variable { value: Some(value), ..self.entry(variable).cloned().unwrap_or(unset(variable)) };
        match self.pool.overrides_mut().iter_mut().find(|old| old.name == entry.name) {
            Some(old) => *old = entry,
            None => self.pool.overrides_mut().push(entry),
        }
    }

    fn remove(&mut self, variable: &str) {
        self.pool.overrides_mut().retain(|entry| entry.name.as_deref() != Some(variable));
        // v1beta2 refuses an empty list or object here.
        if self.pool.overrides().is_empty() {
            self.pool.variables = None;
        }
    }
}

fn named<'a>(variables: &'a [Variable], name: &str) -> Option<&'a Variable> {
    variables.iter().find(|variable| variable.name.as_deref() == Some(name))
}

fn unset(name: &str) -> Variable {
    Variable { name: Some(name.into()), ..Variable::default() }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn wrong_type(variable: &str, shape: &str) -> Refusal {
    Refusal::invalid(
        format!("the variable {variable} is not {shape}, as it is in Tanzu's classes"),
        "Change it with `kubectl edit cluster`.",
    )
}
