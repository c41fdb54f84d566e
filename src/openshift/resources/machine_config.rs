//! This module declares the objects of the Machine Config Operator, and reads them by that operator's own rules.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};
use serde_json::Value;
use sluice_api::limit::Limit;

use super::fields::fields;
use super::meta::{Conditions, Metadata, resources};

pub const ROLE: &str = "machineconfiguration.openshift.io/role";
/// The operator adds this script and its unit to every pool for as long as an MTU migration is set.
pub const MIGRATION_SCRIPT: &str = "/usr/local/bin/mtu-migration.sh";
pub const MIGRATION_UNIT: &str = "mtu-migration.service";
/// This annotation marks a pool that Sluice holds, and says whether it was paused before. It is set in the same
/// write as the pause, so no crash can hide whose pause it is.
pub const WAS_PAUSED: &str = "sluice/was-paused";
/// This annotation marks the one held pool that Sluice has unpaused.
pub const UPDATING: &str = "sluice/updating";

resources! {
    "/apis/machineconfiguration.openshift.io/v1":
    MachineConfig = "machineconfigs",
    MachineConfigPool = "machineconfigpools",
    MachineOsConfig = "machineosconfigs",
}
resources!("/apis/operator.openshift.io/v1": MachineConfiguration = "machineconfigurations");

fields! {
    struct MachineConfigPool { metadata: Metadata, spec: ConfigPoolSpec, status: ConfigPoolStatus }
    struct ConfigPoolSpec {
        paused: bool,
        max_unavailable: Option<IntOrString>,
        node_selector: Option<LabelSelector>,
        machine_config_selector: Option<LabelSelector>,
        configuration: RenderedConfig,
    }
    struct ConfigPoolStatus {
        observed_generation: Option<i64>,
        machine_count: Option<u32>,
        updated_machine_count: Option<u32>,
        ready_machine_count: Option<u32>,
        configuration: RenderedConfig,
        conditions: Conditions,
    }
    struct RenderedConfig { name: String }

    struct MachineConfig { metadata: Metadata, spec: MachineConfigSpec }
    struct MachineConfigSpec { config: Option<Ignition> }
    struct Ignition { storage: IgnitionStorage, systemd: IgnitionSystemd }
    struct IgnitionStorage { files: Vec<IgnitionFile> }
    struct IgnitionFile { path: String, contents: FileContents }
    struct FileContents { source: Option<String> }
    struct IgnitionSystemd { units: Vec<IgnitionUnit> }
    struct IgnitionUnit { name: String, contents: String, dropins: Vec<IgnitionUnit> }

    /// This object makes a pool layered: its nodes boot an image that is built from their rendered MachineConfig.
    struct MachineOsConfig { metadata: Metadata }

    struct KubeletConfig { spec: KubeletConfigSpec }
    struct KubeletConfigSpec { machine_config_pool_selector: Option<LabelSelector>, kubelet_config: KubeletSettings }
    /// No schema checks these settings, so the limit may be of any type.
    struct KubeletSettings { pod_pids_limit: Option<Value> }

    struct MachineConfiguration { metadata: Metadata, spec: ConfigurationSpec, status: ConfigurationStatus }
    struct ConfigurationSpec { node_disruption_policy: DisruptionPolicy }
    struct ConfigurationStatus { node_disruption_policy_status: Option<DisruptionPolicyStatus> }
    struct DisruptionPolicyStatus { cluster_policies: DisruptionPolicy }
    struct DisruptionPolicy { files: Vec<DisruptionRule>, units: Vec<DisruptionRule> }
    /// A file's rule has a path, and a unit's rule has a name.
    struct DisruptionRule { path: String, name: String, actions: Vec<DisruptionAction> }
    struct DisruptionAction { r#type: String }
}

impl MachineConfigPool {
    /// Says whether the operator has counted the pool's nodes since its spec last changed.
    pub fn has_current_status(&self) -> bool {
        let status = &self.status;
        let counts = [status.machine_count, status.updated_machine_count, status.ready_machine_count];
        counts.iter().all(Option::is_some)
            && status.observed_generation.is_some()
            && status.observed_generation == self.metadata.generation
    }

    pub fn is_ready(&self) -> bool {
        self.has_current_status() && self.status.ready_machine_count == self.status.machine_count
    }

    /// Says whether every node has the pool's rendered MachineConfig.
    pub fn is_updated(&self) -> bool {
        let rendered = &self.spec.configuration.name;
        self.has_current_status()
            && self.status.updated_machine_count == self.status.machine_count
            && !rendered.is_empty()
            && *rendered == self.status.configuration.name
    }

    pub fn is_degraded(&self) -> bool {
        self.status.conditions.is_true("Degraded")
    }

    pub fn takes_role(&self, role: &str) -> bool {
        selects(&self.spec.machine_config_selector, &[(ROLE.into(), role.into())].into())
    }

    /// The operator takes anything that comes to less than 1 as 1, and so does the gate.
    pub fn max_unavailable(&self) -> Limit {
        let limit = self.spec.max_unavailable.as_ref().and_then(|given| match given {
            IntOrString::Int(count) => (*count).try_into().ok().map(Limit::Count),
            IntOrString::String(text) => text.parse().ok(),
        });
        limit.filter(|limit| *limit != Limit::Count(0)).unwrap_or(Limit::Count(1))
    }
}

impl MachineConfig {
    pub fn files(&self) -> &[IgnitionFile] {
        self.spec.config.as_ref().map_or(&[], |config| &config.storage.files)
    }

    pub fn units(&self) -> &[IgnitionUnit] {
        self.spec.config.as_ref().map_or(&[], |config| &config.systemd.units)
    }
}

impl KubeletConfig {
    pub fn applies_to(&self, pool: &MachineConfigPool) -> bool {
        selects(&self.spec.machine_config_pool_selector, &pool.metadata.labels)
    }
}

impl DisruptionRule {
    pub fn does_nothing(&self) -> bool {
        matches!(&self.actions[..], [only] if only.r#type == "None")
    }
}

/// An empty or invalid selector matches nothing.
fn selects(selector: &Option<LabelSelector>, labels: &BTreeMap<String, String>) -> bool {
    let parsed = selector.clone().and_then(|it| Selector::try_from(it).ok());
    parsed.is_some_and(|selector| !selector.selects_all() && selector.matches(labels))
}

/// The operator leaves a Windows node alone.
pub fn is_windows(labels: &BTreeMap<String, String>) -> bool {
    labels.get("kubernetes.io/os").is_some_and(|os| os == "windows")
}

/// Names the pool of a node that has these labels. Master wins over a custom pool, and a custom pool over worker.
/// A node in two custom pools gets both names.
pub fn pools_of<'a>(
    labels: &BTreeMap<String, String>,
    pools: impl Iterator<Item = &'a MachineConfigPool>,
) -> Vec<String> {
    if is_windows(labels) {
        return Vec::new();
    }
    let selecting =
        pools.filter(|pool| selects(&pool.spec.node_selector, labels)).map(|pool| pool.metadata.name.clone());
    let (built_in, custom): (Vec<String>, Vec<String>) =
        selecting.partition(|name| name == "master" || name == "worker");
    match (built_in.iter().any(|name| name == "master"), custom.len()) {
        (_, 2..) | (false, 1) => custom,
        (true, _) => vec!["master".into()],
        (false, 0) => built_in,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resources::parse;

    fn pool(name: &str, spec: Value) -> MachineConfigPool {
        parse(&json!({"metadata": {"name": name}, "spec": spec}))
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
        let updated_and_ready = |missing: &[&str]| {
            let mut json = whole.clone();
            missing.iter().for_each(|field| drop(json.pointer_mut(field).unwrap().take()));
            let pool: MachineConfigPool = parse(&json);
            (pool.is_updated(), pool.is_ready())
        };
        assert_eq!(updated_and_ready(&[]), (true, true));
        assert_eq!(updated_and_ready(&["/status/configuration"]), (false, true));
        assert_eq!(updated_and_ready(&["/spec/configuration", "/status/configuration"]), (false, true));
        for missing in [
            &["/status"][..],
            &["/status/updatedMachineCount"],
            &["/status/readyMachineCount"],
            &["/status/machineCount", "/status/updatedMachineCount", "/status/readyMachineCount"],
            &["/metadata/generation"],
            &["/metadata/generation", "/status/observedGeneration"],
        ] {
            assert_eq!(updated_and_ready(missing), (false, false), "{missing:?}");
        }
    }

    #[test]
    fn max_unavailable_is_a_count_or_a_share_and_never_zero() {
        for (given, expected) in [(json!(3), "3"), (json!("25%"), "25%"), (json!(0), "1"), (Value::Null, "1")]
        {
            assert_eq!(pool("p", json!({"maxUnavailable": given})).max_unavailable().to_string(), expected);
        }
    }
}
