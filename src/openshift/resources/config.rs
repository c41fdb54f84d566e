//! This module declares the objects in which an OpenShift cluster describes itself.

use super::fields::fields;
use super::meta::{ConditionsStatus, Metadata, Reference, resources};

resources! {
    "/apis/config.openshift.io/v1":
    ApiServer = "apiservers",
    ClusterOperator = "clusteroperators",
    ClusterVersion = "clusterversions",
    ImageDigestMirrorSet = "imagedigestmirrorsets",
    ImageTagMirrorSet = "imagetagmirrorsets",
    Infrastructure = "infrastructures",
    Proxy = "proxies",
}
resources!("/apis/operator.openshift.io/v1alpha1": ImageContentSourcePolicy = "imagecontentsourcepolicies");

fields! {
    struct ApiServer { metadata: Metadata, spec: ApiServerSpec }
    struct ApiServerSpec { encryption: Encryption }
    struct Encryption { r#type: String }

    struct ClusterOperator { metadata: Metadata, status: ConditionsStatus }

    struct ClusterVersion { metadata: Metadata, spec: ClusterVersionSpec, status: ClusterVersionStatus }
    struct ClusterVersionSpec { #[serde(rename = "clusterID")] cluster_id: Option<String> }
    struct ClusterVersionStatus { desired: DesiredRelease }
    struct DesiredRelease { version: String }

    struct Infrastructure { metadata: Metadata, status: InfrastructureStatus }
    struct InfrastructureStatus { infrastructure_name: String }

    struct Proxy { metadata: Metadata, spec: ProxySettings, status: ProxySettings }
    struct ProxySettings {
        http_proxy: String,
        https_proxy: String,
        no_proxy: String,
        #[serde(rename = "trustedCA")]
        trusted_ca: Reference,
    }

    struct ImageDigestMirrorSet { metadata: Metadata, spec: MirrorSetSpec }
    struct MirrorSetSpec { image_digest_mirrors: Vec<Mirror> }
    struct ImageContentSourcePolicy { metadata: Metadata, spec: SourcePolicySpec }
    struct SourcePolicySpec { repository_digest_mirrors: Vec<Mirror> }
    struct Mirror { source: String }
    struct ImageTagMirrorSet { metadata: Metadata }

    /// The installer leaves its input as YAML in the ConfigMap `kube-system/cluster-config-v1`.
    struct InstallConfig { metadata: Metadata, base_domain: String, networking: InstallNetworking }
    struct InstallNetworking { machine_network: Vec<MachineNetwork> }
    struct MachineNetwork { cidr: Option<String> }
}

impl ClusterOperator {
    /// An operator that has not reported all three conditions is not settled.
    pub fn is_settled(&self) -> bool {
        ["Available", "Progressing", "Degraded"].map(|kind| self.status.conditions.status(kind))
            == [true, false, false].map(Some)
    }
}
