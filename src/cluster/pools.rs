//! MachineConfigPools, read by the Machine Config Operator's own rules.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::core::{Selector, SelectorExt};
use serde_json::Value;

use crate::model::limit::Limit;

/// Marks a pool that Sluice holds, and says whether it was paused before. It is set in the same write as the pause,
/// so that whose pause it is survives any crash.
pub const HOLD: &str = "sluice/was-paused";
/// Marks the one held pool that Sluice has unpaused.
pub const TURN: &str = "sluice/updating";

/// An empty or invalid selector matches nothing.
pub fn selects(selector: &Value, labels: &BTreeMap<String, String>) -> bool {
    let parsed = serde_json::from_value::<LabelSelector>(selector.clone())
        .ok()
        .and_then(|it| Selector::try_from(it).ok());
    parsed.is_some_and(|selector| !selector.selects_all() && selector.matches(labels))
}

/// Master wins over a custom pool, and a custom pool over worker. Two custom pools are both returned.
pub fn pools_of<'a>(
    labels: &BTreeMap<String, String>,
    pools: impl Iterator<Item = &'a DynamicObject>,
) -> Vec<String> {
    if labels.get("kubernetes.io/os").is_some_and(|os| os == "windows") {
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
    fn max_unavailable_is_a_count_or_a_share_and_never_zero() {
        for (given, expected) in [(json!(3), "3"), (json!("25%"), "25%"), (json!(0), "1"), (Value::Null, "1")]
        {
            assert_eq!(max_unavailable(&pool("p", json!({"maxUnavailable": given}))).to_string(), expected);
        }
    }
}
