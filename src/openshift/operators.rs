//! Reads what OpenShift's operators have to do with an MTU change.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};
use sluice_api::kinds::mtu::Strategy;
use sluice_api::kinds::mtu::operator::{MachinePool, NetworkOperator, Operators, Policy};

use crate::objects::{Objects, condition, has_condition, items, name, text};
use crate::pools;

pub const NETWORKS: &str = "/apis/operator.openshift.io/v1/networks";
pub const MACHINE_CONFIGURATIONS: &str = "/apis/operator.openshift.io/v1/machineconfigurations";
pub const POOLS: &str = "/apis/machineconfiguration.openshift.io/v1/machineconfigpools";
pub const MACHINE_CONFIGS: &str = "/apis/machineconfiguration.openshift.io/v1/machineconfigs";
pub const NODES: &str = "/api/v1/nodes";
pub const OVN_NAMESPACE: &str = "openshift-ovn-kubernetes";
pub const OPERATOR_NAMESPACE: &str = "openshift-network-operator";
const NMSTATE_POLICIES: &str = "/apis/nmstate.io/v1/nodenetworkconfigurationpolicies";
pub const SRIOV_STATES: &str = "/apis/sriovnetwork.openshift.io/v1/sriovnetworknodestates";

pub const ROLE: &str = "machineconfiguration.openshift.io/role";
/// What the Machine Config Operator adds to every pool for as long as a migration is set.
pub const MIGRATION_SCRIPT: &str = "/usr/local/bin/mtu-migration.sh";
pub const MIGRATION_UNIT: &str = "mtu-migration.service";

pub fn number(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

pub fn labels(object: &Value) -> BTreeMap<String, String> {
    serde_json::from_value(object["metadata"]["labels"].clone()).unwrap_or_default()
}

/// Given a network operator's spec.
pub fn overlay_mtu(spec: &Value) -> Option<u32> {
    number(&spec["defaultNetwork"]["ovnKubernetesConfig"]["mtu"])
}

pub fn takes_role(pool: &Value, role: &str) -> bool {
    pools::selects(&pool["spec"]["machineConfigSelector"], &[(ROLE.into(), role.into())].into())
}

/// With `drives`, the credentials are checked for the rights that a migration by that strategy needs.
pub async fn read(api: &Objects, drives: Option<Strategy>) -> Result<Operators> {
    let mut network = api.find(NETWORKS, "cluster").await?.as_ref().and_then(network_operator);
    let mut operators = Operators { policies: policies(api).await?, ..Operators::default() };
    if let Some((network, strategy)) = network.as_mut().zip(drives) {
        network.obstacle = network.obstacle.take().or(missing_right(api, strategy).await?);
        for pool in api.list(POOLS).await? {
            match machine_pool(&pool) {
                Some(pool) => operators.pools.push(pool),
                // Taken for empty, it would get no turn of its own.
                None => drop(network.obstacle.get_or_insert_with(|| {
                    format!("MachineConfigPool {} has yet to count its nodes", name(&pool))
                })),
            }
        }
        operators.takes_policy =
            api.find(MACHINE_CONFIGURATIONS, "cluster").await?.is_some_and(|it| takes_policy(&it));
    }
    Ok(Operators { network, ..operators })
}

fn network_operator(object: &Value) -> Option<NetworkOperator> {
    let spec = &object["spec"];
    let ipsec = &spec["defaultNetwork"]["ovnKubernetesConfig"]["ipsecConfig"];
    // Before it had modes, its presence meant Full.
    let has_ipsec = ipsec.is_object() && ["", "Full"].contains(&text(&ipsec["mode"]));
    let obstacles = [
        (!["", "Managed"].contains(&text(&spec["managementState"])), "its network operator is not Managed"),
        (
            spec["migration"].as_object().is_some_and(|it| !it.is_empty()),
            "its network operator has a migration set",
        ),
        (has_condition(object, "Degraded"), "its network operator is Degraded"),
        (condition(object, "Degraded").is_none(), "its network operator has not reported its health"),
    ];
    Some(NetworkOperator {
        mtu: overlay_mtu(spec).filter(|_| spec["defaultNetwork"]["type"] == "OVNKubernetes")?,
        overhead: if has_ipsec { 146 } else { 100 },
        has_ipv6: items(&spec["clusterNetwork"]).any(|network| text(&network["cidr"]).contains(':')),
        obstacle: obstacles.iter().find(|(holds, _)| *holds).map(|(_, what)| what.to_string()),
    })
}

fn machine_pool(pool: &Value) -> Option<MachinePool> {
    Some(MachinePool {
        name: name(pool).into(),
        nodes: number(&pool["status"]["machineCount"])? as usize,
        is_paused: pool["spec"]["paused"] == true,
        is_updated: pools::is_updated(pool),
        is_degraded: has_condition(pool, "Degraded"),
    })
}

/// Not where the feature is off, nor where someone has given the migration's file or unit another action.
fn takes_policy(configuration: &Value) -> bool {
    let policy = &configuration["spec"]["nodeDisruptionPolicy"];
    let mut entries = items(&policy["files"]).chain(items(&policy["units"]));
    let is_ours = |entry: &Value| entry["path"] == MIGRATION_SCRIPT || entry["name"] == MIGRATION_UNIT;
    configuration["status"]["nodeDisruptionPolicyStatus"].is_object()
        && entries.all(|entry| !is_ours(entry) || entry["actions"] == json!([{"type": "None"}]))
}

async fn missing_right(api: &Objects, strategy: Strategy) -> Result<Option<String>> {
    let (operator, machines) = ("operator.openshift.io", "machineconfiguration.openshift.io");
    let mut rights = vec![
        ("patch", operator, "networks", "", "cluster"),
        ("patch", machines, "machineconfigpools", "", ""),
        ("get", machines, "machineconfigs", "", ""),
        ("get", "", "configmaps", OVN_NAMESPACE, "ovnkube-config"),
        ("get", "", "configmaps", OPERATOR_NAMESPACE, "applied-cluster"),
    ];
    rights.extend(match strategy {
        Strategy::Live => vec![("patch", operator, "machineconfigurations", "", "cluster")],
        Strategy::Mco => {
            vec![("patch", machines, "machineconfigs", "", ""), ("create", "", "pods", OVN_NAMESPACE, "")]
        }
    });
    for (verb, group, resource, namespace, name) in rights {
        let what =
            json!({"verb": verb, "group": group, "resource": resource, "namespace": namespace, "name": name});
        let review = json!({"spec": {"resourceAttributes": what}});
        let answer = api.post("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", &review).await?;
        if answer["status"]["allowed"] != true {
            return Ok(Some(format!(
                "the coordinator may not {verb} {resource} there; rbac-mtu.yaml grants that"
            )));
        }
    }
    Ok(None)
}

async fn policies(api: &Objects) -> Result<Vec<Policy>> {
    let mut policies = Vec::new();
    let of_nmstate = api.list(NMSTATE_POLICIES).await?;
    let nodes = match of_nmstate.is_empty() {
        true => Vec::new(),
        false => api.scan(NODES, "", |node| Some((name(&node).to_owned(), labels(&node)))).await?,
    };
    for policy in &of_nmstate {
        let selector = policy["spec"]["nodeSelector"].as_object();
        let is_selected = |labels: &BTreeMap<String, String>| {
            selector.into_iter().flatten().all(|(key, value)| labels.get(key).is_some_and(|own| value == own))
        };
        policies.extend(items(&policy["spec"]["desiredState"]["interfaces"]).filter_map(|link| {
            Some(Policy {
                what: format!("NodeNetworkConfigurationPolicy {}", name(policy)),
                link: text(&link["name"]).into(),
                mtu: number(&link["mtu"]).or(text(&link["mtu"]).parse().ok())?,
                nodes: nodes
                    .iter()
                    .filter(|(_, labels)| is_selected(labels))
                    .map(|(node, _)| node.clone())
                    .collect(),
            })
        }));
    }
    // A node's state is named after it, and holds what the policies' selectors come to there.
    for state in api.list(SRIOV_STATES).await? {
        policies.extend(items(&state["spec"]["interfaces"]).filter_map(|link| {
            Some(Policy {
                what: format!("SriovNetworkNodePolicy {}", text(&link["vfGroups"][0]["policyName"])),
                link: text(&link["name"]).into(),
                mtu: number(&link["mtu"]).filter(|mtu| *mtu > 0)?,
                nodes: [name(&state).into()].into(),
            })
        }));
    }
    Ok(policies)
}
