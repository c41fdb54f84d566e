//! What the running kernel says about itself.

use std::path::Path;

use anyhow::Result;

use super::file;

/// New at every boot.
pub fn boot_id(root: &Path) -> Result<String> {
    Ok(file::read_text(&root.join("proc/sys/kernel/random/boot_id"))?.trim().into())
}
