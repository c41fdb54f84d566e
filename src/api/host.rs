//! What a node keeps from the image that it first booted. No must-gather holds all of it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `None` is a fact that the host does not record, or that could not be read.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct HostFacts {
    /// The RHCOS build that the disk was written from.
    pub boot_image: Option<String>,
    /// The packages that bootupd last installed.
    pub bootloader: Option<String>,
    /// Whether GRUB's configuration stays as it is when ostree deploys.
    pub static_boot_config: Option<bool>,
    pub cgroup_version: Option<u8>,
    /// Without credentials.
    pub kernel_arguments: Option<Vec<String>>,
    pub boot_size_mib: Option<u64>,
}
