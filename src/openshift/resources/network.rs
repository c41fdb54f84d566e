//! This module declares the objects of the network, nmstate and SR-IOV operators.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use sluice_api::kinds::mtu::operator::{Migration, SecondaryNetwork};

use super::fields::{WithJson, fields, parse};
use super::meta::{ConditionsStatus, Metadata, resources};

pub const OVN_NAMESPACE: &str = "openshift-ovn-kubernetes";
pub const OPERATOR_NAMESPACE: &str = "openshift-network-operator";

resources!("/apis/operator.openshift.io/v1": Network = "networks");
resources!("/apis/k8s.cni.cncf.io/v1": NetworkAttachmentDefinition = "network-attachment-definitions");
resources!("/apis/nmstate.io/v1": NodeNetworkConfigurationPolicy = "nodenetworkconfigurationpolicies");
resources!("/apis/sriovnetwork.openshift.io/v1": SriovNetworkNodeState = "sriovnetworknodestates");

fields! {
    struct Network { metadata: Metadata, spec: NetworkSpec, status: ConditionsStatus }
    struct NetworkSpec {
        management_state: String,
        cluster_network: Vec<ClusterNetwork>,
        service_network: Vec<String>,
        default_network: DefaultNetwork,
        migration: WithJson<NetworkMigration>,
    }
    struct ClusterNetwork { cidr: String }
    struct DefaultNetwork { r#type: String, ovn_kubernetes_config: OvnKubernetesConfig }
    struct OvnKubernetesConfig { mtu: Option<u32>, ipsec_config: Option<IpsecConfig> }
    struct IpsecConfig { mode: String }
    struct NetworkMigration { mtu: MtuMigration }
    struct MtuMigration { network: MtuMigrationValues, machine: MtuMigrationValues }
    struct MtuMigrationValues { from: Option<u32>, to: Option<u32> }

    struct NetworkAttachmentDefinition { metadata: Metadata, spec: AttachmentSpec }
    struct AttachmentSpec { config: String }
    struct CniConfig { name: String, r#type: String, topology: String, mtu: u32, plugins: Vec<CniConfig> }

    struct NodeNetworkConfigurationPolicy { metadata: Metadata, spec: NmstatePolicySpec }
    struct NmstatePolicySpec { node_selector: BTreeMap<String, String>, desired_state: NmstateState }
    /// No schema checks this state, so a stray dash in its YAML leaves a `null` in the list.
    struct NmstateState { interfaces: Vec<Option<NmstateInterface>> }
    struct NmstateInterface { name: String, mtu: Option<IntOrString> }

    struct SriovNetworkNodeState { metadata: Metadata, spec: SriovSpec, status: SriovStatus }
    struct SriovSpec { interfaces: Vec<SriovInterface> }
    struct SriovInterface { name: String, mtu: Option<u32>, vf_groups: Vec<VfGroup> }
    struct VfGroup { policy_name: String }
    struct SriovStatus { sync_status: String }
}

impl NetworkSpec {
    pub fn overlay_mtu(&self) -> Option<u32> {
        self.default_network.ovn_kubernetes_config.mtu
    }

    /// A migration of any kind counts, and not only one of the MTU.
    pub fn has_migration(&self) -> bool {
        self.migration.json.as_object().is_some_and(|it| !it.is_empty())
    }

    pub fn mtu_migration(&self) -> Option<Migration> {
        let MtuMigration { network, machine } = &self.migration.fields.mtu;
        Some(Migration { from: network.from?, to: network.to?, machine: machine.to })
    }
}

impl NetworkAttachmentDefinition {
    /// OVN-Kubernetes writes a definition for each user-defined network too. One with no topology is the default network's.
    pub fn ovn_network(&self) -> Option<SecondaryNetwork> {
        let config: CniConfig = parse(&serde_json::from_str(&self.spec.config).ok()?);
        let plugin = config.plugins.first().unwrap_or(&config);
        (plugin.r#type == "ovn-k8s-cni-overlay" && !plugin.topology.is_empty()).then(|| SecondaryNetwork {
            name: config.name.clone(),
            mtu: Some(plugin.mtu).filter(|mtu| *mtu > 0),
            is_tunnelled: plugin.topology != "localnet",
        })
    }
}

impl NmstateInterface {
    pub fn mtu(&self) -> Option<u32> {
        match self.mtu.as_ref()? {
            IntOrString::Int(mtu) => (*mtu).try_into().ok(),
            IntOrString::String(mtu) => mtu.parse().ok(),
        }
    }
}

#[test]
fn only_ovns_own_secondary_networks_are_read_from_definitions() {
    let read = |config: &str| {
        let definition: NetworkAttachmentDefinition = parse(&serde_json::json!({"spec": {"config": config}}));
        definition.ovn_network().map(|it| (it.name, it.mtu, it.is_tunnelled))
    };
    let ovn = r#""type": "ovn-k8s-cni-overlay""#;
    assert_eq!(
        read(&format!(r#"{{"name": "a", {ovn}, "topology": "layer2"}}"#)),
        Some(("a".into(), None, true))
    );
    let list = format!(r#"{{"name": "b", "plugins": [{{{ovn}, "topology": "localnet", "mtu": 1500}}]}}"#);
    assert_eq!(read(&list), Some(("b".into(), Some(1500), false)));
    for other in [&format!(r#"{{"name": "ovn-kubernetes", {ovn}}}"#), r#"{"type": "macvlan"}"#, ""] {
        assert_eq!(read(other), None);
    }
}
