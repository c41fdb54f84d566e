//! This module declares Kubernetes' own kinds. The types of k8s-openapi would add their large parsers to the
//! node's program.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::fields::fields;
use super::meta::{Conditions, ConditionsStatus, Metadata, resources};

resources!("/api/v1": Node = "nodes", Pod = "pods", PersistentVolume = "persistentvolumes");
resources!("/api/v1": ConfigMap = "configmaps", Namespace = "namespaces", Secret = "secrets");
resources!("/apis/apps/v1": DaemonSet = "daemonsets", Deployment = "deployments");
resources!("/apis/authorization.k8s.io/v1": SelfSubjectAccessReview = "selfsubjectaccessreviews");
resources!("/apis/certificates.k8s.io/v1": CertificateSigningRequest = "certificatesigningrequests");
resources!("/apis/storage.k8s.io/v1": StorageClass = "storageclasses");

fields! {
    struct Node { metadata: Metadata, status: NodeStatus }
    struct NodeStatus { addresses: Vec<NodeAddress>, conditions: Conditions }
    struct NodeAddress { r#type: String, address: String }

    struct Pod { metadata: Metadata, spec: PodSpec, status: PodStatus }
    struct PodSpec { node_name: String, containers: Vec<Container> }
    struct Container { name: String, image: String }
    struct PodStatus { phase: String, message: String, container_statuses: Vec<ContainerStatus> }
    struct ContainerStatus { state: ContainerState }
    struct ContainerState { terminated: Termination }
    struct Termination { message: String }

    struct DaemonSet { metadata: Metadata, spec: WorkloadSpec }
    struct Deployment { metadata: Metadata, spec: WorkloadSpec }
    struct WorkloadSpec { template: PodTemplate }
    struct PodTemplate { spec: PodSpec }

    struct PersistentVolume { metadata: Metadata, spec: VolumeSpec }
    struct VolumeSpec {
        host_path: Option<VolumePath>,
        local: Option<VolumePath>,
        persistent_volume_reclaim_policy: String,
    }
    struct VolumePath { path: String }
    struct StorageClass { metadata: Metadata }

    struct ConfigMap { metadata: Metadata, data: BTreeMap<String, String> }
    struct Secret { metadata: Metadata, data: BTreeMap<String, String> }

    struct Namespace { metadata: Metadata }
    struct ApiResourceList { resources: Vec<ApiResource> }
    struct ApiResource { name: String, kind: String, namespaced: bool }

    struct CertificateSigningRequest { metadata: Metadata, status: ConditionsStatus }
    struct SelfSubjectAccessReview { metadata: Metadata, status: AccessReviewStatus }
    struct AccessReviewStatus { allowed: bool }
}

impl Node {
    pub fn addresses(&self, kind: &str) -> Vec<String> {
        self.status.addresses.iter().filter(|it| it.r#type == kind).map(|it| it.address.clone()).collect()
    }

    /// NetworkUnavailable may be absent, because only some network plugins ever set it.
    pub fn is_ready(&self) -> bool {
        self.status.conditions.is_true("Ready") && !self.status.conditions.is_true("NetworkUnavailable")
    }
}

impl WorkloadSpec {
    pub fn first_image(&self) -> Option<&str> {
        self.template.spec.containers.first().map(|container| container.image.as_str())
    }
}

impl ConfigMap {
    /// A missing key reads as empty.
    pub fn text(&self, key: &str) -> &str {
        self.data.get(key).map_or("", String::as_str)
    }
}

impl Secret {
    /// A missing key reads as empty. The decoders' own errors are dropped, because they quote the value.
    pub fn text(&self, key: &str) -> Result<String> {
        let bytes = BASE64_STANDARD.decode(self.data.get(key).map_or("", String::as_str)).ok();
        bytes
            .and_then(|it| String::from_utf8(it).ok())
            .with_context(|| format!("{key} of {} is not text", self.metadata.name))
    }
}

impl CertificateSigningRequest {
    pub fn is_answered(&self) -> bool {
        self.status.conditions.is_true("Approved") || self.status.conditions.is_true("Denied")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resources::parse;

    #[test]
    fn a_secret_that_cannot_be_decoded_is_not_quoted() {
        let secret: Secret =
            parse(&json!({"metadata": {"name": "s"}, "data": {"a": "hunter2!", "b": "/w=="}}));
        for key in ["a", "b"] {
            assert_eq!(format!("{:#}", secret.text(key).unwrap_err()), format!("{key} of s is not text"));
        }
    }
}
