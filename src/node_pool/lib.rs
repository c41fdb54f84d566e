//! The node pools of a Cluster API cluster: the MachineDeployments in its topology.
//!
//! `topology` decides an edit and `status` reads the result, both with no I/O. `change` stores the edit.

pub mod change;
mod class;
pub mod file;
pub mod management;
mod overrides;
pub mod status;
#[cfg(test)]
mod tests;
mod topology;

use serde_json::Value;

/// Kubernetes leaves an empty list out.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn named<'a>(list: &'a Value, name: &str) -> Option<&'a Value> {
    items(list).iter().find(|item| item["name"] == name)
}

/// Takes the place of the item with the same name, or goes last.
fn put_named(list: &mut Value, item: Value) {
    let mut all = items(list).to_vec();
    match all.iter_mut().find(|old| old["name"] == item["name"]) {
        Some(old) => *old = item,
        None => all.push(item),
    }
    *list = all.into();
}

fn without_named(list: &Value, name: &str) -> Vec<Value> {
    items(list).iter().filter(|item| item["name"] != name).cloned().collect()
}
