//! A pool's overrides of the cluster's variables. An override replaces the whole value, so it starts as a copy.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sluice_api::refusal::Refusal;

use crate::class::Class;
use crate::{items, named, put_named, without_named};

const LABELS: &str = "nodePoolLabels";

pub struct Overrides<'a> {
    pub topology: &'a mut Value,
    pub pool: &'a mut Value,
    pub class: &'a Class,
}

impl Overrides<'_> {
    /// `key` is the field of the file, for errors.
    pub fn set(&mut self, key: &str, variable: &str, path: &[&str], value: Value) -> Result<(), Refusal> {
        let mut whole = self.value(variable).cloned().unwrap_or_default();
        let has_parent = || path.iter().rev().skip(1).rev().try_fold(&whole, |at, key| at.get(key)).is_some();
        if !self.class.declares(variable, path).unwrap_or_else(has_parent) {
            return Err(self.class.lacks(key, &[&[variable], path].concat().join(".")));
        }
        let mut place = &mut whole;
        for step in path {
            if !place.is_object() && !place.is_null() {
                return Err(misshapen(variable, "an object"));
            }
            place = &mut place[step];
        }
        *place = value;
        self.put(variable, whole);
        Ok(())
    }

    /// AWS calls it `instanceType`, and Azure `vmSize`.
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
        match named(&self.topology["variables"], variable) {
            Some(shared) if shared["value"] == list => self.remove(variable),
            Some(_) => self.put(variable, list),
            None => {
                // Older releases of Cluster API refuse an override of a variable that the cluster does not set.
                let default = self.default(variable).cloned().unwrap_or(json!([]));
                put_named(&mut self.topology["variables"], json!({"name": variable, "value": default}));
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
                return Err(misshapen(LABELS, "a list of keys and values"));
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

    /// The keys of the labels that the pool has and the cluster does not.
    pub fn own_labels(&self) -> impl Iterator<Item = &str> {
        let shared = named(&self.topology["variables"], LABELS).map_or(&[][..], |it| items(&it["value"]));
        let all = self.value(LABELS).into_iter().flat_map(items);
        all.filter(|label| !shared.contains(label)).filter_map(|label| label["key"].as_str())
    }

    fn entry(&self, variable: &str) -> Option<&Value> {
        named(&self.pool["variables"]["overrides"], variable).or(named(&self.topology["variables"], variable))
    }

    fn default(&self, variable: &str) -> Option<&Value> {
        self.class.schema(variable)?.get("default")
    }

    /// What the pool's machines get now.
    fn value(&self, variable: &str) -> Option<&Value> {
        let given = self.entry(variable).map(|entry| &entry["value"]).filter(|value| !value.is_null());
        given.or(self.default(variable))
    }

    fn list(&self, variable: &str) -> Result<&[Value], Refusal> {
        match self.value(variable) {
            None => Ok(&[]),
            Some(Value::Array(list)) => Ok(list),
            Some(_) => Err(misshapen(variable, "a list")),
        }
    }

    fn put(&mut self, variable: &str, value: Value) {
        // The entry may say which of several definitions it is for.
        let mut entry = self.entry(variable).cloned().unwrap_or(json!({"name": variable}));
        entry["value"] = value;
        put_named(&mut self.pool["variables"]["overrides"], entry);
    }

    /// v1beta2 refuses an empty list or object here.
    fn remove(&mut self, variable: &str) {
        let rest = without_named(&self.pool["variables"]["overrides"], variable);
        if !rest.is_empty() {
            self.pool["variables"]["overrides"] = rest.into();
        } else if let Some(pool) = self.pool.as_object_mut() {
            pool.remove("variables");
        }
    }
}

fn misshapen(variable: &str, shape: &str) -> Refusal {
    Refusal::invalid(
        format!("the variable {variable} is not {shape}, as it is in Tanzu's classes"),
        "Change it with `kubectl edit cluster`.",
    )
}
