//! This module reads what OpenShift's operators have to do with an MTU change.

use anyhow::Result;
use serde_json::json;
use sluice_api::kinds::mtu::Strategy;
use sluice_api::kinds::mtu::operator::{MachinePool, NetworkOperator, Operators, Policy, SecondaryNetwork};

use crate::objects::Objects;
use crate::resources::Resource;
use crate::resources::kubernetes::{Node, SelfSubjectAccessReview};
use crate::resources::machine_config::{
    MIGRATION_SCRIPT, MIGRATION_UNIT, MachineConfigPool, MachineConfiguration, MachineOsConfig,
};
use crate::resources::network::{
    Network, NetworkAttachmentDefinition, NodeNetworkConfigurationPolicy, OPERATOR_NAMESPACE, OVN_NAMESPACE,
    SriovNetworkNodeState,
};

/// If Sluice is to drive a migration by `strategy`, this also reads the pools and checks the credentials' rights.
pub async fn read(api: &Objects, strategy: Option<Strategy>) -> Result<Operators> {
    let mut network = api.all::<Network>().find("cluster").await?.as_ref().and_then(network_operator);
    let mut operators = Operators { policies: policies(api).await?, ..Operators::default() };
    if network.is_some() {
        match secondary_networks(api).await {
            Ok(networks) => operators.secondary_networks = networks,
            Err(error) => operators.networks_unread = Some(format!("{error:#}")),
        }
    }
    if let Some((network, strategy)) = network.as_mut().zip(strategy) {
        let missing = missing_right(api, strategy).await?;
        network.obstacle = network.obstacle.take().or(missing).or(operators.networks_unread.clone());
        for pool in api.all::<MachineConfigPool>().list().await? {
            match machine_pool(&pool) {
                Some(pool) => operators.pools.push(pool),
                // A pool that was taken for empty would get no turn of its own.
                None => drop(network.obstacle.get_or_insert_with(|| {
                    format!("MachineConfigPool {} has yet to count its nodes", pool.name())
                })),
            }
        }
        operators.takes_policy =
            api.all::<MachineConfiguration>().find("cluster").await?.is_some_and(|it| takes_policy(&it))
                && !may_be_layered(api).await?;
    }
    Ok(Operators { network, ..operators })
}

fn network_operator(Network { spec, status, .. }: &Network) -> Option<NetworkOperator> {
    let ipsec = spec.default_network.ovn_kubernetes_config.ipsec_config.as_ref();
    // Before IPsec had modes, the presence of its configuration meant Full.
    let has_ipsec = ipsec.is_some_and(|it| ["", "Full"].contains(&it.mode.as_str()));
    let is_degraded = status.conditions.status("Degraded");
    let obstacles = [
        (!["", "Managed"].contains(&spec.management_state.as_str()), "its network operator is not Managed"),
        (spec.has_migration(), "its network operator has a migration set"),
        (is_degraded == Some(true), "its network operator is Degraded"),
        (is_degraded.is_none(), "its network operator has not reported its health"),
    ];
    Some(NetworkOperator {
        mtu: spec.overlay_mtu().filter(|_| spec.default_network.r#type == "OVNKubernetes")?,
        overhead: if has_ipsec { 146 } else { 100 },
        has_ipv6: spec.cluster_network.iter().any(|network| network.cidr.contains(':')),
        obstacle: obstacles.iter().find(|(holds, _)| *holds).map(|(_, what)| what.to_string()),
    })
}

/// A network that serves several namespaces has a definition in each.
async fn secondary_networks(api: &Objects) -> Result<Vec<SecondaryNetwork>> {
    let definitions = api.all::<NetworkAttachmentDefinition>().list().await?;
    let mut networks =
        Vec::from_iter(definitions.iter().filter_map(NetworkAttachmentDefinition::ovn_network));
    networks.sort_by(|a, b| a.name.cmp(&b.name));
    networks.dedup();
    Ok(networks)
}

fn machine_pool(pool: &MachineConfigPool) -> Option<MachinePool> {
    Some(MachinePool {
        name: pool.name().into(),
        nodes: pool.status.machine_count? as usize,
        is_paused: pool.spec.paused,
        is_updated: pool.is_updated(),
        is_degraded: pool.is_degraded(),
    })
}

/// A policy is of no use if the feature is off, or if someone has given the migration's file or unit another action.
fn takes_policy(configuration: &MachineConfiguration) -> bool {
    let policy = &configuration.spec.node_disruption_policy;
    let rules = policy.files.iter().chain(&policy.units);
    let mut for_migration = rules.filter(|rule| rule.path == MIGRATION_SCRIPT || rule.name == MIGRATION_UNIT);
    configuration.status.node_disruption_policy_status.is_some()
        && for_migration.all(|rule| rule.does_nothing())
}

/// A layered pool reboots for every new rendered MachineConfig, whatever the policy says. Credentials that may not
/// list MachineOSConfigs cannot rule one out.
async fn may_be_layered(api: &Objects) -> Result<bool> {
    if !api.all::<MachineOsConfig>().list().await.is_ok_and(|configs| configs.is_empty()) {
        return Ok(true);
    }
    // A node keeps its image for a while after its pool's MachineOSConfig has been deleted.
    let has_image = |node: &Node| {
        ["current", "desired"].iter().any(|which| {
            let image = node.metadata.annotation(&format!("machineconfiguration.openshift.io/{which}Image"));
            image.is_some_and(|image| !image.is_empty())
        })
    };
    Ok(api.all::<Node>().list().await?.iter().any(has_image))
}

/// Names a right that the credentials lack for a migration by `strategy`.
pub async fn missing_right(api: &Objects, strategy: Strategy) -> Result<Option<String>> {
    let (operator, machines) = ("operator.openshift.io", "machineconfiguration.openshift.io");
    let mut rights = vec![
        ("patch", operator, "networks", "", "cluster"),
        ("patch", machines, "machineconfigpools", "", ""),
        ("get", machines, "machineconfigs", "", ""),
        ("list", "k8s.cni.cncf.io", "network-attachment-definitions", "", ""),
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
        if !api.all::<SelfSubjectAccessReview>().create(&review).await?.status.allowed {
            return Ok(Some(format!(
                "the coordinator may not {verb} {resource} there; rbac-mtu.yaml grants that"
            )));
        }
    }
    Ok(None)
}

async fn policies(api: &Objects) -> Result<Vec<Policy>> {
    let mut policies = Vec::new();
    let of_nmstate = api.all::<NodeNetworkConfigurationPolicy>().list().await?;
    let nodes = if of_nmstate.is_empty() { Vec::new() } else { api.all::<Node>().list().await? };
    for policy in &of_nmstate {
        let is_selected = |node: &&Node| {
            policy.spec.node_selector.iter().all(|(key, value)| node.metadata.labels.get(key) == Some(value))
        };
        policies.extend(policy.spec.desired_state.interfaces.iter().flatten().filter_map(|link| {
            Some(Policy {
                what: format!("NodeNetworkConfigurationPolicy {}", policy.name()),
                link: link.name.clone(),
                mtu: link.mtu()?,
                nodes: nodes.iter().filter(is_selected).map(|node| node.name().into()).collect(),
            })
        }));
    }
    // A node's state is named after the node, and holds what the policies' selectors come to there.
    for state in api.all::<SriovNetworkNodeState>().list().await? {
        policies.extend(state.spec.interfaces.iter().filter_map(|link| {
            let policy = link.vf_groups.first().map_or("", |group| &group.policy_name);
            Some(Policy {
                what: format!("SriovNetworkNodePolicy {policy}"),
                link: link.name.clone(),
                mtu: link.mtu.filter(|mtu| *mtu > 0)?,
                nodes: [state.name().into()].into(),
            })
        }));
    }
    Ok(policies)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::resources::parse;

    #[test]
    fn a_network_operator_can_migrate_only_if_it_says_that_it_is_well() {
        let obstacle = |migration: Value, conditions: Value| {
            let ovn = json!({"type": "OVNKubernetes", "ovnKubernetesConfig": {"mtu": 1400}});
            let spec = json!({"defaultNetwork": ovn, "migration": migration});
            let network = parse(&json!({"spec": spec, "status": {"conditions": conditions}}));
            network_operator(&network).unwrap().obstacle.unwrap_or_default()
        };
        let degraded = |status| json!([{"type": "Degraded", "status": status}]);
        assert_eq!(obstacle(json!({}), degraded("False")), "");
        assert!(obstacle(json!({"networkType": "Other"}), degraded("False")).ends_with("a migration set"));
        assert!(obstacle(Value::Null, degraded("True")).ends_with("is Degraded"));
        for silent in [Value::Null, json!([]), json!([{"type": "Degraded"}]), degraded("Unknown")] {
            assert!(obstacle(Value::Null, silent).ends_with("has not reported its health"));
        }
    }

    #[test]
    fn an_absent_mtu_count_or_policy_status_is_not_taken_for_a_value() {
        let no_mtu = json!({"spec": {"defaultNetwork": {"type": "OVNKubernetes"}}});
        assert!(network_operator(&parse(&no_mtu)).is_none());
        assert!(machine_pool(&parse(&json!({"status": {}}))).is_none());
        assert!(!takes_policy(&parse(&json!({"status": {}}))));
        assert!(takes_policy(&parse(&json!({"status": {"nodeDisruptionPolicyStatus": {}}}))));
    }
}
