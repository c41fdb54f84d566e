//! Defines what a node reports about itself so that a seed can be matched against it.

use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};

use super::cpus::{CpuLayout, CpuSet};

/// These facts decide which seeds fit a single-node cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SiteFacts {
    pub version: Version,
    /// The architecture is named as in images, such as `amd64`.
    pub architecture: String,
    pub has_proxy: bool,
    pub has_fips: bool,
    pub has_user_ca_bundle: bool,
    /// The proxy trusts the ConfigMap of this name, or none if it is empty.
    pub proxy_ca: String,
    /// The node's primary address comes first.
    pub addresses: Vec<String>,
    /// These are the names of what is mounted on /var/lib/containers. There are none if that is no mount of its own.
    pub container_storage: Vec<String>,
    pub pod_mtu: Option<u32>,
    pub present_cpus: CpuSet,
    pub online_cpus: CpuSet,
    pub cpu_layout: CpuLayout,
}
