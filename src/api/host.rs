//! Host facts are what a node keeps from the image that it first booted. No must-gather holds all of them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fact is null if the host does not record it, or if it could not be read.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HostFacts {
    /// The disk was written from this RHCOS build.
    pub boot_image: Option<String>,
    /// These are the packages that bootupd last installed.
    pub bootloader: Option<String>,
    /// A static GRUB configuration stays as it is when ostree deploys.
    pub static_boot_config: Option<bool>,
    pub cgroup_version: Option<u8>,
    /// The list holds no credentials.
    pub kernel_arguments: Option<Vec<String>>,
    pub boot_size_mib: Option<u64>,
}
