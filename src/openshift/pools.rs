//! MachineConfigPools, read by the Machine Config Operator's own rules.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;
use sluice_api::limit::Limit;

/// Marks a pool that Sluice holds, and says whether it was paused before. It is set in the same write as the pause,
/// so that whose pause it is survives any crash.
pub const HOLD: &str = "sluice/was-paused";
/// Marks the one held pool that Sluice has unpaused.
pub const TURN: &str = "sluice/updating";

/// What the operator has counted in a pool.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    observed_generation: i64,
    pub machine_count: u32,
    pub updated_machine_count: u32,
    pub ready_machine_count: u32,
}

impl Status {
    /// `None` until the operator has reported on the pool's present spec.
    pub fn of(pool: &Value) -> Option<Self> {
        let status = Self::deserialize(&pool["status"]).ok()?;
        (pool["metadata"]["generation"] == status.observed_generation).then_some(status)
    }
}

pub fn is_ready(pool: &Value) -> bool {
    Status::of(pool).is_some_and(|status| status.ready_machine_count == status.machine_count)
}

/// Every node has the pool's rendered config.
pub fn is_updated(pool: &Value) -> bool {
    let config = |part: &str| pool[part]["configuration"]["name"].as_str().filter(|name| !name.is_empty());
    Status::of(pool).is_some_and(|status| status.updated_machine_count == status.machine_count)
        && config("spec").is_some_and(|wanted| config("status") == Some(wanted))
}

/// An empty or invalid selector matches nothing.
pub fn selects(selector: &Value, labels: &BTreeMap<String, String>) -> bool {
    let parsed = serde_json::from_value::<LabelSelector>(selector.clone())
        .ok()
        .and_then(|it| Selector::try_from(it).ok());
    parsed.is_some_and(|selector| !selector.selects_all() && selector.matches(labels))
}

/// The operator leaves such a node alone.
pub fn is_windows(labels: &BTreeMap<String, String>) -> bool {
    labels.get("kubernetes.io/os").is_some_and(|os| os == "windows")
}

/// Master wins over a custom pool, and a custom pool over worker. Two custom pools are both returned.
pub fn pools_of<'a>(
    labels: &BTreeMap<String, String>,
    pools: impl Iterator<Item = &'a DynamicObject>,
) -> Vec<String> {
    if is_windows(labels) {
        return Vec::new();
    }
    let selecting =
        pools.filter(|pool| selects(&pool.data["spec"]["nodeSelector"], labels)).map(ResourceExt::name_any);
    let (built_in, custom): (Vec<String>, Vec<String>) =
        selecting.partition(|name| name == "master" || name == "worker");
    match (built_in.iter().any(|name| name == "master"), custom.len()) {
        (_, 2..) | (false, 1) => custom,
        (true, _) => vec!["master".into()],
        (false, 0) => built_in,
    }
}

/// The operator takes anything that comes to less than 1 as 1, and so does the gate.
pub fn max_unavailable(pool: &DynamicObject) -> Limit {
    let given = &pool.data["spec"]["maxUnavailable"];
    let limit = given.as_str().map_or(given.to_string(), String::from).parse().ok();
    limit.filter(|limit| *limit != Limit::Count(0)).unwrap_or(Limit::Count(1))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pool(name: &str, spec: Value) -> DynamicObject {
        serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    #[test]
    fn membership_follows_the_operators_precedence() {
        let by_role = |name: &str| pool(name, json!({"nodeSelector": {"matchLabels": {name: ""}}}));
        let by_expression =
            json!({"nodeSelector": {"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}});
        let empty = pool("empty", json!({"nodeSelector": {}}));
        let pools =
            [by_role("master"), by_role("worker"), by_role("infra"), pool("gpu", by_expression), empty];
        for (roles, expected) in [
            ("worker", "worker"),
            ("worker infra", "infra"),
            ("master worker", "master"),
            ("master infra", "master"),
            ("worker infra gpu", "infra gpu"),
            ("other", ""),
        ] {
            let labels = roles.split(' ').map(|role| (role.into(), String::new())).collect();
            assert_eq!(pools_of(&labels, pools.iter()).join(" "), expected, "{roles}");
        }
    }

    #[test]
    fn a_pool_is_updated_only_by_a_whole_status_of_its_present_spec() {
        let config = json!({"name": "rendered-worker-1"});
        let status = json!({"observedGeneration": 2, "configuration": config, "machineCount": 3,
            "updatedMachineCount": 3, "readyMachineCount": 3});
        let whole =
            json!({"metadata": {"generation": 2}, "spec": {"configuration": config}, "status": status});
        assert!(is_updated(&whole) && is_ready(&whole));
        for missing in [
            ["/status/machineCount", "/status/updatedMachineCount"],
            ["/spec/configuration", "/status/configuration"],
            ["/metadata/generation", "/status/observedGeneration"],
        ] {
            let mut pool = whole.clone();
            missing.iter().for_each(|field| drop(pool.pointer_mut(field).unwrap().take()));
            assert!(!is_updated(&pool), "{missing:?}");
        }
    }

    #[test]
    fn max_unavailable_is_a_count_or_a_share_and_never_zero() {
        for (given, expected) in [(json!(3), "3"), (json!("25%"), "25%"), (json!(0), "1"), (Value::Null, "1")]
        {
            assert_eq!(max_unavailable(&pool("p", json!({"maxUnavailable": given}))).to_string(), expected);
        }
    }
}
